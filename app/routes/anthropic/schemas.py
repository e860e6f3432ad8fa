"""Anthropic's requests, and the models that describe its replies."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from app.routes.fields import (
    GenerationFields,
    Items,
    Length,
    Nested,
    Stops,
    TemplateFields,
    example,
    limited,
    text_as,
)


class ContentBlock(Nested):
    model_config = ConfigDict(extra="allow")

    type: str = Field(description="text, image, thinking, tool_use, tool_result, document or search_result.")
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    tool_use_id: str = ""
    content: Any = Field(None, description="Text, or a list of blocks.")
    is_error: bool | None = None


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[ContentBlock],
        limited("max_messages"),
        text_as(lambda text: {"type": "text", "text": text}, ContentBlock),
    ]


class Tool(Nested):
    type: str = Field("custom", description="Anthropic's own tools are left out.")
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool = Field(False, description="The prompt defines it at its first tool_reference.")

    @property
    def is_hosted(self) -> bool:
        return self.type != "custom"


class ToolChoice(Nested):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(BaseModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Length | None = None


class OutputFormat(BaseModel):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputConfig(BaseModel):
    format: OutputFormat | None = None
    effort: str | None = None


class CountTokensRequest(TemplateFields):
    model_config = example({"messages": [{"role": "user", "content": "Hello"}]})

    model: str | None = Field(None, description="The loaded model's name, or empty.")
    messages: Annotated[Items[InputMessage], Field(min_length=1), limited("max_messages")]
    system: str | Items[dict[str, Any]] | None = None
    tools: Annotated[Items[Tool], limited("max_tools")] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = Field(
        None, description="Absent: as REASONING_EFFORT says, or else off."
    )
    output_config: OutputConfig | None = None


class MessagesRequest(CountTokensRequest, GenerationFields):
    model_config = example({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32})
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationFields.unsupported | {
        "container": (),
        "mcp_servers": ([],),
        "n": (1,),
    }

    stop: Stops | None = Field(None, validation_alias=AliasChoices("stop_sequences", "stop"))
    output_format: OutputFormat | None = Field(None, description="The earlier name of output_config.format.")

    def _constraints(self) -> list[tuple[str, Any]]:
        configured = self.output_config.format if self.output_config else None
        given = configured or self.output_format
        constraints = super()._constraints()
        if given:
            constraints.append(("json_schema", given.value))
        return constraints


class ReplyBlock(BaseModel):
    type: Literal["text", "thinking", "tool_use"]
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class TokenCount(BaseModel):
    input_tokens: int


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="Those of the prompt that did not come from the prefix cache.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ReplyBlock]
    stop_reason: Literal[
        "end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"
    ]
    stop_sequence: str | None
    usage: MessageUsage
