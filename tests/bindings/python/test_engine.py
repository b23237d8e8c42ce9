"""Whole models, on a small public one."""

import concurrent.futures
import itertools

import numpy as np
import pytest

import nybble
from nybble import Request, Template

OPENING = "Once upon a time"
STORY = ", there was a little girl"  # As llama.cpp continues it.


@pytest.fixture
def path(public_file):
    return public_file("stories-q4_k_m.gguf")


@pytest.fixture
def model(path):
    return nybble.LanguageModel(nybble.create_backend("cpu"), path)


@pytest.fixture
def engine(model):
    return nybble.Engine(model, context=64, sequences=4, batch_invariant=True)


def drain(engine):
    outputs = {}
    while not engine.is_idle:
        for output in engine.step():
            outputs.setdefault(output.id, []).append(output)
    return outputs


def test_it_tells_the_story(backend, path):
    engine = nybble.Engine(nybble.LanguageModel(backend, path), context=16, sequences=1)
    output = engine.generate(Request(OPENING, most_tokens=8))
    assert (output.text, output.finish, output.error) == (STORY, "length", None)
    assert engine.is_idle


def test_guesses_change_no_token(model, engine):
    request = Request(f"{OPENING}{STORY}. {OPENING}", most_tokens=40, temperature=0.5, seed=3)
    expected = engine.generate(request)
    for options in ({"draft_tokens": 7}, {"draft_model": model}):
        guessing = nybble.Engine(model, context=64, batch_invariant=True, **options)
        output = guessing.generate(request)
        assert (output.tokens, output.text) == (expected.tokens, expected.text)
        assert 0 < output.accepted_tokens <= output.drafted_tokens == guessing.usage.drafted_tokens


def test_only_a_template_spells_special_tokens(model):
    assert model.tokenize(OPENING) == [1, 403, 407, 261, 378]  # As llama.cpp gives them.
    assert model.detokenize(model.tokenize("Grüße 🙂")).strip() == "Grüße 🙂"
    assert 2 not in model.tokenize("</s>")
    assert model.tokenize([Template("</s>"), "</s>"]).count(2) == 1
    assert model.vocabulary_size == 512


def test_a_stop_string_is_not_a_list_of_letters(engine):
    output = engine.generate(Request(OPENING, stop="girl"))
    assert (output.text, output.finish) == (", there was a little ", "stop")


def test_predictions_are_the_log_softmax_of_the_logits(engine):
    output = engine.generate(
        Request(OPENING, most_tokens=2, logits=True, likeliest=3, predict_from=4)
    )
    assert [each.position for each in output.predictions] == [4, 5, 6]
    for each in output.predictions:
        scores = each.logits - np.logaddexp.reduce(each.logits.astype(float))
        assert each.log_probability == pytest.approx(scores[each.token], abs=1e-4)
        assert list(each.likeliest) == np.argsort(-scores)[:3].tolist()


def test_threads_and_submitted_requests_get_what_they_get_alone(engine):
    requests = [Request(OPENING, most_tokens=9, temperature=2, seed=seed) for seed in range(6)]
    alone = [engine.generate(request).tokens for request in requests]
    assert len(set(map(tuple, alone))) == 6
    submitted = engine.submit(requests[0])
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert [output.tokens for output in pool.map(engine.generate, requests)] == alone
    (outputs,) = drain(engine).items()
    assert (outputs[0], [token for each in outputs[1] for token in each.tokens]) == (
        submitted,
        alone[0],
    )


def test_cancelling_and_leaving_a_stream_free_the_cache(engine):
    stream = engine.stream(Request(OPENING))
    assert "".join(output.text for output in itertools.islice(stream, 3)) == ", there was"
    assert engine.usage == nybble.EngineUsage(waiting=0, running=1, held_tokens=16, preemptions=0)
    stream.close()
    engine.cancel(cancelled := engine.submit(Request(OPENING)))
    (output,) = engine.step()
    assert (output.id, output.finish) == (cancelled, "cancelled")
    assert isinstance(output.error, nybble.CancelledError)
    assert engine.is_idle and engine.usage.held_tokens == 0


def test_a_mask_and_a_bias_choose_and_a_masks_exception_is_raised(engine):
    def count_up(generated, allowed):
        token = generated[-1] + 1 if len(generated) else 300
        if token == 303:
            raise KeyError("enough")
        allowed[:] = 0
        allowed[token // 32] = 1 << int(token % 32)

    assert engine.generate(Request([1], most_tokens=3, mask=count_up)).tokens == [300, 301, 302]
    with pytest.raises(KeyError, match="enough"):
        engine.generate(Request([1], mask=count_up))
    assert engine.generate(Request(np.array([1]), most_tokens=1, bias={77: 99})).tokens == [77]


def test_faults_of_the_device_are_raised(mock, control, path):
    engine = nybble.Engine(nybble.LanguageModel(mock, path), context=16, sequences=1)
    control.inject(operation="Sample")
    with pytest.raises(nybble.ResourceExhaustedError):
        engine.generate(Request([1], most_tokens=1))
    control.lose_device()
    with pytest.raises(nybble.InternalError):
        engine.generate(Request([1], most_tokens=1))


def test_bad_input_names_its_cause(engine, model, tmp_path):
    for request, error, cause in [
        (Request([1], top_p=2), ValueError, "top_p"),
        (Request([1], top_k="3"), TypeError, "top_k"),
        (Request([1], seed=-1), TypeError, "seed"),
        (Request([1], stop=[1]), TypeError, "stop"),
        (Request([512]), ValueError, "512"),
        (Request([1.5]), TypeError, "prompt"),
        (Request(b"text"), TypeError, "prompt"),
        (Request([1] * 65), MemoryError, "context"),
    ]:
        with pytest.raises(error, match=cause):
            engine.submit(request)
    assert engine.is_idle
    with pytest.raises(ValueError, match="cache_type"):
        nybble.Engine(model, cache_type="int32")
    with pytest.raises(FileNotFoundError, match="absent"):
        nybble.LanguageModel(nybble.create_backend("cpu"), tmp_path / "absent.gguf")
