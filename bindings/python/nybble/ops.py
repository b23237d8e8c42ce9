"""The operations and whole layers that `Stream.run` takes. They are those of the C++ API.

A tensor is an array on the backend's device, or in pinned memory. Its last axis is the columns, and
the others are folded into rows. Ids are int32.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nybble._weights import Weights

Tensor: TypeAlias = Any
Activation = Literal["relu", "silu", "gelu", "gelu_tanh"]
Precision = Literal["default", "high"]
Gating = Literal["matrix", "halves"]
RopePairs = Literal["interleaved", "halves"]


class Operation:
    """The base of all that a stream runs."""


@dataclass(frozen=True)
class Normalization:
    """Replaces each row of x by x / sqrt(mean(x^2) + epsilon) * weight."""

    weight: Tensor
    epsilon: float = 1e-5


@dataclass(frozen=True, kw_only=True)
class _Product(Operation):
    weights: Weights
    x: Tensor
    y: Tensor
    norm: Normalization | None = None
    input_scale: Tensor | None = None
    bias: Tensor | None = None
    gating: Gating | None = None
    gate: Weights | None = None
    activation: Activation | None = None
    accumulate: bool = False
    precision: Precision = "default"
    batch_invariant: bool = False


@dataclass(frozen=True, kw_only=True)
class Linear(_Product):
    """y = activation((norm(x) * input_scale) @ weights.T + bias)"""


@dataclass(frozen=True, kw_only=True)
class GroupedLinear(_Product):
    """`Linear` over experts, of which e serves the slots from offsets[e] up to offsets[e + 1]."""

    offsets: Tensor
    source_rows: Tensor | None = None
    destination_rows: Tensor | None = None
    expert_places: Tensor | None = None


@dataclass(frozen=True)
class Projection:
    """One matrix of a `MultiLinear`."""

    weights: Weights
    y: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class MultiLinear(Operation):
    """A `Linear` for each projection, with x prepared once for them all."""

    x: Tensor
    projections: Sequence[Projection]
    norm: Normalization | None = None
    input_scale: Tensor | None = None
    precision: Precision = "default"
    batch_invariant: bool = False


@dataclass(frozen=True, kw_only=True)
class Route(Operation):
    """Chooses each token's `top` experts, weighs them by a softmax, and sorts the choices."""

    logits: Tensor
    top: int = 1
    renormalize: bool = True
    weights: Tensor
    offsets: Tensor
    source_rows: Tensor
    destination_rows: Tensor
    experts: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class SortByExpert(Operation):
    """Gives each of the application's choices a slot of a `GroupedLinear`."""

    experts: Tensor
    offsets: Tensor
    source_rows: Tensor
    destination_rows: Tensor


@dataclass(frozen=True, kw_only=True)
class Combine(Operation):
    """y[t] = the sum of weights[t, r] * x[t * top + r]"""

    x: Tensor
    weights: Tensor
    y: Tensor
    accumulate: bool = False


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Operation):
    """y = norm(x). With `residual`, x is first added to it, and y is the norm of that."""

    x: Tensor
    weight: Tensor
    y: Tensor
    epsilon: float = 1e-5
    residual: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class GatedActivation(Operation):
    """y = activation(gate) * up. Without `up`, the two are the halves of `gate`."""

    gate: Tensor
    up: Tensor | None = None
    y: Tensor
    activation: Activation | None = "silu"


@dataclass(frozen=True, kw_only=True)
class Add(Operation):
    """y = a + b, where b may be one row."""

    a: Tensor
    b: Tensor
    y: Tensor


@dataclass(frozen=True, kw_only=True)
class Rope(Operation):
    """Turns pair j of each head by position * base^(-2j / rotated_size) / divisors[j]."""

    x: Tensor
    y: Tensor
    positions: Tensor
    head_size: int
    rotated_size: int = 0  # Zero means the whole head.
    pairs: RopePairs = "interleaved"
    base: float = 10000
    divisors: Tensor | None = None
    magnitude: float = 1
    head_norm: Normalization | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(Operation):
    """Stores k and v in the float16 caches from row `start` on, and attends causally."""

    q: Tensor
    k: Tensor
    v: Tensor
    y: Tensor
    start: Tensor
    key_cache: Tensor
    value_cache: Tensor
    head_size: int
    scale: float | None = None


@dataclass(frozen=True, kw_only=True)
class PagedAttention(Operation):
    """`Attention` for many sequences, on caches that are pools of pages.

    Sequence s has the rows from offsets[s] up to offsets[s + 1], which are the last of its
    lengths[s] tokens. Without q and y it only stores, and without k and v it only attends.
    """

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None
    y: Tensor | None = None
    offsets: Tensor
    lengths: Tensor
    pages: Tensor
    key_cache: Tensor
    value_cache: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    page_size: int = 16
    head_size: int
    longest: int = 0
    scale: float | None = None
    window: int = 0
    causal: bool = True
    soft_cap: float = 0
    sinks: Tensor | None = None
    batch_invariant: bool = False


@dataclass(frozen=True, kw_only=True)
class CausalConvolution(Operation):
    """Convolves each column over its sequence's last tokens, with a row of weights for each.

    Sequence s has the rows from offsets[s] up to offsets[s + 1]. It starts from row sources[s] of
    `states`, or from zeros if that is -1, and leaves its state in row destinations[s].
    """

    x: Tensor
    weights: Tensor
    y: Tensor
    offsets: Tensor
    sources: Tensor
    destinations: Tensor
    states: Tensor
    activation: Activation | None = None


@dataclass(frozen=True, kw_only=True)
class GatedDeltaRule(Operation):
    """The gated delta rule, on sequences and states that lie as in `CausalConvolution`."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    rates: Tensor
    a_bias: Tensor
    y: Tensor
    offsets: Tensor
    sources: Tensor
    destinations: Tensor
    states: Tensor
    head_size: int
    epsilon: float = 1e-6
    cycles_keys: bool = False


@dataclass(frozen=True, kw_only=True)
class ClampedGate(Operation):
    """y = g * sigmoid(slope * g) * (u + 1), with g = min(gate, limit), and u = up within limit."""

    gate: Tensor
    up: Tensor
    y: Tensor
    limit: float = 7.0
    slope: float = 1.702


@dataclass(frozen=True, kw_only=True)
class SigmoidGate(Operation):
    """y = sigmoid(gate) * x. A gate of one column scales whole rows."""

    gate: Tensor
    x: Tensor
    y: Tensor
    accumulate: bool = False


@dataclass(frozen=True, kw_only=True)
class Sample(Operation):
    """Draws a column from the softmax of each row of logits.

    The rows of `settings` are from `sample_settings`, and those of `edits` from `logit_edit`.
    """

    logits: Tensor
    settings: Tensor
    edits: Tensor | None = None
    masks: Tensor | None = None
    ids: Tensor
    scores: Tensor | None = None
    likeliest: Tensor | None = None


def sample_settings(
    *,
    temperature: float = 0,
    top_k: int = 0,
    top_p: float = 1,
    min_p: float = 0,
    seed: int = 0,
    step: int = 0,
    forced: int = -1,
    first_edit: int = 0,
    edit_count: int = 0,
    mask: int = -1,
    likeliest: int = -1,
) -> NDArray[np.int32]:
    """The words of a `SampleSettings`, in which -1 means none."""
    draw = struct.pack("<fiffQI", temperature, top_k, top_p, min_p, seed, step)
    rest = struct.pack("<5i", forced, first_edit, edit_count, mask, likeliest)
    return np.frombuffer(draw + rest, np.int32)


def logit_edit(column: int, *, penalty: float = 1, bias: float = 0) -> NDArray[np.int32]:
    """The words of a `LogitEdit`."""
    return np.frombuffer(struct.pack("<iff", column, penalty, bias), np.int32)


@dataclass(frozen=True, kw_only=True)
class ArgMax(Operation):
    """The column of each row's largest value."""

    x: Tensor
    ids: Tensor
    require_finite: bool = False


@dataclass(frozen=True, kw_only=True)
class Gemm(Operation):
    """c = a @ b"""

    a: Tensor
    b: Tensor
    c: Tensor
    accumulate: bool = False


@dataclass(frozen=True, kw_only=True)
class Dequantize(Operation):
    """Decodes all the rows of the weights, or those that `rows` names."""

    weights: Weights
    y: Tensor
    rows: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class Copy(Operation):
    """Follows strides, and converts between float types."""

    source: Tensor
    to: Tensor


@dataclass(frozen=True, kw_only=True)
class Fill(Operation):
    to: Tensor
    value: float = 0


@dataclass(frozen=True, kw_only=True)
class Upload(Operation):
    """From the host. The two arrays are contiguous, with one shape and type."""

    source: Any
    to: Tensor


@dataclass(frozen=True, kw_only=True)
class Download(Operation):
    """To the host, where it is ready after the next wait. The arrays are as for `Upload`."""

    source: Tensor
    to: Any


@dataclass(frozen=True, kw_only=True)
class HostFunction(Operation):
    """Calls `function(*views)` in stream order, perhaps on another thread.

    On a GPU the views must be pinned, and the function must call neither Nybble nor the GPU's
    runtime. `run` and `replay` wait for it, and raise what it raised.
    """

    function: Callable[..., object]
    views: Sequence[Tensor] = ()


@dataclass(frozen=True, kw_only=True)
class GatedMlp(Operation):
    """y = (activation(h @ gate.T) * (h @ up.T)) @ down.T, where h is x or its norm."""

    gate: Weights | None = None  # Without it, `up` is the gate's rows and then its own.
    up: Weights
    down: Weights
    x: Tensor
    y: Tensor
    norm: Normalization | None = None
    activation: Activation | None = "silu"
    accumulate: bool = False
    precision: Precision = "default"
    batch_invariant: bool = False


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(Operation):
    """Each token's weighted sum over the `top` gated MLPs that the router chooses."""

    router: Weights
    top: int = 1
    renormalize: bool = True
    experts: GatedMlp  # Its weights are stacks.
    expert_places: Tensor | None = None
