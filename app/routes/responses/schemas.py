"""The Responses API's request, and the models that describe its reply."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, model_validator

from app.routes.fields import (
    GenerationFields,
    Items,
    Length,
    Nested,
    ResponseFormat,
    TemplateFields,
    example,
    limited,
    text_as,
)

_READ_ITEMS = (
    *("message", "agent_message", "reasoning", "additional_tools"),
    *("function_call", "custom_tool_call", "tool_search_call"),
    *("function_call_output", "custom_tool_call_output", "tool_search_output"),
)


class CustomToolFormat(Nested):
    """A grammar is shown to the model, and not enforced."""

    type: str = "text"
    syntax: str = ""
    definition: str = ""


class ClientTool(Nested):
    type: str = Field("function", description="function, custom or tool_search. Hosted tools are left out.")
    name: str = Field("", max_length=128)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomToolFormat | None = None
    execution: str | None = Field(None, description="Of a tool_search, which must be client.")
    defer_loading: bool = Field(False, description="The prompt defines it where a tool_search finds it.")

    @property
    def is_client_search(self) -> bool:
        return self.type == "tool_search" and self.execution == "client"

    @property
    def is_hosted(self) -> bool:
        return not (self.type in ("function", "custom") or self.is_client_search)


class ResponseTool(ClientTool):
    """A tool, or a namespace of them."""

    tools: Annotated[Items[ClientTool], limited("max_tools")] = Field(default_factory=list)

    def as_repeated(self) -> dict[str, Any]:
        """As a response repeats it. OpenAI's client expects a function to have all of these keys."""
        if self.type == "function":
            return self.model_dump(include={"type", "name", "description", "parameters", "strict"})
        return self.model_dump(exclude_unset=True)


ResponseTools = Annotated[Items[ResponseTool], limited("max_tools")]


class TextPart(Nested):
    text: str = ""


class InputItem(Nested):
    type: str = Field("message", description=f"{', '.join(_READ_ITEMS)}. Hosted tools' items are left out.")
    role: str = "user"
    content: str | Items[dict[str, Any]] | None = None
    summary: Items[TextPart] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | Items[dict[str, Any]] | None = None
    tools: ResponseTools = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _skip_unread_fields(cls, given: Any) -> Any:
        """Other types use the same names for other shapes."""
        if isinstance(given, dict) and given.get("type") not in (None, *_READ_ITEMS):
            return {"type": given["type"]}
        return given


class ToolReference(Nested):
    type: str = "function"
    namespace: str | None = None
    name: str = ""

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")


class ResponseToolChoice(ToolReference):
    type: str = Field(description="function, custom or allowed_tools.")
    mode: str = "auto"
    tools: Annotated[Items[ToolReference], limited("max_tools")] = Field(default_factory=list)


class TextConfig(BaseModel):
    format: ResponseFormat | None = None


class ReasoningConfig(BaseModel):
    effort: str | None = None


class ResponseRequest(TemplateFields, GenerationFields):
    model_config = example({"input": "Hello", "max_output_tokens": 32})
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationFields.unsupported | {
        "background": (False,),
        "n": (1,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    input: Annotated[
        Items[InputItem], limited("max_messages"), text_as(lambda text: {"content": text}, InputItem)
    ]
    instructions: str | None = None
    max_tokens: Length | None = Field(None, validation_alias=AliasChoices("max_output_tokens", "max_tokens"))
    tools: ResponseTools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: Any = Field(None, description="Not supported: nothing is stored.")
    conversation: Any = Field(None, description="Not supported, for the same reason.")

    def _constraints(self) -> list[tuple[str, Any]]:
        constraints = super()._constraints()
        schema = self.text.format.constraint("text.format") if self.text and self.text.format else None
        if schema is not None:
            constraints.append(("json_schema", schema))
        return constraints


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(BaseModel):
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]
    id: str
    status: Literal["completed", "incomplete"]
    role: Literal["assistant"] | None = None
    content: list[OutputPart] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseReply(BaseModel):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[OutputItem]
    usage: ResponseUsage
