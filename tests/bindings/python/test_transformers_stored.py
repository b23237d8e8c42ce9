"""Opens models that `save_pretrained` wrote, and layers that were pickled in version 1.

stored_unversioned/model is a Llama after the first release's `replace_linears`.
stored_version_1/model is a Qwen3 with experts, whose gate and up differ in format, and layers.pt
has layers from the same GGUF file. scaled_embedding.pt extends Gemma's class. Each expected.pt is
from the model that transformers decoded, and for Gemma's embedding from the package `gguf`.
"""

from pathlib import Path

import pytest
import torch
import transformers

from nybble.torch import Embedding, Experts, Linear, from_pretrained

COMPATIBILITY = Path(__file__).parents[2] / "compatibility"
UNVERSIONED = COMPATIBILITY / "stored_unversioned"
VERSION_1 = COMPATIBILITY / "stored_version_1"


def assert_is_whole(model, folder):
    expected = torch.load(folder / "expected.pt", weights_only=True)
    assert isinstance(model.model.layers[0].self_attn.q_proj, Linear)
    with torch.no_grad():
        logits = model(expected["ids"].to(model.device)).logits.cpu()
    torch.testing.assert_close(logits, expected["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("folder", [UNVERSIONED, VERSION_1])
def test_a_saved_folder(folder, device):
    assert_is_whole(from_pretrained(folder / "model", precision="high", device_map=device), folder)


def test_a_saved_folder_through_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "model")
    assert_is_whole(model, VERSION_1)


def test_pickled_layers(device):
    expected = torch.load(VERSION_1 / "expected.pt", device, weights_only=True)
    layers = torch.load(VERSION_1 / "layers.pt", device, weights_only=False)
    assert [type(each) for each in layers.values()] == [Embedding, Linear, Experts]
    x = layers["embedding"](expected["ids"]).flatten(0, 1)
    assert torch.equal(x, expected["embedded"])
    torch.testing.assert_close(layers["linear"](x), expected["linear"])
    y = layers["experts"](x, expected["choices"], expected["shares"])
    torch.testing.assert_close(y, expected["experts"])
    scaled = torch.load(VERSION_1 / "scaled_embedding.pt", device, weights_only=False)
    torch.testing.assert_close(scaled(expected["ids"]), expected["scaled"])
