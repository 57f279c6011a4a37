"""Builds the wheel with maturin, after putting the command, the C libraries and the headers into the package.

`pip wheel . -C profile=dev` chooses another Cargo profile.
"""

import os
import platform
import subprocess
from collections.abc import Callable

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

Settings = dict[str, str] | None


def with_prefix(build: Callable[..., str]) -> Callable[..., str]:
    def hook(
        wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
    ) -> str:
        settings = dict(config_settings or {})
        profile = settings.pop("profile", "release")
        subprocess.run(["cargo", "xtask", "wheel-prefix", profile], check=True)
        arguments = settings.get("build-args", "")
        if "--compatibility" not in arguments:
            # maturin would judge by the module alone, and the prefix may need any part of this glibc.
            glibc = platform.libc_ver()[1].replace(".", "_")
            arguments += f" --compatibility manylinux_{glibc} --auditwheel skip" if glibc else ""
        settings["build-args"] = f"--profile {profile} {arguments}"
        return build(wheel_directory, settings, metadata_directory)

    return hook


build_wheel = with_prefix(maturin.build_wheel)
build_editable = with_prefix(maturin.build_editable)
