"""Steps an engine in a thread, for requests that come from an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from nybble import _core
from nybble._engine import Engine
from nybble._errors import Error, InternalError
from nybble._request import Output, Request

# Is called on the loop, with a request's place among its fellows. It must not raise.
Take: TypeAlias = Callable[[int, Output], None]
_QUIET_SECONDS = 1
# Sending an event for each token of a quick device would leave the loop no time for new requests.
# With 64 streams, this is a pause of 10 ms.
_MOST_OUTPUTS_A_SECOND = 6400


def _return_memory() -> None:
    """The allocators would keep what the busiest moment needed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


class _Job:
    """Requests whose outputs go to one function."""

    def __init__(self, take: Take) -> None:
        self.indices: dict[int, int] = {}  # The place of each unfinished request, by its id.
        self.take: Take | None = take

    def append(self, output: Output) -> None:
        index = self.indices.pop(output.id) if output.finish else self.indices[output.id]
        if self.take:
            self.take(index, output)


class Stepper:
    """The engine never waits for the loop. If that falls behind, each output has several tokens."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: Error | None = None  # After one, nothing works again.
        self._mailbox = _core.Mailbox()
        self._has_work = threading.Event()
        self._is_closed = False
        self._next_delivery = 0.0

    @property
    def requests(self) -> int:
        """Those that run or wait."""
        return len(self.engine._pending)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        loop.add_reader(doorbell, self._answer, loop, doorbell)
        thread = threading.Thread(target=self._step, args=(loop, doorbell), name="engine")
        thread.start()
        try:
            yield
        finally:
            for id in self.engine._pending:
                self.engine.cancel(id)
            self._is_closed = True
            self._has_work.set()
            thread.join()
            loop.remove_reader(doorbell)
            os.close(doorbell)

    @contextlib.contextmanager
    def submitted(self, requests: Sequence[Request], take: Take) -> Iterator[None]:
        """Leaving cancels those that have not ended."""
        job = _Job(take)
        try:
            for index, request in enumerate(requests):
                job.indices[self.engine._submit(request, job)] = index
                self._has_work.set()
            yield
        finally:
            job.take = None
            for id in job.indices:
                self.engine.cancel(id)

    def _step(self, loop: asyncio.AbstractEventLoop, doorbell: int) -> None:
        while not self._is_closed:
            if not self._has_work.wait(_QUIET_SECONDS):
                _return_memory()
                self._has_work.wait()
            self._has_work.clear()
            try:
                self._mailbox.fill(self.engine._native, doorbell)
            except Error as error:
                loop.call_soon_threadsafe(self._break_down, error)
                return

    def _answer(self, loop: asyncio.AbstractEventLoop, doorbell: int) -> None:
        """It does not ring again until the mail is taken."""
        os.eventfd_read(doorbell)
        loop.call_later(max(0, self._next_delivery - time.monotonic()), self._deliver)

    def _deliver(self) -> None:
        stepped = self._mailbox.take()
        self._next_delivery = time.monotonic() + len(stepped) / _MOST_OUTPUTS_A_SECOND
        for error in self.engine._deliver(stepped):
            if isinstance(error, InternalError):
                self.failure = error

    def _break_down(self, error: Error) -> None:
        self._deliver()
        self.failure = error
        while self.engine._pending:
            id, pending = self.engine._pending.popitem()
            pending.outputs.append(Output(id, [], "", [], 0, 0, "failed", error))
