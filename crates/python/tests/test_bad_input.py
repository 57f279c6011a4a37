"""A bad argument raises an exception that names it, and changes nothing."""

import ctypes

import numpy as np
import pytest
import torch
import unisono
from ranks import communicators
from test_collectives import OnlyDLPack


class Elsewhere(OnlyDLPack):
    def __init__(self, inner):
        super().__init__(inner)
        self.__dlpack_device__ = lambda: (8, 0)


@communicators(2)
def test_arguments_of_calls(on):
    good, memory, frozen = np.ones(4, "float32"), np.ones(8, "float32"), np.ones(4, "float32")
    frozen.flags.writeable = False
    tensor, conjugate = torch.from_numpy(memory), torch.ones(4, dtype=torch.complex64).conj()
    for kind, message, call in [
        (ValueError, "the input is not contiguous", lambda: on.all_reduce(memory[::2], good)),
        (ValueError, "the output is not contiguous", lambda: on.all_reduce(good, tensor[::2])),
        (ValueError, "the input is not contiguous", lambda: on.all_reduce(memory.reshape(2, 4).T)),
        (ValueError, "the array is not contiguous", lambda: on.broadcast(OnlyDLPack(good[::-1]), root=0)),
        (ValueError, "the output is read-only", lambda: on.all_reduce(good, frozen)),
        (ValueError, "the output is read-only", lambda: on.receive(OnlyDLPack(frozen), 0)),
        (ValueError, "the input is read-only", lambda: on.all_reduce(b"abcd")),
        (TypeError, "the input has an unsupported dtype: object", lambda: on.all_reduce(good.astype(object))),
        (TypeError, "the input has an unsupported dtype: >f4", lambda: on.all_reduce(good.astype(">f4"))),
        (TypeError, "the input has an unsupported dtype", lambda: on.all_reduce(good.astype(np.longdouble))),
        (TypeError, "the input has an unsupported dtype: object", lambda: on.send(good.astype(object), 0)),
        (TypeError, "the input has an unsupported dtype", lambda: on.send(np.zeros(1, "f,O"), 0)),
        (TypeError, "the input has an unsupported dtype", lambda: on.send((ctypes.py_object * 1)(1), 0)),
        (
            TypeError,
            "the output holds >f4 but must hold >i4",
            lambda: on.all_to_all(good.view(">i4"), good.view(">f4")),
        ),
        (TypeError, "not float; a communicator's `objects`", lambda: on.all_reduce(1.5)),
        (ValueError, "the array is read-only", lambda: on.broadcast(frozen, root=1 - on.rank)),
        (TypeError, "the input cannot be borrowed", lambda: on.all_reduce(np.zeros(2, "datetime64[s]"))),
        (TypeError, "the input cannot be borrowed", lambda: on.all_reduce(tensor.to_sparse())),
        (ValueError, "the input is not contiguous", lambda: on.all_reduce(conjugate[::2])),
        (TypeError, "the input must be an array.*not list", lambda: on.all_reduce([1.0])),
        (
            TypeError,
            "the output holds float32 but must hold int32",
            lambda: on.all_reduce(good.view("i"), good),
        ),
        (TypeError, "the input holds float32, which the operator xor", lambda: on.all_reduce(good, op="xor")),
        (TypeError, "the input holds complex64", lambda: on.all_reduce(good.view("complex64"), op="max")),
        (ValueError, "the output is too long: it has 8 .* needs 4", lambda: on.all_reduce(good, memory)),
        (ValueError, "the output is too short: it has 4 .* needs 8", lambda: on.all_gather(frozen, good)),
        (ValueError, "the input's 3 elements do not divide", lambda: on.reduce_scatter(good[:3], memory[:1])),
        (ValueError, "the output is too short", lambda: on.gather(good, good[:0], root=on.rank)),
        (ValueError, "the input's 3 elements do not divide", lambda: on.reduce_scatter(good[:3])),
        (ValueError, "the input's 3 elements do not divide", lambda: on.scatter(good[:3], root=on.rank)),
        (TypeError, "the input is needed on the root", lambda: on.scatter(None, root=on.rank)),
        (TypeError, "like a OnlyDLPack cannot be allocated", lambda: on.all_gather(OnlyDLPack(good))),
        (ValueError, "has 3 counts for 2 ranks", lambda: on.all_gather(good, counts=[4, 4, 4])),
        (ValueError, "has 1 counts for 2 ranks", lambda: on.scatter(None, root=1 - on.rank, counts=[4])),
        (ValueError, "the input is too long", lambda: on.gather(good, root=0, counts=[3, 3])),
        (ValueError, "the input is too short", lambda: on.scatter(good, root=on.rank, counts=[3, 3])),
        (ValueError, "overlaps the input", lambda: on.all_gather(memory[1:5], memory, counts=[4, 4])),
        (ValueError, "give a peer, or a tag", lambda: on.receive(good)),
        (ValueError, "a group's transfers have no tags", lambda: on.group().send(good, 0, tag=1)),
        (ValueError, "the output is needed in a group", lambda: on.group().scatter(good, root=0)),
        (ValueError, "peer 2 is out of range", lambda: on.isend(good, 2, tag=0)),
        (ValueError, "peer 2 is out of range", lambda: on.objects.receive(2)),
        (ValueError, "root -1 is out of range", lambda: on.objects.broadcast(1, root=-1)),
        (ValueError, "there are 3 values for 2 ranks", lambda: on.objects.all_to_all("abc")),
        (ValueError, 'unknown operator "median"', lambda: on.objects.all_reduce(1, op="median")),
        (ValueError, "the input is too long", lambda: on.all_to_all_v(good, [1, 2], memory, [4, 4])),
        (ValueError, "a count is -1", lambda: on.all_to_all_v(good, [5, -1], memory, [4, 4])),
        (ValueError, "the output overlaps", lambda: on.all_to_all_v(good, [2, 2], good, [2, 2])),
        (ValueError, "overlap without being in place", lambda: on.all_reduce(memory[:4], memory[1:5])),
        (ValueError, "the input .* is not aligned", lambda: on.all_reduce(memory.view("B")[1:5].view("f"))),
        (ValueError, "the input is on an unsupported device", lambda: on.all_reduce(Elsewhere(good))),
        (ValueError, "root 2 is out of range", lambda: on.reduce(good, root=2)),
        (ValueError, "the root is -1", lambda: on.broadcast(good, root=-1)),
        (ValueError, "peer 2 is out of range", lambda: on.send(good, 2)),
        (ValueError, 'unknown operator "median"', lambda: on.all_reduce(good, op="median")),
        (ValueError, "the scale goes with a sum", lambda: on.all_reduce(good, op="max", scale=2)),
        (ValueError, "the scale is too long", lambda: on.all_reduce(good, scale=frozen)),
        (TypeError, "the scale needs floats", lambda: on.all_reduce(good.view("i"), scale=2)),
        (ValueError, "the color", lambda: on.split(-1)),
        (ValueError, "the array is read-only", lambda: unisono.Pattern(2).fill(frozen, 0)),
        (ValueError, "has no rank 2", lambda: unisono.Pattern(2).fill(good, 2)),
        (TypeError, "no pattern with xor", lambda: unisono.Pattern(2, "xor").fill(good, 0)),
    ]:
        with pytest.raises(kind, match=message):
            call()
        assert (good == 1).all() and (memory == 1).all()
    on.all_reduce(good)
    assert (good == 2).all()


def test_arguments_of_joins():
    identity, join = unisono.unique_id(), unisono.Communicator.join
    for message, call in [
        ("the id has 3 bytes", lambda: join(b"abc", 0, 1)),
        ("the unique id is all zeros", lambda: join(bytes(128), 0, 1)),
        ("the rank is -1", lambda: join(identity, -1, 1)),
        ("rank 2", lambda: join(identity, 2, 2)),
        ('unknown device "tpu"', lambda: join(identity, 0, 1, "tpu")),
        ("the timeout is -1", lambda: join(identity, 0, 1, timeout=-1)),
        ("cannot have 0 ranks", lambda: unisono.Pattern(0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with join(unisono.unique_id(), 0, 1, " CPU ", timeout=float("inf")) as on:
        assert on.device == "cpu"
    with pytest.raises(unisono.UsageError, match="closed"):
        on.barrier()
