"""What an `Engine` is asked for, and what it answers. The names are those of the C++ API."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

# In the library's order.
Finish = Literal["end", "stop", "length", "context", "cancelled", "failed"]
Mask: TypeAlias = Callable[[NDArray[np.int32], NDArray[np.uint32]], object]


@dataclass(frozen=True)
class Request:
    """The prompt is plain text, or tokens from `LanguageModel.tokenize`.

    `mask(generated, allowed)` is called before each draw, with every bit set. Clearing bit t % 32
    of word t // 32 rules token t out. An exception ends the request. It must not step the engine.
    """

    prompt: str | Sequence[int]
    _: KW_ONLY
    most_tokens: int | None = None
    stop: str | Sequence[str] = ()  # The text ends just before the first of these.
    stop_at_end: bool = True  # At a token that ends a text or a turn.
    forced: Sequence[int] = ()  # The first tokens to generate, in place of drawing them.

    temperature: float = 0  # Zero takes the likeliest token.
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    repeat_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    bias: Mapping[int, float] = field(default_factory=dict)
    mask: Mask | None = None

    # Any of these three asks for a `Prediction` of each generated token.
    log_probabilities: bool = False
    likeliest: int = 0
    logits: bool = False
    predict_from: int | None = None  # Asks for one of each of the prompt's tokens from here on.

    spelled: Sequence[int] = ()  # Control tokens that appear in the text as they are spelled.


@dataclass(frozen=True, eq=False)
class Prediction:
    """What the model expected at a position, and the token that stands there."""

    position: int
    token: int
    log_probability: float
    likeliest: dict[int, float]  # Tokens and their log probabilities, in descending order.
    logits: NDArray[np.float32] | None


@dataclass
class Output:
    """What is new in one request. Its last output, and only that one, has a `finish`."""

    id: int
    tokens: list[int]
    text: str  # What may be the start of a stop string is held back.
    predictions: list[Prediction]
    read_tokens: int  # Of the prompt, so far.
    reused_tokens: int  # Those among them that were in the cache already.
    finish: Finish | None
    error: BaseException | None  # If it was cancelled or failed.
    drafted_tokens: int = 0  # The guesses that were checked so far.
    accepted_tokens: int = 0  # Those among them that saved a step.


def joined(parts: Sequence[Output]) -> Output:
    """One request's outputs as one."""
    if len(parts) == 1:
        return parts[0]
    return replace(
        parts[-1],
        tokens=[token for part in parts for token in part.tokens],
        text="".join(part.text for part in parts),
        predictions=[each for part in parts for each in part.predictions],
    )
