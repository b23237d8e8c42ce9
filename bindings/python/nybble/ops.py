"""The operations and whole layers that `Stream.run` takes. They are those of the C++ API.

A tensor is an array on the backend's device, or in pinned memory. Its last axis is the columns, and
the others are folded into rows. Ids are int32.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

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
