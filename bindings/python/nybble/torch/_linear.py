"""The linear layer. The first release's pickles name this module."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from nybble._backend import is_high
from nybble._errors import InvalidArgumentError
from nybble._weights import WeightsSource
from nybble.ops import Precision
from nybble.torch import _ops, _runtime
from nybble.torch._layer import Layer
from nybble.torch._packed import Device

_is_any_autocast_enabled = torch._C._is_any_autocast_enabled  # Saves each call looking it up.


class Linear(Layer, torch.nn.Linear):
    """x @ W.T + bias for frozen, quantized W, in the place of a `torch.nn.Linear`.

    x has any rank, and is float32, float16 or bfloat16; the result has its type. The bias is a
    parameter that starts frozen. `dtype` is the type that `weight` shows.
    """

    _extends = torch.nn.Linear
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        source: WeightsSource,
        bias: torch.Tensor | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
    ) -> None:
        info = source.info
        if bias is not None and bias.shape != (info.outputs,):
            raise InvalidArgumentError(
                f"bias has the shape {tuple(bias.shape)}, but there are {info.outputs} outputs"
            )
        super().__init__(source, device)
        self.in_features = info.inputs
        self.out_features = info.outputs
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().to(self.packed.device, copy=True), False)
            dtype = dtype or bias.dtype
        self.register_parameter("bias", bias)
        self._configure(dtype=dtype, precision=precision, batch_invariant=batch_invariant)

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {
            "precision": "high" if self._high_precision else "default",
            "batch_invariant": self._batch_invariant,
        }

    def _configure(self, **settings: Any) -> None:
        super()._configure(**settings)
        self._high_precision = is_high(settings["precision"])
        self._batch_invariant = bool(settings["batch_invariant"])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _is_any_autocast_enabled() and not x.is_meta:
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
        # Module.__getattr__ is slow. A bias that is parametrized has left the parameters.
        packed, parameters = self._buffers["packed"], self._parameters
        bias = parameters["bias"] if "bias" in parameters else self.bias
        needs_gradients = (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ) and torch.is_grad_enabled()
        if forward_ad._current_level >= 0:  # Saves the usual call a function's cost.
            _ops.refuse_tangents(x, bias)
        run: Callable[..., torch.Tensor] = _runtime.linear
        if _ops.needs_operator(x):
            run = _ops.linear
        elif needs_gradients:
            run = _ops.EagerLinear.apply
        # The CPU's default rounds x to 8 bits, and a backward pass magnifies that error.
        high_precision = self._high_precision or (needs_gradients and x.is_cpu)
        return run(x, packed, self._description, bias, high_precision, self._batch_invariant)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.info.format}"
        )
