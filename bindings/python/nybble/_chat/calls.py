"""The ways in which families of models write tool calls: how to read each, and its grammar."""

from __future__ import annotations

import abc
import contextlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeAlias

Call: TypeAlias = tuple[str, dict[str, Any]]  # A function's name and arguments.
Schemas: TypeAlias = Mapping[str, dict[str, Any]]  # Of each function's arguments.
Lark: TypeAlias = Callable[[str], str]  # Turns a text or a special token into a grammar's term.


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(strict=False, parse_constant=_no_constant)


class Cursor:
    """Passes over white space before each part. What is not there is a ValueError."""

    def __init__(self, text: str, at: int) -> None:
        self.text = text
        self.at = at

    def match(self, pattern: str) -> str:
        """Gives the pattern's one group."""
        found = re.compile(rf"\s*{pattern}", re.DOTALL).match(self.text, self.at)
        if not found:
            raise ValueError(f"expected {pattern}")
        self.at = found.end()
        return found[1]

    def accept(self, literal: str) -> bool:
        return bool(self.match(f"({re.escape(literal)}|)"))

    def expect(self, literal: str) -> None:
        self.match(f"({re.escape(literal)})")

    def json(self) -> Any:
        self.expect("")
        value, self.at = _DECODER.raw_decode(self.text, self.at)
        return value


def checked_call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):
        arguments = _DECODER.decode(arguments)
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return name, arguments


def _call_in(value: object) -> Call:
    if not isinstance(value, dict):
        raise ValueError("not a call")
    return checked_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _object_rule(lark: Lark, name: str, key: str, arguments: str) -> str:
    start = '{"name": ' + json.dumps(name, ensure_ascii=False) + f', "{key}": '
    return f"{lark(start)} {arguments} {lark('}')}"


class CallSyntax(abc.ABC):
    sign: str  # A template that holds this uses the syntax.
    opening: str
    marks: tuple[str, ...] = ()  # What may be special tokens.
    is_whole_answer = False  # The opening counts only at the answer's start.
    has_json_arguments = True  # Otherwise a grammar cannot hold them to a schema.
    has_short_ids = False  # The template wants ids of nine letters and digits.

    @abc.abstractmethod
    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        """Reads what starts with one opening."""

    @abc.abstractmethod
    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        """`arguments` is the rule for them in JSON."""

    def calls_rule(self, lark: Lark, several: bool) -> str:
        """In terms of the rule `call`. Further lines may define what `call_rule` uses."""
        return "call+" if several else "call"


class Hermes(CallSyntax):
    """Qwen2.5, Qwen3, Hermes."""

    sign = opening = "<tool_call>"
    marks = ("<tool_call>", "</tool_call>")

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.expect(self.opening)
        call = _call_in(cursor.json())
        cursor.accept("</tool_call>")
        return [call]

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        body = _object_rule(lark, name, "arguments", arguments)
        return rf'{lark("<tool_call>")} "\n" {body} "\n" {lark("</tool_call>")}'

    def calls_rule(self, lark: Lark, several: bool) -> str:
        return r'call ("\n" call)*' if several else "call"


class Tagged(Hermes):
    """Qwen3-Coder. Only the schema tells whether a value is a string or JSON."""

    sign = "<parameter="
    has_json_arguments = False

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.expect(self.opening)
        name = cursor.match(r"<function=([^>\n]+)>")
        properties = schemas.get(name, {}).get("properties")
        arguments = {}
        while not cursor.accept("</function>"):
            key = cursor.match(r"<parameter=([^>\n]+)>")
            start = cursor.at
            cursor.at = cursor.text.index("</parameter>", start)
            text = cursor.text[start : cursor.at].removeprefix("\n").removesuffix("\n")
            cursor.expect("</parameter>")
            schema = properties.get(key) if isinstance(properties, dict) else None
            arguments[key] = self._value(text, self._types(schema))
        cursor.accept("</tool_call>")
        return [(name, arguments)]

    @classmethod
    def _types(cls, schema: object) -> list[object]:
        if isinstance(schema, list):
            return [kind for each in schema for kind in cls._types(each)]
        if not isinstance(schema, dict):
            return [schema]
        return cls._types([schema.get(key) for key in ("type", "anyOf", "oneOf")])

    @staticmethod
    def _value(text: str, types: list[object]) -> object:
        if "string" in types:
            return None if "null" in types and text in ("null", "None") else text
        with contextlib.suppress(ValueError):
            # The template writes earlier calls' values as Python does.
            return _DECODER.decode(text.lower() if text in ("True", "False") else text)
        return None if text == "None" else text

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        start, end = lark(f"\n<function={name}>\n"), lark("</function>\n")
        return f"{lark('<tool_call>')} {start} parameter* {end} {lark('</tool_call>')}"

    def calls_rule(self, lark: Lark, several: bool) -> str:
        parameter = r'parameter[lazy]: /<parameter=[\w$.-]+>(?s:.*)<\/parameter>/ "\n"'
        return f"{super().calls_rule(lark, several)}\n{parameter}"


class Llama(CallSyntax):
    """Llama 3.1 to 3.3, whose call is an answer in JSON."""

    sign = '"parameters": '
    opening = "{"
    is_whole_answer = True

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        calls = [_call_in(cursor.json())]
        while cursor.accept(";") and not cursor.text[cursor.at :].isspace():
            calls.append(_call_in(cursor.json()))
        if any(name not in schemas for name, _ in calls):
            raise ValueError("it is other JSON")
        return calls

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        return _object_rule(lark, name, "parameters", arguments)

    def calls_rule(self, lark: Lark, several: bool) -> str:
        return "call"  # The template refuses a message with more.


class MistralList(CallSyntax):
    """Mistral 7B v0.3, Mixtral and Nemo."""

    sign = opening = "[TOOL_CALLS]"
    marks = ("[TOOL_CALLS]",)
    has_short_ids = True

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.expect(self.opening)
        if not isinstance(calls := cursor.json(), list):
            raise ValueError("not a list")
        return [_call_in(each) for each in calls]

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        return _object_rule(lark, name, "arguments", arguments)

    def calls_rule(self, lark: Lark, several: bool) -> str:
        rest = '(", " call)*' if several else ""
        return f'{lark(self.opening)} " "? "[" call {rest} "]"'


class Mistral(CallSyntax):
    """Mistral Small 3.2 and later."""

    sign = "[ARGS]"
    opening = "[TOOL_CALLS]"
    marks = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    has_short_ids = True

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        name = cursor.match(r"\[TOOL_CALLS]\s*([^\[\s]+)(?:\[CALL_ID]\w*)?\[ARGS]")
        return [checked_call(name, cursor.json())]

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        id = f"({lark('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{lark(self.opening)} {lark(name)} {id} {lark('[ARGS]')} {arguments}"


class Gemma(CallSyntax):
    """Gemma 4. It is like JSON, with bare keys, and strings that have a token for their quotes."""

    _QUOTE = '<|"|>'
    sign = opening = "<|tool_call>"
    marks = ("<|tool_call>", "<tool_call|>", _QUOTE)
    has_json_arguments = False

    def read(self, cursor: Cursor, schemas: Schemas) -> list[Call]:
        cursor.expect(self.opening)
        call = checked_call(cursor.match(r"call:([^{\s]+)"), self._value(cursor))
        cursor.accept("<tool_call|>")
        return [call]

    def _string(self, cursor: Cursor) -> str | None:
        if not cursor.accept(self._QUOTE):
            return None
        start, end = cursor.at, cursor.text.index(self._QUOTE, cursor.at)
        cursor.at = end + len(self._QUOTE)
        return cursor.text[start:end]

    def _value(self, cursor: Cursor) -> object:
        if (text := self._string(cursor)) is not None:
            return text
        if cursor.accept("["):
            items = []
            while not cursor.accept("]"):
                items.append(self._value(cursor))
                cursor.accept(",")
            return items
        if cursor.accept("{"):
            members = {}
            while not cursor.accept("}"):
                key = self._string(cursor) or cursor.match(r"([^:{}]+)").rstrip()
                cursor.expect(":")
                members[key] = self._value(cursor)
                cursor.accept(",")
            return members
        return None if cursor.accept("None") else cursor.json()

    def call_rule(self, lark: Lark, name: str, arguments: str) -> str:
        return f"{lark(self.opening)} {lark(f'call:{name}')} members {lark('<tool_call|>')}"

    def calls_rule(self, lark: Lark, several: bool) -> str:
        quote = lark(self._QUOTE)
        return rf"""{super().calls_rule(lark, several)}
members: "{{" (member ("," member)*)? "}}"
member: /[\w$.-]+:/ value
value: members | "[" (value ("," value)*)? "]" | {quote} /(?s:.*)/ {quote} | SCALAR
SCALAR: /true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?/"""


# The first whose sign a template holds is its own.
SYNTAXES = (Gemma(), Tagged(), Hermes(), Mistral(), MistralList(), Llama())
