"""The forms that users of mpi4py expect of collectives: allocated outputs, uneven parts, any array, and objects."""

import array
import ctypes
import mmap
import operator
import os
import threading

import numpy as np
import pytest
import torch
import unisono
from numpy.testing import assert_array_equal
from ranks import communicators, with_ranks
from test_failures import blames


def join_on(rank, ranks, directory, machines):
    os.environ["UNISONO_HOST_ID"] = machines[rank]
    return unisono.Communicator.from_env()


on_machines = with_ranks(join_on)


def same(actual, expected):
    assert type(actual) is type(expected)
    assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


@communicators(1, 3)
def test_outputs_are_allocated_like_their_inputs(on):
    assert on.size == on.ranks
    rank, ranks, root = on.rank, on.ranks, on.ranks - 1
    for kind in (np.asarray, torch.from_numpy):
        whole = kind(np.arange(ranks * 8, dtype="int16").reshape(ranks * 2, 4))
        part = whole[2 * rank : 2 * rank + 2]
        same(on.all_gather(part), whole)
        same(on.reduce_scatter(whole), part * ranks)
        same(on.scatter(whole if rank == root else None, root=root), part)
        with on.group() as group:
            gathered = group.gather(part, root=root)
        same(gathered, whole) if rank == root else same(gathered, None)
        same(
            on.reduce_scatter(whole.reshape(2, -1)[:1], op="max").reshape(-1),
            whole.reshape(-1)[4 * rank :][:4],
        )
        assert on.all_reduce(whole) is on.broadcast(whole, root=0) is on.all_to_all(whole) is whole
        assert on.reduce(whole, root=root) is (whole if rank == root else None)
    same(on.all_gather(np.float32(rank)), np.arange(ranks, dtype="float32"))
    assert on.all_gather(bytes([rank])) == bytearray(range(ranks))
    assert on.all_gather(array.array("d", [rank])) == array.array("d", range(ranks))


@on_machines(3, machines="aab")
def test_parts_of_different_lengths(on):
    for rows in ([2, 0, 5], [1, 40_000, 3]):
        whole, counts = np.arange(sum(rows) * 2.0).reshape(-1, 2), np.multiply(rows, 2)
        cut = lambda values, rows=rows: np.split(values, np.cumsum(rows))[on.rank]
        same(on.all_gather(cut(whole), counts=counts), whole)
        for root in range(3):
            own = whole if on.rank == root else None
            same(on.gather(cut(whole), root=root, counts=counts), own)
            same(on.scatter(own, root=root, counts=counts), cut(whole))
            place = whole.copy()
            on.scatter(place, cut(place), root=root, counts=counts)
            same(place, whole)
        place = np.zeros_like(whole)
        cut(place)[:] = cut(whole)
        same(on.all_gather(cut(place), place, counts=counts), whole)
    sent = np.repeat(np.arange(3), [1, 2, 3])
    same(on.all_to_all_v(sent, [1, 2, 3], None, [on.rank + 1] * 3), np.full(3 * on.rank + 3, on.rank))


@communicators(2)
def test_ranks_that_disagree_on_counts(on):
    with pytest.raises(unisono.Error, match="disagree"):
        on.all_gather(np.ones(2), counts=[2, 2 + (on.rank == 0)])
        on.barrier()


@communicators(2)
def test_calls_that_only_move_take_any_contiguous_array(on):
    for dtype in ([("Origin", "f4", 3), ("id", "S3")], ">f4", "U5", "datetime64[s]", np.longdouble):
        whole = np.arange(6).astype(dtype)
        part = whole[3 * on.rank :][:3]
        same(on.all_gather(part), whole)
        same(on.scatter(whole, root=0, counts=[3, 3]), part)
        same(on.broadcast(whole if on.rank else np.zeros_like(whole), root=1), whole)
        on.send(whole, 1 - on.rank, tag=0)
        same(on.receive(np.zeros_like(whole), tag=0), whole)

    whole = np.asfortranarray(np.arange(24.0).reshape(2, 3, 4))
    part = whole[..., 2 * on.rank :][..., :2]
    same(on.all_gather(part), whole)
    same(on.scatter(whole, root=0), part)
    same(on.broadcast(whole if on.rank else np.zeros_like(whole), root=1), whole)

    class Point(ctypes.Structure):
        _fields_ = [("x", ctypes.c_int), ("Off", ctypes.c_double)]

    assert on.broadcast(Point(on.rank, on.rank / 2), root=1).Off == 0.5


@on_machines(3, machines="aab")
def test_a_root_broadcasts_from_pages_that_cannot_be_written(on):
    for size in (8, 3 << 20):
        pages = mmap.mmap(-1, size, prot=mmap.PROT_READ)
        values = np.frombuffer(pages, "uint8") if on.rank == 1 else np.ones(size, "uint8")
        assert not on.broadcast(values, root=1).any()


@on_machines(1, 3, machines="aab")
def test_objects(on):
    objects, rank, ranks, root = on.objects, on.rank, on.ranks, on.ranks - 1
    values = [{"rank": rank, "text": "x" * 100_000 * rank} for rank in range(ranks)]
    assert objects.broadcast(values if rank == root else threading.Lock(), root=root) == values
    assert objects.all_gather(values[rank]) == values
    assert objects.gather(values[rank], root=root) == (values if rank == root else None)
    assert objects.scatter(values if rank == root else None, root=root) == values[rank]
    assert objects.all_to_all((rank, peer) for peer in range(ranks)) == [
        (peer, rank) for peer in range(ranks)
    ]
    assert objects.all_reduce(2**70 if rank else 1) == 2**70 * (ranks - 1) + 1
    assert objects.all_reduce(rank, op=" AVG") == root / 2
    assert objects.all_reduce((-rank, rank), op="min") == (-root, root)
    assert objects.reduce([rank], root=0, op=operator.add) == (None if rank else list(range(ranks)))


@communicators(5)
def test_a_number_sums_to_the_bits_of_an_array(on):
    for number in np.random.default_rng(on.rank).normal(size=20) * 10.0 ** np.arange(20):
        assert on.objects.all_reduce(float(number)) == on.all_reduce(np.array([number]))[0]


@communicators(3)
def test_an_object_that_cannot_be_pickled(on):
    objects, value = on.objects, [threading.Lock()] if on.rank == 1 else 0
    for call in [
        lambda: objects.broadcast(value, root=1),
        lambda: objects.gather(value, root=0),
        lambda: objects.all_gather(value),
        lambda: objects.scatter([0, 0, value], root=1),
        lambda: objects.all_to_all([value, 0, 0]),
        lambda: objects.all_reduce(value),
        lambda: objects.receive() if on.rank != 1 else objects.send(value, 0),
        lambda: objects.receive() if on.rank != 1 else objects.send(value, 2),
    ][: None if on.rank == 1 else -1]:
        told = blames(unisono.RemoteError, 1, "rank 1 could not pickle its list: TypeError.*lock")
        with pytest.raises(TypeError, match="lock") if on.rank == 1 else told:
            call()
    with blames(unisono.UsageError, 2, "rank 0 has all_reduce with sum, and rank 2 has all_reduce with max"):
        objects.all_reduce(1, op="max" if on.rank == 2 else "sum")
    assert objects.all_reduce(1) == 3
