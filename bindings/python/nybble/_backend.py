"""Choosing a backend, and computing on it."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from nybble import _core
from nybble._arrays import (
    DTYPES,
    FLOAT_DTYPES,
    Array,
    DType,
    View,
    borrow,
    matrix_pairs,
    result_like,
)
from nybble._call import Call, Memory
from nybble._errors import InvalidArgumentError, index_of
from nybble._stream import Stream, number_of
from nybble._weights import Weights, WeightsSource
from nybble.ops import Activation, Precision


def is_high(precision: Precision) -> bool:
    return number_of("precision", precision) == 1


@dataclasses.dataclass(frozen=True)
class DeviceInfo:
    backend: str
    index: int
    name: str
    memory_bytes: int


@dataclasses.dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    reason: str  # Why it is unavailable, if it is.
    devices: tuple[DeviceInfo, ...]


def list_backends() -> list[BackendInfo]:
    """Every backend that `create_backend` knows by name, available or not."""
    return [
        BackendInfo(name, bool(devices), reason, tuple(DeviceInfo(*each) for each in devices))
        for name, reason, devices in _core.list_backends()
    ]


def create_backend(name: str = "auto", *, threads: int = 0) -> Backend:
    """`name` is "auto", "cuda", "hip", "cpu" or "mock", perhaps with a device as in "cuda:1".

    `threads` limits a backend that computes on the host. Zero means every core.
    """
    return Backend(_core.create_backend(name, threads))


class Backend:
    """One device. `create_backend` makes one, and any number of threads may use it at once.

    Arrays are float32, float16 or bfloat16, in any mixture and with any strides. Those on the
    backend's device are used in place, and those on the host are otherwise copied.

    A call is complete on return, unless it is given a `stream`. It then needs `out`, and all its
    arrays must be on the device and outlive the work.
    """

    def __init__(self, native: _core.Backend) -> None:
        self._native = native
        self._memory = Memory(native)
        self._per_thread = threading.local()

    @property
    def device(self) -> DeviceInfo:
        return DeviceInfo(*self._native.describe())

    def __repr__(self) -> str:
        return f"<nybble.Backend {self._memory.name}, {self.device.name}>"

    def pack(self, source: WeightsSource) -> Weights:
        """Copies weights to the device, in the layout that its kernels read."""
        return Weights(self._native.pack(source._native))

    def unpack(self, weights: Weights) -> WeightsSource:
        """Gives back the rows that were packed, bit for bit."""
        return WeightsSource(self._native.unpack(weights._native))

    def linear(
        self,
        x: Any,
        weights: Weights,
        bias: Any = None,
        *,
        activation: Activation | None = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
        accumulate: bool = False,
        out: Any = None,
        stream: Stream | None = None,
    ) -> Any:
        """activation(x @ weights.T + bias), for x of any rank.

        The result is `out`, or else a new array of x's library and type. `accumulate` adds to
        `out`. With `batch_invariant`, a row's bits do not depend on the other rows.
        """
        if not isinstance(weights, Weights):
            raise TypeError(f"weights is a {type(weights).__name__}, not what Backend.pack returns")
        if accumulate and out is None:
            raise InvalidArgumentError("accumulate needs out")
        options = (
            number_of("activation", activation),
            bool(accumulate),
            is_high(precision),
            bool(batch_invariant),
        )
        with self._call(stream) as call:
            inputs = call.input("x", x)
            shape = (*inputs.shape[:-1], weights.info.outputs)
            outputs = call.output(out, shape, like=x, is_read=accumulate)
            added = None if bias is None else call.matrix("bias", bias, rank=1)
            for rows, results in matrix_pairs(inputs, outputs):
                call.stream.linear(weights._native, rows, results, added, *options)
        return call.result

    def matmul(self, a: Any, b: Any, *, out: Any = None, stream: Stream | None = None) -> Any:
        """a @ b, for a of any rank and a matrix b. float32 is multiplied in true float32."""
        with self._call(stream) as call:
            left = call.input("a", a)
            right = call.matrix("b", b, rank=2)
            outputs = call.output(out, (*left.shape[:-1], right[3]), like=a)
            for rows, results in matrix_pairs(left, outputs):
                call.stream.run("Gemm", {"a": rows, "b": right, "c": results, "accumulate": False})
        return call.result

    def dequantize(self, weights: Weights, *, out: Any = None, stream: Stream | None = None) -> Any:
        """Decodes into `out`, or else exactly into a new numpy array of float32.

        Its shape is `weights.info.shape`.
        """
        with self._call(stream) as call:
            matrix = call.output(out, weights.info.shape).matrix()
            if matrix is None:
                raise InvalidArgumentError("the rows of out must be evenly spaced")
            call.stream.run("Dequantize", {"weights": weights._native, "y": matrix, "rows": None})
        return call.result

    def empty(
        self, shape: Sequence[int], dtype: DType = "float32", *, pinned: bool = False
    ) -> Array:
        """New memory on the device. Pinned memory is the host's, but a stream can use it."""
        index_of(dtype, DTYPES, "dtype")
        return Array(self._memory.allocate(dtype, tuple(map(int, shape)), bool(pinned)))

    def copy(self, array: Any, *, out: Any, stream: Stream | None = None) -> Any:
        """Copies into `out`, converting its type, and returns `out`."""
        with self._call(stream, DTYPES) as call:
            source = call.input("array", array)
            for rows, results in matrix_pairs(source, call.output(out, source.shape)):
                call.stream.run("Copy", {"from": rows, "to": results})
        return out

    def upload(self, array: Any, dtype: DType | None = None) -> Array:
        """A copy on the device."""
        view = borrow("array", array, dtypes=DTYPES)
        result = self.empty(view.shape, dtype or view.dtype)
        self.copy(array, out=result)
        return result

    def download(self, array: Any) -> NDArray[Any]:
        """A copy in numpy, for which bfloat16 is widened to float32."""
        view = borrow("array", array, dtypes=DTYPES)
        dtype: DType = "float32" if view.dtype == "bfloat16" else view.dtype
        result: NDArray[Any] = result_like(None, View.new_on_host(dtype, view.shape))
        self.copy(array, out=result)
        return result

    def create_stream(self, *, adopt: int | None = None) -> Stream:
        """`adopt` is the application's cudaStream_t or hipStream_t, and must outlive the result."""
        return Stream(self._memory, _core.Stream(self._native, adopt))

    def synchronize(self) -> None:
        """Waits for every stream, and raises a failure that was deferred."""
        self._native.synchronize()

    def _call(self, stream: Stream | None, dtypes: tuple[DType, ...] = FLOAT_DTYPES) -> Call:
        if stream is not None:
            if stream._memory is not self._memory:
                raise InvalidArgumentError("the stream belongs to another backend")
            return Call(self._memory, stream._native, asynchronous=True, dtypes=dtypes)
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = _core.Stream(self._native, None)
        return Call(self._memory, self._per_thread.stream, asynchronous=False, dtypes=dtypes)
