"""A model's chat template: the prompt for a conversation, and what the reply may hold."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from nybble._chat.calls import SYNTAXES
from nybble._chat.disguise import Disguise, Specials
from nybble._chat.harmony import HARMONY, HarmonyReader
from nybble._chat.reader import THINKINGS, Expectation, Reader
from nybble._chat.renderer import render
from nybble._errors import ParameterError
from nybble._request import Mask, Request
from nybble._vocabulary import Vocabulary

if TYPE_CHECKING:
    from nybble._chat.grammar import Grammars

Objects: TypeAlias = Sequence[Mapping[str, Any]]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_MOST_DEPTH = 100


@dataclasses.dataclass(frozen=True)
class Turn:
    """What any number of replies to one conversation share."""

    prompt: list[int]
    spelled: list[int]
    expected: Expectation
    new_mask: Callable[[], Mask] | None

    def request(self, **fields: Any) -> Request:
        mask: dict[str, Any] = {"mask": self.new_mask()} if self.new_mask else {}
        return Request(self.prompt, spelled=self.spelled, **mask, **fields)

    def reader(self) -> Reader:
        return (HarmonyReader if self.expected.is_harmony else Reader)(self.expected)


def _copied(value: object, parameter: str) -> Any:
    try:
        copy = json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise ParameterError(parameter, f"it must be JSON: {error}") from None
    level = [copy]
    for _ in range(_MOST_DEPTH):
        nested = (
            each.values() if isinstance(each, dict) else each
            for each in level
            if isinstance(each, (dict, list))
        )
        if not (level := [item for each in nested for item in each]):
            return copy
    raise ParameterError(parameter, f"it is nested more than {_MOST_DEPTH} deep")


def _text_of(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    with contextlib.suppress(TypeError, KeyError):
        if isinstance(content, list) and all(part["type"] == "text" for part in content):
            return "\n".join(part["text"] for part in content)
    raise ParameterError("messages", "content must be a text, or parts of the type 'text'")


def _short_id(id: object) -> str:
    is_short = isinstance(id, str) and re.fullmatch("[a-zA-Z0-9]{9}", id)
    return str(id) if is_short else hashlib.sha256(str(id).encode()).hexdigest()[:9]


def _functions(tools: list[Any]) -> dict[str, dict[str, Any]]:
    try:
        functions = [tool.get("function", tool) for tool in tools]
        named = {function["name"]: function for function in functions}
    except (AttributeError, TypeError, KeyError):
        raise ParameterError("tools", "each must be a function with a name") from None
    if len(named) != len(functions):
        raise ParameterError("tools", "two have the same name")
    return named


class _Source:
    """One template's text, and how its model writes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.thinking = next((each for each in THINKINGS if each.closing in text), None)
        syntax = next((each for each in (HARMONY, *SYNTAXES) if each.sign in text), None)
        self.is_harmony = syntax is HARMONY
        self.syntax = syntax if self.mentions("tools") else None

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"\b{word}\b", self.text))

    def normalize(self, message: Any) -> None:
        """From OpenAI's form to the one that templates are written for."""
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise ParameterError("messages", f"each must have a role, one of {', '.join(_ROLES)}")
        if message["role"] == "developer" and not self.mentions("developer"):
            message["role"] = "system"
        message["content"] = _text_of(message.get("content"))
        if message["role"] == "assistant":
            self._normalize_reasoning(message)
        has_short_ids = self.syntax and self.syntax.has_short_ids
        if has_short_ids and "tool_call_id" in message:
            message["tool_call_id"] = _short_id(message["tool_call_id"])
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)  # Some templates ask only whether the key is there.
        try:
            for call in message.get("tool_calls", ()):
                function = call.get("function", call)
                if isinstance(arguments := function["arguments"], str):
                    function["arguments"] = _copied(json.loads(arguments or "{}"), "messages")
                if has_short_ids:
                    call["id"] = _short_id(call.get("id"))
        except (AttributeError, TypeError, KeyError, ValueError, RecursionError):
            raise ParameterError("messages", "a tool call must have arguments in JSON") from None

    def _normalize_reasoning(self, message: dict[str, Any]) -> None:
        names = ("reasoning_content", "thinking", "reasoning")
        reasoning = next((message[name] for name in names if message.get(name) is not None), None)
        # The template would part these itself, but cannot see the marks in a message.
        if reasoning is None and (marks := self.thinking):
            thought, closing, answer = message["content"].partition(marks.closing)
            if closing and thought.lstrip().startswith(marks.start):
                reasoning = thought.lstrip().removeprefix(marks.start).strip("\n")
                message["content"] = answer.lstrip("\n")
        if reasoning is not None:
            message.setdefault("thinking", reasoning)
            message["reasoning_content"] = reasoning
        # Its template refuses both beside a call, and takes either for the reasoning.
        if self.is_harmony and reasoning and message["content"] and message.get("tool_calls"):
            message["thinking"], message["content"] = f"{reasoning}\n\n{message['content']}", ""


class ChatTemplate:
    """`for_tools` is a second template, which some files have for conversations with tools."""

    def __init__(self, vocabulary: Vocabulary, text: str, for_tools: str | None) -> None:
        self._vocabulary = vocabulary
        self._specials = Specials(vocabulary.specials)
        self.source = _Source(text)
        self._for_tools = _Source(for_tools) if for_tools else self.source

    @functools.cached_property
    def _grammars(self) -> Grammars:
        from nybble._chat.grammar import Grammars

        return Grammars(self._vocabulary)

    def prompt(
        self, messages: Objects, tools: Objects | None, variables: Mapping[str, Any]
    ) -> list[int]:
        source = self._for_tools if tools else self.source
        return self._vocabulary.tokenize(self._render(source, messages, tools, variables))

    def turn(
        self,
        messages: Objects,
        context: int,
        *,
        tools: Objects | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: Mapping[str, Any] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Turn:
        if tool_choice == "none":
            tools = None
        functions = _functions(_copied(tools or [], "tools"))
        must_call = tool_choice not in ("auto", "none")
        if must_call:
            functions = self._chosen(functions, tool_choice)
        source = self._for_tools if tools else self.source
        syntax = source.syntax if tools else None
        if tools and not syntax:
            raise ParameterError("tools", "this chat template has no tool calls that Nybble reads")
        strict = [name for name, function in functions.items() if function.get("strict")]
        if strict and syntax and not syntax.has_json_arguments:
            raise ParameterError("tools", "strict needs a model that writes its calls in JSON")

        pieces = self._render(source, messages, tools, variables or {})
        prompt = self._vocabulary.fitting(pieces, context, "messages")
        thinking, ending = source.thinking, pieces[-1][0].rstrip()
        if thinking and ending.endswith(thinking.closing):
            thinking = None
        expected = Expectation(
            thinking=thinking,
            is_thinking=thinking is not None and ending.endswith(thinking.start),
            starts_with_space=self._vocabulary.adds_space,
            is_harmony=source.is_harmony,
            syntax=syntax,
            schemas={name: each.get("parameters") or {} for name, each in functions.items()},
            several_calls=parallel_tool_calls and not isinstance(tool_choice, Mapping),
        )
        marks = [*(syntax.marks if syntax else ())]
        marks += (thinking.opening, thinking.closing) if thinking else ()
        specials = self._vocabulary.specials
        new_mask = None
        if schema is not None or strict or must_call:
            new_mask = self._grammars.masks(expected, _copied(schema, "schema"), strict, must_call)
        spelled = [specials[mark] for mark in marks if mark in specials]
        return Turn(prompt, spelled, expected, new_mask)

    @staticmethod
    def _chosen(functions: dict[str, Any], tool_choice: Any) -> dict[str, Any]:
        if functions and tool_choice == "required":
            return functions
        with contextlib.suppress(TypeError, KeyError):
            name = tool_choice["function"]["name"]
            return {name: functions[name]}
        raise ParameterError("tool_choice", "it asks for a function that is not among the tools")

    def _render(
        self, source: _Source, messages: Objects, tools: Objects | None, given: Mapping[str, Any]
    ) -> list[tuple[str, bool]]:
        variables = {"add_generation_prompt": True, "documents": None}
        variables |= _copied(dict(given), "variables")
        variables["tools"] = _copied(tools or None, "tools")
        variables["messages"] = conversation = _copied(messages, "messages")
        if not isinstance(conversation, list) or not conversation:
            raise ParameterError("messages", "it must be a list of one or more")
        for message in conversation:
            source.normalize(message)
        disguise = Disguise(self._specials, source.text + json.dumps(variables, ensure_ascii=False))
        text = render(source.text, disguise.hide(variables) | self._vocabulary.named)
        if not text:
            raise ParameterError("messages", "the chat template gives no text for them")
        return disguise.reveal(text)
