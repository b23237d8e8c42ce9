"""Serve a model under OpenAI's API."""

from __future__ import annotations

import argparse
import gc
import os
import resource
import signal
import socket
import sys
from typing import Any

from nybble._commands.options import BadUsage, start_engine, within
from nybble._commands.terminal import remark
from nybble._errors import UnavailableError


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on. Only loopback needs no key")
    add("--port", type=within(0, 65535), default=8000, help="8000 by default; 0 takes a free one")
    add("--api-key", help="What clients must send; by default NYBBLE_API_KEY")
    add("--allow-host", action="append", default=[], help="A further name that Host may have")
    add("--allow-origin", action="append", default=[], help="A web page's, as https://example.com")
    add("--name", help="The model's name. With this, a request for another name is refused")
    add("--sequences", type=within(1), default=64, help="The most answers in one pass")
    add("--queue", type=within(0), default=1024, help="The most that wait beside those")
    add("--no-prefix-reuse", action="store_true", help="Keep secret that prompts began alike")


def run(options: argparse.Namespace) -> None:
    from nybble._server.guard import Access, is_loopback
    from nybble._server.server import Server, listen

    key = options.api_key or os.environ.get("NYBBLE_API_KEY", "")
    address: Any
    try:
        family, _, _, _, address = socket.getaddrinfo(options.host, options.port)[0]
        is_local = is_loopback(address[0])
        if not is_local and not key:
            raise BadUsage(f"{options.host} is not loopback, so set NYBBLE_API_KEY or --api-key")
        listener = listen(family, address)
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"cannot listen on {options.host}:{options.port}: {error}") from None
    hosts = {host.lower() for host in (options.host, *options.allow_host)}
    origins = [origin.rstrip("/") for origin in options.allow_origin]
    access = Access(key, is_local or bool(options.allow_host), hosts, origins)

    engine = start_engine(options, options.sequences, not options.no_prefix_reuse)
    engine.model._vocabulary  # noqa: B018 - it is made now, and not in the first request.
    is_path = os.path.lexists(options.model)  # Where it lies is none of the clients' business.
    name = os.path.basename(os.path.abspath(options.model)) if is_path else options.model
    name = options.name or os.fsencode(name).decode(errors="replace").removesuffix(".gguf")
    server = Server(engine, access, name, not options.name, options.sequences + options.queue)

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setswitchinterval(0.0005)  # A step waits for the GIL once for each grammar.
    gc.freeze()  # Or else full collections would walk the vocabulary.
    # uvicorn raises the signal again once it has stopped, which would end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: server.stop())
    host, port = listener.getsockname()[:2]
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    remark(f"serving {name} at {url}, with a context of {engine.context} tokens")
    server.run(listener)
