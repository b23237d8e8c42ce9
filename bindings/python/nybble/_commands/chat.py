"""Talk to a model. If the input is not a terminal, each of its lines is a message."""

from __future__ import annotations

import argparse
import contextlib
import io
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from nybble._commands.options import start_engine, within
from nybble._commands.terminal import escaped, remark
from nybble._engine import Engine
from nybble._errors import InvalidArgumentError, ParameterError
from nybble._language_model import LanguageModel

_HELP = "Ctrl-C stops an answer, Ctrl-D leaves, /clear starts anew, and \\ continues a line."

# Where neither the user nor the model's files say otherwise.
_SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 0, "min_p": 0, "repeat_penalty": 1}


def add_options(parser: argparse.ArgumentParser) -> None:
    add, share = parser.add_argument, within(0, 1, float)
    add("--system", metavar="TEXT", help="The system prompt")
    add("-n", "--tokens", type=within(1), help="The most tokens of one answer")
    add("--no-thinking", action="store_true", help="Ask a reasoning model to answer at once")
    add("--stats", action="store_true", help="Say how many tokens were read, reused and generated")
    add = parser.add_argument_group("sampling, by default as the model suggests").add_argument
    add("--greedy", action="store_true", help="Always take the likeliest token")
    add("--temperature", type=within(0, 1000, float), help="Divides the logits")
    add("--top-p", type=share, help="Draw from the fewest tokens that are so likely")
    add("--top-k", type=within(0), help="Draw from so many of the likeliest")
    add("--min-p", type=share, help="Drop tokens below this share of the likeliest")
    add("--repeat-penalty", type=within(0.01, 100, float), help="For tokens seen before")
    add("--seed", type=within(0, (1 << 63) - 1), help="Makes the draws repeatable")


def _sampling(model: LanguageModel, options: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    greedy = {"temperature": 0} if options.greedy else {}
    return _SAMPLING | model.suggested_sampling | given | greedy


def _typed_messages() -> Iterator[str]:
    import readline

    readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
    remark(_HELP)
    while True:
        try:
            text = input("> ")
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('. ')}"
        except KeyboardInterrupt:
            print()
            continue
        except EOFError:
            print()
            return
        yield text


def _piped_messages() -> Iterator[str]:
    try:
        for line in io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig"):
            if "\0" in line:
                raise UnicodeError
            yield line.removesuffix("\n")
    except UnicodeError:
        raise InvalidArgumentError("the input is not text in UTF-8") from None


@contextlib.contextmanager
def _noting_interrupts() -> Iterator[threading.Event]:
    """An exception could come between a step and its outputs."""
    interrupted = threading.Event()
    earlier = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, earlier)


def _answer(
    engine: Engine, messages: list[dict[str, Any]], options: argparse.Namespace
) -> tuple[str, bool]:
    """Prints the answer, with reasoning on standard error, and tells whether it was interrupted."""
    replies = engine.stream_chat(
        messages,
        variables={"enable_thinking": False} if options.no_thinking else {},
        most_tokens=options.tokens,
        seed=options.seed,
        **_sampling(engine.model, options),
    )
    dim = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() else "{}"
    text, generated, is_reasoning = "", 0, False
    with _noting_interrupts() as interrupted, contextlib.closing(replies):
        for reply in replies:
            if reply.reasoning:
                is_reasoning = True
                print(dim.format(escaped(reply.reasoning)), end="", file=sys.stderr, flush=True)
            if is_reasoning and (reply.text or reply.output.finish):
                is_reasoning = False
                print("\n", file=sys.stderr, flush=True)
            print(escaped(reply.text), end="", flush=True)
            text += reply.text
            generated += len(reply.output.tokens)
            if interrupted.is_set():
                break
    print(flush=True)
    last = reply.output
    if options.stats:
        stats = (
            f"read {last.read_tokens} tokens, reused {last.reused_tokens}, generated {generated}"
        )
        if last.drafted_tokens:
            stats += f", accepted {last.accepted_tokens} of {last.drafted_tokens} drafted"
        remark(stats)
    if last.finish == "context":
        remark(f"the context of {engine.context} tokens is full; see /clear and --context")
    return text, interrupted.is_set()


def run(options: argparse.Namespace) -> None:
    engine = start_engine(options, sequences=1, reuse_prefixes=True)
    start = [] if options.system is None else [{"role": "system", "content": options.system}]
    # A template that is missing or takes no system prompt fails now, before anything is typed.
    engine.model.chat_prompt([*start, {"role": "user", "content": "Hello"}])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    is_typed, messages = sys.stdin.isatty(), start
    for text in _typed_messages() if is_typed else _piped_messages():
        if text.strip() == "/clear":
            messages = start
        elif text.strip():
            asked = [*messages, {"role": "user", "content": text}]
            try:
                answer, was_interrupted = _answer(engine, asked, options)
            except ParameterError as error:
                if not is_typed:
                    raise
                remark(f"{error.reason}; /clear starts anew")
                continue
            if was_interrupted and not is_typed:
                raise KeyboardInterrupt
            if answer:  # Some templates refuse an empty turn.
                messages = [*asked, {"role": "assistant", "content": answer}]
