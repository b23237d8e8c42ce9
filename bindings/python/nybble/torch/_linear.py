"""The layer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from nybble._backend import is_high
from nybble._errors import Error, FailedPreconditionError, InvalidArgumentError
from nybble._weights import WeightsInfo, WeightsSource
from nybble.ops import Precision
from nybble.torch import _ops, _runtime, _state

# Later releases of torch are dropping `torch.jit.trace`.
_jit_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)


# The embedding that each layer's predecessor shared its weights with.
tied_embeddings: weakref.WeakKeyDictionary[torch.nn.Module, torch.Tensor]
tied_embeddings = weakref.WeakKeyDictionary()


def _needs_operator(x: torch.Tensor) -> bool:
    """Whether anything watches or transforms this call. If not, it skips torch's dispatcher."""
    return bool(
        type(x) is not torch.Tensor
        or x.is_meta
        or x.is_neg()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or _jit_tracing_state()
    )


class Linear(torch.nn.Module):
    """x @ W.T + bias for frozen, quantized W, in the place of a `torch.nn.Linear`.

    x has any rank, and is float32, float16 or bfloat16; the result has its type. The bias is a
    parameter that starts frozen.
    """

    packed: torch.Tensor
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        source: WeightsSource,
        bias: torch.Tensor | None = None,
        *,
        device: torch.device | str | int | None = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        info = source.info
        if info.experts != 1:
            raise InvalidArgumentError(f"{source!r} is a stack of experts, not one matrix")
        if bias is not None and bias.shape != (info.outputs,):
            raise InvalidArgumentError(
                f"bias has the shape {tuple(bias.shape)}, but there are {info.outputs} outputs"
            )
        self.in_features = info.inputs
        self.out_features = info.outputs
        self._high_precision = is_high(precision)
        self._batch_invariant = bool(batch_invariant)
        self._description = _runtime.describe(info)
        place = torch.get_default_device() if device is None else torch.device(device)
        self.register_buffer("packed", _runtime.pack(source, place), persistent=False)
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().to(place, copy=True), requires_grad=False)
        self.register_parameter("bias", bias)

    @property
    def info(self) -> WeightsInfo:
        return _runtime.parse(self._description)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch._C._is_any_autocast_enabled() and not x.is_meta:
            if torch.is_autocast_enabled(x.device.type):
                x = x.to(torch.get_autocast_dtype(x.device.type))
        # Module.__getattr__ is slow. A bias that is parametrized has left the parameters.
        packed = self._buffers["packed"]
        bias = self._parameters["bias"] if "bias" in self._parameters else self.bias
        needs_gradients = (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ) and torch.is_grad_enabled()
        run: Callable[..., torch.Tensor] = _runtime.linear
        if needs_gradients or torch.compiler.is_compiling() or _needs_operator(x):
            run = _ops.linear
        # The CPU's default rounds x to 8 bits, and a backward pass magnifies that error.
        high_precision = self._high_precision or (needs_gradients and x.is_cpu)
        return run(x, packed, self._description, bias, high_precision, self._batch_invariant)

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Behind `layer.weight = ...`, which would have no effect, and spoil `state_dict`."""
        if name != "weight":
            super().register_parameter(name, param)
        elif param is None or param is not tied_embeddings.get(self):
            raise FailedPreconditionError("a quantized layer's weights cannot be assigned or tied")

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """W, on the layer's device. It is exact in float32."""
        if self.packed.is_meta:
            return self.packed.new_empty((self.out_features, self.in_features), dtype=dtype)
        return _runtime.dequantize(self.packed, self._description, dtype)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.info.format}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        """Behind `to` and its kin. Each backend packs in its own way, so a move packs anew."""
        packed = self.packed
        device = fn(packed.new_empty(1)).device
        if device != packed.device:
            is_empty = packed.is_meta or device.type == "meta"
            source = _state.zero_source(self.info) if is_empty else self._source()
            packed = _runtime.pack(source, device)
        self._buffers["packed"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._buffers["packed"] = packed
        return self

    def _source(self) -> WeightsSource:
        return _runtime.unpack(self.packed, self._description)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        is_meta = self.packed.is_meta
        state = _state.meta_state_of(self.info) if is_meta else _state.state_of(self._source())
        destination.update({prefix + key: tensor for key, tensor in state.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # torch hands each module a copy, and takes the keys left in it for unexpected.
        state = {
            key: state_dict.pop(prefix + key) for key in _state.KEYS if prefix + key in state_dict
        }
        missing = [prefix + key for key in (_state.ROWS, _state.FORMAT) if key not in state]
        if state and missing:  # Not to be ignored, even without `strict`.
            error_msgs.append(f"{prefix}{_state.ROWS}: quantized weights need {missing[0]} too")
        elif missing:
            missing_keys.extend(missing)
        else:
            try:
                self._load(state, local_metadata.get("assign_to_params_buffers", False))
            except (Error, TypeError) as error:
                error_msgs.append(f"{prefix}{_state.ROWS}: {error}")
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _load(self, state: dict[str, torch.Tensor], assign: bool) -> None:
        source = _state.source_of(state)
        if source.info.shape != self.info.shape:
            raise InvalidArgumentError(f"its shape is {source.info.shape}, not {self.info.shape}")
        device = state[_state.ROWS].device if assign else self.packed.device
        if device.type == "meta":
            raise FailedPreconditionError("the layer is on the meta device: pass assign=True")
        if source.info == self.info and not assign:
            _runtime.pack_into(source, self.packed)  # In place, so captured graphs stay valid.
        else:
            self.packed = _runtime.pack(source, device)
            self._description = _runtime.describe(source.info)

    def __getstate__(self) -> dict[str, Any]:
        """Pickles and deep copies hold rows too. An empty tensor follows `map_location`."""
        state: dict[str, Any] = super().__getstate__()
        state["_buffers"] = {**self._buffers, "packed": self.packed.new_empty(0)}
        state["_rows"] = None if self.packed.is_meta else _state.state_of(self._source())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        rows = state.pop("_rows")
        super().__setstate__(state)
        if not self.packed.is_meta:
            self.packed = _runtime.pack(_state.source_of(rows), self.packed.device)
