"""What becomes of one request's outputs: an entry of `choices`, whole or in parts."""

from __future__ import annotations

import dataclasses
from typing import Any, Protocol

from nybble._chat.template import Turn
from nybble._request import Output, Prediction, Request
from nybble._server.scores import Scores, finite
from nybble._vocabulary import Vocabulary

_REASONS = {None: None, "end": "stop", "stop": "stop", "length": "length", "context": "length"}


class Choice(Protocol):
    request: Request

    def part(self, output: Output) -> dict[str, Any] | None:
        """For a stream. There is none if nothing is new."""

    def whole(self, output: Output) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class Plan:
    """What one body asks for."""

    choices: list[Choice]
    id_prefix: str
    whole_object: str
    part_object: str


class ChatChoice:
    def __init__(self, turn: Turn, vocabulary: Vocabulary, fields: dict[str, Any]) -> None:
        self.request = turn.request(**fields)
        self._reader = turn.reader()
        self._scores = Scores(vocabulary, turn.spelled) if self.request.log_probabilities else None
        self._has_begun = False

    def part(self, output: Output) -> dict[str, Any] | None:
        choice = self.whole(output)
        delta = {key: value for key, value in choice.pop("message").items() if value}
        has_scores = choice["logprobs"] and choice["logprobs"]["content"]
        if len(delta) == 1 and not has_scores and not output.finish:
            return None
        if self._has_begun:
            del delta["role"]
        else:
            delta.setdefault("content", "")
        self._has_begun = True
        for index, call in enumerate(delta.get("tool_calls", ())):
            call["index"] = index
        choice["delta"] = delta
        return choice

    def whole(self, output: Output) -> dict[str, Any]:
        reply = self._reader.read(output)
        message, reason = reply.message, _REASONS[output.finish]
        message["refusal"] = None
        if reply.tool_calls:
            message["content"] = reply.text or None
            reason = "tool_calls" if reason == "stop" else reason
        logprobs = self._scores and self._logprobs(self._scores, output)
        return {"message": message, "logprobs": logprobs, "finish_reason": reason}

    @staticmethod
    def _logprobs(scores: Scores, output: Output) -> dict[str, Any]:
        def entry(token: int, score: float) -> dict[str, Any]:
            data = list(scores.bytes_of(token))
            return {"token": scores.text_of(token), "logprob": finite(score), "bytes": data}

        predictions = output.predictions[:-1] if output.finish == "end" else output.predictions
        content = [
            entry(each.token, each.log_probability)
            | {"top_logprobs": [entry(*pair) for pair in each.likeliest.items()]}
            for each, _, _ in scores.release(predictions, output)
        ]
        return {"content": content, "refusal": None}


class TextChoice:
    """`text` is the prompt's, which comes first if it is `echoed`."""

    def __init__(self, request: Request, vocabulary: Vocabulary, text: str, echoed: bool) -> None:
        self.request = request
        self._scores = Scores(vocabulary) if request.log_probabilities else None
        self._text = text
        self._must_echo = echoed
        self._of_prompt: list[Prediction] = []

    def part(self, output: Output) -> dict[str, Any] | None:
        if not output.tokens and not output.finish:
            self._of_prompt += output.predictions
            return None
        choice = self.whole(output)
        has_scores = choice["logprobs"] and choice["logprobs"]["tokens"]
        return choice if choice["text"] or has_scores or output.finish else None

    def whole(self, output: Output) -> dict[str, Any]:
        logprobs = self._scores and self._logprobs(self._scores, output)
        text = self._text + output.text if self._must_echo else output.text
        self._must_echo = False
        return {"text": text, "logprobs": logprobs, "finish_reason": _REASONS[output.finish]}

    def _logprobs(self, scores: Scores, output: Output) -> dict[str, Any]:
        first_generated = len(output.predictions) - len(output.tokens)
        rows: list[tuple[int, Prediction | None, int]] = []
        if self._must_echo:
            prompt = [int(token) for token in self.request.prompt]
            *offsets, end = scores.offsets(prompt)
            added = end - len(self._text)  # The tokenizer may have put BOS or a space first.
            predictions = [None, *self._of_prompt, *output.predictions[:first_generated]]
            rows += zip(prompt, predictions, (max(0, at - added) for at in offsets), strict=True)
        for each, start, _ in scores.release(output.predictions[first_generated:], output):
            rows.append((each.token, each, len(self._text) + start))

        def likeliest(each: Prediction) -> dict[str, float]:
            """Where tokens have the same text, the likeliest stands for them."""
            found: dict[str, float] = {}
            for token, score in (*each.likeliest.items(), (each.token, each.log_probability)):
                found.setdefault(scores.text_of(token), finite(score))
            return found

        return {
            "tokens": [scores.text_of(token) for token, _, _ in rows],
            "token_logprobs": [each and finite(each.log_probability) for _, each, _ in rows],
            "top_logprobs": [each and likeliest(each) for _, each, _ in rows],
            "text_offset": [offset for _, _, offset in rows],
        }
