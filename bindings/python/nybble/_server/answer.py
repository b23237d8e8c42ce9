"""The response to a completion or a chat, as one object or as a stream of events."""

from __future__ import annotations

import abc
import asyncio
import collections
import dataclasses
import json
import secrets
import time
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from nybble._request import Output, joined
from nybble._server.choices import Plan
from nybble._server.errors import Refusal
from nybble._server.metrics import Metrics
from nybble._server.protocol import Body
from nybble._server.stepper import Stepper

# It escapes all but ASCII, since some clients also end a line at characters such as U+2028.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or else nginx holds events back.
]


def _opened(head: Mapping[str, Any]) -> str:
    """Its JSON, up to the first choice."""
    return f'{_encode(head)[:-1]},"choices":['


@dataclasses.dataclass(frozen=True)
class Service:
    """What all answers share."""

    name: str
    stepper: Stepper
    metrics: Metrics
    most_requests: int


class Answer(Response, abc.ABC):
    """The requests are in the engine only while it is being sent."""

    def __init__(self, service: Service, body: Body, plan: Plan, started: float) -> None:
        super().__init__()
        self._service, self._choices, self._n, self._started = (
            service,
            plan.choices,
            body.n,
            started,
        )
        self._head = {
            "id": f"{plan.id_prefix}-{secrets.token_hex(12)}",
            "object": plan.part_object if body.stream else plan.whole_object,
            "created": int(time.time()),
            "model": service.name,
        }
        self._prompt_tokens = sum(len(each.request.prompt) for each in plan.choices[:: body.n])
        self._reused_tokens = 0
        self._generated_tokens = 0
        self._unfinished = len(plan.choices)
        self._error: BaseException | None = None
        self._has_news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, requests = self._service, [choice.request for choice in self._choices]
        if len(requests) > service.most_requests:
            raise Refusal(400, f"n: the queue holds {service.most_requests} choices", "n")
        if service.stepper.requests + len(requests) > service.most_requests:
            raise Refusal(429, "the queue is full", code="queue_full")
        leaving = asyncio.ensure_future(receive())  # The body is read, so only that can come.
        leaving.add_done_callback(lambda _: self._has_news.set())
        try:
            with service.stepper.submitted(requests, self._take):
                service.metrics.prompt_tokens.inc(self._prompt_tokens)
                await self._begin(send)
                while self._unfinished and not self._error:
                    await self._has_news.wait()
                    self._has_news.clear()
                    if leaving.done():
                        service.metrics.abandoned.inc()
                        return
                    await self._flush(send)
        finally:
            leaving.cancel()
        await self._end(send)

    def _take(self, index: int, output: Output) -> None:
        metrics = self._service.metrics
        if output.tokens and not self._generated_tokens:
            metrics.first_token.observe(time.monotonic() - self._started)
        self._generated_tokens += len(output.tokens)
        metrics.generated_tokens.inc(len(output.tokens))
        try:
            self._error = self._error or output.error
            if not self._error:
                self._keep(index, output)
        except Exception as error:  # It must not keep other answers from their outputs.
            self._error = error
        if output.finish:
            self._unfinished -= 1
            if index % self._n == 0:
                self._reused_tokens += output.reused_tokens
                metrics.reused_tokens.inc(output.reused_tokens)
            if not self._unfinished:
                metrics.answer.observe(time.monotonic() - self._started)
        if output.finish or self._error:
            self._has_news.set()

    def _usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated_tokens,
            "total_tokens": self._prompt_tokens + self._generated_tokens,
            "prompt_tokens_details": {"cached_tokens": self._reused_tokens},
        }

    @abc.abstractmethod
    def _keep(self, index: int, output: Output) -> None: ...

    async def _begin(self, send: Send) -> None:
        pass

    async def _flush(self, send: Send) -> None:
        pass

    @abc.abstractmethod
    async def _end(self, send: Send) -> None: ...


class WholeAnswer(Answer):
    def __init__(self, service: Service, body: Body, plan: Plan, started: float) -> None:
        super().__init__(service, body, plan, started)
        self._parts: dict[int, list[Output]] = collections.defaultdict(list)
        self._finished: dict[int, str] = {}

    def _keep(self, index: int, output: Output) -> None:
        self._parts[index].append(output)
        if output.finish:
            choice = self._choices[index].whole(joined(self._parts.pop(index)))
            self._finished[index] = _encode({"index": index} | choice)

    async def _end(self, send: Send) -> None:
        if self._error:
            raise Refusal.of(self._error)
        choices = ",".join(choice for _, choice in sorted(self._finished.items()))
        body = f"{_opened(self._head | {'usage': self._usage()})}{choices}]}}".encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class StreamedAnswer(Answer):
    """A client that stalls holds up nobody. Its events wait in one block of memory."""

    def __init__(self, service: Service, body: Body, plan: Plan, started: float) -> None:
        super().__init__(service, body, plan, started)
        self._includes_usage = body.stream_options.include_usage
        self._start = _opened(self._head | {"usage": None} if self._includes_usage else self._head)
        self._unsent = bytearray()

    def _add(self, data: str) -> None:
        self._unsent += f"data: {data}\n\n".encode()
        self._has_news.set()

    def _keep(self, index: int, output: Output) -> None:
        if part := self._choices[index].part(output):
            part["index"] = index
            self._add(f"{self._start}{_encode(part)}]}}")

    async def _begin(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    async def _flush(self, send: Send, is_last: bool = False) -> None:
        body = bytes(self._unsent)
        self._unsent.clear()
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _end(self, send: Send) -> None:
        if self._error:
            self._add(_encode(Refusal.of(self._error).body))
        elif self._includes_usage:
            self._add(_encode(self._head | {"choices": [], "usage": self._usage()}))
        self._add("[DONE]")
        await self._flush(send, is_last=True)
