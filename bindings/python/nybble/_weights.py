"""Weights on the host and on a device."""

from __future__ import annotations

import dataclasses
from typing import Any, Generic, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nybble import _core
from nybble._arrays import FLOAT_DTYPES, DType
from nybble._errors import InvalidArgumentError, index_of

Zeros = Literal["none", "integer", "real"]
_ZEROS: tuple[Zeros, ...] = get_args(Zeros)
_Native = TypeVar("_Native", _core.Source, _core.Weights)


@dataclasses.dataclass(frozen=True)
class WeightsInfo:
    """The format and shape of a matrix, or of a stack of experts. Each output has one row.

    `format` is a GGUF type such as "Q4_K"; or "INT4" or "INT8", which GPTQ, AWQ and their kin are
    read as, and which the fields from `group_size` on describe. "F8_E4M3" and "NVFP4" use those
    for the scales that their files keep apart.
    """

    format: str
    outputs: int
    inputs: int
    _: dataclasses.KW_ONLY
    experts: int = 1
    group_size: int = 0
    scale_type: DType = "float16"
    zeros: Zeros = "none"
    reordered_columns: int = 0  # The length of the input order, if there is one.

    @property
    def shape(self) -> tuple[int, ...]:
        matrix = (self.outputs, self.inputs)
        return matrix if self.experts == 1 else (self.experts, *matrix)

    @property
    def row_bytes(self) -> int:
        """Of a row as it is stored, before any backend packs it."""
        return _core.row_bytes(to_native(self))


def to_native(info: WeightsInfo) -> _core._Info:
    return (
        info.format,
        info.outputs,
        info.inputs,
        info.experts,
        info.group_size,
        index_of(info.scale_type, FLOAT_DTYPES, "scale_type"),
        index_of(info.zeros, _ZEROS, "zeros"),
        info.reordered_columns,
    )


def from_native(info: _core._Info) -> WeightsInfo:
    format, outputs, inputs, experts, group_size, scale_type, zeros, reordered_columns = info
    return WeightsInfo(
        format,
        outputs,
        inputs,
        experts=experts,
        group_size=group_size,
        scale_type=FLOAT_DTYPES[scale_type],
        zeros=_ZEROS[zeros],
        reordered_columns=reordered_columns,
    )


class _Described(Generic[_Native]):
    """What weights tell about themselves, on the host or on a device."""

    def __init__(self, native: _Native) -> None:
        self._native: _Native = native
        self._info = from_native(native.info())

    @property
    def info(self) -> WeightsInfo:
        return self._info

    @property
    def name(self) -> str:
        return self._native.name()

    def __repr__(self) -> str:
        return f"<nybble.{type(self).__name__} {self.name!r}, {self.info.format} {self.info.shape}>"


class WeightsSource(_Described[_core.Source]):
    """Weights on the host, in memory or in a file, that a backend can pack.

    `Model.source`, `quantize` and `from_bytes` make one.
    """

    def __init__(self, native: _core.Source, owner: object = None) -> None:
        super().__init__(native)
        self._owner = owner  # Of the bytes that it borrows.

    @staticmethod
    def from_bytes(
        data: Any, info: WeightsInfo, *, input_order: ArrayLike | None = None, name: str = ""
    ) -> WeightsSource:
        """Borrows a contiguous buffer that holds all the rows, as `read_bytes` gives them."""
        rows = np.frombuffer(data, np.uint8)
        order: Any = [] if input_order is None else np.asarray(input_order).tolist()
        native = _core.borrow_source(to_native(info), rows.ctypes.data, rows.size, order)
        return WeightsSource(native.named(name), rows)

    @property
    def input_order(self) -> NDArray[np.int32] | None:
        """For act-order GPTQ: the input that each stored column multiplies, or -1 for padding."""
        order = self._native.input_order()
        return np.frombuffer(order, np.int32).copy() if order else None

    def read_bytes(self) -> NDArray[np.uint8]:
        """The rows as they are stored. The last axis is a row's bytes."""
        rows = np.empty((*self.info.shape[:-1], self.info.row_bytes), np.uint8)
        self._native.read(rows.ctypes.data, rows.size)
        return rows

    def dequantize(self) -> NDArray[np.float32]:
        """The exact values, decoded on the host."""
        values = np.empty(self.info.shape, np.float32)
        self._native.decode(values.ctypes.data, values.size)
        return values


def quantize(
    values: ArrayLike,
    format: str,
    *,
    group_size: int = 0,
    scale_type: DType = "float16",
    zeros: Zeros = "none",
    name: str = "",
) -> WeightsSource:
    """Quantizes [outputs, inputs] or [experts, outputs, inputs] with the least squared error.

    `format` is "Q4_0", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", or "INT4" or "INT8" with groups.
    """
    if hasattr(values, "detach"):  # torch's, which numpy refuses with gradients or in bfloat16.
        values = values.detach().cpu().float()
    floats = np.ascontiguousarray(values, np.float32)
    if floats.ndim not in (2, 3):
        raise InvalidArgumentError(f"values has the shape {floats.shape}, not 2 or 3 axes")
    experts, outputs, inputs = (1, *floats.shape)[-3:]
    grouping: dict[str, Any] = {"group_size": group_size, "scale_type": scale_type, "zeros": zeros}
    info = WeightsInfo(format, outputs, inputs, experts=experts, **grouping)
    return WeightsSource(
        _core.quantize(to_native(info), floats.ctypes.data, floats.size).named(name)
    )


class Weights(_Described[_core.Weights]):
    """Weights that `Backend.pack` put on a device. They never change."""

    def expert(self, index: int) -> Weights:
        """One matrix of a stack, sharing its memory."""
        return Weights(self._native.expert(index))
