"""Quantized LLMs: whole models, and products on numpy arrays or anything with DLPack.

`nybble.ops` has every device operation, `nybble.torch` has layers for PyTorch, and `nybble.testing`
controls the mock device.
"""

import importlib
from typing import TYPE_CHECKING

from nybble import _core, ops
from nybble._arrays import Array
from nybble._backend import (
    Backend,
    BackendInfo,
    DeviceInfo,
    create_backend,
    list_backends,
)
from nybble._chat.reader import Reply, ToolCall
from nybble._engine import Engine, EngineUsage
from nybble._errors import (
    CancelledError,
    DataLossError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
    UnavailableError,
    UnimplementedError,
)
from nybble._language_model import LanguageModel, Template
from nybble._model import Model, TensorInfo, open_model
from nybble._request import Output, Prediction, Request
from nybble._stream import Event, Graph, Stream
from nybble._weights import Weights, WeightsInfo, WeightsSource, quantize

__version__: str = _core.version

__all__ = [
    "Array",
    "Backend",
    "BackendInfo",
    "CancelledError",
    "DataLossError",
    "DeviceInfo",
    "Engine",
    "EngineUsage",
    "Error",
    "Event",
    "FailedPreconditionError",
    "Graph",
    "InternalError",
    "InvalidArgumentError",
    "LanguageModel",
    "Model",
    "NotFoundError",
    "Output",
    "Prediction",
    "Reply",
    "Request",
    "ResourceExhaustedError",
    "Stream",
    "Template",
    "TensorInfo",
    "ToolCall",
    "UnavailableError",
    "UnimplementedError",
    "Weights",
    "WeightsInfo",
    "WeightsSource",
    "create_backend",
    "list_backends",
    "open_model",
    "ops",
    "quantize",
]

# Tracebacks then show public names.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = __name__

if TYPE_CHECKING:
    from nybble import testing as testing
    from nybble import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name in ("testing", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
