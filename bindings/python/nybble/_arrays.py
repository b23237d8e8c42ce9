"""Other libraries' arrays, borrowed through DLPack, and results in their own kind."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from nybble import _core
from nybble._errors import InvalidArgumentError

DType = Literal["float32", "float16", "bfloat16", "int32", "uint8"]
DTYPES: tuple[DType, ...] = get_args(DType)  # In the library's order.
FLOAT_DTYPES = DTYPES[:3]
# dlpack.h's DLDataType: kDLInt is 0, kDLUInt 1, kDLFloat 2 and kDLBfloat 4; then bits and lanes.
_DLPACK_TYPES: dict[DType, tuple[int, int, int]] = {
    "float32": (2, 32, 1),
    "float16": (2, 16, 1),
    "bfloat16": (4, 16, 1),
    "int32": (0, 32, 1),
    "uint8": (1, 8, 1),
}
ITEM_BYTES = {dtype: bits // 8 for dtype, (_, bits, _) in _DLPACK_TYPES.items()}
_DTYPE_OF = {described: dtype for dtype, described in _DLPACK_TYPES.items()}


class DeviceType(enum.IntEnum):
    """dlpack.h's DLDeviceType."""

    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    ROCM = 10
    ROCM_HOST = 11
    EXT_DEV = 12  # The mock's memory.
    CUDA_MANAGED = 13


Device = tuple[int, int]
HOST: Device = (DeviceType.CPU, 0)
HOST_TYPES = (DeviceType.CPU, DeviceType.CUDA_HOST, DeviceType.ROCM_HOST)
Matrix = tuple[int, int, int, int, int, int]


@dataclasses.dataclass(frozen=True)
class View:
    """An array of any rank, with strides in elements, and what keeps its memory alive."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: Device
    owner: object

    @staticmethod
    def row_major(
        address: int, dtype: DType, shape: tuple[int, ...], device: Device, owner: object
    ) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(address, dtype, shape, strides, device, owner)

    @staticmethod
    def new_on_host(dtype: DType, shape: tuple[int, ...]) -> View:
        bits = np.empty(shape, f"u{ITEM_BYTES[dtype]}")
        return View.row_major(bits.ctypes.data, dtype, shape, HOST, bits)

    @property
    def on_host(self) -> bool:
        return self.device[0] in HOST_TYPES

    @property
    def is_pinned(self) -> bool:
        return self.on_host and self.device[0] != DeviceType.CPU

    @property
    def is_row_major(self) -> bool:
        usual = View.row_major(0, self.dtype, self.shape, HOST, None).strides
        steps = zip(self.shape, self.strides, usual, strict=True)
        return self.nbytes == 0 or all(extent == 1 or a == b for extent, a, b in steps)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def host_bits(self) -> NDArray[Any]:
        """The same memory as unsigned integers, since numpy has no bfloat16."""
        size = ITEM_BYTES[self.dtype]
        if self.nbytes == 0:  # Its address may be null.
            return np.empty(self.shape, f"u{size}")
        interface = {
            "version": 3,
            "data": (self.address, False),
            "typestr": f"=u{size}",
            "shape": self.shape,
            "strides": tuple(stride * size for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.owner))

    def matrix(self) -> Matrix | None:
        """With all axes but the last as one, if a single stride can step through them."""
        rows, row_stride = 1, self.shape[-1]
        for extent, stride in zip(self.shape[-2::-1], self.strides[-2::-1], strict=True):
            if rows == 1 and extent != 1:
                row_stride = stride
            elif extent != 1 and stride != rows * row_stride and self.nbytes != 0:
                return None
            rows *= extent
        dtype = DTYPES.index(self.dtype)
        return (self.address, dtype, rows, self.shape[-1], row_stride, self.strides[-1])

    def item(self, index: int) -> View:
        address = self.address + index * self.strides[0] * ITEM_BYTES[self.dtype]
        return View(address, self.dtype, self.shape[1:], self.strides[1:], self.device, self.owner)


def matrix_pairs(x: View, y: View) -> Iterator[tuple[Matrix, Matrix]]:
    """Covers two arrays whose leading axes agree: with one pair, if their strides allow."""
    first, second = x.matrix(), y.matrix()
    if first and second:
        yield first, second
    else:
        for index in range(x.shape[0]):
            yield from matrix_pairs(x.item(index), y.item(index))


def _as_current(array: Any) -> contextlib.AbstractContextManager[Any]:
    """torch and CuPy export only from the current device. CuPy's devices are context managers."""
    device = getattr(array, "device", None)
    if getattr(device, "type", None) == "cuda":
        device = sys.modules["torch"].cuda.device(device)
    if isinstance(device, contextlib.AbstractContextManager):
        return device
    return contextlib.nullcontext()


def _capsule_of(array: Any, stream: int | None) -> object:
    """`stream` is the native one that will use it, which the producer then makes wait."""
    device_type = array.__dlpack_device__()[0]
    is_on_gpu = device_type in (DeviceType.CUDA, DeviceType.CUDA_MANAGED, DeviceType.ROCM)
    if not is_on_gpu:
        stream = None
    elif stream == 0 and device_type != DeviceType.ROCM:
        stream = 1  # The protocol's name for CUDA's default stream.
    with _as_current(array) if is_on_gpu else contextlib.nullcontext():
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
        except TypeError:  # A producer from before DLPack 1.0.
            return array.__dlpack__(stream=stream)


def borrow(
    name: str,
    array: object,
    stream: int | None = None,
    writable: bool = False,
    dtypes: tuple[DType, ...] = FLOAT_DTYPES,
) -> View:
    if isinstance(array, Array) and array.dtype in dtypes:
        return array._view
    # Before 2.1, numpy's DLPack refuses read-only arrays.
    if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
        source = _capsule_of(array, stream)
    else:
        try:
            source = memoryview(array)  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            kind = type(array).__name__
            raise TypeError(f"{name} is a {kind} with neither DLPack nor a buffer") from error
    imported = _core.import_array(source, writable)
    if imported is None:
        problem = "is read-only, or cannot" if writable else "cannot"
        raise InvalidArgumentError(f"{name} {problem} be viewed as an array")
    address, described, shape, strides, device, owner = imported
    if _DTYPE_OF.get(described) not in dtypes:
        dtype = getattr(array, "dtype", f"DLPack's type {described}")
        raise TypeError(f"{name} is {dtype}, but must be {', '.join(dtypes[:-1])} or {dtypes[-1]}")
    if not shape:
        raise InvalidArgumentError(f"{name} is a scalar")
    return View(address, _DTYPE_OF[described], tuple(shape), tuple(strides), device, owner)


class Array:
    """Memory that a backend made, or a slice of it. Another library's `from_dlpack` shares it."""

    def __init__(self, view: View) -> None:
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def dtype(self) -> DType:
        return self._view.dtype

    def __getitem__(self, slices: slice | tuple[slice, ...]) -> Array:
        """A part that shares the memory, as in `qkv[:, :256]`."""
        view = self._view
        slices = slices if isinstance(slices, tuple) else (slices,)
        if len(slices) > len(view.shape) or not all(isinstance(each, slice) for each in slices):
            raise TypeError(f"{self!r} takes only a slice for each axis")
        address, shape, strides = view.address, list(view.shape), list(view.strides)
        for axis, each in enumerate(slices):
            taken = range(view.shape[axis])[each]
            address += (taken.start if taken else 0) * strides[axis] * ITEM_BYTES[view.dtype]
            shape[axis], strides[axis] = len(taken), strides[axis] * taken.step
        return Array(View(address, view.dtype, (*shape,), (*strides,), view.device, view.owner))

    def __dlpack__(self, **options: Any) -> Any:
        view = self._view
        described = _DLPACK_TYPES[view.dtype]
        exported = _core.export_array(
            view.address, described, view.shape, view.strides, view.device, view.owner
        )
        return exported.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (int(self._view.device[0]), self._view.device[1])

    def __repr__(self) -> str:
        return f"nybble.Array(shape={self.shape}, dtype={self.dtype!r})"


def _library_of(array: object) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    packages = (sys.modules.get(kind.__module__.partition(".")[0]) for kind in type(array).__mro__)
    return next((package for package in packages if hasattr(package, "from_dlpack")), np)


def result_like(model: object, view: View) -> Any:
    """An array of the library that `model` is from; or else of numpy; or else an Array."""
    library = _library_of(model)
    if library is not np:
        return library.from_dlpack(Array(view))
    if view.on_host and view.dtype != "bfloat16" and not isinstance(model, Array):
        return view.host_bits().view(view.dtype)
    return Array(view)
