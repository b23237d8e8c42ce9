"""A model's tokens, as chat templates and grammars need them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import NamedTuple

from nybble import _core
from nybble._errors import Error, ParameterError


class TokenInfo(NamedTuple):
    spelling: str
    bytes: bytes  # What it adds to an output's text.
    is_special: bool
    is_end: bool


class Vocabulary:
    def __init__(self, model: _core.LanguageModel) -> None:
        self._model = model
        self.tokens = [TokenInfo(*model.describe(each)) for each in range(model.vocabulary_size())]
        self.specials = {
            each.spelling: token for token, each in enumerate(self.tokens) if each.is_special
        }
        # By the names that templates have for them.
        named = {"bos_token": model.bos(), "eos_token": model.eos()}
        self.named = {
            name: self.tokens[token].spelling for name, token in named.items() if token is not None
        }
        first = self.tokenize([("a", False)])
        self.adds_space = bool(first) and self.tokens[first[0]].bytes.startswith(b" ")

    def fitting(
        self, pieces: Sequence[tuple[str, bool]], context: int, parameter: str
    ) -> list[int]:
        """A prompt's tokens. One that is too long is refused without reading it all."""
        try:
            tokens = self.tokenize(pieces, context + 1)
        except Error as error:
            raise ParameterError(parameter, str(error)) from None
        if len(tokens) > context:
            raise ParameterError.too_long(parameter, context)
        return tokens

    def tokenize(self, pieces: Sequence[tuple[str, bool]], most: int = sys.maxsize) -> list[int]:
        """Each piece says whether it may spell special tokens. Nothing is added at the ends."""
        return self._model.tokenize(pieces, most)
