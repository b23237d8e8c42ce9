"""Streams, events and graphs."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, get_args

from nybble import _core, ops
from nybble._arrays import DTYPES, Matrix, View, borrow
from nybble._call import Memory
from nybble._errors import FailedPreconditionError, InvalidArgumentError, index_of
from nybble._weights import Weights

# By a member's name, in the library's order.
_CHOICES: dict[str, tuple[object, ...]] = {
    "activation": (None, *get_args(ops.Activation)),
    "precision": get_args(ops.Precision),
    "gating": (None, *get_args(ops.Gating)),
    "pairs": get_args(ops.RopePairs),
}


def number_of(member: str, choice: object) -> int:
    return index_of(choice, _CHOICES[member], member)


class _Operands:
    """Turns operations into what the native module takes, and keeps what they borrow alive."""

    def __init__(self, memory: Memory, stream: int) -> None:
        self._memory = memory
        self._stream = stream
        self._alive: list[object] = []
        self._raised: list[BaseException] = []
        self.calls_python = False

    def describe(self, operation: ops.Operation) -> tuple[str, dict[str, Any]]:
        if not isinstance(operation, ops.Operation):
            raise TypeError(f"a {type(operation).__name__} is not an operation of nybble.ops")
        if isinstance(operation, (ops.Upload, ops.Download)):
            members = self._transfer(operation)
        elif isinstance(operation, ops.HostFunction):
            views = [self._matrix("a view", each, writable=True) for each in operation.views]
            members = {"function": self._guarded(operation), "views": views}
        else:
            members = self._members(operation)
        return type(operation).__name__, members

    def raise_what_was_caught(self) -> None:
        caught = self._raised[:]
        self._raised.clear()
        if caught:
            raise caught[0]

    def _members(self, struct: Any) -> dict[str, Any]:
        written = _core.written_members[type(struct).__name__]
        members: dict[str, Any] = {}
        for field in dataclasses.fields(struct):
            name, value = field.name, getattr(struct, field.name)
            if name in _CHOICES:
                value = number_of(name, value)
            elif isinstance(value, Weights):
                value = value._native
            elif value is not None and str(field.type).startswith("Tensor"):
                value = self._matrix(name, value, name in written)
            elif dataclasses.is_dataclass(value):
                value = self._members(value)
            elif isinstance(value, (list, tuple)):
                value = [self._members(each) for each in value]
            members["from" if name == "source" else name] = value
        return members

    def _borrow(self, name: str, array: object, writable: bool, on_host: bool = False) -> View:
        view = borrow(name, array, self._stream, writable, DTYPES)
        if not (view.on_host if on_host else self._memory.holds(view) or view.is_pinned):
            place = "the host" if on_host else f"{self._memory.name}, or pinned"
            raise InvalidArgumentError(f"{name} must be on {place}")
        self._alive.append(view)
        return view

    def _matrix(self, name: str, array: object, writable: bool) -> Matrix:
        matrix = self._borrow(name, array, writable).matrix()
        if matrix is None:
            raise InvalidArgumentError(f"the rows of {name} must be evenly spaced")
        return matrix

    def _transfer(self, transfer: ops.Upload | ops.Download) -> dict[str, Any]:
        is_upload = isinstance(transfer, ops.Upload)
        source = self._borrow("source", transfer.source, writable=False, on_host=is_upload)
        to = self._borrow("to", transfer.to, writable=True, on_host=not is_upload)
        is_alike = (source.shape, source.dtype) == (to.shape, to.dtype)
        if not (is_alike and source.is_row_major and to.is_row_major):
            raise InvalidArgumentError("source and to must be contiguous, with one shape and type")
        if is_upload:
            return {"from": (source.address, to.nbytes), "to": to.address}
        return {"from": source.address, "to": (to.address, to.nbytes)}

    def _guarded(self, operation: ops.HostFunction) -> Callable[[], None]:
        raised = self._raised

        def call() -> None:
            try:
                operation.function(*operation.views)
            except BaseException as error:
                raised.append(error)

        self._alive.append(call)
        self.calls_python = True
        return call


class Event:
    """A point in a stream's work, from `Stream.record`."""

    def __init__(self, native: _core.Event) -> None:
        self._native = native

    def synchronize(self) -> None:
        """Waits for the work before the event."""
        self._native.synchronize()

    def seconds_since(self, earlier: Event) -> float:
        """Waits for two timed events, and returns the device's time between them."""
        return self._native.seconds_since(earlier._native)


class Graph:
    """Operations from `Stream.capture`. It keeps the arrays that `run` was given alive.

    It uses the scratch of the stream that captured it, so a replay must not overlap that stream's
    other work.
    """

    def __init__(self, stream: _core.Stream, operands: _Operands) -> None:
        self._native: _core.Graph | None = None
        self._stream = stream
        self._operands = operands


class Stream:
    """Runs work in order, asynchronously. `Backend.create_stream` makes one."""

    def __init__(self, memory: Memory, native: _core.Stream) -> None:
        self._memory = memory
        self._native = native
        self._captured: _Operands | None = None

    @property
    def native_handle(self) -> int:
        """The cudaStream_t or hipStream_t; zero on a backend that has none."""
        return self._native.native_handle()

    def synchronize(self) -> None:
        """Waits for the work, and raises a failure that was deferred."""
        self._native.synchronize()

    def run(self, operation: ops.Operation) -> None:
        """Validates and queues an operation or a whole layer. Its arrays must outlive the work."""
        operands = self._captured or self._new_operands()
        self._native.run(*operands.describe(operation))
        if self._captured is None:
            self._wait_for_python(operands)

    def reserve(self, operation: ops.Operation) -> None:
        """Gets the memory that it will need, as a capture requires beforehand."""
        self._native.reserve(*self._new_operands().describe(operation))

    def record(self, *, timed: bool = False) -> Event:
        return Event(self._native.record(bool(timed)))

    def wait(self, event: Event) -> None:
        """Makes later work wait for an event of the same backend. The host does not wait."""
        self._native.wait(event._native)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Within it, work is recorded in the graph and not run."""
        self._native.begin_capture()
        self._captured = self._new_operands()
        graph = Graph(self._native, self._captured)
        try:
            yield graph
        finally:
            self._captured = None
            native = self._native.end_capture()
        graph._native = native

    def replay(self, graph: Graph) -> None:
        """Queues the graph's work. The graph must outlive that."""
        if graph._native is None:
            raise FailedPreconditionError("the graph's capture did not finish")
        self._native.replay(graph._native)
        self._wait_for_python(graph._operands)

    def _new_operands(self) -> _Operands:
        return _Operands(self._memory, self.native_handle)

    def _wait_for_python(self, operands: _Operands) -> None:
        # Otherwise a later call could wait for the device while it holds the GIL, as freeing does.
        if operands.calls_python:
            self.synchronize()
            operands.raise_what_was_caught()
