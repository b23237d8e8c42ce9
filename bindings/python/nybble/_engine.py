"""Many requests at once on one model."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Generator
from typing import Any, Literal, Protocol, get_args

import numpy as np

from nybble import _core
from nybble._arrays import DTYPES, FLOAT_DTYPES
from nybble._chat.reader import Reader, Reply
from nybble._chat.template import Objects
from nybble._errors import Error, index_of
from nybble._language_model import LanguageModel
from nybble._request import Finish, Mask, Output, Prediction, Request, joined
from nybble._stream import number_of
from nybble.ops import Precision

_FINISHES: tuple[Finish | None, ...] = (None, *get_args(Finish))


@dataclasses.dataclass(frozen=True)
class EngineUsage:
    waiting: int
    running: int
    held_tokens: int  # Of the cache, in whole pages, by running requests.
    preemptions: int  # How often a request has had to give its pages up.
    drafted_tokens: int = 0  # As in `Output`, for all requests so far.
    accepted_tokens: int = 0


class _Outputs(Protocol):
    """Where a request's outputs go."""

    def append(self, output: Output, /) -> None: ...


@dataclasses.dataclass
class _Pending:
    """A request that has not had its last output. The native engine calls it as the mask."""

    outputs: _Outputs
    mask: Mask | None
    raised: BaseException | None = None

    def __call__(self, generated: bytes, words: int) -> bytes | None:
        allowed = np.full(words, 0xFFFFFFFF, np.uint32)
        try:
            if self.mask:
                self.mask(np.frombuffer(generated, np.int32), allowed)
        except BaseException as error:
            self.raised = error
            return None
        return bytes(allowed)


def _prediction(
    position: int, token: int, score: float, likeliest: list[tuple[int, float]], logits: bytes
) -> Prediction:
    values = np.frombuffer(logits, np.float32) if logits else None
    return Prediction(position, token, score, dict(likeliest), values)


class Engine:
    """Runs requests together, first come first served.

    It starts no thread. Any thread may call anything, and steps take turns. The options are those
    of `EngineOptions` in C++, where a cache of "uint8" has 8 bits and a scale for each head.
    """

    def __init__(
        self,
        model: LanguageModel,
        *,
        context: int | None = None,
        sequences: int = 64,
        batch: int = 512,
        cache_tokens: int | None = None,
        cache_type: Literal["float16", "bfloat16", "uint8"] = "float16",
        reuse_prefixes: bool = True,
        batch_invariant: bool = False,
        activations: Literal["float32", "float16", "bfloat16"] = "float32",
        precision: Precision = "default",
        draft_tokens: int = 0,
        draft_model: LanguageModel | None = None,
    ) -> None:
        self.model = model
        self._native = _core.create_engine(
            model._native,
            context or 0,
            sequences,
            batch,
            cache_tokens or 0,
            index_of(cache_type, DTYPES, "cache_type"),
            bool(reuse_prefixes),
            bool(batch_invariant),
            index_of(activations, FLOAT_DTYPES, "activations"),
            number_of("precision", precision),
            draft_tokens,
            None if draft_model is None else draft_model._native,
        )
        self._turn = threading.Lock()  # Held through a step.
        self._lock = threading.Lock()  # Held only briefly. It guards `_pending`.
        self._pending: dict[int, _Pending] = {}
        self._for_step: collections.deque[Output] = collections.deque()

    @property
    def context(self) -> int:
        """The most tokens of one request."""
        return self._native.context()

    @property
    def cache_tokens(self) -> int:
        return self._native.cache_tokens()

    @property
    def usage(self) -> EngineUsage:
        return EngineUsage(*self._native.usage())

    @property
    def is_idle(self) -> bool:
        """Whether every request has had its last output."""
        with self._lock:
            return not self._pending and not self._for_step

    def submit(self, request: Request) -> int:
        """Queues a request, whose outputs `step` will give under this id."""
        return self._submit(request, self._for_step)

    def cancel(self, id: int) -> None:
        """The request ends in the next step, unless it has ended already."""
        self._native.cancel(id)

    def step(self) -> list[Output]:
        """Computes one batch. A request's failure is in its own output, and is not raised."""
        with self._turn:
            self._advance()
            return [self._for_step.popleft() for _ in range(len(self._for_step))]

    def stream(self, request: Request) -> Generator[Output, None, None]:
        """Steps for one request, and raises its failure. Leaving early cancels it."""
        outputs: collections.deque[Output] = collections.deque()
        id = self._submit(request, outputs)
        try:
            while True:
                while not outputs:
                    with self._turn:
                        if not outputs:
                            self._advance()
                output = outputs.popleft()
                if output.error:
                    raise output.error
                yield output
                if output.finish:
                    return
        finally:
            self.cancel(id)

    def generate(self, request: Request) -> Output:
        """All of `stream`'s outputs as one."""
        return joined(list(self.stream(request)))

    def chat(self, messages: Objects, **options: Any) -> Reply:
        """The model's next turn, after messages in OpenAI's form.

        The options are the fields of `Request`, and these:

        - `tools`, `tool_choice` and `parallel_tool_calls`, as OpenAI has them.
        - `schema`, a JSON schema that the answer must meet.
        - `variables` for the template, such as {"enable_thinking": False}.
        """
        request, reader = self._start_chat(messages, options)
        return reader.read(self.generate(request))

    def stream_chat(self, messages: Objects, **options: Any) -> Generator[Reply, None, None]:
        """The same, part by part. Leaving early cancels it."""
        request, reader = self._start_chat(messages, options)
        with contextlib.closing(self.stream(request)) as outputs:
            yield from map(reader.read, outputs)

    def _start_chat(self, messages: Objects, options: dict[str, Any]) -> tuple[Request, Reader]:
        names = options.keys() & {field.name for field in dataclasses.fields(Request)}
        fields = {name: options.pop(name) for name in names}
        turn = self.model._template.turn(messages, self.context, **options)
        return turn.request(**fields), turn.reader()

    def _submit(self, request: Request, outputs: _Outputs) -> int:
        prompt, stop = request.prompt, request.stop
        if isinstance(prompt, bytes):
            raise TypeError("prompt must be a str or tokens, not bytes")
        request = dataclasses.replace(
            request,
            prompt=self.model.tokenize(prompt) if isinstance(prompt, str) else prompt,
            stop=[stop] if isinstance(stop, str) else stop,
            bias=dict(request.bias),
        )
        pending = _Pending(outputs, request.mask)
        with self._lock:
            id = self._native.submit(request, pending if request.mask else None)
            self._pending[id] = pending
        return id

    def _advance(self) -> None:
        self._deliver(self._native.step())

    def _deliver(self, stepped: list[_core._Output]) -> list[Error]:
        """Returns the engine's errors among them."""
        errors = []
        with self._lock:
            for id, tokens, text, predicted, read, reused, finish, error, guesses in stepped:
                pending = self._pending.pop(id) if finish else self._pending[id]
                predictions = [_prediction(*each) for each in predicted]
                ending = _FINISHES[finish], pending.raised or error
                output = Output(id, tokens, text, predictions, read, reused, *ending, *guesses)
                pending.outputs.append(output)
                if error:
                    errors.append(error)
        return errors
