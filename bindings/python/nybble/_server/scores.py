"""Log probabilities, in step with the text."""

from __future__ import annotations

import codecs
import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nybble._request import Output, Prediction
from nybble._vocabulary import Vocabulary


def finite(log_probability: float) -> float:
    """JSON has no infinity, and this is OpenAI's stand-in."""
    return max(-9999.0, log_probability)


class Scored(NamedTuple):
    prediction: Prediction
    start: int  # In characters of the text.
    end: int


class Scores:
    """Holds each token back until all its text is out, so that none shows part of a stop string."""

    def __init__(self, vocabulary: Vocabulary, spelled: Collection[int] = ()) -> None:
        self._tokens = vocabulary.tokens
        self._spelled = spelled
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoded = 0
        self._released = 0
        self._held: collections.deque[Scored] = collections.deque()

    def bytes_of(self, token: int) -> bytes:
        """A token that has no text shows its spelling."""
        info = self._tokens[token]
        return info.bytes or info.spelling.encode(errors="surrogateescape")

    def text_of(self, token: int) -> str:
        return self.bytes_of(token).decode(errors="backslashreplace")

    def offsets(self, tokens: Sequence[int]) -> list[int]:
        """Where each starts when all are spelled out, and then where the last ends."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        offsets = [0]
        for token in tokens:
            offsets.append(offsets[-1] + len(decoder.decode(self.bytes_of(token))))
        return offsets

    def release(self, predictions: Sequence[Prediction], output: Output) -> list[Scored]:
        for prediction in predictions:
            token, start = prediction.token, self._decoded
            data = self.bytes_of(token) if token in self._spelled else self._tokens[token].bytes
            self._decoded += len(self._decoder.decode(data))
            is_in_character = bool(self._decoder.getstate()[0])
            self._held.append(Scored(prediction, start, self._decoded + is_in_character))
        self._released += len(output.text)
        is_all_out = output.finish not in (None, "stop")
        released = []
        while self._held and (is_all_out or self._held[0].end <= self._released):
            released.append(self._held.popleft())
        return released
