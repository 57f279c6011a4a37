"""GPU arrays and streams, on the simulator's driver. One thread drives both ranks."""

import ctypes
import gc
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import unisono
from ranks import DEADLINE, communicators, heaps, launch
from test_failures import await_failure, blames, interrupted
from unisono.torch._engine import Engine
from unisono.torch._identity import Identity

pytestmark = pytest.mark.skipif("TEST_SIMULATED" not in os.environ, reason="it needs the simulator's driver")
Handle = ctypes.c_void_p


def cuda(name, *arguments):
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def made_by(name, *arguments):
    handle = Handle()
    cuda(name, ctypes.byref(handle), *arguments)
    return handle


def use(card):
    cuda("cuInit", 0)
    cuda("cuCtxSetCurrent", made_by("cuDevicePrimaryCtxRetain", card))


def tensor_in(capsule):
    pointer = ctypes.pythonapi.PyCapsule_GetPointer
    pointer.restype, pointer.argtypes = Handle, [ctypes.py_object, ctypes.c_char_p]
    return pointer(capsule, b"dltensor")


class Array:
    """float32 on a card, as a library with a current stream would lend it."""

    def __init__(self, card, values):
        use(card)
        self.card, self.values = card, np.array(values, "float32")
        self.size = ctypes.c_size_t(self.values.nbytes)
        self.address, self.stream = made_by("cuMemAlloc_v2", self.size), made_by("cuStreamCreate", 1)
        self.__cuda_array_interface__ = {"stream": self.stream.value}
        self.copy(self.address, Handle(self.values.ctypes.data))

    def copy(self, to, source):
        use(self.card)
        cuda("cuMemcpyAsync", to, source, self.size, self.stream)
        cuda("cuStreamSynchronize", self.stream)

    def read(self):
        """It waits for its own stream alone."""
        self.copy(Handle(self.values.ctypes.data), self.address)
        return self.values.tolist()

    def __dlpack_device__(self):
        return 2, self.card

    def __dlpack__(self, *, stream):
        """NumPy's capsule, which holds `values`, is pointed at the card."""
        assert stream == self.stream.value
        tensor = tensor_in(capsule := self.values.__dlpack__())
        Handle.from_address(tensor).value = self.address.value
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.__dlpack_device__()
        return capsule


def join_both():
    identity = unisono.unique_id()
    with ThreadPoolExecutor(2) as pool:
        return list(
            pool.map(lambda rank: unisono.Communicator.join(identity, rank, 2, f"cuda:{rank}"), [0, 1])
        )


def with_both(test):
    return lambda: launch(1, lambda *_: test(*join_both()))


@with_both
def test_a_call_is_queued_on_its_arrays_stream_and_keeps_them(first, second):
    dropped, outputs = Array(0, [1, 2]), [Array(0, [0, 0]), Array(1, [10, 20])]
    alive = weakref.ref(dropped.values)
    first.all_reduce(dropped, outputs[0])
    del dropped
    first.all_reduce(outputs[0], scale=2)
    gc.collect()
    assert alive() is not None
    second.all_reduce(outputs[1])
    second.all_reduce(outputs[1], scale=1)
    assert [output.read() for output in outputs] == [[33, 66]] * 2
    first.synchronize()
    assert alive() is None


@with_both
def test_an_array_on_the_wrong_device(first, second):
    with pytest.raises(ValueError, match="the output is on cuda:1 but must be on cuda:0"):
        first.all_reduce(Array(0, [1]), Array(1, [1]))
    with pytest.raises(ValueError, match="the input is on cpu but must be on cuda:1"):
        second.all_reduce(np.ones(1))
    with pytest.raises(ValueError, match="the input is on cuda:0 but must be on cpu"):
        unisono.Communicator.from_env().all_reduce(Array(0, [1]))


@with_both
def test_closing_reports_a_failure_that_nothing_else_has(first, second):
    first.all_reduce(Array(0, [1]))
    second.abort()
    with blames(unisono.RemoteError, 1):
        first.close()
    second.close()


@with_both
def test_ctrl_c_ends_a_wait_for_queued_calls(first, second):
    array = Array(0, [1])
    first.all_reduce(array)
    with interrupted():
        first.synchronize()
    array.read()
    with blames(unisono.RemoteError, 0):
        await_failure(second)


def stream_of(array):
    """What the back end uses of PyTorch's streams and events."""

    def record_event():
        use(array.card)
        event = made_by("cuEventCreate", 2)
        cuda("cuEventRecord", event, array.stream)
        return mock.Mock(query=lambda: ctypes.CDLL("libcuda.so.1").cuEventQuery(event) == 0)

    return mock.Mock(record_event=record_event)


def after_a_device_error(engine, work):
    with mock.patch.object(torch.cuda, "current_stream", side_effect=torch.AcceleratorError("unspecified")):
        work.wait()


def uncaught(engine, work):
    sys.excepthook(torch.AcceleratorError, torch.AcceleratorError("unspecified"), None)


def reraise(kind, error, trace):
    raise error


ASKS = {
    "device error": after_a_device_error,
    "uncaught device error": uncaught,
    "wait": lambda _, work: work.wait(timedelta(seconds=DEADLINE)),
    "poll": lambda _, work: work.is_completed(),
    "barrier": lambda engine, _: engine.synchronize(),
    "destroy": lambda engine, _: engine.close(None),
}


@pytest.mark.parametrize("ask", ASKS)
def test_the_back_end_holds_a_stream_until_it_raises_the_failure(ask):
    def body(rank, ranks, directory):
        sys.excepthook = reraise
        store = torch.distributed.FileStore(f"{directory}/store", ranks)
        engine = Engine.join(store, rank, Identity("unisono", "", tuple(range(ranks)), None))
        array, tensor = Array(rank, [1]), mock.Mock(is_cpu=False, is_meta=False, device=f"cuda:{rank}")
        stream = stream_of(array)
        streams = {name: lambda _: stream for name in ("Stream", "current_stream")}
        with mock.patch.multiple(torch.cuda, stream=nullcontext, is_current_stream_capturing=bool, **streams):
            engine.run([tensor], None, lambda on, _: on.all_reduce(array)).wait(timedelta(seconds=DEADLINE))
            if rank == 1:
                engine.transfer(False, torch.ones(1), 0, 0).wait()
                return engine.abort()
            work = engine.run([tensor], None, lambda on, _: on.all_reduce(array))
            # Threads of the back end's meet the failure first.
            future = engine.transfer(False, torch.ones(1), 1, 0).get_future()
            engine.transfer(True, torch.ones(1), 1, 0)
            with pytest.raises(RuntimeError, match="rank 1"):
                future.wait()
            time.sleep(0.5)
            assert not stream.record_event().query()
            with blames(unisono.RemoteError, 1):
                ASKS[ask](engine, work)
            assert np.isnan(array.read())

    launch(2, body)


def test_leaving_the_interpreter_with_a_call_queued():
    program = "from test_simulated import *; both = join_both(); both[1].all_reduce(Array(1, [1]))"
    options = {"cwd": os.path.dirname(__file__), "capture_output": True, "text": True, "timeout": DEADLINE}
    report = subprocess.run([sys.executable, "-c", program], check=True, **options).stderr
    assert "rank 1 needed it" in report


@communicators(2, device="cuda")
def test_uneven_parts_objects_and_tags_on_a_gpus_communicator(on):
    whole = on.all_gather(Array(on.rank, [on.rank] * (on.rank + 1)), Array(on.rank, [9] * 3), counts=[1, 2])
    assert whole.read() == [0, 1, 1]
    assert on.objects.all_gather(str(on.rank)) == ["0", "1"]
    on.send(b"ab", 1 - on.rank, tag=3)
    assert on.receive(bytearray(2), tag=3) == b"ab"
    on.barrier()
    if on.rank == 1:
        return on.close()
    with blames(unisono.RemoteError, 1):
        on.objects.all_gather(None)


@heaps(2, device="cuda")
def test_a_heaps_barrier_waits_for_the_current_stream(heap):
    inbox, seen, own = heap.zeros(1, "float32"), np.zeros(1, "float32"), Array(heap.rank, [7])
    gate = made_by("cuMemHostAlloc", ctypes.c_size_t(4), 2)
    ctypes.c_int.from_address(gate.value).value = 0
    capsule = inbox.__dlpack__()
    address = Handle.from_address(tensor_in(capsule))
    cuda("cuStreamWaitValue32_v2", own.stream, gate, 1, 0)
    cuda("cuMemcpyAsync", address, own.address, own.size, own.stream)
    threading.Timer(0.3, setattr, [ctypes.c_int.from_address(gate.value), "value", 1]).start()
    cupy = mock.MagicMock(**{"cuda.get_current_stream.return_value.ptr": own.stream.value})
    with mock.patch.dict(sys.modules, cupy=cupy):
        heap.barrier()
    heap.get(seen, inbox, 1 - heap.rank)
    assert seen == 7
    heap.barrier()


@heaps(2, device="cuda")
def test_the_heap_and_the_verifier(heap):
    assert heap.device == f"cuda:{heap.rank}"
    inbox, arrived, pattern = heap.zeros(100, "float32"), heap.zeros(1, "int64"), unisono.Pattern(2)
    sent, seen = Array(heap.rank, np.zeros(100)), np.zeros(100, "float32")
    pattern.fill(sent, heap.rank)
    heap.put(inbox, sent, 1 - heap.rank, signal=arrived)
    heap.wait_until(arrived, "==", 1)
    heap.get(seen, inbox, heap.rank)
    assert pattern.count_wrong(inbox, 1 - heap.rank) == pattern.count_wrong(seen, 1 - heap.rank) == 0
    assert pattern.count_wrong(inbox, heap.rank) > 0
    heap.barrier()


@heaps(2, device="cuda")
def test_either_vendors_arrays(heap):
    values, pattern = heap.zeros(100, "bfloat16"), unisono.Pattern(2)
    assert values.__dlpack_device__() == ({"cuda": 2, "hip": 10}[os.environ["TEST_SIMULATED"]], heap.rank)
    pattern.fill(values, heap.rank)
    with unisono.Communicator.from_env(heap.device) as on:
        on.all_reduce(values)
        assert pattern.count_wrong(values) == 0
    heap.barrier()
