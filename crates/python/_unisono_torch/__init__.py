"""Makes the back end "unisono" known to PyTorch, which calls `register` from the package's entry points.

Every `import torch` runs this, so it loads nothing else of the package until a group is made.
"""

import os
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

NAME = "unisono"
SERVES_GLOO = "_UNISONO_SERVES_GLOO"
"""`unisono preload --gloo` sets this variable."""


@cache
def register() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    dist.Backend.register_backend(NAME, _creator(NAME), extended_api=True, devices=["cpu", "cuda"])
    if not os.environ.get(SERVES_GLOO):
        return
    if torch_version() >= (2, 14):
        dist.Backend.register_backend("gloo", _creator("gloo"), extended_api=True, devices=["cpu", "cuda"])
    else:
        _rename_gloo_groups(dist.distributed_c10d)


def torch_version() -> tuple[int, int]:
    import torch

    major, minor = torch.__version__.split(".")[:2]
    return int(major), int(minor)


def _creator(name: str) -> Callable[[Any, Any], Any]:
    def create(group: Any, _options: Any) -> Any:
        from unisono.torch import _create

        return _create(name, group)

    return create


def _rename_gloo_groups(c10d: Any) -> None:
    """Before 2.14 PyTorch looks no further than the name "gloo", so its helper is given ours."""
    make = c10d._new_process_group_helper

    @wraps(make)
    def helper(size: int, rank: int, members: list[int], backend: str, *more: Any, **options: Any) -> Any:
        config = c10d.BackendConfig(backend)
        is_gloo = set(config.get_device_backend_map().values()) == {"gloo"}
        group, store = make(size, rank, members, NAME if is_gloo else backend, *more, **options)
        if is_gloo and group in c10d._world.pg_map:
            # Programs and PyTorch itself choose what to do by the name.
            c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), str(config)
        return group, store

    c10d._new_process_group_helper = helper
