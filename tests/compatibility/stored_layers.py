"""Opens what `torch.save` wrote with the first release.

stored/layers.pt is a whole ModuleDict of layers with `precision="high"` and the bias 0, 1, 2...,
and stored/state_dict.pt its state_dict. stored/expected.pt has their matrices as other projects
give them: the package `gguf` for Q4_K, and the input of compressed-tensors' packer for the rest.
"""

from pathlib import Path

import numpy as np
import torch

import nybble
import nybble.torch

STORED = Path(__file__).with_name("stored")
EXPECTED = torch.load(STORED / "expected.pt", weights_only=True)


def assert_is_whole(layers):
    assert list(layers) == list(EXPECTED)
    for name, w in EXPECTED.items():
        outputs, inputs = w.shape
        assert torch.equal(layers[name].dequantize(), w), name
        torch.testing.assert_close(layers[name](torch.eye(inputs)), w.T + torch.arange(outputs))


def test_pickled_layers():
    assert_is_whole(torch.load(STORED / "layers.pt", weights_only=False))


def test_a_state_dict():
    layers = torch.nn.ModuleDict()
    for name, w in EXPECTED.items():
        info = nybble.WeightsInfo("F32", *w.shape)
        zeros = nybble.WeightsSource.from_bytes(np.zeros(w.shape, np.float32), info)
        layers[name] = nybble.torch.Linear(zeros, torch.zeros(len(w)), precision="high")
    layers.load_state_dict(torch.load(STORED / "state_dict.pt", weights_only=True))
    assert_is_whole(layers)
