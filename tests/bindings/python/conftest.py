"""These tests run against the installed wheel: see `tools/test --install`."""

import os
from pathlib import Path

import pytest

import nybble
import nybble.testing

pytest.register_assert_rewrite("chat_models", "support", "tiny_models")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["USE_HUB_KERNELS"] = "NO"  # On a GPU, transformers would download kernels.


@pytest.fixture(scope="session")
def fixtures():
    return Path(__file__).parents[2] / "formats" / "fixtures"


@pytest.fixture(scope="session")
def gguf(fixtures):
    """Each format's matrix, and under NAME.expected what the package `gguf` decodes from it."""
    return nybble.open_model(fixtures / "types.gguf")


@pytest.fixture(scope="session")
def public_file():
    def find(name):
        path = Path(os.environ.get("NYBBLE_TEST_DATA", "/nonexistent")) / name
        if not path.exists():
            pytest.skip(f"NYBBLE_TEST_DATA names no folder with {name}")
        return path

    return find


def gpu_backend_or_skip(*names):
    for name in names:
        try:
            return nybble.create_backend(name)
        except nybble.UnavailableError:
            if name in os.environ.get("NYBBLE_REQUIRE", "").split(","):
                raise
    pytest.skip("no GPU, or a wheel without its plug-in: NYBBLE_REQUIRE=cuda or hip builds that")


@pytest.fixture(params=["cpu", "mock", "gpu"])
def backend(request):
    if request.param == "gpu":
        return gpu_backend_or_skip("cuda", "hip")
    return (
        request.getfixturevalue("mock") if request.param == "mock" else nybble.create_backend("cpu")
    )


@pytest.fixture(scope="session")
def gpu():
    """For tests that need torch on a GPU."""
    import torch

    gpu_backend_or_skip("hip" if torch.version.hip else "cuda")
    if not torch.cuda.is_available():
        pytest.skip("this torch cannot use the GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def mock():
    backend = nybble.create_backend("mock")
    yield backend
    assert nybble.testing.MockControl(backend).mistakes == []


@pytest.fixture
def control(mock):
    return nybble.testing.MockControl(mock)
