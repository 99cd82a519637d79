"""CUDA tensors, on the model of the driver. torch's CPU build has none, so these export themselves by hand."""

import ctypes
import threading
import types

import numpy as np
import pytest
from programs import LONG, SOURCE

import towline

CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
CUDA, METAL = 2, 8  # As DLPack numbers devices.


@pytest.fixture(scope="module")
def cuda():
    driver = ctypes.CDLL(SOURCE / "build/release/cuda_model/libcuda.so.1")

    def call(name, *arguments):
        assert getattr(driver, name)(*arguments) == 0, name

    context = ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    yield call
    call("cuCtxPopCurrent_v2", ctypes.byref(context))


class Tensor:
    """NumPy makes its capsule, in which only the device is then changed."""

    def __init__(self, cuda, values, device=CUDA):
        self.cuda, self.size, self.device, self.streams = cuda, values.nbytes, device, []
        self.pointer = ctypes.c_void_p()
        cuda("cuMemAlloc_v2", ctypes.byref(self.pointer), ctypes.c_size_t(self.size))
        self.copy(self.pointer, values.ctypes)
        self.interface = {"data": (self.pointer.value, False), "shape": (self.size,), "typestr": "|u1"}

    def copy(self, to, source):
        self.cuda("cuMemcpyAsync", to, source, ctypes.c_size_t(self.size), None)
        self.cuda("cuStreamSynchronize", None)

    def values(self):
        values = np.empty(self.size, np.uint8)
        self.copy(values.ctypes, self.pointer)
        return values

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        capsule = np.asarray(types.SimpleNamespace(__array_interface__=self.interface)).__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        contents = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
        ctypes.c_int32.from_address(contents(capsule, b"dltensor") + 8).value = self.device
        return capsule


class TensorWithBuffer(Tensor):
    """As CuPy's and JAX's, whose buffer protocol is only for the host's memory."""

    def __buffer__(self, flags):
        raise TypeError("it is on a GPU")


def pattern(size):
    return np.random.default_rng(size).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("size", [100, LONG])
def test_they_travel_to_each_other_and_to_the_host(pair, cuda, size):
    source, destination = Tensor(cuda, pattern(size)), Tensor(cuda, np.zeros(size, np.uint8))
    receive = pair.to_here.receive_into(destination)
    pair.to_there.send(source).wait()
    receive.wait()
    assert np.array_equal(destination.values(), pattern(size))
    assert 1 in source.streams

    receive = pair.to_here.receive()
    pair.to_there.send([b"host", destination]).wait()
    assert receive.wait().data == b"host" + pattern(size).tobytes()


def test_a_buffer_protocol_beside_dlpack_does_no_harm(pair, cuda):
    pair.to_there.send(TensorWithBuffer(cuda, pattern(100))).wait()
    assert pair.to_here.receive().wait().data == pattern(100).tobytes()


def test_they_are_regions_and_the_buffers_of_puts_and_gets(pair, cuda):
    pool, back = Tensor(cuda, np.zeros(LONG, np.uint8)), Tensor(cuda, np.zeros(LONG, np.uint8))
    with pair.there.register(pool) as region:
        pair.to_there.put(region.key, 0, Tensor(cuda, pattern(LONG))).wait()
        pair.to_there.get(region.key, 0, back).wait()
    assert np.array_equal(pool.values(), pattern(LONG))
    assert np.array_equal(back.values(), pattern(LONG))


def test_an_operation_follows_the_work_that_is_queued(pair, cuda):
    tensor, released = Tensor(cuda, pattern(100)), threading.Event()
    hold = CALLBACK(lambda *_: released.wait())
    cuda("cuStreamAddCallback", None, hold, None, 0)
    cuda("cuMemsetD8Async", tensor.pointer, 7, ctypes.c_size_t(100), None)
    send = pair.to_there.send(tensor)
    released.set()
    send.wait()
    assert pair.to_here.receive().wait().data == bytes([7] * 100)


def test_other_devices_and_a_header_on_a_gpu_are_refused(pair, cuda):
    with pytest.raises(towline.Error, match="neither in the CPU's memory nor in CUDA's"):
        pair.to_there.send(Tensor(cuda, pattern(8), METAL))
    with pytest.raises(towline.Error, match="must be in the CPU's memory"):
        pair.to_there.send_active(1, Tensor(cuda, pattern(8)))
