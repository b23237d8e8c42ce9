"""A checkpoint's tensors, under the names that it has for them, and read only when asked for."""

from __future__ import annotations

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable

import torch
from safetensors import safe_open

from nybble._errors import DataLossError, UnimplementedError
from nybble._model import Model
from nybble._weights import WeightsSource
from nybble.torch import _state
from nybble.torch._rows import row_count

_FLOAT_FORMATS = ("F32", "F16", "BF16")
_PART = re.compile(r"(.*)\.parts\.(\d+)\.weight")


@dataclasses.dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    values: Callable[[], torch.Tensor]
    # If it is quantized, what holds its rows. Only a saved stack of experts has several.
    sources: Callable[[], list[WeightsSource]] | None = None


def _read_tensor(file: str | os.PathLike[str], name: str) -> torch.Tensor:
    # A mapping of the file would count against the process's memory until it is closed.
    with safe_open(file, "pt", backend="pread") as opened:
        return opened.get_tensor(name)


def _shapes_in(file: str | os.PathLike[str]) -> dict[str, tuple[int, ...]]:
    if not os.fspath(file).endswith(".safetensors"):
        raise UnimplementedError(f"{file} is not safetensors, which Nybble needs")
    with safe_open(file, "pt") as opened:
        return {name: tuple(opened.get_slice(name).get_shape()) for name in opened.keys()}


def _quantized(
    name: str, shape: tuple[int, ...], sources: Callable[[], list[WeightsSource]]
) -> Stored:
    def values() -> torch.Tensor:
        parts = [torch.from_numpy(each.dequantize()).flatten(0, -2) for each in sources()]
        return (torch.cat(parts) if parts[1:] else parts[0]).reshape(shape)

    return Stored(name, shape, values, sources)


def from_model(checkpoint: Model) -> list[Stored]:
    """GGUF, GPTQ and whatever else Nybble reads. It raises at once for a tensor that it cannot."""

    files = checkpoint.files if checkpoint.container == "safetensors" else ()
    in_files = {name: file for file in files for name in _shapes_in(file)}

    def stored(name: str) -> Stored:
        info = checkpoint.tensors[name]
        if info.type in ("I64", "BOOL") and name in in_files:
            return Stored(name, info.shape, functools.partial(_read_tensor, in_files[name], name))
        source = checkpoint.source(name)
        if info.format in _FLOAT_FORMATS or len(info.shape) not in (2, 3):
            return Stored(
                name, info.shape, lambda: torch.from_numpy(source.dequantize()).reshape(info.shape)
            )
        source._native.check_written()
        if f"{name}_blocks" in in_files:  # As a saved stack is: its parameter may be transposed.
            return _quantized(name, (row_count(source), info.shape[-1]), lambda: [source])
        # GPTQ and its kin go by the name of their module, but a stack may be a parameter.
        is_module = checkpoint.container == "safetensors" and name not in in_files
        return _quantized(f"{name}.weight" if is_module else name, info.shape, lambda: [source])

    return [stored(name) for name in checkpoint.tensors]


def is_saved_by_nybble(names: Iterable[str]) -> bool:
    return any(name.endswith(f".{_state.FORMAT}") for name in names)


def from_safetensors(files: Iterable[str | os.PathLike[str]]) -> list[Stored]:
    """Floats, and the layers that `save_pretrained` wrote."""
    plain = {
        name: Stored(name, shape, functools.partial(_read_tensor, file, name))
        for file in files
        for name, shape in _shapes_in(file).items()
    }
    layers = []
    stacks: dict[str, dict[int, Stored]] = collections.defaultdict(dict)
    for name in [each for each in plain if is_saved_by_nybble([each])]:
        layer = _saved_layer(name.removesuffix(_state.FORMAT), plain)
        if part := _PART.fullmatch(layer.name):
            stacks[part[1]][int(part[2])] = layer
        else:
            layers.append(layer)
    return [*plain.values(), *layers, *(_saved_stack(*each) for each in stacks.items())]


def _saved_layer(prefix: str, plain: dict[str, Stored]) -> Stored:
    """Takes the layer's tensors out of `plain`."""
    state = {key: plain.pop(prefix + key) for key in _state.KEYS if prefix + key in plain}
    if _state.ROWS not in state:
        raise DataLossError(f"the checkpoint has {prefix}{_state.FORMAT}, but not its weights")
    return _quantized(
        prefix + _state.ROWS,
        _state.info_of(state[_state.FORMAT].values()).shape,
        lambda: [_state.source_of({key: each.values() for key, each in state.items()})],
    )


def _saved_stack(name: str, numbered: dict[int, Stored]) -> Stored:
    """Its shape has the experts' rows in turn, since parts do not say where an expert ends."""
    parts = [numbered[index] for index in sorted(numbered)]
    rows = sum(torch.Size(each.shape[:-1]).numel() for each in parts)
    readers = [each.sources for each in parts if each.sources]
    return _quantized(name, (rows, parts[0].shape[-1]), lambda: [read()[0] for read in readers])
