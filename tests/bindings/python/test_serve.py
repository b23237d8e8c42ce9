"""OpenAI's API, through OpenAI's client."""

import json
import random
import subprocess
import sys

import jsonschema
import openai
import pydantic
import pytest
import requests
from chat_models import (
    ANSWER,
    CALL,
    HELLO,
    RECITAL,
    WEATHER,
    serving,
    tokenizer,
    weights,
    write_model,
)
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from prometheus_client.parser import text_string_to_metric_families

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
WITHOUT_TOOLS = f"{ANSWER}\n{CALL}"  # Control tokens then have no text.
HELLO_PROMPT = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("serve") / "reciter.gguf")
    options = "--context 512 --batch-invariant --precision high".split()
    with serving(path, *options) as running:
        yield running


@pytest.fixture
def chat(server):
    def create(**options):
        options = {"model": "any", "messages": HELLO, "temperature": 0} | options
        answer = server.client.chat.completions.create(**options)
        # The client itself takes anything that is JSON.
        if options.get("stream"):
            return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in answer]
        return ChatCompletion.model_validate(answer.to_dict())

    return create


@pytest.fixture
def complete(server):
    return lambda **given: server.client.completions.create(
        **{"model": "any", "prompt": "x", "temperature": 0} | given
    )


def streamed(chunks, field="content", index=0):
    deltas = [each.delta for chunk in chunks for each in chunk.choices if each.index == index]
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def test_it_lists_its_model_and_is_healthy(server):
    assert [model.id for model in server.client.models.list()] == ["reciter"]
    assert server.client.models.retrieve("reciter").max_model_len == 512
    assert requests.get(f"{server.url}/health").json() == {"status": "ok"}


def test_reasoning_is_apart_from_the_answer(chat):
    answer = chat()
    (choice,) = answer.choices
    assert (choice.message.reasoning_content, choice.message.content) == ("Hmm.", WITHOUT_TOOLS)
    assert (answer.model, choice.finish_reason) == ("reciter", "stop")
    prompt = len(tokenizer().encode(HELLO_PROMPT).ids)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.total_tokens) == (prompt, prompt + len(RECITAL))

    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert (streamed(chunks, "reasoning_content"), streamed(chunks)) == ("Hmm.", WITHOUT_TOOLS)
    assert streamed(chunks[:1], "role") == streamed(chunks, "role") == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] in (["stop"], [None, "stop"])
    assert (last.choices, last.usage.completion_tokens) == ([], len(RECITAL))

    (choice,) = chat(max_completion_tokens=2).choices
    assert (choice.message.reasoning_content, choice.finish_reason) == ("Hm", "length")
    assert "reasoning_content" not in chat(reasoning_effort="none").choices[0].message.to_dict()


def test_a_tool_is_called_and_its_result_goes_back(server, chat):
    with server.client.chat.completions.stream(
        model="any", messages=HELLO, temperature=0, tools=[WEATHER]
    ) as stream:
        from_stream = stream.get_final_completion()
    whole = chat(tools=[WEATHER])
    for answer in (whole, from_stream):
        (choice,) = answer.choices
        (call,) = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == (ANSWER, "tool_calls")
        assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Köln"}')
        result = {
            "role": "tool",
            "tool_call_id": call.id,
            "content": [{"type": "text", "text": "1"}],
        }
        usage = chat(messages=[*HELLO, choice.message.model_dump(), result], tools=[WEATHER]).usage
        assert usage.prompt_tokens_details.cached_tokens > whole.usage.prompt_tokens - 16
    assert chat(tools=[WEATHER], tool_choice="none").choices[0].message.content == WITHOUT_TOOLS
    (choice,) = chat(tools=[WEATHER], max_tokens=11).choices
    assert (choice.message.content, choice.finish_reason) == (f"{ANSWER}\n<tool_call>", "length")


class Forecast(pydantic.BaseModel):
    is_warm: bool
    degrees: int = pydantic.Field(ge=-9, le=9)


def test_a_strict_tool_gets_only_its_own_arguments(chat):
    tool = openai.pydantic_function_tool(Forecast)
    (call,) = chat(tools=[tool], parallel_tool_calls=False).choices[0].message.tool_calls
    assert call.function.name == "Forecast"
    Forecast.model_validate_json(call.function.arguments)


def test_response_formats(server, chat):
    options = {"n": 4, "temperature": 1.2, "seed": 1, "reasoning_effort": "none"}
    answer = server.client.chat.completions.parse(
        model="any", messages=HELLO, response_format=Forecast, **options
    )
    assert [type(choice.message.parsed) for choice in answer.choices] == [Forecast] * 4
    bias = {tokenizer().token_to_id("}"): 50}
    text = chat(response_format={"type": "json_object"}, logit_bias=bias, reasoning_effort="none")
    jsonschema.validate(json.loads(text.choices[0].message.content), {"type": "object"})
    with pytest.raises(openai.BadRequestError, match="ignore_eos"):
        chat(response_format={"type": "json_object"}, extra_body={"ignore_eos": True})


def test_a_seed_repeats_and_its_choices_differ(chat):
    options = {"n": 3, "seed": -5, "temperature": 2, "max_tokens": 30, "reasoning_effort": "none"}
    texts = [choice.message.content for choice in chat(**options).choices]
    chunks = chat(stream=True, **options)
    assert [streamed(chunks, index=index) for index in range(3)] == texts
    assert len({*texts, chat(**options | {"seed": -4}).choices[0].message.content}) == 4


@pytest.mark.parametrize(
    "option", [{"top_p": 0.01}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 0.9}}]
)
def test_each_cut_leaves_only_the_likeliest_token(chat, option):
    assert chat(temperature=2, seed=1, **option).choices[0].message.content == WITHOUT_TOOLS


@pytest.mark.parametrize(
    "option",
    [{"frequency_penalty": 2}, {"presence_penalty": 2}, {"extra_body": {"repetition_penalty": 9}}],
)
def test_each_penalty_ends_a_repetition(complete, option):
    a, b = map(tokenizer().token_to_id, "ab")
    scores = weights().log_probabilities[a]
    bias = {a: 50, b: 49.999 + scores[a] - scores[b]}
    assert complete(max_tokens=2, logit_bias=bias).choices[0].text == "aa"
    assert complete(max_tokens=2, logit_bias=bias, **option).choices[0].text == "ab"


def test_log_probabilities_are_the_models(chat):
    table, recital = weights().log_probabilities, weights().recital
    expected = [table[pair] for pair in zip([0, *recital], recital[:-1], strict=False)]
    whole = chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [bytes(each.bytes) for each in whole] == RECITAL[:-1]
    assert [each.logprob for each in whole] == pytest.approx(expected, abs=1e-4)
    likeliest = [each.logprob for each in whole[0].top_logprobs]
    assert likeliest == pytest.approx(sorted(table[0])[:-4:-1], abs=1e-4)
    chunks = chat(logprobs=True, top_logprobs=3, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == whole


def test_a_stream_neither_splits_a_character_nor_leaks_a_stop_string(server, chat):
    chunks = chat(stream=True, stop=["STORM", "y 🌞!"], logprobs=True)
    assert (streamed(chunks), chunks[-1].choices[0].finish_reason) == ("Sunny 🌞 ", "stop")
    assert "ST" not in "".join(chunk.to_json() for chunk in chunks)

    draw = random.Random(1)
    for seed in range(20):
        options = {"model": "any", "prompt": "x", "temperature": 2, "seed": seed, "max_tokens": 60}
        options["extra_body"] = {"ignore_eos": True}
        text = server.client.completions.create(**options).choices[0].text
        stop = text[(at := draw.randrange(len(text))) : at + draw.randrange(1, 9)]
        chunks = server.client.completions.create(stream=True, stop=stop, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks) == text.partition(stop)[0]


def test_completions_take_every_form_of_prompt(complete):
    for prompt in ("<think>", [weights().recital[0]]):
        assert complete(prompt=prompt, max_tokens=2).choices[0].text == "\nHmm.\n"
    for prompts in (["<think>", "</think>"], [[0, weights().recital[at]] for at in (0, 3)]):
        answer = complete(prompt=prompts, n=2, max_tokens=1)
        assert [choice.text for choice in answer.choices] == ["\nHm"] * 2 + ["\n\nSunny "] * 2
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (4, 4)
    answer = complete(max_tokens=9999, extra_body={"ignore_eos": True})
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 513)


@pytest.mark.parametrize("generated", [0, 2])
def test_an_echo_scores_the_prompt(complete, generated):
    options = {"prompt": "é<think>", "echo": True, "logprobs": 1, "max_tokens": generated}
    (choice,) = complete(**options).choices
    assert choice.text == "é<think>" + "\nHmm.\n" * bool(generated)
    tokens = [0, *tokenizer().encode("é<think>").ids, *weights().recital[1 : 1 + generated]]
    expected = [weights().log_probabilities[pair] for pair in zip(tokens, tokens[1:], strict=False)]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *expected], abs=1e-4)
    assert choice.logprobs.text_offset == [0, 0, 0, 1, 8, 11][: len(tokens)]
    parts = [chunk.choices[0] for chunk in complete(stream=True, **options)]
    assert "".join(part.text for part in parts) == choice.text
    assert [token for part in parts for token in part.logprobs.tokens] == choice.logprobs.tokens


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


@pytest.mark.parametrize(
    "parameter, value",
    [
        ("audio", {"voice": "alloy"}),
        ("functions", [{"name": "weather"}]),
        ("web_search_options", {}),
        ("mirostat", 2),
        ("modalities", ["audio"]),
        ("verbosity", "low"),
        ("reasoning_effort", "low"),
        ("temperature", 2.5),
        ("n", 129),
        ("top_logprobs", 2),
        ("logit_bias", {"99999": 1}),
        ("stop", ["a"] * 65),
        ("stop", "\ud800"),
        ("tool_choice", "required"),
        ("tools", [{"type": "custom", "custom": {"name": "a"}}]),
        ("tools", [WEATHER, WEATHER]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
        ("messages", [{"role": "user", "content": "\ud800"}]),
        ("messages", [{"role": "user", "content": "<a" * 1_000_000}]),
        ("messages", [{"role": "user", "content": "a" * 2_000_000}]),
        ("stream_options", dict.fromkeys(map(str, range(99999)), 1)),
        ("response_format", {"type": "json_schema"}),
        ("response_format", schema_format({"type": "array", "uniqueItems": True})),
        ("response_format", schema_format({"$ref": "#/absent"})),
        ("response_format", schema_format({"const": "a" * (1 << 20)})),
        ("chat_template_kwargs", {"a": json.loads("[" * 600 + "]" * 600)}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_refusal_names_its_parameter(server, parameter, value):
    body = {"messages": HELLO, "stream": True, parameter: value}
    response = requests.post(f"{server.url}/v1/chat/completions", json=body)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, parameter)
    assert parameter in error["message"] and error["type"] == "invalid_request_error"


def test_refusals_of_completions(complete):
    for parameter, value in [("suffix", "a"), ("best_of", 2), ("prompt", []), ("prompt", [9999])]:
        with pytest.raises(openai.BadRequestError) as raised:
            complete(**{parameter: value})
        assert raised.value.param == parameter
    with pytest.raises(openai.BadRequestError, match="prompt.*without a break"):
        complete(prompt="a" * 2_000_000)
    with pytest.raises(openai.BadRequestError) as raised:
        complete(prompt="~" * 512)
    assert raised.value.code == "context_length_exceeded"


def test_what_changes_no_answer_is_taken(chat):
    answer = chat(user="a", store=False, metadata={"a": "b"}, audio=None, stop=None, tools=[])
    assert answer.choices[0].message.content == WITHOUT_TOOLS


def test_bodies_as_people_send_them(server):
    url, body = f"{server.url}/v1/completions", '{"prompt": "é",\r\n"max_tokens": 0, "echo": true}'
    for data in (body.encode(), body.encode("utf-8-sig"), body.encode("utf-16")):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert requests.post(url, data, headers=form).json()["choices"][0]["text"] == "é"
    for data in (b"", b"[]", b"{", body.encode("latin-1"), b"[" * 99999, b'{"top_p": NaN}'):
        assert requests.post(url, data).json()["error"]["type"] == "invalid_request_error"
    large = b" " * (1 << 20)
    for data in (large * 17, iter([large] * 17)):
        assert requests.post(url, data).status_code == 413


def test_other_hosts_and_origins_are_kept_out(server):
    def status(**headers):
        response = requests.get(f"{server.url}/v1/models", headers=headers)
        assert "access-control-allow-origin" not in response.headers
        return response.status_code

    assert {status(Host=host) for host in ("localhost:1", "[::1]:1", "[::1]", "127.0.0.1")} == {200}
    assert {status(Host=host) for host in ("example.com", "127.0.0.1.example.com:1")} == {403}
    assert {status(Origin=origin) for origin in ("http://localhost:1", "null")} == {403}
    assert status(Origin=server.url) == 200


def test_metrics_count(server, chat):
    def read():
        families = text_string_to_metric_families(requests.get(f"{server.url}/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    before, usage, after = read(), chat(n=2).usage, read()
    names = "prompt_tokens_total generated_tokens_total first_token_seconds_count".split()
    added = [after[f"nybble_{name}"] - before[f"nybble_{name}"] for name in names]
    assert added == [usage.prompt_tokens, 2 * len(RECITAL), 1]
    assert after["nybble_running"] == after["nybble_held_tokens"] == 0


def test_schemathesis_finds_no_server_error(server, tmp_path):
    options = "--checks not_a_server_error --phases coverage,fuzzing --seed 1 --max-examples 50"
    arguments = ["run", f"{server.url}/openapi.json", *options.split()]
    arguments += ["--suppress-health-check", "all", "--generation-database", "none"]
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            "from schemathesis.cli import schemathesis as run; run()",
            *arguments,
        ],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout + result.stderr
