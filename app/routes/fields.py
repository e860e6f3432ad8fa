"""The request fields that every generating route shares, and their translation to a `GenerationRequest`."""

import dataclasses
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, NotRequired, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
    with_config,
)
from typing_extensions import TypedDict

from app.http.auth import Caller
from app.http.errors import ApiError
from app.http.json_text import parse_json
from app.serving.generation import GenerationRequest
from app.serving.worker import Worker
from app.settings import Settings
from runner import Chat, Prompt, SamplingParams

Item = TypeVar("Item")
Json = dict[str, Any]
_LOGPROB_NAMES = {"logprobs", "prompt_logprobs"}  # each API has its own fields for these
_SAMPLING_NAMES = {field.name for field in dataclasses.fields(SamplingParams)} - _LOGPROB_NAMES


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number, not true or false")
    return value


def limited(setting: str) -> BeforeValidator:
    """Hold a collection's or a string's length to a setting, before its items are looked at."""

    def check(value: Any, info: ValidationInfo) -> Any:
        limit = getattr(info.context, setting)
        if isinstance(value, list | dict | str) and len(value) > limit:
            raise ValueError(f"its length ({len(value):,}) exceeds {setting.upper()} ({limit:,})")
        return value

    return BeforeValidator(check)


def check_limit(field: str, value: int, settings: Settings, setting: str) -> None:
    limit = getattr(settings, setting)
    if value > limit:
        raise ApiError(400, f"{field} ({value!s:.40}) exceeds {setting.upper()} ({limit})", field=field)


def chosen_adapter(worker: Worker, name: str | None) -> str | None:
    """The adapter that a request's `model` names, or None for the base model."""
    adapter = worker.adapter_named(name)
    if adapter is None and not worker.serves(name):
        raise ApiError(404, f"model: {not_served(worker, name)}", field="model", code="model_not_found")
    return adapter


def not_served(worker: Worker, name: str | None) -> str:
    adapters = " and the adapters that /v1/models lists" if worker.adapters else ""
    return f"this worker serves {worker.model_name!r}{adapters}, not {name!r:.100}"


def check_model(worker: Worker, name: str | None) -> None:
    """For a route that only the base model serves."""
    adapter = chosen_adapter(worker, name)
    if adapter is not None:
        message = f"model: the adapter {adapter!r} only generates text here; serve it as MODEL_ID for this"
        raise ApiError(400, message, field="model")


def text_as(item: Callable[[str], Any], kind: Any) -> BeforeValidator:
    """Take a string for a list of one `item`, of type `kind`."""
    return BeforeValidator(
        lambda value: [item(value)] if isinstance(value, str) else value,
        json_schema_input_type=str | list[kind],
    )


def _aliased(*names: str) -> Any:
    """An optional field that may be given under any of `names`."""
    return Field(None, validation_alias=AliasChoices(*names))


Whole = Annotated[int, BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Length = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Items = Annotated[list[Item], Field(fail_fast=True)]  # or a million bad items would make a million errors
StopString = Annotated[str, limited("max_stop_length")]
Stops = Annotated[Items[StopString], limited("max_stop_strings"), text_as(str, str)]


@with_config(ConfigDict(extra="allow"))
class Message(TypedDict):
    """A turn in OpenAI's shape. `content` is text or a list of `text` and `image_url` parts."""

    role: str
    content: NotRequired[Any]


def check_history(messages: Sequence[Mapping[str, Any]], settings: Settings) -> None:
    """Calls count towards MAX_MESSAGES too: some templates look through them all for each message."""
    call_lists = [message.get("tool_calls") for message in messages]
    calls = sum(len(each) for each in call_lists if isinstance(each, list))
    check_limit("messages", max(len(messages), calls), settings, "max_messages")


def _checked(messages: list[Message], info: ValidationInfo) -> list[Message]:
    assert isinstance(info.context, Settings)
    check_history(messages, info.context)
    return messages


History = Annotated[Items[Message], limited("max_messages"), AfterValidator(_checked)]
Messages = Annotated[History, Field(min_length=1)]
Tools = Annotated[Items[dict[str, Any]], limited("max_tools")]


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class Nested(BaseModel):
    """An object inside a request, in which null means absent too."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        return _without_nulls(given) if isinstance(given, dict) else given


class NamedSchema(BaseModel):
    value: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    bare_schema: dict[str, Any] | None = Field(None, alias="schema")  # as llama.cpp and Responses take it

    def constraint(self, field: str = "response_format") -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.value
        if self.type == "json_schema" and self.bare_schema is None:
            raise ApiError(400, f"{field}: the type json_schema needs a schema", field=field)
        return {"type": "object"} if self.bare_schema is None else self.bare_schema


def _parse_schema(value: Any, info: ValidationInfo) -> Any:
    assert isinstance(info.context, Settings)
    return parse_json(value, "structured_outputs.json", info.context) if isinstance(value, str) else value


class StructuredOutputs(BaseModel):
    """vLLM's form of the constraints. Give one."""

    json_schema: Annotated[
        dict[str, Any] | None,
        BeforeValidator(_parse_schema, json_schema_input_type=dict[str, Any] | str | None),
    ] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    structural_tag: None = Field(None, description="Not supported.")

    def constraints(self) -> list[tuple[str, Any]]:
        given = [(name, value) for name, value in self if value is not None and name != "json_object"]
        if self.json_object:
            given.append(("json_schema", {"type": "object"}))
        return given


class TemplateFields(BaseModel):
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = Field(
        None, description="none turns thinking off, and any other turns it on. The template gets it too."
    )

    def chat(self, messages: Sequence[Any], default_effort: str | None, **fields: Any) -> Chat:
        effort = self.reasoning_effort or default_effort
        if effort:
            effort = effort.lower()
        options = self.chat_template_kwargs or {}
        return Chat(messages, chat_template_kwargs=options, reasoning_effort=effort, **fields)


class GenerationFields(BaseModel):
    """`SamplingParams` holds the defaults and checks the ranges. Null means absent."""

    # Other servers' fields that would change the reply, with the values under which they would not.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "dry_multiplier": (0,),
        "dynatemp_range": (0,),
        "length_penalty": (1,),
        "prompt_logprobs": (),
        "use_beam_search": (False,),
        "xtc_probability": (0,),
    }

    model: str | None = Field(None, description="The loaded model's name, or empty.")
    stream: bool | None = False
    max_tokens: Length | None = None
    min_tokens: Count | None = None
    thinking_token_budget: Count | None = Field(
        None, description="Thinking is closed after this many tokens."
    )
    truncate_prompt_tokens: Whole | None = Field(
        None, description="Keep only this many of the prompt's last tokens; -1 for as many as fit."
    )
    n: Length | None = None
    seed: Whole | None = Field(None, description="-1 or absent: random.")

    temperature: Number | None = None
    top_k: Whole | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    typical_p: Number | None = None
    mirostat: Whole | None = None
    mirostat_tau: Number | None = None
    mirostat_eta: Number | None = None

    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = _aliased("repetition_penalty", "repeat_penalty")
    repeat_last_n: Whole | None = None
    logit_bias: Annotated[dict[int, Number], limited("max_listed_tokens")] | None = None
    allowed_token_ids: Annotated[Items[Count], limited("max_listed_tokens")] | None = None
    bad_words: Stops | None = None

    stop: Stops | None = None
    include_stop_str_in_output: bool | None = None
    stop_token_ids: Annotated[Items[Count], limited("max_listed_tokens")] | None = None
    ignore_eos: bool | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    json_schema: dict[str, Any] | None = _aliased("json_schema", "guided_json")
    grammar: str | None = _aliased("grammar", "guided_grammar")
    regex: str | None = _aliased("regex", "guided_regex")
    choice: Items[str] | None = _aliased("choice", "guided_choice")

    id_slot: Whole | None = Field(-1, description="The slot to use; -1 for any. Needs ADMIN_TOKEN.")
    cache_prompt: bool | None = Field(True, description="Whether a cached prefix may be reused.")
    cache_salt: Annotated[str, Field(max_length=1024)] | None = Field(
        None, description="Cached prefixes are shared only among requests with the same salt."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: dict[str, Any]) -> dict[str, Any]:
        given = _without_nulls(fields)
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise ApiError(400, f"{name} is not supported on this route; leave it out", field=name)
        return given

    @model_validator(mode="after")
    def _check_n(self, info: ValidationInfo) -> Self:
        assert isinstance(info.context, Settings)
        check_limit("n", self.n or 1, info.context, "max_n")
        return self

    def job(
        self, prompts: Sequence[Prompt], caller: Caller, adapter: str | None, **overrides: Any
    ) -> GenerationRequest:
        slot_id = None if self.id_slot == -1 else self.id_slot
        if slot_id is not None:
            caller.require_admin("id_slot")
        return GenerationRequest(
            prompts=prompts,
            params=SamplingParams(**self._sampling() | overrides),
            unset=frozenset(_SAMPLING_NAMES - self.model_fields_set),
            stream=bool(self.stream),
            slot_id=slot_id,
            cache_prompt=bool(self.cache_prompt),
            cache_salt=cache_salt_for(self.cache_salt, caller),
            adapter=adapter,
        )

    def _sampling(self) -> dict[str, Any]:
        given = _without_nulls({name: getattr(self, name) for name in _SAMPLING_NAMES})
        if self.seed == -1:
            del given["seed"]
        if self.grammar == "":  # llama.cpp's clients send this for none
            del given["grammar"]
        for name, value in self._constraints():
            if name in given:
                raise ApiError(400, f"{name} is given in two forms, which cannot be combined", field=name)
            given[name] = value
        return given

    def _constraints(self) -> list[tuple[str, Any]]:
        """The constraints given in another server's form, each under its name in `SamplingParams`."""
        schema = self.response_format.constraint() if self.response_format else None
        others = self.structured_outputs.constraints() if self.structured_outputs else []
        return others if schema is None else [("json_schema", schema), *others]


def cache_salt_for(given: str | None, caller: Caller) -> str | None:
    """A cache hit would tell a stranger that someone else had sent the same text."""
    if given:
        return f"client:{given}"
    if caller.is_stranger:
        return f"session:{caller.session or uuid.uuid4()}"
    return None


def example(body: dict[str, Any]) -> ConfigDict:
    return ConfigDict(json_schema_extra={"examples": [body]})
