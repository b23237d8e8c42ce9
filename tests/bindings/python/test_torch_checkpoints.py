import numpy as np
import pytest
import torch
from support import GGUF_FORMATS, activations, weights, write_gguf

import nybble
from nybble.torch import Linear, replace_linears


def model_of(shapes, bias=False):
    """A linear layer of [outputs, inputs] under each dotted name."""
    model = torch.nn.Module()
    for name, (outputs, inputs) in shapes.items():
        *path, last = name.split(".")
        parent = model
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, torch.nn.Linear(inputs, outputs, bias))
    return model


@pytest.mark.parametrize(
    "folder", ["autogptq", "awq", "compressed-tensors", "gptqmodel-v1", "gptqmodel-v2"]
)
def test_swaps_in_every_module_of_a_checkpoint(fixtures, folder, device):
    checkpoint = nybble.open_model(fixtures / folder)
    expected = {
        name.removesuffix(".expected"): torch.from_numpy(checkpoint.source(name).dequantize())
        for name in checkpoint.tensors
        if name.endswith(".expected")
    }
    model = model_of({name: w.shape for name, w in expected.items()} | {"other": (2, 2)})
    swapped = replace_linears(
        model.to(device).eval(), fixtures / folder, allow_unmatched=["*.expected", "other.*"]
    )
    assert swapped == list(expected)
    assert type(model.other) is torch.nn.Linear
    for name, w in expected.items():
        layer = model.get_submodule(name)
        assert isinstance(layer, Linear) and not layer.training
        assert torch.equal(layer.dequantize(), w.to(device))


def test_a_stored_layer_of_each_format_loads_again(gguf, fixtures, tmp_path):
    scaled = nybble.open_model(fixtures / "modelopt")
    layers, expected = torch.nn.ModuleDict(), {}
    for file, names in [(gguf, GGUF_FORMATS.split()), (scaled, ["whole", "blocks", "nvfp4"])]:
        for name in names:
            layers[name] = Linear(file.source(name))
            expected[name] = torch.from_numpy(file.source(f"{name}.expected").dequantize())
    torch.save(layers, tmp_path / "layers.pt")
    torch.save(layers.state_dict(), tmp_path / "state.pt")
    blank = torch.nn.ModuleDict(
        {name: Linear(weights("F32", *each.shape)) for name, each in expected.items()}
    )
    blank.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for loaded in (blank, torch.load(tmp_path / "layers.pt", weights_only=False)):
        for name, each in expected.items():
            assert torch.equal(loaded[name].dequantize(), each), name


def scores(q, k, pairs):
    """Of 4 query heads and 2 key heads of 8 values, after a rotary embedding."""
    angles = torch.arange(len(q))[:, None, None] * 0.5 ** torch.arange(4)

    def rotate(values):
        heads = values.unflatten(1, (-1, 8))
        a, b = (heads[..., 0::2], heads[..., 1::2]) if pairs == "neighbours" else heads.chunk(2, -1)
        return torch.complex(a, b) * torch.exp(1j * angles)

    return torch.einsum("shd,thd->hst", rotate(q), rotate(k).repeat_interleave(2, 1).conj()).real


@pytest.mark.parametrize(("architecture", "pairs"), [("llama", "neighbours"), ("qwen2", "halves")])
@pytest.mark.parametrize("names", [None, lambda name: f"blk.3.attn_{name[-6]}"])
def test_attention_scores_are_those_of_the_gguf_model(tmp_path, architecture, pairs, names):
    tensors = {
        f"blk.3.attn_{name}.{part}".encode(): activations(*shape, seed=rows)
        for name, rows in (("q", 32), ("k", 16))
        for part, shape in (("weight", (rows, 32)), ("bias", (rows,)))
    }
    metadata = {
        b"general.architecture": architecture.encode(),
        f"{architecture}.attention.head_count".encode(): 4,
        f"{architecture}.attention.head_count_kv".encode(): 2,
    }
    prefix = "model.layers.3.self_attn"
    model = model_of({f"{prefix}.q_proj": (32, 32), f"{prefix}.k_proj": (16, 32)}, bias=True)
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors)
    replace_linears(model, path, names=names, precision="high")

    x, attention = torch.from_numpy(activations(5, 32)), model.get_submodule(prefix)
    q, q_bias, k, k_bias = map(torch.from_numpy, tensors.values())
    torch.testing.assert_close(
        scores(attention.q_proj(x), attention.k_proj(x), "halves"),
        scores(x @ q.T + q_bias, x @ k.T + k_bias, pairs),
        rtol=1e-4,
        atol=1e-3,
    )


def test_fills_a_llama_that_was_built_on_the_meta_device(public_file):
    checkpoint = nybble.open_model(public_file("stories-q4_k_m.gguf"))
    names = {
        "model.layers.0.self_attn.v_proj": "blk.0.attn_v.weight",
        "model.layers.0.self_attn.o_proj": "blk.0.attn_output.weight",
        "model.layers.1.mlp.gate_proj": "blk.1.ffn_gate.weight",
        "model.layers.1.mlp.up_proj": "blk.1.ffn_up.weight",
        "model.layers.1.mlp.down_proj": "blk.1.ffn_down.weight",
    }
    with torch.device("meta"):
        model = model_of({name: checkpoint.tensors[each].shape for name, each in names.items()})
    assert replace_linears(model, checkpoint, allow_unmatched="*") == list(names)
    for name, tensor in names.items():
        rows = model.state_dict()[f"{name}.weight"]
        np.testing.assert_array_equal(rows, checkpoint.source(tensor).read_bytes())


def test_names_choose_the_layers_and_a_bias_of_their_own_stays(gguf):
    model = model_of({"a": (3, 512), "b": (3, 512)}, bias=True)
    bias = model.a.bias
    assert replace_linears(model, gguf, names={"a": "Q6_K"}.get, allow_unmatched="*") == ["a"]
    assert model.a.info.format == "Q6_K" and torch.equal(model.a.bias, bias)


def test_a_failure_swaps_nothing(gguf):
    model = model_of({"Q4_K": (3, 512), "Q6_K": (4, 512)})
    with pytest.raises(ValueError, match=r"'Q6_K' is \(3, 512\), but Q6_K is \(4, 512\)"):
        replace_linears(model, gguf, allow_unmatched="*")
    with pytest.raises(nybble.NotFoundError, match="'absent', for the layer Q6_K"):
        replace_linears(model, gguf, names={"Q4_K": "Q4_K", "Q6_K": "absent"}.get)
    assert type(model.Q4_K) is torch.nn.Linear
    with pytest.raises(nybble.NotFoundError, match="none of the model's"):
        replace_linears(model_of({"layers.0.mlp.up_proj": (3, 512)}), gguf)


def test_a_layer_that_is_read_and_never_called_is_left_alone(tmp_path):
    tensors = {b"0.self_attn.out_proj.weight": activations(8, 8), b"1.weight": activations(8, 8)}
    model = torch.nn.Sequential(torch.nn.Module(), torch.nn.Linear(8, 8))
    model[0].self_attn = torch.nn.MultiheadAttention(8, 2)
    path = write_gguf(tmp_path / "m.gguf", {}, tensors)
    assert replace_linears(model, path, allow_unmatched=["*bias", "*.in_proj_weight"]) == ["1"]
    stored = torch.from_numpy(tensors[b"0.self_attn.out_proj.weight"])
    assert torch.equal(model[0].self_attn.out_proj.weight, stored)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.input_layernorm = torch.nn.RMSNorm(32)
        self.mlp = model_of({"up_proj": (32, 32)})

    def forward(self, x):
        return x + self.mlp.up_proj(self.input_layernorm(x))


class Decoder(torch.nn.Module):
    """Named and tied as Hugging Face's are."""

    def __init__(self, blocks=2, tied=False):
        super().__init__()
        self.model = torch.nn.Module()
        self.model.embed_tokens = torch.nn.Embedding(16, 32)
        self.model.layers = torch.nn.Sequential(*(Block() for _ in range(blocks)))
        self.model.norm = torch.nn.RMSNorm(32)
        self.lm_head = torch.nn.Linear(32, 16, bias=False)
        if tied:
            self.tie_weights()

    def tie_weights(self):
        self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self):
        return self.lm_head(self.model.norm(self.model.layers(self.model.embed_tokens.weight)))


def trained(**options):
    model = Decoder(**options).requires_grad_(False)
    for seed, parameter in enumerate(model.parameters()):
        parameter.copy_(torch.from_numpy(activations(*parameter.shape, seed=seed)))
    return model


def save(model, folder, architecture=None, without=None):
    gguf_names = {
        "model.embed_tokens": "token_embd",
        "model.layers": "blk",
        "input_layernorm": "attn_norm",
        "mlp.up_proj": "ffn_up",
        "model.norm": "output_norm",
        "lm_head": "output",
    }
    tensors = {}
    for name, tensor in model.state_dict().items():
        if name != without:
            for old, new in gguf_names.items() if architecture else ():
                name = name.replace(old, new)
            tensors[name.encode()] = tensor.numpy()
    metadata = {b"general.architecture": architecture} if architecture else {}
    return write_gguf(folder / "m.gguf", metadata, tensors)


@pytest.mark.parametrize("architecture", [None, b"llama"])
@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("tied", "without"),
    [(False, None), (True, None), (True, "lm_head.weight"), (True, "model.embed_tokens.weight")],
)
def test_the_result_is_the_checkpoints_model(tmp_path, architecture, place, tied, without):
    original = trained(tied=tied)
    with torch.device(place):
        model = Decoder(tied=tied)
    replace_linears(model, save(original, tmp_path, architecture, without), precision="high")
    torch.testing.assert_close(model(), original(), rtol=1e-4, atol=1e-4)


def test_tying_again_leaves_a_swapped_head_as_it_is(tmp_path):
    original, model = trained(tied=True), Decoder(tied=True)
    replace_linears(model, save(original, tmp_path), precision="high")
    model.tie_weights()
    assert model.state_dict()["lm_head.weight"].dtype == torch.uint8
    torch.testing.assert_close(model(), original(), rtol=1e-4, atol=1e-4)
    with pytest.raises(nybble.FailedPreconditionError, match="cannot be assigned"):
        model.lm_head.weight = torch.nn.Parameter(torch.zeros(16, 32))


def test_sees_through_an_adapter(tmp_path):
    model = torch.nn.Module()
    model.base_model = torch.nn.Module()
    model.base_model.model = Decoder()
    mlp = model.base_model.model.model.layers[0].mlp
    mlp.up_proj = model_of({"base_layer": (32, 32), "lora_A.default": (4, 32)})
    assert len(replace_linears(model, save(trained(), tmp_path))) == 3
    assert type(mlp.up_proj.base_layer) is Linear
    assert type(mlp.up_proj.lora_A.default) is torch.nn.Linear


@pytest.mark.parametrize(
    ("blocks", "message", "pattern"),
    [
        (1, "no place for its 'model.layers.1.input_layernorm.weight'", "model.layers.1.*"),
        (3, "lacks the model's 'model.layers.2.input_layernorm.weight'", "model.layers.2.*"),
    ],
)
def test_nothing_is_left_over_without_the_callers_word(tmp_path, blocks, message, pattern):
    model, path = Decoder(blocks), save(trained(), tmp_path)
    with pytest.raises(nybble.InvalidArgumentError, match=message):
        replace_linears(model, path)
    assert type(model.lm_head) is torch.nn.Linear and model.model.norm.weight.eq(1).all()
    assert "lm_head" in replace_linears(model, path, allow_unmatched=pattern)


def test_other_prefixes_need_names(tmp_path):
    original, model = trained(), Decoder()
    outer = torch.nn.ModuleDict({"text": model.model, "lm_head": model.lm_head})
    path = save(original, tmp_path)
    with pytest.raises(nybble.InvalidArgumentError, match="'text.embed_tokens.weight'.* 3 more"):
        replace_linears(outer, path)
    replace_linears(outer, path, names=lambda name: name.replace("text", "model"))
    assert torch.equal(model.model.norm.weight, original.model.norm.weight)


def test_a_vision_tower_does_not_get_the_text_models_layers(tmp_path):
    model, path = Decoder(), save(trained(), tmp_path, b"llama")
    model.vision_tower = torch.nn.ModuleDict({"layers": torch.nn.Sequential(Block())})
    with pytest.raises(nybble.InvalidArgumentError, match="lacks the model's 'vision_tower"):
        replace_linears(model, path)
    assert len(replace_linears(model, path, allow_unmatched="vision_tower.*")) == 3
    assert type(model.vision_tower.layers[0].mlp.up_proj) is torch.nn.Linear


def test_what_a_converter_may_have_rewritten_is_refused(tmp_path):
    path = save(trained(blocks=0), tmp_path, b"gemma")
    names = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
    with pytest.raises(nybble.UnimplementedError, match="'output_norm.weight' for 'gemma'"):
        replace_linears(Decoder(0), path, names=names.get)


def test_a_matrix_that_was_never_downloaded_is_refused(tmp_path):
    original = trained()
    original.lm_head.weight.zero_()
    with pytest.raises(nybble.DataLossError, match="lm_head.weight"):
        replace_linears(Decoder(), save(original, tmp_path))
