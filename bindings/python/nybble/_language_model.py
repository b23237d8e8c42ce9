"""A whole model on a device, and its tokenizer."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from nybble import _core
from nybble._backend import Backend
from nybble._chat.reader import Reply
from nybble._chat.template import ChatTemplate, Objects
from nybble._errors import FailedPreconditionError, finding_a_file
from nybble._vocabulary import Vocabulary

if TYPE_CHECKING:
    from nybble._engine import Engine


@dataclasses.dataclass(frozen=True)
class Template:
    """Text that may spell special tokens, such as <|im_end|>. A plain `str` never does."""

    text: str


class LanguageModel:
    """A GGUF file or a Hugging Face folder on a backend, for any number of threads and engines.

    `splitting_rule` is for a file whose tokenizer names none, or the wrong one. `lora` is an
    adapter to apply. `chat_template` is the text of one in Jinja, to use in place of the file's.

    What does not fit on a GPU, or in `gpu_memory` bytes of it, beside a cache of `context` tokens,
    runs on `host_threads` of the CPU. Name the engine's `draft_model`, whose cache needs room too.
    """

    def __init__(
        self,
        backend: Backend,
        path: str | os.PathLike[str],
        *,
        splitting_rule: str = "",
        lora: str | os.PathLike[str] | None = None,
        gpu_memory: int | None = None,
        context: int | None = None,
        draft_model: LanguageModel | None = None,
        host_threads: int = 0,
        chat_template: str | None = None,
    ) -> None:
        self._given_template = chat_template
        with finding_a_file():
            self._native: _core.LanguageModel = _core.load_language_model(
                backend._native,
                os.fsencode(path),
                splitting_rule,
                os.fsencode(lora or ""),
                gpu_memory or 0,
                context or 0,
                None if draft_model is None else draft_model._native,
                host_threads,
            )

    @property
    def vocabulary_size(self) -> int:
        return self._native.vocabulary_size()

    @property
    def trained_context(self) -> int:
        return self._native.trained_context()

    @property
    def host_bytes(self) -> int:
        """Of the weights that did not fit on the GPU."""
        return self._native.host_bytes()

    @functools.cached_property
    def suggested_sampling(self) -> dict[str, Any]:
        """The fields of a `Request` that the model's files suggest. None is used unless given."""
        names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
        values = zip(names, self._native.suggest_sampling(), strict=True)
        # With the digits that f32 has, 0.6 is as the file wrote it.
        return {
            name: value if name == "top_k" else float(f"{value:.7g}")
            for name, value in values
            if value >= 0
        }

    def tokenize(self, text: str | Template | Iterable[str | Template]) -> list[int]:
        """A prompt's tokens, with the one that the model starts a text with."""
        pieces = [text] if isinstance(text, (str, Template)) else text
        return self._native.tokenize(
            [(each.text, True) if isinstance(each, Template) else (each, False) for each in pieces],
            None,
        )

    def detokenize(self, tokens: Sequence[int]) -> str:
        """Control tokens have no text."""
        return self._native.detokenize(tokens)

    def chat(self, messages: Objects, **options: Any) -> Reply:
        """`Engine.chat`, on an engine for one sequence that the first call makes."""
        return self._engine.chat(messages, **options)

    def chat_prompt(
        self, messages: Objects, tools: Objects | None = None, **variables: Any
    ) -> list[int]:
        """The tokens that `chat` starts from. Whatever the arguments hold stays text."""
        return self._template.prompt(messages, tools, variables)

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self._native)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if self._given_template is not None:
            return ChatTemplate(self._vocabulary, self._given_template, None)
        if not (text := self._native.chat_template("")):
            raise FailedPreconditionError("the model has no chat template, and none was given")
        return ChatTemplate(self._vocabulary, text, self._native.chat_template("tool_use"))

    @functools.cached_property
    def _engine(self) -> Engine:
        from nybble._engine import Engine

        # With a copy there is no cycle of references, so the device's memory is freed promptly.
        return Engine(copy.copy(self), sequences=1)
