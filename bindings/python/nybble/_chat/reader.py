"""Parts a model's text, as it comes, into reasoning, the answer and tool calls."""

from __future__ import annotations

import dataclasses
import json
import secrets
import string
from typing import Any

from nybble._chat.calls import CallSyntax, Cursor, Schemas
from nybble._request import Output


@dataclasses.dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass
class Reply:
    """A model's turn or, in a stream, what is new in it. Tool calls come whole, at its end."""

    text: str
    reasoning: str
    tool_calls: list[ToolCall]
    output: Output  # What it was read from, with the tokens and the finish.

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, to add to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for call in self.tool_calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False)
            function = {"name": call.name, "arguments": arguments}
            entry = {"id": call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message


@dataclasses.dataclass(frozen=True)
class Thinking:
    """The marks around a model's reasoning. A label may follow the first."""

    opening: str
    closing: str
    label: str = ""

    @property
    def start(self) -> str:
        return self.opening + self.label


THINKINGS = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>", "<channel|>", "thought"),
)


@dataclasses.dataclass(frozen=True)
class Expectation:
    """What a turn may hold."""

    thinking: Thinking | None = None
    is_thinking: bool = False  # The prompt has opened the reasoning.
    starts_with_space: bool = False  # As every text does for the model's tokenizer.
    is_harmony: bool = False  # It has channels in place of marks.
    syntax: CallSyntax | None = None
    schemas: Schemas = dataclasses.field(default_factory=dict)
    several_calls: bool = True


def _new_id() -> str:
    """In the one form that every template takes."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


class Reader:
    """The white space around reasoning and around calls belongs to neither side."""

    def __init__(self, expected: Expectation) -> None:
        self._expected = expected
        self._thinking = expected.thinking  # Until it is over, or cannot come.
        self._is_thinking = expected.is_thinking
        self._drops_space = expected.is_thinking or expected.starts_with_space
        self._has_answered = False
        self._held = ""
        self._calls: list[str] = []  # All the text from the first call on.

    def read(self, output: Output) -> Reply:
        reply = Reply("", "", [], output)
        is_last = output.finish is not None
        if self._calls:
            self._calls.append(output.text)
        else:
            self._held += output.text
            self._read_text(reply, is_last)
        if is_last and self._calls:
            self._read_calls(reply)
        return reply

    def _read_text(self, reply: Reply, is_last: bool) -> None:
        if self._thinking:
            reply.reasoning = self._take_reasoning(self._thinking, is_last)
        if not self._thinking:
            reply.text = self._take_answer(is_last)

    def _take_until(self, mark: str, is_last: bool) -> tuple[str, bool]:
        """The text that surely comes before any `mark`, and whether the mark has come."""
        held = self._held
        end = found = held.find(mark)
        if found < 0:
            starts = range(max(0, len(held) - len(mark) + 1), len(held))
            end = next((at for at in starts if mark.startswith(held[at:])), len(held))
        taken = held if found < 0 and is_last else held[:end].rstrip()
        self._held = held[len(taken) :]
        return taken, found >= 0

    def _drop_space(self) -> None:
        if self._drops_space:
            self._held = self._held.lstrip()
            self._drops_space = not self._held

    def _take_reasoning(self, thinking: Thinking, is_last: bool) -> str:
        if not self._is_thinking:
            start = self._held.lstrip()
            if not start.startswith(thinking.start):
                if is_last or not thinking.start.startswith(start):
                    self._thinking = None
                return ""
            self._held = start.removeprefix(thinking.start)
            self._is_thinking = self._drops_space = True
        self._drop_space()
        reasoning, is_over = self._take_until(thinking.closing, is_last)
        if is_over:
            self._held = self._held.lstrip().removeprefix(thinking.closing)
            self._thinking = None
            self._drops_space = True
        return reasoning

    def _take_answer(self, is_last: bool) -> str:
        self._drop_space()
        syntax = self._expected.syntax
        if syntax and syntax.is_whole_answer and not self._has_answered:
            start = self._held.lstrip()
            if not start and not is_last:
                return ""
            text, is_call = "", start.startswith(syntax.opening)
            self._has_answered = True
            if not is_call:
                return self._take_answer(is_last)
        elif syntax and not syntax.is_whole_answer:
            text, is_call = self._take_until(syntax.opening, is_last)
        else:
            text, self._held, is_call = self._held, "", False
        if is_call:
            self._calls.append(self._held)
        return text

    def _read_calls(self, reply: Reply) -> None:
        """What is no call after all stays text, so nothing is lost."""
        syntax, text, at = self._expected.syntax, "".join(self._calls), 0
        assert syntax
        while (start := text.find(syntax.opening, at)) >= 0:
            cursor = Cursor(text, start)
            try:
                calls = syntax.read(cursor, self._expected.schemas)
                json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
            except (ValueError, RecursionError):
                break
            reply.text += text[at:start].rstrip()
            reply.tool_calls += [ToolCall(_new_id(), *call) for call in calls]
            at = cursor.at
        reply.text += text[at:].rstrip() if reply.tool_calls else text
        if not self._expected.several_calls:
            del reply.tool_calls[1:]
