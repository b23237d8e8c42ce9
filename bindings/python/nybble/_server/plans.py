"""From a body to the engine's requests. This takes a while, and so is kept off the event loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from nybble._chat.template import ChatTemplate
from nybble._engine import Engine
from nybble._errors import FailedPreconditionError, ParameterError
from nybble._language_model import Template
from nybble._request import Request
from nybble._server.choices import ChatChoice, Choice, Plan, TextChoice
from nybble._server.protocol import MOST_CHOICES, Body, ChatBody, CompletionBody
from nybble._server.scores import Scores

_EFFORTS = ("low", "medium", "high")  # Of gpt-oss, whose template would pass any word on.


def _check_tokens(engine: Engine, tokens: list[int], parameter: str) -> None:
    if max(tokens, default=0) >= (size := engine.model.vocabulary_size):
        raise ParameterError(parameter, f"{max(tokens)} is not among the model's {size} tokens")


def _check_text(texts: list[str], parameter: str) -> None:
    try:
        "".join(texts).encode()
    except UnicodeEncodeError:
        raise ParameterError(parameter, "it has half of a surrogate pair") from None


def _sampling(engine: Engine, body: Body) -> dict[str, Any]:
    """What the body leaves out is as the model suggests, or else as OpenAI has it."""
    fields = {
        "temperature": body.temperature,
        "top_k": max(0, body.top_k),
        "top_p": body.top_p,
        "min_p": body.min_p,
        "repeat_penalty": body.repeat_penalty,
    }
    given = {name: fields[name] for name in fields.keys() & body.model_fields_set}
    return fields | engine.model.suggested_sampling | given


def _fields(engine: Engine, body: Body, **more: Any) -> Iterator[dict[str, Any]]:
    """A request's, for each of the `n` choices."""
    bias = {int(token): value for token, value in body.logit_bias.items()}
    _check_tokens(engine, list(bias), "logit_bias")
    stop = list(filter(None, [body.stop] if isinstance(body.stop, str) else body.stop))
    _check_text(stop, "stop")
    more |= _sampling(engine, body)
    for index in range(body.n):
        yield more | {
            "stop": stop,
            "stop_at_end": not body.ignore_eos,
            # Far apart, so that no choice repeats one of a nearby seed.
            "seed": None if body.seed is None else (body.seed + (index << 48)) % (1 << 64),
            "frequency_penalty": body.frequency_penalty,
            "presence_penalty": body.presence_penalty,
            "bias": bias,
        }


def _prompt(engine: Engine, given: Any, needs_text: bool) -> tuple[list[int], str]:
    """A text may spell special tokens, since whoever completes one applies their own template."""
    vocabulary = engine.model._vocabulary
    tokens = given
    if isinstance(given, str):
        _check_text([given], "prompt")
        vocabulary.fitting([(given, True)], engine.context, "prompt")
        tokens = engine.model.tokenize(Template(given))  # With BOS, if the model takes one.
    if len(tokens) > engine.context:
        raise ParameterError.too_long("prompt", engine.context)
    if not tokens:
        raise ParameterError("prompt", "it has no tokens")
    _check_tokens(engine, tokens, "prompt")
    if isinstance(given, str):
        return tokens, given
    spelled = map(Scores(vocabulary).bytes_of, tokens if needs_text else ())
    return tokens, b"".join(spelled).decode(errors="replace")


def plan_completion(engine: Engine, body: CompletionBody) -> Plan:
    is_one = isinstance(body.prompt, str) or not body.prompt or isinstance(body.prompt[0], int)
    prompts = [body.prompt] if is_one else body.prompt
    if len(prompts) * body.n > MOST_CHOICES:
        raise ParameterError("n", f"with the prompts it makes more than {MOST_CHOICES} choices")
    is_scored = body.logprobs is not None
    choices: list[Choice] = []
    for given in prompts:
        tokens, text = _prompt(engine, given, body.echo or is_scored)
        for fields in _fields(
            engine,
            body,
            most_tokens=body.max_tokens,
            log_probabilities=is_scored,
            likeliest=body.logprobs or 0,
            predict_from=1 if is_scored and body.echo else None,
        ):
            request = Request(tokens, **fields)
            choices.append(TextChoice(request, engine.model._vocabulary, text, body.echo))
    return Plan(choices, "cmpl", "text_completion", "text_completion")


def _schema(body: ChatBody) -> dict[str, Any] | None:
    form = body.response_format
    if (form.type == "json_schema") != (form.json_schema is not None):
        raise ParameterError("response_format", "json_schema goes with the type json_schema")
    if form.json_schema:
        return form.json_schema.definition
    return {"type": "object"} if form.type == "json_object" else None


def _variables(template: ChatTemplate, body: ChatBody) -> dict[str, Any]:
    source, effort, variables = template.source, body.reasoning_effort, body.chat_template_kwargs
    if effort is None or (effort == "none" and not source.thinking and not source.is_harmony):
        return variables
    if source.mentions("reasoning_effort") and (effort in _EFFORTS or not source.is_harmony):
        return {"reasoning_effort": effort} | variables
    if effort == "none" and source.mentions("enable_thinking"):
        return {"enable_thinking": False} | variables
    raise ParameterError("reasoning_effort", f"this model has no setting for {effort[:20]!r}")


def plan_chat(engine: Engine, body: ChatBody, given: Mapping[str, Any]) -> Plan:
    """`given` is the body as it came: a template shows the tools' members in their own order."""
    try:
        template = engine.model._template
    except FailedPreconditionError as error:
        raise ParameterError("messages", f"{error}; use /v1/completions") from None
    if body.top_logprobs and not body.logprobs:
        raise ParameterError("top_logprobs", "it needs logprobs to be true")
    turn = template.turn(
        [
            {key: value for key, value in message.items() if value is not None}
            for message in given["messages"]
        ],
        engine.context,
        tools=given.get("tools"),
        tool_choice=given.get("tool_choice") or "auto",
        parallel_tool_calls=body.parallel_tool_calls,
        schema=_schema(body),
        variables=_variables(template, body),
    )
    if turn.new_mask and body.ignore_eos:
        raise ParameterError("ignore_eos", "it cannot go with a schema or a required call")
    most = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    each = _fields(
        engine, body, most_tokens=most, log_probabilities=body.logprobs, likeliest=body.top_logprobs
    )
    choices: list[Choice] = [ChatChoice(turn, engine.model._vocabulary, fields) for fields in each]
    return Plan(choices, "chatcmpl", "chat.completion", "chat.completion.chunk")
