"""gpt-oss's replies: several messages, each with a header that names a channel or a function."""

from __future__ import annotations

import re

from nybble._chat.calls import Call, CallSyntax, Cursor, Lark, Schemas, checked_call
from nybble._chat.reader import Expectation, Reader, Reply

_RECIPIENT = r"to=(?:functions\.)?([^\s<]+)"


class Harmony(CallSyntax):
    """The engine always shows its marks."""

    sign = "<|message|>"
    opening = "to="

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        name = cursor.match(rf"{_RECIPIENT}.*?<\|message\|>")
        call = checked_call(name, cursor.json())
        cursor.at = len(cursor.text)  # A call ends the turn.
        return [call]

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        recipient, channel = lark(f" to=functions.{name}"), f'{lark("<|channel|>")} "commentary"'
        header = f"({channel} {recipient} | {recipient} {channel})"
        return f"{header} {self._content_type(lark)} {lark('<|message|>')} {arguments}"

    def calls_rule(self, lark: Lark, several: bool) -> str:
        return "call"

    @staticmethod
    def _content_type(lark: Lark) -> str:
        return f'(" " {lark("<|constrain|>")}? "json")?'

    def start_rule(self, lark: Lark) -> str:
        """Free reasoning, and then the rule `answer`."""
        header = f'{lark("<|channel|>")} "analysis" {lark("<|message|>")}'
        thought = f'{header} /(?s:.*)/ {lark("<|end|>")} {lark("<|start|>")} "assistant"'
        return f"start: ({thought})? answer"

    def final_rule(self, lark: Lark) -> str:
        """What comes before the text of an answer."""
        return f'{lark("<|channel|>")} "final" {self._content_type(lark)} {lark("<|message|>")}'


HARMONY = Harmony()


class HarmonyReader(Reader):
    def __init__(self, expected: Expectation) -> None:
        super().__init__(expected)
        self._header: str | None = None  # Of the message that is being read.

    def _read_text(self, reply: Reply, is_last: bool) -> None:
        while True:
            if self._header is None:
                header, mark, rest = self._held.partition("<|message|>")
                if not mark:
                    if is_last and "<|" not in header:  # It wrote no header at all.
                        reply.text += header
                    return
                if self._expected.syntax and (recipient := re.search(_RECIPIENT, header)):
                    self._calls.append(self._held[recipient.start() :])
                    return
                self._header, self._held = header, rest
            text, is_over = self._take_until("<|end|>", is_last)
            if "<|channel|>analysis" in self._header:
                reply.reasoning += text
            else:
                reply.text += text
            if not is_over:
                return
            self._header, self._held = None, self._held.partition("<|end|>")[2]
