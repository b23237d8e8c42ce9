"""The bodies of requests. A parameter that is not here is refused by name."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator

MOST_CHOICES = 1024  # Of one body: `n` for each prompt.
_MOST_MEMBERS = 256

Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 31)]], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=0, le=1 << 62)]
Stop = Annotated[str, Field(max_length=1024)]
Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Schema = dict[str, Any]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_MEMBERS:  # Each would be reported, which takes long.
            raise ValueError(f"it has more than {_MOST_MEMBERS} members")
        return {key: value for key, value in given.items() if value is not None}


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(Part):
    model: str = ""
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    presence_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field({}, max_length=1 << 16, fail_fast=True)

    # As other servers have them.
    top_k: int = Field(0, ge=-1, lt=1 << 31)
    min_p: float = Field(0, ge=0, le=1)
    repeat_penalty: float = Field(
        1, ge=0.01, le=100, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    ignore_eos: bool = False

    user: Any = None  # It changes no answer.


class CompletionBody(Body):
    prompt: (
        str
        | Tokens
        | Annotated[list[str], Field(max_length=MOST_CHOICES, fail_fast=True)]
        | Annotated[list[Tokens], Field(max_length=MOST_CHOICES, fail_fast=True)]
    )
    max_tokens: Count = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class Message(Part):
    """Clients send back all that they were given, and a template may read any of it."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""
    audio: None = None
    function_call: None = None


class Function(Part):
    name: Name
    description: str = ""
    parameters: Schema = {}
    strict: bool = False


class Tool(Part):
    type: Literal["function"]
    function: Function


class NamedFunction(Part):
    name: Name


class NamedTool(Part):
    type: Literal["function"]
    function: NamedFunction


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    definition: Schema = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=1 << 14, fail_fast=True)
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[Tool] = Field([], max_length=1024, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = Field([], max_length=1)
    verbosity: Literal["medium"] = "medium"

    # These change no answer.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
