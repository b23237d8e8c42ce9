"""`save_pretrained` and pickles of whole models."""

import io
import json

import pytest
import torch
from safetensors.torch import load_file
from tiny_models import (
    EXPERTS,
    edit_config,
    logits,
    matrices_in_floats,
    tiny,
    write_gguf,
    write_grouped,
)
from transformers import AutoModelForCausalLM

import nybble
from nybble.torch import NybbleConfig, from_pretrained, replace_linears


def tied_from_gguf(folder):
    original = tiny("gemma2", head_dim=256)
    return from_pretrained(
        write_gguf(folder / "m.gguf", "gemma2", original, {"attention.key_length": 256})
    )


def experts_in_parts(folder):
    write_grouped(folder, tiny("qwen3_moe", **EXPERTS), "act-order")
    return from_pretrained(folder, precision="high", dtype=torch.bfloat16)


def transposed_experts(folder):
    tiny("gpt_oss", num_local_experts=4, head_dim=16).save_pretrained(folder)
    config = NybbleConfig("INT4", group_size=32, zeros="integer")
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def tied_by_patterns(folder):
    tiny("bert", is_decoder=True).save_pretrained(folder)
    config = NybbleConfig("Q8_0", skip_modules=[])
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


@pytest.mark.parametrize(
    "load", [tied_from_gguf, experts_in_parts, transposed_experts, tied_by_patterns]
)
def test_a_model_comes_back_bit_for_bit(tmp_path, load):
    model, folder, file = load(tmp_path), tmp_path / "saved", io.BytesIO()
    model.tie_weights()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, max_shard_size="20KB")
    torch.save(model, file)
    file.seek(0)
    by_auto, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for other in (by_auto, from_pretrained(folder), torch.load(file, weights_only=False)):
        assert torch.equal(logits(other), logits(model))
        assert matrices_in_floats(other) == matrices_in_floats(model)
        assert other.generation_config.max_new_tokens == 7


@pytest.mark.parametrize("load", [tied_from_gguf, experts_in_parts, transposed_experts])
def test_a_model_that_was_on_a_gpu_comes_back_bit_for_bit(tmp_path, load, gpu):
    model = load(tmp_path)
    on_cpu = logits(model)
    model.to(gpu).save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), on_cpu)
    assert torch.equal(logits(from_pretrained(tmp_path / "saved", device_map=gpu)), logits(model))


def test_a_model_from_replace_linears_comes_back_with_its_tied_head(tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    head = {"output.weight": model.lm_head.weight.numpy()}
    replace_linears(model, write_gguf(tmp_path / "m.gguf", "llama", model, extra=head))
    model.save_pretrained(tmp_path / "saved")
    other = from_pretrained(tmp_path / "saved")
    other.tie_weights()
    assert matrices_in_floats(other) == {"embed_tokens"}
    assert torch.equal(logits(other), logits(model))


def test_the_layout_is_the_documented_one(tmp_path):
    tied_from_gguf(tmp_path).save_pretrained(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["layout_version"]) == ("nybble", 1)
    tensors = load_file(tmp_path / "saved" / "model.safetensors")
    rows = nybble.open_model(tmp_path / "m.gguf").source("token_embd.weight").read_bytes()
    assert torch.equal(tensors["model.embed_tokens.weight"], torch.from_numpy(rows))
    assert not any(name.startswith("lm_head") for name in tensors)

    edit_config(tmp_path / "saved", quantization_config=settings | {"layout_version": 2})
    for load in (from_pretrained, AutoModelForCausalLM.from_pretrained):
        with pytest.raises(nybble.UnimplementedError, match="layout_version 2"):
            load(tmp_path / "saved")
