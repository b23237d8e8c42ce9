"""peft and `Trainer` through their public calls, against the same calls on the decoded model."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_models import (
    EXPERTS,
    IDS,
    assert_same_logits,
    decoded_by_transformers,
    logits,
    matrices_in_floats,
    tiny,
    write_gguf,
    write_grouped,
)

from nybble.torch import NybbleConfig, from_pretrained, replace_linears

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = tiny("qwen2", tie_word_embeddings=True)
    return write_gguf(tmp_path_factory.mktemp("qwen2") / "m.gguf", "qwen2", model)


def trainable_in_floats(path):
    decoded = decoded_by_transformers(path)
    decoded.hf_quantizer.remove_quantization_config(decoded)  # Or else `Trainer` refuses it.
    return decoded


def train(model, folder, **settings):
    torch.manual_seed(1)
    settings = {"target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, **settings))
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=6,
        learning_rate=2e-2,
        logging_steps=1,
        activation_checkpointing=True,
        use_cpu=model.device.type == "cpu",
        disable_tqdm=True,
    )
    rows = [{"input_ids": each, "labels": each} for each in IDS]
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return model.eval(), [each["loss"] for each in trainer.state.log_history[:-1]]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dora": True, "lora_dropout": 0.1},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "layers.0.mlp"]},
    ],
)
def test_an_adapter_trains_saves_loads_and_merges(tmp_path, path, settings):
    expected, expected_losses = train(trainable_in_floats(path), tmp_path, **settings)
    model, losses = train(from_pretrained(path, precision="high"), tmp_path, **settings)
    assert losses[-1] < 0.9 * losses[0]
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert_same_logits(model, expected, 1e-2)
    assert "k_proj" not in matrices_in_floats(model)

    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    for safe_merge in (False, True):
        base = from_pretrained(path, precision="high")
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert torch.equal(logits(loaded), logits(model))
        merged = loaded.merge_and_unload(safe_merge=safe_merge)
        assert_same_logits(merged, model)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(from_pretrained(tmp_path / "merged")), logits(merged))
    again = from_pretrained(tmp_path / "merged", quantization_config=NybbleConfig("Q8_0"))
    assert "q_proj" not in matrices_in_floats(again)
    assert_same_logits(again, model, 0.05)


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_trains_and_merges_on_a_gpu(tmp_path, path, use_dora, gpu):
    _, expected = train(trainable_in_floats(path).to(gpu), tmp_path, use_dora=use_dora)
    model, losses = train(from_pretrained(path, device_map=gpu), tmp_path, use_dora=use_dora)
    assert losses == pytest.approx(expected, rel=1e-2)
    before = logits(model)
    assert (logits(model.merge_and_unload()) - before).norm() < 1e-2 * before.norm()


def test_adapters_that_save_the_embedding_with_them(tmp_path, path):
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(from_pretrained(path), config)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(from_pretrained(path), tmp_path)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"trainable_token_indices": [5, 7]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_an_adapter_of_a_tied_embedding_reaches_the_head(tmp_path, path, settings):
    settings = {"target_modules": ["q_proj"]} | settings
    expected, expected_losses = train(trainable_in_floats(path), tmp_path, **settings)
    model, losses = train(from_pretrained(path, precision="high"), tmp_path, **settings)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    for each in (expected, model):
        each.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        base = from_pretrained(path, precision="high")
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert_same_logits(loaded, each)
    merged = loaded.merge_and_unload()
    assert_same_logits(merged, model)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(from_pretrained(tmp_path / "merged")), logits(merged))


def test_gradients_pass_through_experts(tmp_path):
    decoded = write_grouped(tmp_path, tiny("qwen3_moe", **EXPERTS), "awq")
    targets = {"target_modules": ["q_proj", "v_proj"]}
    _, expected = train(decoded, tmp_path / "out", **targets)
    _, losses = train(from_pretrained(tmp_path), tmp_path / "out", **targets)
    assert losses == pytest.approx(expected, rel=1e-3)
    model, losses = train(from_pretrained(tmp_path), tmp_path / "out")
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(from_pretrained(tmp_path), tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))


def test_an_adapter_of_the_experts_themselves_is_refused(tmp_path):
    decoded = write_grouped(tmp_path, tiny("qwen3_moe", **EXPERTS), "awq")
    config = peft.LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    peft.get_peft_model(decoded, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(NotImplementedError, match="experts take no adapter"):
        peft.PeftModel.from_pretrained(from_pretrained(tmp_path), tmp_path / "adapter")


def test_a_swapped_model_takes_and_sheds_an_adapter(path):
    model = decoded_by_transformers(path)
    replace_linears(model, path, precision="high")
    before = logits(model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    assert not torch.allclose(logits(adapted), before, atol=1e-2)
    assert torch.equal(logits(adapted.unload()), before)
    assert matrices_in_floats(model) == {"embed_tokens"}


def output_of(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def logged_losses(printed):
    return [float(each) for each in re.findall(r"'loss': '?([\d.e-]+)", printed)]


def test_the_manuals_example_from_training_to_serving(tmp_path, monkeypatch, capsys):
    example, manual = DOCS / "examples" / "fine_tune.py", (DOCS / "transformers.md").read_text()
    assert f"```python\n{example.read_text()}```" in manual
    path, adapter = write_gguf(tmp_path / "m.gguf", "llama", tiny("llama")), tmp_path / "adapter"
    printed = output_of(example, path, adapter)
    text, losses = printed.splitlines()[-1], logged_losses(printed)
    assert text.startswith("A nybble is ") and losses[-1] < 0.8 * losses[0]

    model = peft.PeftModel.from_pretrained(from_pretrained(path), adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    ids = model.generate(**tokenizer("A nybble", return_tensors="pt"), max_new_tokens=8)
    assert tokenizer.decode(ids[0]) == text

    command = shlex.split(re.search(r"^nybble generate .*", manual, re.MULTILINE)[0])
    files = {"MODEL.gguf": path, "ADAPTER_FOLDER": adapter}
    assert output_of("-m", *(files.get(each, each) for each in command)) == text + "\n"

    monkeypatch.setattr("nybble.torch.from_pretrained", trainable_in_floats)
    monkeypatch.setattr("sys.argv", ["", str(path), str(tmp_path / "in-floats")])
    runpy.run_path(example)
    assert losses == pytest.approx(logged_losses(capsys.readouterr().out), rel=1e-2)
