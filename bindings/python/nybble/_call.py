"""Brings a call's arrays to the device, and its result back."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import Any

from nybble import _core
from nybble._arrays import (
    FLOAT_DTYPES,
    HOST,
    ITEM_BYTES,
    Device,
    DeviceType,
    DType,
    Matrix,
    View,
    borrow,
    result_like,
)
from nybble._errors import Error, InvalidArgumentError

_DEVICE_TYPES = {"cpu": DeviceType.CPU, "cuda": DeviceType.CUDA, "hip": DeviceType.ROCM}


class Memory:
    """A backend's memory, as DLPack sees it."""

    def __init__(self, backend: _core.Backend) -> None:
        name, index, _, _ = backend.describe()
        self.name = f"{name}:{index}"
        self.device: Device = (_DEVICE_TYPES.get(name, DeviceType.EXT_DEV), index)
        self._backend = backend

    def holds(self, view: View) -> bool:
        if self.device == HOST:
            return view.on_host
        is_managed = view.device[0] == DeviceType.CUDA_MANAGED
        return view.device == self.device or (is_managed and self.device[0] == DeviceType.CUDA)

    def allocate(self, dtype: DType, shape: tuple[int, ...], pinned: bool = False) -> View:
        size = View.row_major(0, dtype, shape, self.device, None).nbytes
        if not shape or min(shape) < 0 or size >= 2**63:
            raise InvalidArgumentError(f"an array cannot have the shape {shape}")
        buffer = self._backend.allocate(max(size, ITEM_BYTES[dtype]), pinned)
        is_amd = self.device[0] == DeviceType.ROCM
        pinned_device = (DeviceType.ROCM_HOST if is_amd else DeviceType.CUDA_HOST, 0)
        device = pinned_device if pinned and self.device != HOST else self.device
        return View.row_major(buffer.address(), dtype, shape, device, buffer)


class Call:
    """The operands of one call. Unless it is asynchronous, leaving it waits for the work."""

    def __init__(
        self,
        memory: Memory,
        stream: _core.Stream,
        asynchronous: bool,
        dtypes: tuple[DType, ...] = FLOAT_DTYPES,
    ) -> None:
        self._dtypes = dtypes
        self.stream = stream
        self.result: Any = None
        self._memory = memory
        self._asynchronous = asynchronous
        self._alive: list[View] = []
        self._download: tuple[View, View] | None = None  # From the device, to the host.
        self._new_result: tuple[object, View] | None = None
        self._inputs: dict[int, View] = {}  # By the id of the caller's array.

    def __enter__(self) -> Call:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._asynchronous:
            return
        try:
            if error is None:
                self._finish()
        finally:
            self._release()

    def input(self, name: str, array: object) -> View:
        view = self._inputs[id(array)] = self._borrow(name, array, writable=False)
        return view if self._memory.holds(view) else self._stage(view, upload=True)

    def matrix(self, name: str, array: object, rank: int) -> Matrix:
        view = self.input(name, array)
        matrix = view.matrix()
        if len(view.shape) != rank or matrix is None:
            raise InvalidArgumentError(f"{name} has the shape {view.shape}, not {rank} axes")
        return matrix

    def output(
        self, out: object, shape: tuple[int, ...], like: object = None, is_read: bool = False
    ) -> View:
        """Without `out`, the result has the library, type and place of the array `like`."""
        if out is not None:
            view = self._borrow("out", out, writable=True)
            if view.shape != shape:
                raise InvalidArgumentError(f"out has the shape {view.shape}, but must have {shape}")
            self.result = out
        elif self._asynchronous:
            raise InvalidArgumentError("a call on a stream needs out")
        else:
            model = self._inputs.get(id(like))
            if model is None or model.on_host:
                view = View.new_on_host(model.dtype if model else "float32", shape)
            else:
                view = self._memory.allocate(model.dtype, shape)
            self._alive.append(view)
            self._new_result = (like, view)
        if self._memory.holds(view):
            return view
        staged = self._stage(view, upload=is_read)
        self._download = (staged, view)
        return staged

    def _borrow(self, name: str, array: object, writable: bool) -> View:
        view = borrow(name, array, self.stream.native_handle(), writable, self._dtypes)
        self._alive.append(view)
        if self._memory.holds(view) or (view.on_host and not self._asynchronous):
            return view
        if view.on_host:
            raise InvalidArgumentError(f"{name} is on the host, which a stream cannot use")
        raise InvalidArgumentError(
            f"{name} is on DLPack's device {view.device}, but the backend is {self._memory.name}"
        )

    def _stage(self, host: View, upload: bool) -> View:
        staged = self._memory.allocate(host.dtype, host.shape)
        self._alive.append(staged)
        if upload:
            bits = host.host_bits()
            bits = bits if bits.flags.c_contiguous else bits.copy()
            # A copy is not pinned, so it has been read on return.
            members = {"from": (bits.ctypes.data, staged.nbytes), "to": staged.address}
            self.stream.run("Upload", members)
        return staged

    def _finish(self) -> None:
        if self._download is None:
            self.stream.synchronize()
        else:
            # Through a temporary, so that a failure leaves the caller's array as it was.
            staged, host = self._download
            landing = View.new_on_host(host.dtype, host.shape)
            self._alive.append(landing)
            members = {"from": staged.address, "to": (landing.address, staged.nbytes)}
            self.stream.run("Download", members)
            self.stream.synchronize()
            host.host_bits()[...] = landing.host_bits()
        if self._new_result is not None:
            self.result = result_like(*self._new_result)
        self._alive.clear()

    def _release(self) -> None:
        if not self._alive:
            return
        # A failure may have left work queued on this memory. The first error is the one to raise.
        with contextlib.suppress(Error):
            self.stream.synchronize()
        self._alive.clear()
