"""What `chat` and `serve` share. The options are named as the other subcommands' are."""

from __future__ import annotations

import argparse
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nybble._backend import create_backend
from nybble._commands import hub
from nybble._commands.terminal import remark
from nybble._engine import Engine
from nybble._errors import Error, InvalidArgumentError
from nybble._language_model import LanguageModel

_TYPES: dict[str, Any] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "8-bit": "uint8"}


class BadUsage(Exception):
    """It gives exit status 2."""


def within(
    least: float, most: float = 1 << 30, kind: Callable[[str], float] = int
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most or math.isnan(value):
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return value

    return number


def size(text: str) -> int:
    """A bare number is refused, since 8 could mean bytes or gibibytes."""
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d*)?) ?([kmg])(ib|b|)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text} is not a size such as 8GiB or 500MB")
    unit = (1000 if found[3] == "b" else 1024) ** ("kmg".index(found[2]) + 1)
    return max(1, int(float(found[1]) * unit))


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A GGUF file, a Hugging Face folder, or on the hub owner/repo or owner/repo:Q4_K_M",
    )
    add = parser.add_argument_group("the model and its engine").add_argument
    add("--chat-template", type=Path, metavar="FILE", help="Jinja to use in place of the model's")
    add("--splitting-rule", default="", help="How to split text, if the file does not say")
    add("--lora", help="A LoRA adapter to apply: a peft folder or a GGUF file")
    add("--backend", default="auto", help="auto, cuda, hip, cpu or mock, perhaps as in cuda:1")
    add("--gpu-memory", type=size, help="The most to take, such as 8GiB; the CPU runs the rest")
    add("--threads", type=within(0, 1024), default=0, help="For the CPU; 0 is every core")
    add("--context", type=within(1), help="The most tokens of a prompt and its answer")
    add("--batch", type=within(1), default=512, help="The most tokens in one pass")
    add("--cache", choices=["f16", "bf16", "8-bit"], default="f16", help="The KV cache's type")
    add("--cache-tokens", type=within(1), help="Its size; by default free memory decides")
    add("--activations", choices=["f32", "f16", "bf16"], default="f32", help="Between products")
    add("--precision", choices=["default", "high"], default="default", help="high computes in f32")
    add("--batch-invariant", action="store_true", help="Make a seed always give the same text")
    add("--draft-tokens", type=within(0, 15), default=0, help="The most guesses that a step checks")
    add("--draft-model", metavar="MODEL", help="A smaller one that guesses, in place of repeats")


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"{path} is not UTF-8") from None


def start_engine(options: argparse.Namespace, sequences: int, reuse_prefixes: bool) -> Engine:
    template = options.chat_template and _read_template(options.chat_template)
    load = functools.partial(
        LanguageModel,
        create_backend(options.backend, threads=options.threads),
        splitting_rule=options.splitting_rule,
        context=options.cache_tokens or options.context,
        host_threads=options.threads,
    )
    path = hub.find(options.model)
    # It comes first, so that the model is placed in the memory that it leaves.
    draft_model = load(hub.find(options.draft_model)) if options.draft_model else None
    model = load(
        path,
        lora=options.lora,
        gpu_memory=options.gpu_memory,
        draft_model=draft_model,
        chat_template=template,
    )
    try:
        model.suggested_sampling  # noqa: B018 - it is read now, and kept.
    except Error as error:
        remark(f"the sampling that the model suggests is not used: {error}")
        model.suggested_sampling = {}
    if model.host_bytes:
        remark(
            f"{model.host_bytes / 2**20:.1f} MiB of weights do not fit the GPU, and run on the CPU"
        )
    if (options.context or 0) > model.trained_context:
        remark(f"the model was trained on {model.trained_context} tokens, fewer than --context")
    return Engine(
        model,
        context=options.context,
        sequences=sequences,
        batch=options.batch,
        cache_tokens=options.cache_tokens,
        cache_type=_TYPES[options.cache],
        reuse_prefixes=reuse_prefixes,
        batch_invariant=options.batch_invariant,
        activations=_TYPES[options.activations],
        precision=options.precision,
        draft_tokens=options.draft_tokens,
        draft_model=draft_model,
    )
