"""Checks JAX's collectives across processes against NumPy: unisono preload -- python jax_collectives.py"""

import os
import subprocess
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from processes import launch

AXIS = "ranks"


def gpu_count() -> int:
    """JAX must be told its GPU before it can be asked how many there are."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return 1
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], check=True, capture_output=True, text=True)
    return listing.stdout.count("GPU ")


def rank_main(rank: int, ranks: int, port: int) -> None:
    # JAX would otherwise take three quarters of a GPU that the ranks may share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, ranks, rank, [rank % gpu_count()], coordinator_bind_address=address)
    assert jax.default_backend() == "gpu" or os.environ.get("JAX_PLATFORMS") == "cpu", "JAX sees no GPU"
    mesh, rows = Mesh(np.array(jax.devices()), (AXIS,)), PartitionSpec(AXIS)
    whole = np.random.default_rng(0).integers(-8, 8, (ranks, ranks, 20_000)).astype(np.float32)
    sharded = jax.make_array_from_callback(whole.shape, NamedSharding(mesh, rows), lambda index: whole[index])

    def check(name: str, result: jax.Array, expected: np.ndarray) -> None:
        np.testing.assert_array_equal(result.addressable_data(0), expected, err_msg=name)
        if rank == 0:
            print(f"{name}: ok", flush=True)

    def check_each(name: str, collective: Callable[[jax.Array], jax.Array], expected: np.ndarray) -> None:
        mapped = jax.shard_map(
            lambda part: collective(part[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
        )
        check(name, jax.jit(mapped)(sharded), expected[None])

    ring = [(source, (source + 1) % ranks) for source in range(ranks)]
    check_each("sum", lambda part: lax.psum(part, AXIS), whole.sum(0))
    check_each("maximum", lambda part: lax.pmax(part, AXIS), whole.max(0))
    check_each("all-gather", lambda part: lax.all_gather(part, AXIS), whole)
    check_each("reduce-scatter", lambda part: lax.psum_scatter(part, AXIS), whole.sum(0)[rank])
    check_each("all-to-all", lambda part: lax.all_to_all(part, AXIS, 0, 0), whole[:, rank])
    check_each("permutation", lambda part: lax.ppermute(part, AXIS, ring), whole[rank - 1])

    # Here the compiler places the all-reduce.
    gradient = jax.grad(lambda weights, data: jnp.sum(weights * data))
    replicated = jax.jit(gradient, out_shardings=NamedSharding(mesh, PartitionSpec()))
    check("gradient", replicated(np.ones(whole.shape[1:], np.float32), sharded), whole.sum(0))
    jax.distributed.shutdown()


if __name__ == "__main__":
    launch(rank_main, __doc__)
