"""Runs one scenario: scenarios.py NAME DEVICES."""

import ctypes
import os
import re
import socket
import struct
import sys
import tempfile
import time
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from binding import (
    FLOAT32,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    SUM,
    Buffer,
    Rank,
    UniqueId,
    last_error,
    nccl,
    ok,
    on_processes,
    pack,
    sizes,
    unique_id,
)


def encode(dtype: int, value: int) -> bytes:
    """A small whole number that every type holds exactly."""
    if dtype <= 8:
        return pack("bBiIqQefd"[dtype], [value])
    if dtype == 9:
        return pack("f", [value])[2:]
    half = int.from_bytes(pack("e", [value]), "little")
    e4m3 = half >> 15 << 7 | ((half & 0x7FFF) >> 7) - (8 << 3)
    return bytes([e4m3 if dtype == 10 else half >> 8])


def types_and_operators() -> None:
    def body(me: Rank) -> None:
        for dtype in range(12):
            mine = encode(dtype, (2, 6)[me.rank]) * 3
            for op, expected in enumerate([8, 12, 6, 2, 4]):
                assert me.all_reduce(mine, 3, dtype, op) == encode(dtype, expected) * 3, (dtype, op)
        # All ones is the least of two signed integers, and the greatest of two unsigned ones.
        for dtype in range(6):
            one = encode(dtype, 1)
            ones = b"\xff" * len(one)
            assert me.all_reduce((one, ones)[me.rank], 1, dtype, 2) == (one, ones)[dtype % 2]

    on_processes(2, body)


def rccl_spellings() -> None:
    def body(me: Rank) -> None:
        peers = range(me.ranks)
        source, output = Buffer(pack("i", [10 * me.rank + peer for peer in peers])), Buffer(bytes(12))
        ok(nccl.ncclAllToAll(source, output, c_size_t(1), INT32, me.comm, None))
        assert output.read() == pack("i", [10 * peer + me.rank for peer in peers])

        # Rank r sends its first r elements to everyone, and parts are received in reverse order.
        output = Buffer(bytes(12))
        sending = source, sizes([me.rank] * 3), sizes([0] * 3)
        receiving = output, sizes([0, 1, 2]), sizes([3, 2, 0])
        ok(nccl.ncclAllToAllv(*sending, *receiving, INT32, me.comm, None))
        assert output.read() == pack("i", [20, 21, 10])
        result = nccl.ncclAllToAllv(source, None, None, *receiving, INT32, me.comm, None)
        assert result == INVALID_ARGUMENT and "sendcounts" in last_error()
        assert me.all_reduce(pack("i", [1]), 1, INT32) == pack("i", [3])

    on_processes(3, body)


def disagreement_is_an_error() -> None:
    def body(me: Rank) -> None:
        result, _ = me.try_all_reduce(bytes(400), (71, 93)[me.rank], FLOAT32, SUM)
        message = last_error()
        assert result in (INVALID_USAGE, REMOTE_ERROR) and "71" in message and "93" in message, message

    on_processes(2, body)


def survivors_shrink() -> None:
    def body(me: Rank) -> None:
        # Rank 1 dies once both others have told it that they are ready.
        token = Buffer(bytes(4))
        if me.rank == 1:
            for peer in (0, 2):
                ok(nccl.ncclRecv(token, c_size_t(1), INT32, peer, me.comm, None))
            token.read()
            os._exit(0)
        nccl.ncclSend(token, c_size_t(1), INT32, 1, me.comm, None)
        result, _ = me.try_all_reduce(bytes(4), 1, INT32, SUM)
        assert result == REMOTE_ERROR and "rank 1" in last_error(), last_error()
        failed, me.comm = me.comm, c_void_p()
        ok(nccl.ncclCommShrink(failed, byref(c_int(1)), 1, byref(me.comm), None, 1))
        ok(nccl.ncclCommAbort(failed))
        assert me.all_reduce(pack("i", [me.rank + 1]), 1, INT32) == pack("i", [4])

    on_processes(3, body)


def survivors_of_two_deaths_shrink() -> None:
    def body(me: Rank) -> None:
        assert me.all_reduce(pack("i", [1]), 1, INT32) == pack("i", [4])
        if me.rank % 2:
            os._exit(0)
        failed, me.comm = me.comm, c_void_p()
        lost: list[int] = []
        while result := nccl.ncclCommShrink(failed, (c_int * 4)(*lost), len(lost), byref(me.comm), None, 1):
            listed = re.search("lost ranks: (.*)", last_error())
            assert result == REMOTE_ERROR and listed, last_error()
            lost = [int(rank) for rank in listed[1].split(",")]
        ok(nccl.ncclCommAbort(failed))
        assert lost == [1, 3] and me.all_reduce(pack("i", [me.rank + 1]), 1, INT32) == pack("i", [4])

    on_processes(4, body)


def the_last_one_out_is_not_ended() -> None:
    def body(me: Rank) -> None:
        assert me.all_reduce(pack("i", [1]), 1, INT32) == pack("i", [4])
        if me.rank == 3:
            ok(nccl.ncclCommAbort(me.comm))
        if me.rank >= 2:
            os._exit(0)
        # Several ticks of the watcher, in which no news may fail the communicator.
        time.sleep(0.6)
        token, state = Buffer(pack("i", [me.rank])), c_int()
        ok((nccl.ncclRecv, nccl.ncclSend)[me.rank](token, c_size_t(1), INT32, 1 - me.rank, me.comm, None))
        assert token.read() == pack("i", [1])
        ok(nccl.ncclCommGetAsyncError(me.comm, byref(state)))
        ok(state.value)

    on_processes(4, body)


def hints_change_nothing() -> None:
    def body(me: Rank) -> None:
        # Only the canonical order loses rank 1's share: (1e8 + 1) - 1e8.
        assert me.all_reduce(pack("f", [(1e8, 1, -1e8)[me.rank]] * 3000), 3000, FLOAT32) == bytes(12000)

    os.environ.update(NCCL_MIN_CTAS="64", NCCL_MAX_NCHANNELS=" 2 ", NCCL_MAX_CTAS="many", NCCL_IB_DISABLE="1")
    for algorithms, protocols in [("ring,tree;allreduce:Ring", "^LL"), ("^ring;;:,", "none;allreduce:")]:
        os.environ.update(NCCL_ALGO=algorithms, NCCL_PROTO=protocols)
        on_processes(3, body)


def comm_id_needs_no_exchange() -> None:
    def body(me: Rank) -> None:
        assert me.all_reduce(pack("i", [1]), 1, INT32) == pack("i", [2])

    # The address is only a name. Holding the port keeps other runs of this test from choosing it.
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        os.environ["NCCL_COMM_ID"] = f" 127.0.0.1:{holder.getsockname()[1]}\n"
        on_processes(2, body, share_id=False)
    os.environ["NCCL_COMM_ID"] = "no-port"
    assert nccl.ncclGetUniqueId(byref(UniqueId())) == INVALID_ARGUMENT and "NCCL_COMM_ID" in last_error()


def debug_output() -> None:
    with tempfile.TemporaryDirectory() as directory:
        logs = {}
        for level in ["Version", " warn ", "INFO"]:
            os.environ.update(NCCL_DEBUG=level, NCCL_DEBUG_FILE=f"{directory}/%h.%p.{level.strip()}")
            nccl.ncclResetDebugInit()
            ok(nccl.ncclCommDestroy(Rank(unique_id(), 0, 1).comm))
            assert nccl.ncclGroupEnd() == INVALID_USAGE
            assert nccl.ncclGetVersion(None) == INVALID_ARGUMENT
            logs[level] = Path(directory, f"{os.uname().nodename}.{os.getpid()}.{level.strip()}").read_text()
    assert "NCCL version 2.31.2" in logs["Version"] and "unisono" in logs["Version"]
    assert ["no open group" in log for log in logs.values()] == [False, True, True], logs
    assert ["rank 0" in log for log in logs.values()] == [False, False, True], logs


def block_limits() -> None:
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_FILE=log.name, NCCL_MIN_NCHANNELS="64")
        for ctas, channels, own, expected in [("3", "5", "", 3), ("0", " 2", "", 2), ("0", "1", "3", 3)]:
            os.environ.update(NCCL_MAX_CTAS=ctas, NCCL_MAX_NCHANNELS=channels, UNISONO_MAX_BLOCKS=own)
            ok(nccl.ncclCommDestroy(Rank(unique_id(), 0, 1).comm))
            text = log.read()
            assert f"up to {expected} blocks" in text, text


def versioned(size: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack("NII", size, 0xCAFEBEEF, 23207), size)


def newer_calls() -> None:
    me = Rank(unique_id(), 0, 1)
    source, output = Buffer(pack("i", [5])), Buffer(bytes(4))
    arguments = source, output, c_size_t(1), INT32, SUM, me.comm, None
    assert nccl.ncclAllReduceConfig(*arguments, bytes(72)) == INVALID_ARGUMENT and output.read() == bytes(4)
    ok(nccl.ncclAllReduceConfig(*arguments, versioned(72)))
    assert output.read() == source.read()

    properties = versioned(64)
    properties[16:] = b"\xff" * 48
    ok(nccl.ncclCommQueryProperties(me.comm, properties))
    assert properties.raw[16:] == pack("i", [0, 1, -1, -1, 0, 0, 1, 1]) + bytes(16)

    os.environ["NCCL_MAX_CTAS"] = "300"
    parameter, number, text, length = c_void_p(), c_int(), c_char_p(), c_int()
    ok(nccl.ncclParamBind(byref(parameter), b"NCCL_MAX_CTAS"))
    ok(nccl.ncclParamGetI32(parameter, byref(number)))
    ok(nccl.ncclParamGetParameter(b"NCCL_MAX_CTAS", byref(text), byref(length)))
    assert (number.value, text.value, length.value) == (300, b"300", 3)
    assert nccl.ncclParamGetU8(parameter, byref(number)) == INVALID_ARGUMENT
    assert nccl.ncclParamBind(byref(parameter), b"NCCL_NONE") == INVALID_ARGUMENT


def unserved_calls() -> None:
    assert nccl.ncclGetPeerDeviceLeInfo() == INVALID_USAGE and "device interface" in last_error()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
