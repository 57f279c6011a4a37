"""Opens the library with ctypes, as vLLM does, and starts ranks as processes."""

import ctypes
import multiprocessing
import signal
import struct
import sys
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p

SUCCESS, INVALID_ARGUMENT, INVALID_USAGE, REMOTE_ERROR = 0, 4, 5, 6
INT32, FLOAT32 = 2, 7
SUM = 0
NOT_READY = 600
SECONDS_BEFORE_A_HANG = 300

devices = int(sys.argv[2])
nccl = ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = c_char_p
cuda = ctypes.CDLL("libcuda.so.1")


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def last_error() -> str:
    return nccl.ncclGetLastError(None).decode()


def ok(result: int) -> None:
    assert result == SUCCESS, f"result {result}: {last_error()}"


def unique_id() -> UniqueId:
    made = UniqueId()
    ok(nccl.ncclGetUniqueId(byref(made)))
    return made


class Buffer:
    """Bytes on the GPU if there is one, which ctypes passes as a pointer."""

    def __init__(self, data: bytes) -> None:
        self.host = ctypes.create_string_buffer(data, len(data))
        self._as_parameter_ = ctypes.cast(self.host, c_void_p)
        if devices:
            self._as_parameter_ = c_void_p()
            ok(cuda.cuMemAlloc_v2(byref(self._as_parameter_), c_size_t(len(data))))
            ok(cuda.cuMemcpyHtoD_v2(self, self.host, c_size_t(len(data))))

    def read(self) -> bytes:
        if devices:
            ok(cuda.cuStreamSynchronize(None))
            ok(cuda.cuMemcpyDtoH_v2(self.host, self, c_size_t(len(self.host))))
        return self.host.raw


def pack(code: str, values: Sequence[float]) -> bytes:
    return struct.pack(f"{len(values)}{code}", *values)


def sizes(values: Sequence[int]) -> ctypes.Array[c_uint64]:
    return (c_uint64 * len(values))(*values)


class Rank:
    def __init__(self, identity: UniqueId, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self.comm = rank, ranks, c_void_p()
        if devices:
            context = c_void_p()
            ok(cuda.cuInit(0))
            ok(cuda.cuDevicePrimaryCtxRetain(byref(context), rank % devices))
            ok(cuda.cuCtxSetCurrent(context))
        ok(nccl.ncclCommInitRank(byref(self.comm), ranks, identity, rank))

    def try_all_reduce(self, data: bytes, count: int, dtype: int, op: int) -> tuple[int, bytes]:
        """Gives the call's result or, since a GPU fails later, the communicator's."""
        buffer = Buffer(data)
        result = nccl.ncclAllReduce(buffer, buffer, c_size_t(count), dtype, op, self.comm, None)
        result = result or self.wait()
        return result, b"" if result else buffer.read()

    def wait(self) -> int:
        """Polls, since a failed call holds its stream."""
        state = ctypes.c_int()
        while devices and not state.value and cuda.cuStreamQuery(None) == NOT_READY:
            time.sleep(0.001)
            ok(nccl.ncclCommGetAsyncError(self.comm, byref(state)))
        return state.value

    def all_reduce(self, data: bytes, count: int, dtype: int, op: int = SUM) -> bytes:
        result, data = self.try_all_reduce(data, count, dtype, op)
        ok(result)
        return data


def on_processes(ranks: int, body: Callable[[Rank], None], share_id: bool = True) -> None:
    shared = unique_id()

    def main(rank: int) -> None:
        signal.alarm(SECONDS_BEFORE_A_HANG)
        me = Rank(shared if share_id else unique_id(), rank, ranks)
        body(me)
        ok(nccl.ncclCommDestroy(me.comm))

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=main, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
