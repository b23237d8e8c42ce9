"""Producers other than numpy, built here to the structs of dlpack.h 1.3, and arrays on a device."""

import array
import contextlib
import ctypes
import gc

import numpy as np
import pytest
from support import activations, assert_product, bound, weights

import nybble
from nybble import _arrays


class DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class DLManagedTensor(ctypes.Structure):
    _fields_ = [("dl_tensor", DLTensor), ("manager_ctx", ctypes.c_void_p), ("deleter", Deleter)]


new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))
CAPSULE_NAME = b"dltensor"


class OldProducer:
    """From before DLPack 1.0, with null strides and an offset."""

    def __init__(self, values, device=(1, 0), code=2, lanes=1):
        self.values, self.device, self.deletions, self.streams = values, device, 0, []
        self.shape = (ctypes.c_int64 * values.ndim)(*values.shape)
        described = (values.ndim, code, 8 * values.itemsize, lanes, self.shape, None, 64)
        tensor = DLTensor(values.ctypes.data - 64, *device, *described)
        self.managed = DLManagedTensor(tensor, None, Deleter(self.delete))

    def delete(self, _):
        self.deletions += 1

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return new_capsule(ctypes.addressof(self.managed), CAPSULE_NAME, None)


@pytest.mark.parametrize("device_type", [1, 3, 11], ids=["cpu", "cuda host", "rocm host"])
def test_an_old_producer_is_read_and_released_once(backend, device_type):
    packed, x = backend.pack(weights()), activations(3, 256)
    producer = OldProducer(x, (device_type, 0))
    np.testing.assert_array_equal(backend.linear(producer, packed), backend.linear(x, packed))
    assert (producer.deletions, producer.streams) == (1, [None])


def test_bfloat16_gives_an_array_since_numpy_has_none(backend):
    source, bits = weights(), activations(3, 256).view(np.uint32) >> 16
    y = backend.linear(OldProducer(bits.astype(np.uint16), code=4), backend.pack(source))
    assert (type(y), y.shape, y.dtype) == (nybble.Array, (3, 48), "bfloat16")
    x = (bits << 16).view(np.float32)
    limit = bound(backend.device.backend, "bfloat16")
    assert_product(backend.download(y), x, source.dequantize(), limit)


@pytest.mark.parametrize("fields", [{"code": 0}, {"lanes": 2}])
def test_other_types_are_refused(mock, fields):
    with pytest.raises(TypeError, match="DLPack's type"):
        mock.linear(OldProducer(activations(256), **fields), mock.pack(weights()))


@pytest.mark.parametrize(
    ("device_type", "handle", "told"), [(2, 0, 1), (13, 0, 1), (10, 0, 0), (2, 4096, 4096)]
)
def test_a_gpus_producer_is_told_the_stream(device_type, handle, told):
    producer = OldProducer(activations(4), (device_type, 0))
    _arrays.borrow("x", producer, handle)
    assert producer.streams == [told]


def test_a_producer_exports_with_its_own_device_current():
    current = []

    @contextlib.contextmanager
    def second_device():
        current.append(1)
        yield
        current.pop()

    class Strict(OldProducer):
        """As CuPy's arrays are."""

        device = property(lambda _: second_device(), lambda *_: None)

        def __dlpack_device__(self):
            return (2, 1)

        def __dlpack__(self, stream=None):
            assert current == [1]
            return super().__dlpack__(stream)

    producer = Strict(activations(4), (2, 1))
    assert _arrays.borrow("x", producer, 0).device == (2, 1) and not current


def test_a_buffer_needs_no_dlpack(backend):
    a = array.array("f", [1, 2])
    assert backend.matmul(a, np.array([[3], [4]], np.float32)).tolist() == [11]


def test_an_array_shares_its_memory_and_outlives_its_backend():
    cpu = nybble.create_backend("cpu")
    on_cpu = cpu.empty((2, 3))
    shared = np.from_dlpack(on_cpu)
    cpu.copy(np.full((2, 3), 7, np.float16), out=on_cpu)
    del cpu, on_cpu
    gc.collect()
    assert (shared == 7).all()


@pytest.mark.parametrize("shape", [(), (-1, -1), (2**40, 2**40)])
def test_impossible_shapes_are_refused(mock, shape):
    with pytest.raises(nybble.InvalidArgumentError, match="shape"):
        mock.empty(shape)


def test_arrays_on_the_device_are_not_copied(mock, control):
    source, x = weights(), activations(2, 256)
    packed, on_device = mock.pack(source), mock.upload(x)
    control.clear_log()
    y = mock.linear(on_device, packed)
    assert [call.operation for call in control.calls if call.kind == "Run"] == ["Linear"]
    assert y.__dlpack_device__() == (12, 0)
    assert_product(mock.download(y), x, source.dequantize(), 1e-5)


def test_a_stream_keeps_its_order(backend):
    source, stream = weights(), backend.create_stream()
    packed, x = backend.pack(source), backend.empty((256,))
    inputs = [activations(256, seed=seed) for seed in (1, 2)]
    uploads, results = [backend.upload(each) for each in inputs], []
    for upload in uploads:
        backend.copy(upload, out=x, stream=stream)
        results.append(backend.linear(x, packed, out=backend.empty((48,)), stream=stream))
    stream.synchronize()
    for each, y in zip(inputs, results, strict=True):
        assert_product(
            backend.download(y), each, source.dequantize(), bound(backend.device.backend)
        )


def test_a_call_on_a_stream_does_not_wait(mock, control):
    owner = mock.create_stream()
    stream = mock.create_stream(adopt=owner.native_handle)
    packed, x, y = mock.pack(weights()), mock.upload(activations(256)), mock.empty((48,))
    control.clear_log()
    mock.linear(x, packed, out=y, stream=stream)
    assert "Synchronize" not in [call.kind for call in control.calls]
    owner.synchronize()
    assert np.isfinite(mock.download(y)).all()
    with pytest.raises(nybble.InvalidArgumentError, match="needs out"):
        mock.linear(x, packed, stream=stream)
    with pytest.raises(nybble.InvalidArgumentError, match="x is on the host"):
        mock.linear(activations(256), packed, out=y, stream=stream)
