"""Holds a turn to a schema or to tool calls, with llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from nybble._chat.harmony import HARMONY
from nybble._chat.reader import Expectation
from nybble._errors import ParameterError
from nybble._request import Mask

if TYPE_CHECKING:
    from nybble._vocabulary import Vocabulary

MOST_SCHEMA_BYTES = 1 << 20
# Given free white space, a model may write nothing else until the context is full.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class _Tokenizer:
    """A vocabulary as llguidance wants one. No text of a grammar matches its special tokens."""

    def __init__(self, vocabulary: Vocabulary, eos: int) -> None:
        self._vocabulary = vocabulary
        self.bos_token_id, self.eos_token_id = None, eos
        self.tokens = [each.bytes for each in vocabulary.tokens]
        self.special_token_ids = []
        for token, each in enumerate(vocabulary.tokens):
            if each.is_special or each.is_end or not each.bytes:
                self.special_token_ids.append(token)
                self.tokens[token] = b"<[%d]>" % token
        self._of_byte = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The tokens must spell these very bytes, with no space added and nothing normalised."""
        # The control character takes any such space, and merges with nothing.
        found = self._vocabulary.tokenize([("\x02" + text.decode(), False)])
        tokens, rest = [], text
        while found and rest.endswith(self.tokens[found[-1]]):
            tokens.append(found.pop())
            rest = rest.removesuffix(self.tokens[tokens[-1]])
        return [self._of_byte[byte] for byte in rest if byte in self._of_byte] + tokens[::-1]


def _json_rule(schema: dict[str, Any], is_strict: bool) -> str:
    leniency = {"lenient": not is_strict, "coerce_one_of": not is_strict}
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | leniency})


def _without(mark: str) -> str:
    """Any text that lacks the mark."""
    escaped = re.sub(r"([][|/{}])", r"\\\1", mark)
    return f"/(?s:.*)/ & ~/(?s:.*){escaped}(?s:.*)/"


class _Matching:
    """One request's mask."""

    def __init__(self, matcher: llguidance.LLMatcher, parameter: str) -> None:
        self._matcher = matcher
        self._parameter = parameter
        self._consumed = 0

    def __call__(self, generated: NDArray[np.int32], allowed: NDArray[np.uint32]) -> None:
        self._matcher.consume_tokens(generated[self._consumed :].tolist())
        self._consumed = len(generated)
        allowed[:] = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(allowed)]
        _check(self._matcher, self._parameter)


def _check(matcher: llguidance.LLMatcher, parameter: str) -> None:
    if matcher.is_error():
        reason = matcher.get_error().strip().partition("\n")[0][:1000]
        raise ParameterError(parameter, f"it cannot be enforced: {reason}")


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._specials = vocabulary.specials
        ends = [token for token, each in enumerate(vocabulary.tokens) if each.is_end]
        if not ends:
            raise ParameterError("schema", "this model has no token to end a text with")
        tokenizer = _Tokenizer(vocabulary, ends[0])
        self._tokenizer = llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(tokenizer), eos_token=ends
        )

    def masks(
        self,
        expected: Expectation,
        schema: dict[str, Any] | None,
        strict_tools: Collection[str],
        must_call: bool,
    ) -> Callable[[], Mask]:
        """Gives a function that makes a mask for each request."""
        rules = [self._start(expected)]
        answers = []
        if syntax := expected.syntax:
            calls = []
            for index, (name, parameters) in enumerate(expected.schemas.items()):
                calls.append(syntax.call_rule(self._term, name, f"arguments{index}"))
                arguments = {"type": "object"} | (parameters or {"additionalProperties": False})
                rules.append(f"arguments{index}: {_json_rule(arguments, name in strict_tools)}")
            rules.append(f"call: {' | '.join(calls)}")
            rules.append(f"calls: {syntax.calls_rule(self._term, expected.several_calls)}")
            answers.append("calls")
        final = HARMONY.final_rule(self._term) if expected.is_harmony else ""
        if not must_call and schema is not None:
            rules.append(f"json: {_json_rule(schema, True)}")
            answers.append(f"{final} json")
        elif not must_call and expected.is_harmony:
            answers.append(f"{final} /(?s:.*)/")
        elif not must_call and syntax and syntax.is_whole_answer:
            answers.append(r"/[^{\s](?s:.*)/")
        elif not must_call and syntax:
            rules.append(f"TEXT: {_without(syntax.opening)}")
            answers.append("TEXT calls?")
        grammar = "\n".join([*rules, f"answer: {' | '.join(answers)}"])

        parameter = "tools" if must_call or schema is None else "schema"
        if len(grammar) > MOST_SCHEMA_BYTES:
            raise ParameterError(parameter, "a schema may have at most 1 MiB")
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        _check(matcher, parameter)
        return lambda: _Matching(matcher.deep_copy(), parameter)

    def _term(self, text: str) -> str:
        token = self._specials.get(text)
        return json.dumps(text, ensure_ascii=False) if token is None else f"<[{token}]>"

    def _start(self, expected: Expectation) -> str:
        """Reasoning is free, and the answer follows it."""
        if expected.is_harmony:
            return HARMONY.start_rule(self._term)
        if not (thinking := expected.thinking):
            return "start: answer"
        closing = self._term(thinking.closing)
        if thinking.closing in self._specials:
            thought = f"thought: THOUGHT {closing}\nTHOUGHT: {_without(thinking.closing)}"
        else:
            thought = f"thought[lazy]: /(?s:.*)/ {closing}"
        reasoning = r'thought ("\n" | "\n\n")?'
        if not expected.is_thinking:
            label = self._term(thinking.label) if thinking.label else ""
            reasoning = f"({self._term(thinking.opening)} {label} {reasoning})?"
        return f"start: {reasoning} answer\n{thought}"
