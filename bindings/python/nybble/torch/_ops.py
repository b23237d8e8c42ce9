"""The custom operators, through which autograd and `torch.compile` see a product.

An operator costs the host several times as much as the product, so eager calls go around them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from nybble._errors import InvalidArgumentError, UnimplementedError
from nybble.torch import _runtime

# Each eager call uses these, and looking them up in torch would cost more than calling them.
_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_are_transforms_active = torch._C._are_functorch_transforms_active
# Later releases of torch are dropping `torch.jit.trace`.
_jit_tracing_state = getattr(torch._C, "_get_tracing_state", lambda: None)


def needs_operator(x: Tensor) -> object:
    """True if anything watches or transforms this call."""
    return (
        _is_compiling()
        or type(x) is not Tensor
        or x.is_meta
        or x.is_neg()
        or _dispatch_modes()
        or _are_transforms_active()
        or _jit_tracing_state()
    )


def refuse_tangents(*inputs: Tensor | None) -> None:
    """An operator has no rule for forward mode, and torch would drop them without a word."""
    if forward_ad._current_level >= 0 and (
        _are_transforms_active()  # Their wrappers can hide a tangent.
        or any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs)
    ):
        raise UnimplementedError("quantized layers have no forward-mode gradients")


@torch.library.custom_op("nybble::linear", mutates_args=())
def linear(
    x: Tensor,
    packed: Tensor,
    description: str,
    bias: Tensor | None,
    high_precision: bool,
    batch_invariant: bool,
) -> Tensor:
    """x @ W.T + bias"""
    return _runtime.linear(x, packed, description, bias, high_precision, batch_invariant)


@torch.library.custom_op("nybble::linear_backward", mutates_args=())
def linear_backward(gradient: Tensor, packed: Tensor, description: str) -> Tensor:
    """gradient @ W. It is one operator, so that a compiler never keeps the decoded W."""
    return _runtime.linear_backward(gradient, packed, description)


@torch.library.custom_op("nybble::dequantize", mutates_args=())
def dequantize(packed: Tensor, description: str, ids: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The rows of W that `ids` names, or all of them."""
    if ids is not None and ids.device != packed.device:
        raise InvalidArgumentError(f"ids are on {ids.device}, but the weights on {packed.device}")
    return _runtime.dequantize(packed, description, dtype, ids)


@dequantize.register_fake
def _dequantized_result(
    packed: Tensor, description: str, ids: Tensor | None, dtype: torch.dtype
) -> Tensor:
    info = _runtime.parse(description)
    rows = info.experts * info.outputs if ids is None else ids.numel()
    return packed.new_empty((rows, info.inputs), dtype=dtype)


@linear.register_fake
def _linear_result(x: Tensor, packed: Tensor, description: str, *_: Any) -> Tensor:
    if x.device != packed.device:
        raise InvalidArgumentError(f"x is on {x.device}, but the weights are on {packed.device}")
    info = _runtime.parse(description)
    torch._check(
        x.dim() > 0 and x.shape[-1] == info.inputs, lambda: f"x needs {info.inputs} columns"
    )
    return x.new_empty((*x.shape[:-1], info.outputs))


@linear_backward.register_fake
def _backward_result(gradient: Tensor, _: Tensor, description: str) -> Tensor:
    return gradient.new_empty((*gradient.shape[:-1], _runtime.parse(description).inputs))


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.description = inputs[2]


def _linear_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        is_plain = not (torch.is_grad_enabled() or needs_operator(gradient))
        run: Any = _runtime.linear_backward if is_plain else linear_backward
        of_x = run(gradient, *ctx.saved_tensors, ctx.description)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0, dtype=torch.float32)
    return of_x, None, None, of_bias, None, None


def _backward_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return linear(gradient, *ctx.saved_tensors, ctx.description, None, True, False), None, None


class EagerLinear(torch.autograd.Function):
    """`linear` with its gradients, for a call that needs no operator."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _runtime.linear(*inputs)
        _save_weights(ctx, inputs, output)
        return output

    backward = staticmethod(_linear_gradients)


linear.register_autograd(_linear_gradients, setup_context=_save_weights)
linear_backward.register_autograd(_backward_gradients, setup_context=_save_weights)
