"""The experts of a mixture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from nybble._backend import is_high
from nybble._errors import InvalidArgumentError, UnimplementedError
from nybble._weights import WeightsSource
from nybble.ops import Precision
from nybble.torch._extending import Extension
from nybble.torch._grouped_ops import SEPARATOR, grouped_linear
from nybble.torch._ops import refuse_tangents
from nybble.torch._packed import Device, Packed
from nybble.torch._rows import row_count, take_rows


class Stack(torch.nn.Module):
    """One matrix for each expert, in the parts that `take_rows` gives."""

    def __init__(
        self,
        parts: Sequence[WeightsSource],
        outputs: int,
        device: Device,
        precision: Precision,
        batch_invariant: bool,
    ) -> None:
        super().__init__()
        self.parts = torch.nn.ModuleList(Packed(each, device) for each in parts)
        self.out_features = outputs
        self.high_precision = is_high(precision)
        self.batch_invariant = bool(batch_invariant)

    def forward(self, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """From [tokens, inputs] and [tokens, top] to [tokens * top, outputs]."""
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        refuse_tangents(x)
        needs_gradients = x.requires_grad and torch.is_grad_enabled()
        y: torch.Tensor = grouped_linear(
            x,
            choices,
            [each.packed for each in self.parts],
            SEPARATOR.join([each._description for each in self.parts]),
            self.out_features,
            self.high_precision or (needs_gradients and x.is_cpu),  # As in `Linear`.
            self.batch_invariant,
        )
        return y.flatten(0, 1)


class Experts(Extension):
    """Each token's weighted sum over the gated MLPs that it chose, with frozen, quantized weights.

    The sources are stacks. Without `gate`, each expert of `up` has the gate's rows and then its
    own. The call and the attributes are those of transformers' interface for experts.
    """

    _is_hf_initialized = True
    _overrides = ("forward",)
    has_gate = True
    has_bias = False
    has_post_expert_norm = False

    def __init__(
        self,
        gate: WeightsSource | None,
        up: WeightsSource,
        down: WeightsSource,
        *,
        activation: Callable[[torch.Tensor], torch.Tensor] = torch.nn.functional.silu,
        device: Device = None,
        precision: Precision = "default",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        experts, hidden, inner = down.info.experts, down.info.outputs, down.info.inputs
        sources = [up] if gate is None else [gate, up]
        wanted = (experts, 2 * inner // len(sources), hidden)
        for each in sources:
            if (each.info.experts, *each.info.shape[-2:]) != wanted:
                raise InvalidArgumentError(f"{each!r} must be {wanted}, to go with {down!r}")
        ids = np.arange(sum(map(row_count, sources))).reshape(len(sources), experts, -1)
        gate_up = take_rows(sources, np.concatenate(list(ids), axis=1))
        self.num_experts = experts
        self.act_fn = activation
        self.gate_up_proj = Stack(gate_up, 2 * inner, device, precision, batch_invariant)
        self.down_proj = Stack([down], hidden, device, precision, batch_invariant)

    def _apply_gate(self, gate_up: torch.Tensor) -> torch.Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """peft loads without `strict`, and would go on without this part of an adapter."""
        for key in state_dict:
            if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
                raise UnimplementedError(f"quantized experts take no adapter, but there is {key!r}")
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _project(self, name: str, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        y = getattr(self, name)(x, choices)
        return y + getattr(self, f"{name}_bias")[choices.reshape(-1)] if self.has_bias else y

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Takes [tokens, hidden], and each token's experts and their weights as [tokens, top]."""
        if self.has_gate:
            inner = self._apply_gate(self._project("gate_up_proj", hidden_states, top_k_index))
        else:
            inner = self.act_fn(self._project("up_proj", hidden_states, top_k_index))
        y = self._project("down_proj", inner, top_k_index.reshape(-1, 1))
        if self.has_post_expert_norm:
            y = self._apply_post_expert_norm(y, top_k_index.reshape(-1))
        weighted = y.unflatten(0, top_k_index.shape) * top_k_weights.unsqueeze(-1)
        return weighted.sum(dim=1).to(hidden_states.dtype)
