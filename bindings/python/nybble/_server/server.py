"""The socket, and the server that answers on it."""

from __future__ import annotations

import logging
import socket

import uvicorn
import uvloop

from nybble._engine import Engine
from nybble._server.answer import Service
from nybble._server.app import create_app
from nybble._server.guard import PATIENCE_SECONDS, Access
from nybble._server.metrics import Metrics
from nybble._server.stepper import Stepper


def listen(family: socket.AddressFamily, address: tuple[str, int]) -> socket.socket:
    listener = socket.create_server(address, family=family, backlog=2048)
    # Connections inherit it: the kernel drops one whose client reads nothing for this long.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, PATIENCE_SECONDS * 1000)
    return listener


class Server:
    """`most_requests` counts sequences that run and that wait."""

    def __init__(
        self, engine: Engine, access: Access, name: str, takes_any_name: bool, most_requests: int
    ) -> None:
        self._stepper = Stepper(engine)
        service = Service(name, self._stepper, Metrics(engine), most_requests)
        config = uvicorn.Config(
            create_app(service, access, takes_any_name),
            http="httptools",
            ws="none",
            lifespan="off",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # Longer than clients', so that it is they who close.
        )
        self._uvicorn = uvicorn.Server(config)

    def run(self, listener: socket.socket) -> None:
        """Until `stop`, SIGTERM or SIGINT, and then until the running answers have ended."""

        async def serve() -> None:
            with self._stepper.running():
                await self._uvicorn.serve([listener])
            if self._uvicorn.force_exit:  # It would log each answer that is cut short.
                logging.getLogger("uvicorn.error").disabled = True

        uvloop.run(serve())

    def stop(self) -> None:
        self._uvicorn.should_exit = True
