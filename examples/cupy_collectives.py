"""Checks CuPy's communicator against NumPy: unisono preload -- python cupy_collectives.py"""

import cupy
import numpy as np
from cupy.cuda import nccl
from cupyx.distributed import init_process_group
from processes import launch

COUNT = 100_003


def inputs(ranks: int, dtype: type) -> np.ndarray:
    """For each rank, a part for each rank, of whole numbers whose sums are exact."""
    return np.random.default_rng(0).integers(-8, 8, (ranks, ranks, COUNT)).astype(dtype)


def expect(actual: cupy.ndarray, expected: np.ndarray) -> None:
    np.testing.assert_array_equal(actual.get(), expected)


def rank_main(rank: int, ranks: int, port: int) -> None:
    cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
    comm = init_process_group(ranks, rank, host="127.0.0.1", port=port)
    try:
        for dtype in (np.float32, np.float16, np.int64):
            whole, root = inputs(ranks, dtype), ranks - 1
            mine = cupy.asarray(whole[rank])
            result, part = cupy.empty_like(mine), cupy.empty_like(mine[0])
            comm.all_reduce(mine, result, "min")
            expect(result, whole.min(0))
            comm.reduce_scatter(mine, part, COUNT)
            expect(part, whole.sum(0)[rank])
            comm.all_gather(part, result, COUNT)
            expect(result, whole.sum(0))
            comm.all_to_all(mine, result)
            expect(result, whole[:, rank])
            comm.scatter(mine, part, root)
            expect(part, whole[root, rank])
            comm.reduce(mine, result, root, "max")
            comm.broadcast(result, root)
            expect(result, whole.max(0))
        comm.barrier()
    finally:
        comm.stop()


def all_ranks_in_one_process(ranks: int) -> None:
    devices = [rank % cupy.cuda.runtime.getDeviceCount() for rank in range(ranks)]
    whole, buffers, streams = inputs(ranks, np.float32), [], []
    for rank, device in enumerate(devices):
        with cupy.cuda.Device(device):
            buffers.append(cupy.asarray(whole[rank]))
            # Ranks that share a GPU wait for each other, so each needs a stream of its own.
            streams.append(cupy.cuda.Stream(non_blocking=True))
            cupy.cuda.Device().synchronize()
    comms = nccl.NcclCommunicator.initAll(devices)
    assert [comm.device_id() for comm in comms] == devices
    nccl.groupStart()
    for comm, buffer, stream in zip(comms, buffers, streams, strict=True):
        comm.allReduce(
            buffer.data.ptr, buffer.data.ptr, buffer.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr
        )
    nccl.groupEnd()
    for stream in streams:
        stream.synchronize()
    for comm, buffer in zip(comms, buffers, strict=True):
        comm.check_async_error()
        expect(buffer, whole.sum(0))
    for comm in comms:
        comm.destroy()
    print(f"{ranks} ranks in one process: ok")


if __name__ == "__main__":
    launch(rank_main, __doc__)
    all_ranks_in_one_process(2)
