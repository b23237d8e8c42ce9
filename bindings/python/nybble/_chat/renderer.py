"""Has untrusted templates rendered by processes that run sandbox.py."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from typing import Any

from nybble._errors import ParameterError, UnavailableError

MOST_SECONDS = 5.0  # Of processor time, so that a busy machine fails no template.


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()


class _Worker:
    def __init__(self) -> None:
        if not importlib.util.find_spec("jinja2"):
            message = "chat templates need jinja2: install the extra nybble[serve]"
            raise ModuleNotFoundError(message, name="jinja2")
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("sandbox.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is not meant for it.
        )
        self.end = weakref.finalize(self, _end, self.process)

    def ask(self, job: bytes) -> bytes:
        """The answer is empty or cut short if the process ends."""
        assert self.process.stdin and self.process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.write(job + b"\n")
                self.process.stdin.flush()
            return self.process.stdout.readline()
        except BaseException:
            self.end()
            raise


# There are as many as have ever been needed at once. After a fork, `poll` takes each for ended.
_idle: list[_Worker] = []


def _take_worker() -> _Worker:
    with contextlib.suppress(IndexError):
        while (worker := _idle.pop()).process.poll() is not None:
            worker.end()
        return worker
    return _Worker()


def render(source: str, variables: dict[str, Any]) -> str:
    job = json.dumps([source, variables, MOST_SECONDS]).encode()
    worker = _take_worker()
    answer = worker.ask(job)
    if not answer.endswith(b"\n"):
        status = worker.process.wait()
        worker.end()
        if status != -signal.SIGPROF:
            raise UnavailableError(f"the chat template's process ended with status {status}")
        raise ParameterError("messages", f"the chat template ran for over {MOST_SECONDS:g} seconds")
    _idle.append(worker)
    result: dict[str, str] = json.loads(answer)
    if "error" in result:
        raise ParameterError("messages", f"the chat template failed: {result['error']}")
    return result["text"]
