"""One-sided calls on a heap in host memory."""

import gc

import numpy as np
import pytest
import torch
import unisono
from ranks import heaps


@heaps(1, 3)
def test_puts_gets_and_signals(heap):
    table, arrived = np.from_dlpack(heap.zeros((heap.ranks, 4), np.float32)), heap.zeros(1, "uint64")
    for peer in range(heap.ranks):
        heap.put(table[heap.rank], torch.full([4], heap.rank + 1.0), peer, signal=arrived)
    assert heap.wait_until(arrived, ">=", heap.ranks) == heap.ranks
    assert table.tolist() == [[rank + 1] * 4 for rank in range(heap.ranks)]

    own, theirs = torch.from_dlpack(heap.zeros([2], torch.bfloat16)), torch.zeros(2, dtype=torch.bfloat16)
    own += heap.rank
    heap.barrier()
    heap.get(theirs, own, heap.ranks - 1)
    assert theirs.tolist() == [heap.ranks - 1] * 2
    heap.barrier()


@heaps(3)
def test_atomic_operations(heap):
    words, tickets = np.from_dlpack(heap.zeros(4, "int32")), np.from_dlpack(heap.zeros(300, int))
    for _ in range(100):
        ticket = -heap.atomic(words[:1], "add", -1, peer=0)
        heap.put(tickets[ticket : ticket + 1], np.ones(1, int), 0)
    has_won = heap.atomic(words[1:2], "compare_swap", heap.rank + 1, peer=0, expected=0) == 0
    heap.atomic(words[2:3], "or", 1 << heap.rank, peer=0)
    heap.barrier()
    assert has_won == (heap.atomic(words[1:2], "fetch", peer=0) == heap.rank + 1)
    assert heap.rank != 0 or (tickets.sum(), words[0], words[2]) == (300, -300, 7)
    heap.barrier()


@heaps(1)
def test_bad_arguments(heap):
    floats, words = np.from_dlpack(heap.zeros(4, float)), np.from_dlpack(heap.zeros(2, np.dtype("int32")))
    for kind, message, call in [
        (ValueError, "the target is not symmetric", lambda: heap.put(np.ones(4), floats, 0)),
        (ValueError, "the source has 5 elements but must have 4", lambda: heap.put(floats, np.ones(5), 0)),
        (TypeError, "the source holds int64", lambda: heap.put(floats, np.ones(4, int), 0)),
        (
            TypeError,
            "the signal must have 64 bits",
            lambda: heap.put(floats, np.ones(4), 0, signal=words[:1]),
        ),
        (ValueError, "PE 1 is out of range", lambda: heap.put(floats, np.ones(4), 1)),
        (ValueError, "the output is read-only", lambda: heap.get(bytes(32), floats, 0)),
        (ValueError, "the word has 2 elements", lambda: heap.atomic(words, "add", 1, peer=0)),
        (TypeError, "the word must be a 32- or 64-bit integer", lambda: heap.wait_until(floats[:1], "==", 0)),
        (
            ValueError,
            "the value 2147483648 does not fit",
            lambda: heap.atomic(words[:1], "add", 2**31, peer=0),
        ),
        (ValueError, 'the op "sub" is unknown', lambda: heap.atomic(words[:1], "sub", 1, peer=0)),
        (ValueError, "a length is -1", lambda: heap.zeros([2, -1], "int8")),
        (ValueError, "unknown element type", lambda: heap.zeros(1, object)),
        (unisono.Error, "no room", lambda: heap.zeros([2**40, 2**40], "int8")),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert not floats.any() and not words.any()


def test_a_view_outlives_its_heap():
    with unisono.Heap.join(unisono.unique_id(), 0, 1) as heap:
        view = torch.from_dlpack(heap.zeros(1000, "int64"))
    del heap
    gc.collect()
    assert view.add_(1).sum() == 1000
