"""Who may ask, and how much. It acts before a body is read."""

from __future__ import annotations

import asyncio
import dataclasses
import ipaddress
import secrets
from collections.abc import Collection

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nybble._server.errors import Refusal
from nybble._server.metrics import Metrics

MOST_BODY_BYTES = 16 << 20
MOST_HELD_BYTES = 512 << 20  # Of all the bodies that are being answered.
PATIENCE_SECONDS = 60  # For a client to send its body, and to read on after a stall.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


@dataclasses.dataclass(frozen=True)
class Access:
    api_key: str = ""
    # A web page can reach loopback under a name of its own, which shows in `Host`. Elsewhere the
    # key keeps it out.
    checks_host: bool = True
    hosts: Collection[str] = ()
    origins: Collection[str] = ()

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        name = host if host.endswith("]") else host.rsplit(":", 1)[0]
        if self.checks_host and not is_loopback(name) and name not in self.hosts:
            raise Refusal(403, "this Host is not allowed; see --allow-host")
        origin = headers.get("origin")
        if origin not in (None, f"http://{host}", *self.origins):
            raise Refusal(403, "this Origin is not allowed; see --allow-origin")
        if self.api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.encode("latin-1"), self.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "the API key is missing or wrong", code="invalid_api_key")


class Guard:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, most_requests: int) -> None:
        self._app, self._access, self._metrics = app, access, metrics
        self._free_places = most_requests
        self._free_bytes = MOST_HELD_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            await send(message)

        try:
            self._access.check(scope)
            if scope["method"] == "POST":
                await self._post(scope, receive, counting)
            else:
                await self._app(scope, receive, counting)
        except Refusal as refusal:
            await refusal.response(scope, receive, counting)

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        headers["content-type"] = "application/json"  # `curl -d` calls it a form.
        self._check_size(int(headers.get("content-length", 0)))
        if not self._free_places:
            raise Refusal(429, "the queue is full", code="queue_full")
        self._free_places -= 1
        body = bytearray()
        try:
            try:
                if not await asyncio.wait_for(self._read(receive, body), PATIENCE_SECONDS):
                    return
            except asyncio.TimeoutError:
                raise Refusal(408, f"the body took over {PATIENCE_SECONDS} seconds") from None
            unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replaying() -> Message:
                return unread.pop() if unread else await receive()

            await self._app(scope, replaying, send)
        finally:
            self._free_places += 1
            self._free_bytes += len(body)

    async def _read(self, receive: Receive, body: bytearray) -> bool:
        """False if the client leaves."""
        while (message := await receive())["type"] == "http.request":
            chunk = message.get("body", b"")
            self._check_size(len(body) + len(chunk))
            if len(chunk) > self._free_bytes:
                raise Refusal(429, "the queue is full of large bodies", code="queue_full")
            self._free_bytes -= len(chunk)
            body += chunk
            if not message.get("more_body"):
                return True
        return False

    @staticmethod
    def _check_size(size: int) -> None:
        if size > MOST_BODY_BYTES:
            raise Refusal(413, f"the body has more than {MOST_BODY_BYTES >> 20} MiB")
