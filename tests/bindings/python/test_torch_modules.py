"""`Embedding`, `Experts`, and the `weight` of a quantized layer."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import GGUF_FORMATS, weights

import nybble
from nybble.torch import Embedding, Experts, Linear

ACT_ORDER = {"group_size": 32, "zeros": "integer", "reordered_columns": 256}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()


def dense(source, device="cpu"):
    return torch.from_numpy(source.dequantize()).to(device)


@pytest.mark.parametrize("source", [weights(), weights("INT4", **ACT_ORDER)])
def test_an_embedding_gives_the_decoded_rows(device, source):
    layer, w = Embedding(source, device=device), dense(source, device)
    ids = torch.randint(48, (3, 5), device=device)
    for each in (ids, ids.T, ids.int(), ids[0, 0], ids[:0]):
        assert torch.equal(layer(each), F.embedding(each, w))
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(ids), w[ids])
    assert torch.equal(copy.deepcopy(layer.bfloat16())(ids), w[ids].bfloat16())


def test_an_embedding_takes_every_format(device):
    ids = torch.tensor([47, 0, 25, 25], device=device)
    for source in (weights(format, inputs=2304) for format in GGUF_FORMATS.split()):
        assert torch.equal(Embedding(source, device=device)(ids), dense(source, device)[ids])


@pytest.mark.parametrize("bad", [-1, 48, 2**32])
def test_ids_out_of_range_raise_at_once(bad):
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        Embedding(weights())(torch.tensor([bad]))
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        Experts(*stacks())(torch.ones(1, 256), torch.tensor([[bad]]), torch.ones(1, 1))


def stacks(gate="Q4_K"):
    inner = {"outputs": 64, "experts": 4}
    down = weights("Q8_0", outputs=256, inputs=64, experts=4)
    return weights(gate, seed=2, **inner), weights(**inner), down


def routed(tokens, device="cpu"):
    x = torch.randn(tokens, 256, device=device, requires_grad=True)
    shares = torch.rand(tokens, 2, device=device, requires_grad=True)
    return x, torch.randint(1, 4, (tokens, 2), device=device), shares  # Expert 0 stays idle.


@pytest.mark.parametrize("gate", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_experts_and_their_gradients_match_dense_ones(device, gate, tokens):
    sources = stacks(gate)
    x, choices, shares = routed(tokens, device)
    g, u, d = (dense(each, device).double()[choices] for each in sources)
    column = x.double()[:, None, :, None]
    expected = ((d @ (F.silu(g @ column) * (u @ column)))[..., 0] * shares[..., None]).sum(1)
    y = Experts(*sources, device=device, precision="high")(x, choices, shares)
    gradient = torch.randn_like(y)
    found, wanted = (
        (each, *torch.autograd.grad(each, (x, shares), gradient)) for each in (y, expected.float())
    )
    for one, other in zip(found, wanted, strict=True):
        assert one.shape == other.shape and (one - other).norm() <= 1e-4 * other.norm()


@pytest.mark.filterwarnings("ignore")
def test_experts_refuse_forward_mode():
    experts, (x, choices, shares) = Experts(*stacks()), routed(3)
    with pytest.raises(nybble.UnimplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: experts(x, choices, shares), (x,), (x,))


def test_experts_compile_whole_with_their_gradient(device):
    experts = Experts(*stacks("Q6_K"), device=device)
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (3, 20):
        inputs = routed(tokens, device)
        results = compiled(*inputs), experts(*inputs)
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), inputs[0]) for y in results))


def test_experts_take_joined_stacks_and_keep_their_state():
    gate, up, down = stacks()
    rows = np.concatenate([gate.read_bytes(), up.read_bytes()], axis=1)
    joined = nybble.WeightsSource.from_bytes(rows, nybble.WeightsInfo("Q4_K", 128, 256, experts=4))
    experts, inputs = Experts(gate, up, down), routed(5)
    restored = Experts(up, gate, down).to("meta")
    restored.load_state_dict(experts.state_dict(), assign=True)
    for other in (Experts(None, joined, down), restored, pickle.loads(pickle.dumps(experts))):
        assert torch.equal(other(*inputs), experts(*inputs))
    with pytest.raises(ValueError, match=r"must be \(4, 128, 256\)"):
        Experts(None, up, down)
    with pytest.raises(ValueError, match=r"\(tokens, 256\)"):
        experts(inputs[0][1:], *inputs[1:])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_the_weight_leaves_a_layer_quantized(mode):
    layer, w = Linear(weights()), dense(weights())
    with mode():
        weight = layer.weight
        assert (weight.shape, weight.dtype, weight.device) == (w.shape, w.dtype, w.device)
        assert torch.equal(weight.T[3:5], w.T[3:5]) and torch.equal(weight.half(), w.half())
        assert torch.equal(torch.cat(weight.chunk(2)), w)
        torch.testing.assert_close(F.linear(w, weight), w @ w.T)
    assert type(layer) is Linear and layer.half().weight.dtype == torch.float16


def test_the_weight_goes_to_numpy_and_lists(device):
    layer, w = Linear(weights(), device=device), dense(weights())
    np.testing.assert_array_equal(layer.weight.detach().cpu().numpy(), w.numpy())
    assert layer.weight[3].tolist() == w[3].tolist()
    found, wanted = (nybble.quantize(each, "Q8_0").read_bytes() for each in (layer.weight, w))
    np.testing.assert_array_equal(found, wanted)
    with pytest.raises(ValueError, match="read-only"):
        Linear(weights()).weight.numpy()[0] = 1


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.data.add_(1),
        lambda w: w.detach().T[3].zero_(),
        lambda w: w.data.split(16)[1].fill_(2),
        lambda w: w.data.__setitem__(slice(4), 7),
        lambda w: torch.ones(w.shape, out=w.data),
        lambda w: setattr(w, "data", w.data * 2),
        lambda w: torch.nn.init.eye_(w),
    ],
)
def test_writing_the_weight_makes_a_layer_of_floats(write):
    layer, w = Linear(weights()), torch.nn.Parameter(dense(weights()), False)
    write(layer.weight)
    write(w)
    assert type(layer) is torch.nn.Linear and list(layer.state_dict()) == ["weight"]
    assert torch.equal(layer.weight, w) and not layer.weight.requires_grad


def test_unfreezing_the_weight_makes_it_a_parameter():
    layer = Embedding(weights())
    layer.weight.requires_grad = True
    layer(torch.tensor([3])).sum().backward()
    assert type(layer) is torch.nn.Embedding and layer.weight.grad.sum() == 256


def test_a_pickle_names_nothing_private_and_has_a_version():
    layer, file = Linear(weights(), dtype=torch.float16, batch_invariant=True), io.BytesIO()
    layer.note = "the application's"
    torch.save(layer, file)
    for name in (b"_linear", b"_description", b"_high_precision", b"_batch_invariant", b"_rows"):
        assert name not in file.getvalue()
    other = copy.deepcopy(layer)
    assert (other.note, other.weight.dtype) == (layer.note, torch.float16)
    with pytest.raises(nybble.UnimplementedError, match="version 2"):
        other.__setstate__(layer.__getstate__() | {"version": 2})


def test_quantize_takes_parameters_and_bfloat16(device):
    values = torch.randn(8, 32, device=device).bfloat16()
    expected = nybble.quantize(values.float().cpu().numpy(), "Q8_0").read_bytes()
    for each in (values, torch.nn.Parameter(values.float())):
        np.testing.assert_array_equal(nybble.quantize(each, "Q8_0").read_bytes(), expected)
