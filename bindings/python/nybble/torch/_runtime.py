"""Runs Nybble on torch's memory and streams.

`linear` is on the path of every eager call, so it goes to the native module directly: DLPack would
cost as much as launching the kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import weakref
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble._arrays import DTYPES
from nybble._errors import InvalidArgumentError, UnimplementedError
from nybble._weights import WeightsInfo, WeightsSource, to_native

_DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
# How torch's compiled code allocates on the current GPU, in two thirds of the usual time.
_empty_on_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
# A torch without GPUs lacks these. Each takes a fraction of the time of its public counterpart.
_current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_handle: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_allocate_on_gpu: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
_release_on_gpu: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


def describe(info: WeightsInfo) -> str:
    """An operator's arguments cannot be dataclasses, and a compiler may make integers symbolic."""
    return json.dumps(dataclasses.asdict(info))


@functools.cache
def parse(description: str) -> WeightsInfo:
    return WeightsInfo(**json.loads(description))


@functools.lru_cache(maxsize=1024)
def _result_layout(
    x_shape: torch.Size, outputs: int, inputs: int
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The rows, shape and strides of y."""
    if not x_shape or x_shape[-1] != inputs:
        raise InvalidArgumentError(f"x has the shape {tuple(x_shape)}, but needs {inputs} columns")
    shape = (*x_shape[:-1], outputs)
    strides = tuple(max(math.prod(shape[axis + 1 :]), 1) for axis in range(len(shape)))
    return math.prod(shape[:-1]), shape, strides


class _Borrowed(NamedTuple):
    device: _Device
    description: str
    weights: _core.Weights
    outputs: int
    inputs: int
    nbytes: int
    # Quicker than `weights` on a GPU, but safe only until torch writes the tensor.
    constant: _core.Weights
    version: int | None  # The tensor's count of writes at that time, if it keeps one.
    copy: torch.Tensor | None = None  # What `weights` borrows, if not the caller's tensor.


class _Device:
    """The backend for a torch device, and what it has seen of torch's streams."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        if self.is_gpu:
            vendor = "hip" if torch.version.hip else "cuda"
            self.backend = _core.create_backend(f"{vendor}:{device.index}", 0)
        elif device.type == "cpu":
            self.backend = _core.create_backend("cpu", torch.get_num_threads())
        elif device.type == "meta":
            raise InvalidArgumentError("the weights are on meta, and so have no values")
        else:
            raise UnimplementedError(f"Nybble has no backend for {device}")
        self.index = device.index
        self.streams: dict[int | None, _core.Stream] = {}  # By torch's handle.
        self._scratch: dict[int, torch.Tensor] = {}  # What is lent on the CPU, by address.

    def aligned_tensor(self, nbytes: int) -> torch.Tensor:
        memory = torch.empty(nbytes + _core.alignment, dtype=torch.uint8, device=self.device)
        return memory.narrow(0, -memory.data_ptr() % _core.alignment, nbytes).detach()

    def current_stream(self) -> _core.Stream:
        handle = _current_handle(self.index) if self.is_gpu else None
        return self.streams.get(handle) or self.streams.setdefault(handle, self._adopt(handle))

    def _adopt(self, handle: int | None) -> _core.Stream:
        """Scratch is released once its work is queued, which torch makes safe on one stream."""
        stream, index = _core.Stream(self.backend, handle), self.index

        def allocate_on_cpu(nbytes: int) -> int:
            memory = torch.empty(nbytes + _core.alignment, dtype=torch.uint8, device=self.device)
            address: int = memory.data_ptr() + -memory.data_ptr() % _core.alignment
            self._scratch[address] = memory
            return address

        def allocate_on_gpu(nbytes: int) -> Any:
            if _current_gpu() == index:
                return _allocate_on_gpu(nbytes, handle)
            return torch.cuda.caching_allocator_alloc(nbytes, index, handle)

        if self.is_gpu:
            stream.lend_scratch(allocate_on_gpu, _release_on_gpu)
            stream.never_destroy()  # That would wait on torch's stream, which may be gone.
        else:
            stream.lend_scratch(allocate_on_cpu, self._scratch.pop)
        return stream

    def synchronize(self) -> None:
        """Packing and unpacking do not run on torch's streams."""
        if self.is_gpu:
            torch.cuda.synchronize(self.device)

    def borrow(self, packed: torch.Tensor, description: str) -> _Borrowed:
        """Only the first use of a tensor waits for the device, to check its id."""
        address = packed.data_ptr()
        known = _borrowed.get(address)
        if known and known.description == description and known.nbytes == packed.nbytes:
            return known
        if address % _core.alignment != 0 or not packed.is_contiguous():
            # Something cloned it, and torch aligns less on the CPU. That costs a copy each time.
            copy = self.aligned_tensor(packed.nbytes).copy_(packed)
            return self.borrow(copy, description)._replace(copy=copy)
        self.synchronize()
        info = parse(description)
        weights = self.backend.borrow_packed(to_native(info), address, packed.nbytes)
        sizes = (info.outputs, info.inputs, packed.nbytes)
        version = packed._version if self.is_gpu and not packed.is_inference() else None
        known = _Borrowed(self, description, weights, *sizes, weights.as_constant(), version)
        _borrowed[address] = known
        weakref.finalize(packed.untyped_storage(), _borrowed.pop, address, None)
        return known


_devices: dict[torch.device, _Device] = {}
_borrowed: dict[int, _Borrowed] = {}  # By address: the host and the GPUs share one space.
# A backend does not survive a fork.
os.register_at_fork(after_in_child=_devices.clear)
os.register_at_fork(after_in_child=_borrowed.clear)


def _device_of(tensor: torch.Tensor) -> _Device:
    device = tensor.device
    return _devices.get(device) or _devices.setdefault(device, _Device(device))


def _dtype_of(name: str, tensor: torch.Tensor, device: _Device) -> int:
    if tensor.device != device.device:
        raise InvalidArgumentError(
            f"{name} is on {tensor.device}, but the weights are on {device.device}"
        )
    try:
        return _DTYPES[tensor.dtype]
    except KeyError:
        message = f"{name} is {tensor.dtype}, but must be float32, float16 or bfloat16"
        raise TypeError(message) from None


def pack(source: WeightsSource, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # Or else it could never be saved for a backward pass.
        placed = torch.empty(0, dtype=torch.uint8, device=device)
        if placed.is_meta:
            return placed
        runtime = _device_of(placed)
        packed = runtime.aligned_tensor(runtime.backend.packed_bytes(to_native(source.info)))
    pack_into(source, packed)
    return packed


def pack_into(source: WeightsSource, packed: torch.Tensor) -> None:
    device = _device_of(packed)
    device.synchronize()
    device.backend.pack_into(source._native, packed.data_ptr(), packed.nbytes)
    device.borrow(packed, describe(source.info))  # Now, since a capture cannot wait.


def unpack(packed: torch.Tensor, description: str) -> WeightsSource:
    device = _device_of(packed)
    borrowed = device.borrow(packed, description)
    return WeightsSource(device.backend.unpack(borrowed.weights))


def linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    description: str,
    bias: torch.Tensor | None,
    high_precision: bool,
    batch_invariant: bool,
) -> torch.Tensor:
    # Each Python call costs a few percent, so the usual case is checked here without any.
    known = _borrowed.get(packed.data_ptr())
    if not known or known.description != description or known.nbytes != packed.nbytes:
        known = _device_of(packed).borrow(packed, description)
    device, _, weights, outputs, inputs, _, constant, version, _ = known
    if version is not None and version == packed._version:
        weights = constant
    x_dtype = x.dtype
    dtype = _DTYPES.get(x_dtype)
    if dtype is None or x.device != device.device:
        dtype = _dtype_of("x", x, device)
    rows, shape, strides = _result_layout(x.shape, outputs, inputs)
    if x.is_contiguous():
        row_stride, column_stride = inputs, 1
    else:
        x = x.reshape(rows, inputs)
        row_stride, column_stride = x.stride()
    added = None
    if bias is not None:
        if bias.dim() != 1:
            raise InvalidArgumentError(f"bias has the shape {tuple(bias.shape)}, not one axis")
        bias_dtype = _dtype_of("bias", bias, device)
        added = (bias.data_ptr(), bias_dtype, 1, bias.numel(), 0, bias.stride(0))
    if device.is_gpu and _current_gpu() == device.index:
        y: torch.Tensor = _empty_on_gpu(shape, strides, x_dtype)
        stream = device.streams.get(_current_handle(device.index)) or device.current_stream()
    else:
        y, stream = x.new_empty(shape), device.current_stream()
    stream.linear(
        weights,
        (x.data_ptr(), dtype, rows, inputs, row_stride, column_stride),
        (y.data_ptr(), dtype, rows, outputs, outputs, 1),
        added,
        0,
        False,
        high_precision,
        batch_invariant,
    )
    return y


def _view_of(name: str, matrix: torch.Tensor, device: _Device) -> _core._View:
    """Of a matrix of floats, or of int32 ids."""
    dtype = (
        DTYPES.index("int32") if matrix.dtype == torch.int32 else _dtype_of(name, matrix, device)
    )
    rows, columns = matrix.shape
    return (matrix.data_ptr(), dtype, rows, columns, matrix.stride(0), matrix.stride(1))


def run(operation: str, place: torch.Tensor, **members: Any) -> None:
    """Runs an operation of `nybble.ops` on the device of `place`, with matrices for its arrays."""
    device = _device_of(place)
    for name, member in members.items():
        if isinstance(member, torch.Tensor):
            members[name] = _view_of(name, member, device)
    device.current_stream().run(operation, members)


def borrow(packed: torch.Tensor, description: str) -> _Borrowed:
    return _device_of(packed).borrow(packed, description)


def checked_ids(ids: torch.Tensor, count: int) -> torch.Tensor:
    """As one row of int32. Nybble would report an id out of range only at a later wait."""
    valid = torch.arange(count, dtype=torch.int32, device=ids.device)
    return valid.index_select(0, ids.reshape(-1))[None]


def dequantize(
    packed: torch.Tensor, description: str, dtype: torch.dtype, ids: torch.Tensor | None = None
) -> torch.Tensor:
    """All the rows, with those of a stack's experts in turn; or the rows that `ids` names."""
    borrowed, info = borrow(packed, description), parse(description)
    count = info.experts * info.outputs
    rows = None if ids is None else checked_ids(ids, count)
    values = packed.new_empty((count if ids is None else ids.numel(), info.inputs), dtype=dtype)
    run("Dequantize", packed, weights=borrowed.weights, y=values, rows=rows)
    return values


def linear_backward(gradient: torch.Tensor, packed: torch.Tensor, description: str) -> torch.Tensor:
    weights = dequantize(packed, description, gradient.dtype)
    with torch._C._DisableAutocast():
        return (gradient @ weights).contiguous()
