"""The reference and the bounds of docs/api.md, and files for tests to read."""

import struct

import numpy as np

import nybble
from nybble.testing import random_weights

GGUF_FORMATS = """
    F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4
    IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 Q1_0 Q2_0 NVFP4 F8_E4M3
"""


def weights(format="Q4_K", outputs=48, inputs=256, seed=1, **fields):
    return random_weights(
        nybble.WeightsInfo(format, outputs, inputs, **fields), seed=seed, name="w"
    )


def activations(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def bound(backend, dtype="float32", precision="default"):
    if precision == "default" and backend == "cpu":
        return 2.5e-2
    if dtype == "float32":
        return 1e-5 if precision == "high" or backend == "mock" else 2e-3
    return {"float16": 2e-3, "bfloat16": 1.5e-2}[dtype]


def assert_product(y, x, w, bound, bias=0):
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    reference = x @ w.T
    assert y.shape == reference.shape
    typical = np.sqrt(np.mean(x * x, axis=-1)) * np.linalg.norm(w)
    scale = np.maximum(np.linalg.norm(reference, axis=-1), typical)
    error = np.linalg.norm(np.asarray(y, np.float64) - bias - reference, axis=-1)
    assert np.all(error <= bound * (3 if len(w) < 32 else 1) * scale)


def write_gguf(path, metadata, tensors):
    """Values are integers or bytes, and tensors are arrays of f32 under names that are bytes."""

    def text(value):
        return struct.pack("<Q", len(value)) + value

    header = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata))
    for key, value in metadata.items():
        is_text = isinstance(value, bytes)
        header += text(key) + (
            b"\x08\0\0\0" + text(value) if is_text else struct.pack("<II", 4, value)
        )
    data = b""
    for name, array in tensors.items():
        header += text(name) + struct.pack(f"<I{array.ndim}Q", array.ndim, *array.shape[::-1])
        header += struct.pack("<IQ", 0, len(data))
        data += array.tobytes() + bytes(-array.nbytes % 32)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path
