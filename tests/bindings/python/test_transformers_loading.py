"""`from_pretrained` and `NybbleConfig`, against the models that transformers decodes."""

import copy

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import (
    EXPERTS,
    IDS,
    assert_same_logits,
    decoded_by_transformers,
    edit_config,
    float_twin,
    logits,
    matrices_in_floats,
    tiny,
    write_compressed_tensors,
    write_fp8,
    write_gguf,
    write_grouped,
    write_mxfp4_experts,
)
from transformers import AutoModelForCausalLM

import nybble
from nybble.torch import Embedding, Experts, Linear, NybbleConfig, from_pretrained, replace_linears
from nybble.torch._hf.gguf_config import read_config

EXPERT_KEYS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
HYBRID = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 32,
}
HYBRID_KEYS = {
    "attention.key_length": 32,
    "full_attention_interval": 2,
    "rope.dimension_count": 8,
    "rope.dimension_sections": [2, 1, 1, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 64,
    "expert_shared_feed_forward_length": 32,
}
# The model's type and settings, the file's keys, and the matrices that stay in floats.
ARCHITECTURES = {
    "llama": ("llama", {}, {}, set()),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}, {}, set()),
    "qwen3moe": ("qwen3_moe", EXPERTS, EXPERT_KEYS | {"attention.key_length": 16}, {"gate"}),
    "gemma2": ("gemma2", {"head_dim": 256}, {"attention.key_length": 256}, set()),
    "qwen35moe": (
        "qwen3_5_moe_text",
        EXPERTS | HYBRID,
        EXPERT_KEYS | HYBRID_KEYS,
        {"gate", "shared_expert_gate", "conv1d", "out_proj"},
    ),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_gguf_file_gives_transformers_logits(tmp_path, architecture, device):
    model_type, settings, keys, floats = ARCHITECTURES[architecture]
    original = tiny(model_type, **settings)
    path = write_gguf(tmp_path / "m.gguf", architecture, original, keys)
    model = from_pretrained(path, precision="high", device_map=device)
    assert type(model) is type(original) and matrices_in_floats(model) == floats
    passed_over = {"moe_intermediate_size": 32} if architecture == "qwen3moe" else {}
    assert_same_logits(model, decoded_by_transformers(path, **passed_over))


def test_a_gate_and_an_up_of_different_formats(tmp_path):
    original, keys = tiny("qwen3_moe", **EXPERTS), ARCHITECTURES["qwen3moe"][2]
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", original, keys, formats={"up_exps": "Q8_0"})
    model = from_pretrained(path, precision="high")
    assert matrices_in_floats(model) == {"gate"}
    assert_same_logits(model, decoded_by_transformers(path, moe_intermediate_size=32))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = tiny("llama", tie_word_embeddings=True)
    return write_gguf(tmp_path_factory.mktemp("llama") / "m.gguf", "llama", model)


def test_it_generates_with_default_settings_and_in_bfloat16(llama):
    model, expected = from_pretrained(llama), decoded_by_transformers(llama)
    assert model.lm_head.packed is model.model.embed_tokens.packed
    assert_same_logits(model, expected, 2.5e-2)
    assert_same_logits(from_pretrained(llama, dtype=torch.bfloat16), expected, 5e-2)
    assert_same_logits(model.bfloat16(), expected, 5e-2)
    exact = from_pretrained(llama, precision="high")
    options = {"max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(exact.generate(IDS, **options), expected.generate(IDS, **options))


def test_nothing_is_decoded_that_stays_quantized(llama, monkeypatch):
    decoded, dequantize = [], nybble.WeightsSource.dequantize
    monkeypatch.setattr(
        nybble.WeightsSource, "dequantize", lambda s: decoded.append(s.name) or dequantize(s)
    )
    from_pretrained(llama)
    assert decoded and all("norm" in name for name in decoded)


def test_a_split_file_whose_head_is_in_the_last_shard(tmp_path):
    whole = write_gguf(tmp_path / "whole.gguf", "llama", tiny("llama"))
    write_gguf(tmp_path / "m.gguf", "llama", tiny("llama"), shard_tensors=12)
    model = from_pretrained(tmp_path, gguf_file="m-00001-of-00002.gguf", precision="high")
    assert not model.config.tie_word_embeddings
    assert_same_logits(model, decoded_by_transformers(whole))


def test_a_name_on_the_hub_is_found_in_its_cache(tmp_path, llama):
    repository = tmp_path / "models--someone--tiny"
    (repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "snapshots" / ("a" * 40) / "m.gguf").symlink_to(llama)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    model = from_pretrained("someone/tiny", gguf_file="m.gguf", cache_dir=tmp_path)
    assert model.name_or_path == "someone/tiny"
    assert torch.equal(logits(model), logits(from_pretrained(llama)))


def llama_3_divisors(factor):
    """As Meta's reference scales 8 frequencies of the base 500,000."""
    turns = 8192 / (2 * np.pi * 500000.0 ** (np.arange(8) / 8))
    smooth = np.clip((turns - 1) / (4 - 1), 0, 1)
    return (1 / ((1 - smooth) / factor + smooth)).astype(np.float32)


@pytest.mark.parametrize(
    ("keys", "extra", "rope"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {}, {"rope_type": "linear"}),
        (
            {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.original_context_length": 32,
            },
            {},
            {"rope_type": "yarn", "original_max_position_embeddings": 32},
        ),
        (
            {},
            {"rope_freqs.weight": llama_3_divisors(4)},
            {
                "rope_type": "llama3",
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        ),
    ],
)
def test_the_scaling_of_positions_is_not_dropped(tmp_path, keys, extra, rope):
    original = tiny("llama", rope_parameters=rope | {"factor": 4.0, "rope_theta": 500000.0})
    keys = keys | {"rope.freq_base": 500000.0}
    model = from_pretrained(write_gguf(tmp_path / "m.gguf", "llama", original, keys, extra))
    found, wanted = model.model.rotary_emb, original.model.rotary_emb
    torch.testing.assert_close(found.inv_freq, wanted.inv_freq, rtol=1e-5, atol=0)
    assert found.attention_scaling == wanted.attention_scaling


def test_layers_with_a_sliding_window_have_their_own_base(tmp_path):
    keys = {"attention.key_length": 256, "rope.freq_base": 5e5, "rope.freq_base_swa": 2e4}
    path = write_gguf(tmp_path / "m.gguf", "gemma3", tiny("gemma3_text", head_dim=256), keys)
    rope = from_pretrained(path).config.rope_parameters
    assert [rope[f"{each}_attention"]["rope_theta"] for each in ("full", "sliding")] == [5e5, 2e4]


@pytest.mark.parametrize("option", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("architecture", ["llama", "qwen35moe"])
def test_the_callers_scaling_prevails_and_keeps_the_files_base(tmp_path, architecture, option):
    model_type, settings, keys, _ = ARCHITECTURES[architecture]
    keys = keys | {"rope.freq_base": 5e5, "rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    path = write_gguf(tmp_path / "m.gguf", architecture, tiny(model_type, **settings), keys)
    given = {"rope_type": "linear", "factor": 8.0}
    for extra, base in (({}, 5e5), ({"rope_theta": 1e3}, 1e3)):
        found = from_pretrained(path, **{option: given | extra}).model.rotary_emb.inv_freq
        count = keys.get("rope.dimension_count", 16) // 2
        torch.testing.assert_close(found, base ** -(torch.arange(count) / count) / 8)


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({}, {"rope_freqs.weight": np.arange(8, 0, -1, np.float32)}, "'rope_freqs.weight' is not"),
        ({}, {"rope_factors_long.weight": np.ones(8, np.float32)}, "rope_factors_long"),
        ({"rope.scaling.type": "longrope", "rope.scaling.factor": 2.0}, {}, "longrope"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}, "no place for its 'blk.0.attn_s"),
        ({"block_count": 3}, {}, "lacks the model's 'model.layers.2."),
        ({"feed_forward_length": 64}, {}, r"'blk.0.ffn_gate.weight' gives \(96, 64\)"),
        ({}, {"output_norm.weight": np.ones(32, np.float32)}, r"'output_norm.weight' gives \(32,"),
        ({}, {"output.weight": np.zeros((96, 64), np.float32)}, "download may not have finished"),
    ],
)
def test_a_file_that_would_give_another_model_is_refused(tmp_path, keys, extra, message):
    path = write_gguf(tmp_path / "m.gguf", "llama", tiny("llama"), keys, extra)
    with pytest.raises(nybble.Error, match=message):
        from_pretrained(path)


def test_loading_under_another_default_device(tmp_path):
    """The meta device stands in for a GPU: neither mixes with numpy or the host's tensors."""
    expected = write_grouped(tmp_path, tiny("opt", ffn_dim=96, word_embed_proj_dim=64), "awq")
    keys, extra = {"rope.freq_base": 500000.0}, {"rope_freqs.weight": llama_3_divisors(4)}
    path = write_gguf(tmp_path / "m.bin", "llama", tiny("llama"), keys, extra)
    with torch.device("meta"):
        model = from_pretrained(tmp_path, device_map="cpu", precision="high")
        assert read_config(nybble.open_model(path), {}).rope_parameters["factor"] == 4
    assert_same_logits(model, expected)


def test_bad_calls_name_their_cause(tmp_path, llama, fixtures):
    with pytest.raises(FileNotFoundError, match="absent.gguf"):
        from_pretrained("absent.gguf")
    with pytest.raises(ValueError, match="not a language model"):
        from_pretrained(fixtures / "types.gguf")
    with pytest.raises(NotImplementedError, match="olmo"):
        from_pretrained(write_gguf(tmp_path / "m.gguf", "olmo", tiny("olmo")))
    with pytest.raises(NotImplementedError, match="must name one device"):
        from_pretrained(llama, device_map={"model": "cpu", "lm_head": "disk"})
    with pytest.raises(TypeError, match="precison"):
        from_pretrained(llama, precison="high")
    with pytest.raises(nybble.Error, match="Q9_K"):
        NybbleConfig("Q9_K")


def test_another_head_needs_the_callers_word(llama):
    classifier = {"model_class": transformers.AutoModelForSequenceClassification, "num_labels": 3}
    with pytest.raises(ValueError, match="lacks the model's 'score.weight'"):
        from_pretrained(llama, **classifier)
    model = from_pretrained(llama, allow_unmatched="score.*", **classifier)
    assert logits(model).shape == (2, 3) and matrices_in_floats(model) == {"score"}


FOLDERS = {
    "llama": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS,
    "gemma2": {"head_dim": 16},
}


@pytest.mark.parametrize("method", ["gptq", "act-order", "awq"])
@pytest.mark.parametrize("model_type", FOLDERS)
def test_gptq_and_awq_give_the_logits_of_their_values(tmp_path, model_type, method, device):
    expected = write_grouped(tmp_path, tiny(model_type, **FOLDERS[model_type]), method)
    model = from_pretrained(tmp_path, precision="high", device_map=device)
    assert matrices_in_floats(model) <= {"embed_tokens", "lm_head", "gate"}
    assert_same_logits(model, expected)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma2"])
def test_compressed_tensors_gives_transformers_logits(tmp_path, model_type):
    write_compressed_tensors(tmp_path, tiny(model_type, **FOLDERS[model_type]))
    model = from_pretrained(tmp_path, precision="high")
    assert matrices_in_floats(model) <= {"embed_tokens", "lm_head", "gate"}
    assert_same_logits(model, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma2"])
def test_fp8_gives_transformers_logits(tmp_path, model_type, device):
    write_fp8(tmp_path, tiny(model_type, **FOLDERS[model_type]))
    model = from_pretrained(tmp_path, precision="high", device_map=device)
    assert matrices_in_floats(model) <= {"embed_tokens", "lm_head", "gate"}
    decoding = transformers.FineGrainedFP8Config(dequantize=True)
    assert_same_logits(
        model, AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoding)
    )


def test_mxfp4_experts_give_transformers_logits(tmp_path, device):
    # As in the published models, the last matrix is square, so its shape hides a transposition.
    original = tiny("gpt_oss", num_local_experts=4, head_dim=16, intermediate_size=64)
    write_mxfp4_experts(tmp_path, original)
    model = from_pretrained(tmp_path, precision="high", device_map=device)
    assert isinstance(model.model.layers[0].mlp.experts, Experts)
    decoding = transformers.Mxfp4Config(dequantize=True)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=decoding)
    assert_same_logits(model, expected.float())


def test_codes_that_nybble_does_not_read_are_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    tensors, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.up_proj.weight"
    save_file(tensors | {name: tensors[name].to(torch.int8)}, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "quanto"})
    with pytest.raises(nybble.UnimplementedError, match="up_proj"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings", "floats"),
    [
        ("llama", {}, {"lm_head"}),
        ("gemma2", {"head_dim": 16}, {"embed_tokens"}),
        ("mixtral", {"num_local_experts": 4}, {"lm_head", "gate"}),
        ("granitemoe", {"num_local_experts": 4}, {"lm_head", "router"}),
        ("phimoe", {"num_local_experts": 4}, {"lm_head"}),  # Its router extends torch's layer.
        ("hrm_text", {}, {"lm_head"}),  # One stored matrix is several layers.
        # Its experts are transposed, and have biases and a gate of their own.
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, {"lm_head", "router", "experts"}),
    ],
)
def test_a_config_quantizes_floats_as_they_load(tmp_path, model_type, settings, floats):
    original = tiny(model_type, **settings)
    original.save_pretrained(tmp_path)
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=NybbleConfig(precision="high"), output_loading_info=True
    )
    assert not any(report.values()) and matrices_in_floats(model) == floats
    assert_same_logits(model, float_twin(model, original))
    assert_same_logits(model, original, 0.15)  # Rounding changes some tokens' experts.
    assert torch.equal(
        logits(from_pretrained(tmp_path, quantization_config=NybbleConfig(precision="high"))),
        logits(model),
    )


def test_a_config_chooses_formats_and_modules(tmp_path):
    tiny("llama", intermediate_size=256, tie_word_embeddings=True).save_pretrained(tmp_path)
    config = NybbleConfig("Q4_K", skip_modules=["q_proj"])
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    mlp = model.model.layers[0].mlp
    assert (mlp.down_proj.info.format, mlp.up_proj.info.format) == ("Q4_K", "Q8_0")
    assert matrices_in_floats(model) == {"q_proj"}
    assert model.lm_head.packed is model.model.embed_tokens.packed


@pytest.mark.parametrize("architecture", ["gemma2", "qwen3moe"])
def test_a_whole_model_compiles_and_copies(tmp_path, architecture):
    model_type, settings, keys, _ = ARCHITECTURES[architecture]
    original = tiny(model_type, num_hidden_layers=1, **settings)
    model = from_pretrained(write_gguf(tmp_path / "m.gguf", architecture, original, keys))
    kinds = (Linear, Embedding, Experts) if architecture == "qwen3moe" else (Linear, Embedding)
    assert all(any(isinstance(each, kind) for each in model.modules()) for kind in kinds)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(logits(compiled), logits(model))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


@pytest.mark.parametrize("architecture", ["llama", "qwen3moe"])
def test_generating_through_cuda_graphs_gives_the_eager_tokens(tmp_path, architecture, gpu):
    model_type, settings, keys, _ = ARCHITECTURES[architecture]
    original = tiny(model_type, num_hidden_layers=1, **settings)
    path = write_gguf(tmp_path / "m.gguf", architecture, original, keys)
    model, options = from_pretrained(path, device_map=gpu), {"max_new_tokens": 8}
    expected = model.generate(IDS.to(gpu), **options)
    torch.compiler.reset()
    options["compile_config"] = transformers.CompileConfig(fullgraph=True)
    for _ in range(2):
        found = model.generate(IDS.to(gpu), cache_implementation="static", **options)
        assert torch.equal(found, expected)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("swapped", [False, True])
def test_the_vocabulary_can_grow(tmp_path, tied, swapped):
    path = write_gguf(tmp_path / "m.gguf", "llama", tiny("llama", tie_word_embeddings=tied))
    expected = decoded_by_transformers(path)
    model = copy.deepcopy(expected) if swapped else from_pretrained(path, precision="high")
    if swapped:
        replace_linears(model, path, precision="high")
    model.tie_weights()
    model.resize_token_embeddings(100)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert logits(model).shape[-1] == 100
    torch.testing.assert_close(logits(model)[..., :96], logits(expected), rtol=1e-4, atol=1e-4)


def test_replace_linears_takes_a_model_of_compressed_tensors(tmp_path):
    write_compressed_tensors(tmp_path, tiny("llama"))
    model, expected = (AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    assert len(replace_linears(model, tmp_path, precision="high")) == 15
    assert_same_logits(model, expected)
    assert type(model.model.layers[0].mlp.up_proj) is Linear
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(from_pretrained(tmp_path / "saved", precision="high"), expected)
