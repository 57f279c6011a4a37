"""A communicator's calls on host arrays, and the verifier."""

import array
import ctypes
import gc
import threading
import weakref

import numpy as np
import pytest
import torch
import unisono
from numpy.testing import assert_array_equal
from ranks import communicators


def inputs(ranks, count, dtype="float32"):
    return np.random.default_rng(count).integers(1, 5, (ranks, count)).astype(dtype)


@communicators(1, 3)
def test_every_collective(on):
    rank, ranks, root = on.rank, on.ranks, on.ranks - 1
    for count in (0, 5, 70_001):
        everyones = inputs(ranks, ranks * count)
        parts, total = everyones.reshape(ranks, ranks, count), everyones.sum(0)
        own, whole, part = everyones[rank], np.zeros_like(total), np.zeros(count, "float32")
        own.flags.writeable = False

        on.all_reduce(own, whole)
        assert_array_equal(whole, total)
        on.all_reduce(whole, op="max")
        assert_array_equal(whole, total)
        on.reduce_scatter(own, part)
        assert_array_equal(part, parts.sum(0)[rank])
        on.all_gather(parts[rank, 0], whole)
        assert_array_equal(whole, parts[:, 0].ravel())
        on.all_to_all(own, whole)
        assert_array_equal(whole, parts[:, rank].ravel())
        on.all_to_all(whole)
        assert_array_equal(whole, own)
        on.reduce(whole, root=root)
        assert_array_equal(whole, total if rank == root else own)
        on.broadcast(whole, root=root)
        assert_array_equal(whole, total)
        on.scatter(own if rank == root else None, part, root=root)
        assert_array_equal(part, parts[root, rank])
        on.gather(part, whole if rank == root else None, root=root)
        assert_array_equal(whole, own if rank == root else total)
        on.barrier()

    received = np.zeros(ranks * (rank + 1), "complex64")
    sent = np.repeat(np.arange(ranks) * 1j + rank, np.arange(ranks) + 1).astype("complex64")
    on.all_to_all_v(sent, range(1, ranks + 1), received, [rank + 1] * ranks)
    assert_array_equal(received, np.repeat(np.arange(ranks) + rank * 1j, rank + 1))


@communicators(3)
def test_types_and_operators(on):
    operators = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "MAX ": np.maximum}
    bitwise = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    for dtype in [*"bBhHiIlLqQefd?", "complex64", "complex128"]:
        everyones = inputs(3, 100, dtype) if dtype != "?" else inputs(3, 100) > 2
        kind = everyones.dtype.kind
        for op, function in {"f": operators, "c": {"sum": np.add}}.get(kind, operators | bitwise).items():
            result = everyones[on.rank].copy()
            on.all_reduce(result, op=op)
            assert_array_equal(result, function.reduce(everyones, dtype=dtype), f"{dtype} {op}")

    narrow = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")]
    for dtype in (*narrow, torch.bfloat16, torch.float16, torch.float64):
        for scale in (on.rank, torch.tensor([on.rank]).to(dtype)):
            result = torch.full([9], 0.5).to(dtype)
            on.all_reduce(result, scale=scale)
            assert result.float().tolist() == [1.5] * 9


@communicators(3)
def test_sums_keep_the_canonical_order(on):
    everyones = np.random.default_rng(0).normal(size=(3, 100_000)).astype("float32")
    result = everyones[on.rank].copy()
    on.all_reduce(result, op="avg")
    assert_array_equal(result, ((everyones[0] + everyones[1]) + everyones[2]) / np.float32(3))


class OnlyDLPack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack__ = lambda stream=None: inner.__dlpack__()


@communicators(2)
def test_arrays_of_any_library_are_used_in_place(on):
    for wrap in (
        lambda values: values.reshape(2, 1, 2),
        memoryview,
        torch.from_numpy,
        lambda values: torch.from_numpy(values).view(torch.complex64),
        OnlyDLPack,
        OldDLPack,
        (ctypes.c_float * 4).from_buffer,
    ):
        values = np.arange(6, dtype="float32")
        on.all_reduce(wrap(values[1:5]))
        assert values.tolist() == [0, 2, 4, 6, 8, 5]

    text, numbers, scalar = bytearray(4), array.array("q", [on.rank]), np.array(2.5)
    on.all_gather([b"ab", b"cd"][on.rank], text)
    on.all_reduce(numbers, op="max")
    on.all_reduce(scalar)
    assert (text, numbers[0], scalar) == (b"abcd", 1, 5)


@communicators(3)
def test_a_group_keeps_its_arrays_and_runs_transfers_together(on):
    received, total = np.zeros(1_000_000), np.ones(3)
    with on.group() as group:
        sent = np.full(1_000_000, float(on.rank))
        alive = weakref.ref(sent)
        group.send(sent, (on.rank + 1) % 3)
        del sent
        gc.collect()
        group.receive(received, (on.rank - 1) % 3)
        group.all_reduce(total)
        assert alive() is not None and total[0] == 1
    assert alive() is None and total[0] == 3 and (received == (on.rank - 1) % 3).all()

    with pytest.raises(KeyError), on.group() as group:
        group.all_reduce(total)
        raise KeyError
    with pytest.raises(unisono.UsageError, match="`with` block"):
        group.all_reduce(total)
    assert total[0] == 3


@communicators(3)
def test_a_split(on):
    pair = on.split(None if on.rank == 1 else 7, key=-on.rank)
    assert (pair is None) == (on.rank == 1)
    if pair:
        order = np.zeros(2, int)
        pair.all_gather(np.array([on.rank]), order)
        assert order.tolist() == [2, 0]
        pair.close()


def test_threads_as_ranks_need_the_gil_released():
    identity, results = unisono.unique_id(), np.arange(3.0)

    def rank(number):
        with unisono.Communicator.join(identity, number, 3, torch.device("cpu"), timeout=200) as on:
            on.all_reduce(results[number : number + 1])

    threads = [threading.Thread(target=rank, args=[number]) for number in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert results.tolist() == [3, 3, 3]


@communicators(3)
def test_the_verifier_counts_wrong_elements(on):
    for op, values in [("sum", torch.empty(999, dtype=torch.bfloat16)), ("xor", np.empty(999, "int32"))]:
        pattern = unisono.Pattern(3, op, seed=5)
        pattern.fill(values, on.rank)
        assert pattern.count_wrong(values, on.rank) == 0 < pattern.count_wrong(values)
        on.all_reduce(values, op=op)
        assert pattern.count_wrong(values) == pattern.count_wrong(values[10:], start=10) == 0
        values[[3, 500]] = -12345
        assert pattern.count_wrong(values) == 2
