"""Anthropic's requests, with their translation to a chat, and the models that describe its replies."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field

from app.http.errors import ApiError
from app.routes.blocks import Json
from app.routes.fields import (
    GenerationFields,
    Items,
    Length,
    Nested,
    Stops,
    TemplateFields,
    check_history,
    example,
    limited,
    text_as,
)
from app.settings import Settings
from runner import Chat


class ContentBlock(Nested):
    type: str = Field(description="text, thinking, redacted_thinking, tool_use or tool_result.")
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    tool_use_id: str = ""
    content: str | Items[dict[str, Any]] | None = None
    is_error: bool | None = None


class InputMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[ContentBlock],
        limited("max_messages"),
        text_as(lambda text: {"type": "text", "text": text}, ContentBlock),
    ]

    def messages(self) -> list[Json]:
        """In OpenAI's shape, where each result is a message, and comes before the user's own text."""
        kinds: dict[str, list[ContentBlock]] = {name: [] for name in _BLOCKS}
        for block in self.content:
            if block.type not in kinds:
                reason = f"a block of type {block.type!r:.40} is not supported: this model reads only text"
                raise ApiError(400, f"messages: {reason}", field="messages")
            kinds[block.type].append(block)
        results = list(map(_result, kinds["tool_result"]))
        message = {
            "role": self.role,
            "content": "\n".join(block.text for block in kinds["text"]),
            "reasoning_content": "\n".join(block.thinking for block in kinds["thinking"]),
            "tool_calls": [
                {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
                for block in kinds["tool_use"]
            ],
        }
        return results if results and not kinds["text"] else [*results, message]


_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")


def _result(block: ContentBlock) -> Json:
    parts = [block.content] if isinstance(block.content, str) else block.content or []
    content = ["The tool failed:", *parts] if block.is_error else parts
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


class Tool(BaseModel):
    type: Literal["custom"] | None = Field(None, description="Anthropic's own tools are not supported.")
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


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

    def conversation(self, settings: Settings) -> Chat:
        turns: list[InputMessage] = []
        for turn in self.messages:  # those of one role in a row are one turn
            if turns and turns[-1].role == turn.role:
                turns[-1].content += turn.content
            else:
                turns.append(turn.model_copy(update={"content": list(turn.content)}))
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        messages += [message for turn in turns for message in turn.messages()]
        check_history(messages, settings)
        effort, choice = settings.reasoning_effort or "none", self.tool_choice or ToolChoice()
        if self.thinking:
            wanted = self.output_config and self.output_config.effort
            effort = "none" if self.thinking.type == "disabled" else wanted or "medium"
        named = {"any": "required", "tool": {"type": "function", "function": {"name": choice.name}}}
        last = messages[-1]
        is_begun = last["role"] == "assistant" and not last["tool_calls"]
        return self.chat(
            messages[:-1] if is_begun and not last["content"] else messages,
            effort,
            tools=[tool.as_function() for tool in self.tools or ()],
            tool_choice=named.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=bool(is_begun and last["content"]),
        )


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
        given = (self.output_config and self.output_config.format) or self.output_format
        return super()._constraints() + ([("json_schema", given.value)] if given else [])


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
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: MessageUsage
