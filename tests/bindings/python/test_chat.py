"""Chat templates beside transformers, and replies beside what the templates themselves write."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest
import transformers
from chat_models import ANSWER, HELLO, SPECIALS, TEMPLATE, WEATHER, tokenizer, write_model

import nybble
from nybble._chat import renderer

WITH_TOOLS = """llama3_1 llama3_2 mistral_7b_v0_3 mistral_nemo mistral_small_3_2 ministral3 qwen2_5
qwen3 qwen3_thinking_2507 qwen3_coder qwen3_5 gemma4 gptoss""".split()
FAMILIES = "smollm2 llama3 tinyllama deepseek_r1_distill gemma3 phi3_5 phi4 phi4_mini".split()
FAMILIES += WITH_TOOLS
WITH_ONE_CALL = ("llama3_1", "llama3_2", "gptoss")
ARGUMENTS = {"city": 'Köln <"1"> [}', "days": [1, -2], "wind": True}


def conversation(text):
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": f" {text} for {role}\n"} for role in roles]


def calling(*all_arguments):
    calls = [
        {"id": f"abcdefgh{i}", "type": "function", "function": {"name": "weather", "arguments": a}}
        for i, a in enumerate(all_arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def with_a_call(arguments, result):
    returned = {"role": "tool", "tool_call_id": "abcdefgh0", "name": "weather", "content": result}
    return [*HELLO, calling(arguments), returned]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat") / "reciter.gguf")


@pytest.fixture(scope="module")
def load(path):
    backend = nybble.create_backend("cpu", threads=1)
    return lambda template=None: nybble.LanguageModel(backend, path, chat_template=template)


@pytest.fixture
def template(public_file, family):
    return public_file(f"templates/{family}.jinja").read_text()


@pytest.fixture(scope="module")
def theirs():
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), bos_token="<s>", eos_token="</s>"
    )

    def apply(template, messages, tools=None, **variables):
        variables = {"add_generation_prompt": True, "return_dict": False} | variables
        return wrapped.apply_chat_template(messages, tools, chat_template=template, **variables)

    return apply


def specials_in(tokens):
    return [token for token in tokens if token < len(SPECIALS)]


def text_of(tokens):
    return tokenizer().decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_are_those_of_transformers(load, theirs, template, family):
    model = load(template)
    for messages in (HELLO, conversation("a <b> [[1]] || é \U00020000 {{ 1 }} \\ \"'\n\n")):
        for variables in ({}, {"enable_thinking": False}, {"enable_thinking": True}):
            expected = theirs(template, messages, **variables)
            assert model.chat_prompt(messages, **variables) == expected
    if family in WITH_TOOLS:
        expected = theirs(template, with_a_call(ARGUMENTS, "[20]"), [WEATHER])
        for arguments in (ARGUMENTS, json.dumps(ARGUMENTS)):
            assert model.chat_prompt(with_a_call(arguments, "[20]"), [WEATHER]) == expected


@pytest.mark.parametrize("family", ["qwen3", "deepseek_r1_distill", "gemma4"])
def test_earlier_reasoning_is_left_out_as_in_transformers(load, theirs, template, family):
    marks = ("<|channel>thought", "<channel|>") if family == "gemma4" else ("<think>", "</think>")
    messages = [*HELLO, {"role": "assistant", "content": "{}\nHm\n{}Hi".format(*marks)}, *HELLO]
    assert load(template).chat_prompt(messages) == theirs(template, messages)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_message_with_every_special_token_adds_none(load, theirs, template, family):
    model, every = load(template), "".join(SPECIALS)
    prompt = model.chat_prompt(conversation(every))
    assert specials_in(prompt) == specials_in(theirs(template, conversation("x")))
    assert every in text_of(prompt)
    if family in WITH_TOOLS:

        def inputs(text):
            parameters = {"type": "object", "properties": {text: {"type": "string"}}}
            function = {"name": "weather", "description": text, "parameters": parameters}
            return with_a_call({text: text}, text), [{"type": "function", "function": function}]

        expected = specials_in(theirs(template, *inputs("x")))
        assert specials_in(model.chat_prompt(*inputs(every))) == expected


@pytest.mark.parametrize(
    "template, content, text",
    [
        ("{{ text | upper }}", "[inst]", "[INST]"),
        ("{{ text }}>", "<s", "<s>"),
        ("<{{ text }}>", "|im_end|", "<|im_end|>"),
        ("{{ text | replace(' ', '') }}", "< s >", "<s>"),
        ("{{ [text] | string }}", "<s>", "['<s>']"),
        ("{{ text | tojson(ensure_ascii=true) }}", "é<s>", '"\\u00e9<s>"'),
        ("{% generation %}{{ text }}{% endgeneration %}", "@@@pad@@pad@@", "@@@pad@@pad@@"),
    ],
)
def test_a_template_cannot_make_a_special_token_of_a_message(load, template, content, text):
    model = load("{% set text = messages[0].content %}" + template)
    prompt = model.chat_prompt([{"role": "user", "content": content}])
    assert (specials_in(prompt), text_of(prompt)) == ([], text)


@pytest.mark.parametrize(
    "template, cause",
    [
        ("{{ cycler.__init__.__globals__.os.getpid() }}", "unsafe"),
        ("{{ strftime_now.__globals__.sys.exit() }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "ran"),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),
        ("{{ 'a' | center(2 ** 31) }}", "memory"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("", "no text"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_cannot_reach_python_or_run_for_ever(load, monkeypatch, template, cause):
    with monkeypatch.context() as patch, pytest.raises(nybble.InvalidArgumentError, match=cause):
        patch.setattr(renderer, "MOST_SECONDS", 0.3)
        load(template).chat_prompt(HELLO)
    assert text_of(load("fine").chat_prompt(HELLO)) == "fine"


def read_in_parts(turn, parts):
    reader = turn.reader()
    outputs = [nybble.Output(0, [], part, [], 0, 0, None, None) for part in parts]
    outputs[-1].finish = "end"
    replies = list(map(reader.read, outputs))
    calls = [(call.name, call.arguments) for reply in replies for call in reply.tool_calls]
    return "".join(r.reasoning for r in replies), "".join(r.text for r in replies), calls


def written(theirs, template, message, **variables):
    """The tokens of an assistant's turn as its template has it, up to the one that ends it."""
    prompt = theirs(template, HELLO, [WEATHER], tokenize=False, **variables)
    whole = theirs(
        template,
        [*HELLO, message],
        [WEATHER],
        tokenize=False,
        add_generation_prompt=False,
        **variables,
    )
    assert whole.startswith(prompt)
    ends = r"</s>|<\|im_end\|>|<\|eot_id\|>|<turn\|>|<\|tool_response>|<\|call\|>|<\|return\|>"
    return tokenizer().encode(re.split(ends, whole[len(prompt) :])[0]).ids


def is_allowed(turn, tokens):
    mask = turn.request().mask
    for at, token in enumerate([*tokens, SPECIALS.index("</s>")]):
        allowed = np.zeros(-(-tokenizer().get_vocab_size() // 32), np.uint32)
        mask(np.array(tokens[:at], np.int32), allowed)
        if not allowed[token // 32] >> (token % 32) & 1:
            return False
    return True


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_calls_are_read_as_each_template_writes_them(load, theirs, template, family):
    model, variables = load(template), {"enable_thinking": True}
    all_arguments = [ARGUMENTS] if family in WITH_ONE_CALL else [ARGUMENTS, {"city": "12"}]
    thinks = family in ("qwen3", "qwen3_thinking_2507", "qwen3_5", "gemma4", "gptoss")
    message = calling(*all_arguments) | ({"reasoning_content": "Hm, <so"} if thinks else {})
    turn = model._template.turn(HELLO, 9999, tools=[WEATHER], variables=variables)
    forced = [*written(theirs, template, message, **variables), SPECIALS.index("</s>")]
    text = (
        nybble.Engine(model, context=9999, sequences=1).generate(turn.request(forced=forced)).text
    )
    expected = ("Hm, <so" * thinks, "", [("weather", each) for each in all_arguments])
    assert read_in_parts(turn, [text]) == read_in_parts(turn, text) == expected

    draw = random.Random(1)
    for _ in range(300):
        start = draw.randrange(len(text))
        damaged = (
            text[:start] + draw.choice(["", "[" * 2000, *text]) + text[start + draw.randrange(9) :]
        )
        damaged = damaged[: draw.choice([None, draw.randrange(1, len(text))])] or " "
        cut = draw.randrange(len(damaged))
        reasoning, answer, calls = read_in_parts(turn, [damaged])
        assert read_in_parts(turn, [damaged[:cut], damaged[cut:]]) == (reasoning, answer, calls)
        assert calls or thinks or answer == damaged


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_required_call_is_a_call(load, template, family):
    engine = nybble.Engine(load(template), context=9999, sequences=1)
    holds_json = family not in ("qwen3_coder", "qwen3_5", "gemma4")
    # It would otherwise run on in strings, in reasoning, or in a list.
    closers = [
        '"',
        "]",
        "}",
        "</think>",
        "[/THINK]",
        "<channel|>",
        '<|"|>',
        "</tool_call>",
        "<|end|>",
    ]
    bias = {tokenizer().token_to_id(text): 14 for text in closers}
    bias[tokenizer().token_to_id("/")] = 99 if family in ("qwen3_coder", "qwen3_5") else 0
    if family == "qwen3_5":  # Its turn starts in reasoning, which "/" would never leave.
        bias |= {tokenizer().token_to_id("</think>"): 100, tokenizer().token_to_id("/"): 80}
    for seed in range(3):
        reply = engine.chat(
            HELLO,
            tools=[WEATHER],
            tool_choice=WEATHER,
            temperature=2,
            seed=seed,
            bias=bias,
            most_tokens=999,
        )
        assert (reply.text, [call.name for call in reply.tool_calls]) == ("", ["weather"])
        if holds_json:
            jsonschema.validate(reply.tool_calls[0].arguments, WEATHER["function"]["parameters"])


@pytest.mark.parametrize("family", sorted({*WITH_TOOLS} - {"mistral_7b_v0_3", "mistral_nemo"}))
def test_the_grammar_allows_what_the_template_writes(load, theirs, template, family):
    """The two that are left out also write ids, which their models need not."""
    variables = {"enable_thinking": True}
    options = {"tools": [WEATHER], "tool_choice": "required", "variables": variables}
    turn = load(template)._template.turn(HELLO, 9999, **options)
    message = calling(*[ARGUMENTS] * (1 if family in WITH_ONE_CALL else 2)) | {
        "reasoning_content": "Hm"
    }
    assert is_allowed(turn, written(theirs, template, message, **variables))
    refusal = {"role": "assistant", "content": "No"}
    assert not is_allowed(turn, written(theirs, template, refusal, **variables))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_thinking_2507", "gptoss"])
def test_an_answer_follows_its_reasoning(load, theirs, template, family):
    message = {"role": "assistant", "content": '{"a": 1}', "reasoning_content": "Hm"}
    tokens = written(theirs, template, message)
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    for options in ({"schema": {"type": "object"}}, {"tools": [strict]}):
        turn = load(template)._template.turn(HELLO, 9999, **options)
        assert read_in_parts(turn, text_of(tokens)) == ("Hm", '{"a": 1}', [])
        assert is_allowed(turn, tokens)
    assert not is_allowed(load(template)._template.turn(HELLO, 9999, schema={"const": 1}), tokens)


@pytest.mark.parametrize("family", ["gptoss"])
def test_gpt_oss_may_speak_before_a_call_and_name_it_after_the_channel(load, template, family):
    model = load(template)
    text = (
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Wait<|end|><|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
        '<|message|>{"city": "a"}'
    )
    reply = (
        model._template.turn(HELLO, 9999, tools=[WEATHER])
        .reader()
        .read(nybble.Output(0, [], text, [], 0, 0, "end", None))
    )
    assert (reply.reasoning, reply.text, reply.tool_calls[0].arguments) == (
        "Hm",
        "Wait",
        {"city": "a"},
    )
    assert "Hm\n\nWait" in text_of(model.chat_prompt([*HELLO, reply.message], [WEATHER]))


@pytest.mark.parametrize("family", sorted({*FAMILIES} - {*WITH_TOOLS}))
def test_tools_that_a_model_would_never_see_are_refused(load, template):
    with pytest.raises(nybble.InvalidArgumentError, match="tools"):
        load(template).chat(HELLO, tools=[WEATHER])


def test_a_conversation_with_a_call(backend, path):
    model = nybble.LanguageModel(backend, path)
    engine = nybble.Engine(model, context=999, sequences=1)
    reply = engine.chat(HELLO, tools=[WEATHER])
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.text, call.arguments) == ("Hmm.", ANSWER, {"city": "Köln"})
    messages = [*HELLO, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
    replies = list(engine.stream_chat(messages, tools=[WEATHER], stop="STORM"))
    assert "".join(each.text for each in replies) == "Sunny 🌞 "
    assert replies[-1].output.reused_tokens >= reply.output.read_tokens - 16


def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(load):
    schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 2, "maxItems": 3}
    reply = load().chat(HELLO, schema=schema)
    assert (reply.reasoning, reply.output.finish) == ("Hmm.", "end")
    jsonschema.validate(json.loads(reply.text), schema)


def test_a_file_may_have_no_template_or_one_for_tools(tmp_path):
    backend = nybble.create_backend("cpu")
    with pytest.raises(nybble.FailedPreconditionError, match="no chat template"):
        nybble.LanguageModel(backend, write_model(tmp_path / "a.gguf", None)).chat(HELLO)
    model = nybble.LanguageModel(backend, write_model(tmp_path / "b.gguf", "-", tool_use=TEMPLATE))
    assert text_of(model.chat_prompt(HELLO)) == "-"
    assert "weather" in text_of(model.chat_prompt(HELLO, [WEATHER]))


@pytest.mark.parametrize(
    "messages, cause",
    [
        ([], "one or more"),
        ("Hello", "list"),
        ([{"role": "im_end", "content": ""}], "role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "text"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": object()}], "JSON"),
        ([calling("{")], "arguments"),
    ],
)
def test_bad_messages_name_their_cause(load, messages, cause):
    with pytest.raises(nybble.InvalidArgumentError, match=cause):
        load().chat_prompt(messages)


def test_the_space_that_a_tokenizer_puts_first_is_no_part_of_an_answer(public_file):
    path, backend = public_file("stories-q4_k_m.gguf"), nybble.create_backend("cpu")
    model = nybble.LanguageModel(backend, path, chat_template="{{ bos_token }}Once upon a")
    assert model.chat_prompt(HELLO) == [1, 403, 407, 261]  # As llama.cpp gives them.
    assert model.chat(HELLO, most_tokens=3).text == "time, there"
    expected = {"the girl": "Lily, 日本"}
    assert json.loads(model.chat(HELLO, schema={"const": expected}).text) == expected
