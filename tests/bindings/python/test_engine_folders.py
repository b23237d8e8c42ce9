"""The engine on folders of FP8 and MXFP4, against the models that transformers decodes."""

import shutil

import numpy as np
import pytest
import transformers
from tiny_models import EXPERTS, IDS, logits, tiny, write_fp8, write_mxfp4_experts

import nybble


def assert_runs_as_decoded(folder, fixtures, decoding):
    expected = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=decoding
    )
    wanted = logits(expected.float())[0, :-1].numpy()
    shutil.copy(fixtures / "models/llama/tokenizer.json", folder)
    model = nybble.LanguageModel(nybble.create_backend("cpu"), folder)
    request = nybble.Request(IDS[0].tolist(), most_tokens=1, logits=True, predict_from=1)
    predictions = (
        nybble.Engine(model, context=16, sequences=1, precision="high")
        .generate(request)
        .predictions
    )
    found = np.stack([each.logits for each in predictions[: len(wanted)]])
    # The cache rounds keys and values to f16.
    assert np.linalg.norm(found - wanted) < 2e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("model_type", "settings"), [("llama", {}), ("qwen3_moe", EXPERTS)])
def test_fp8(tmp_path, fixtures, model_type, settings):
    write_fp8(tmp_path, tiny(model_type, **settings))
    assert_runs_as_decoded(tmp_path, fixtures, transformers.FineGrainedFP8Config(dequantize=True))


def test_mxfp4_experts(tmp_path, fixtures):
    original = tiny("gpt_oss", num_local_experts=4, head_dim=16, intermediate_size=64)
    write_mxfp4_experts(tmp_path, original)
    assert_runs_as_decoded(tmp_path, fixtures, transformers.Mxfp4Config(dequantize=True))
