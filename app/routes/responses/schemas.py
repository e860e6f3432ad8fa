"""The Responses API's request, with its translation to a chat, and the models that describe its reply."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field

from app.http.errors import ApiError
from app.routes.blocks import Json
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
from app.settings import Settings
from runner import Chat

_STATELESS = "this worker stores nothing, so send the whole conversation as input"


class TextPart(Nested):
    text: str = ""


class InputItem(Nested):
    type: str = Field("message", description="message, reasoning, function_call or function_call_output.")
    role: str = "user"
    content: str | Items[dict[str, Any]] | None = None
    summary: Items[TextPart] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | Items[dict[str, Any]] | None = None


class FunctionTool(Nested):
    type: str = Field("function", description="Hosted tools are not supported.")
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolReference(Nested):
    type: Literal["function"] = "function"
    name: str = ""

    def as_choice(self) -> Json:
        return {"type": "function", "function": {"name": self.name}}


class ResponseToolChoice(ToolReference):
    type: Literal["function", "allowed_tools"]  # type: ignore[assignment]
    mode: str = "auto"
    tools: Annotated[Items[ToolReference], limited("max_tools")] = Field(default_factory=list)

    def as_choice(self) -> Json:
        allowed = {"mode": self.mode, "tools": [tool.as_choice() for tool in self.tools]}
        return super().as_choice() if self.type == "function" else {"allowed_tools": allowed}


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
    tools: Annotated[Items[FunctionTool], limited("max_tools")] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ResponseToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig | None = None
    reasoning: ReasoningConfig | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: Any = Field(None, description="Not supported: nothing is stored.")
    conversation: Any = Field(None, description="Not supported, for the same reason.")

    def as_chat(self, settings: Settings) -> Chat:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise ApiError(400, f"{name} is not supported: {_STATELESS}", field=name)
        for tool in self.tools:
            if tool.type != "function":
                message = (
                    f"tools: the type {tool.type!r:.40} is not supported; this worker has only function tools"
                )
                raise ApiError(400, message, field="tools")
        return self.chat(
            self._messages(),
            (self.reasoning and self.reasoning.effort) or settings.reasoning_effort,
            tools=[
                {"type": "function", "function": tool.model_dump(exclude={"type"})} for tool in self.tools
            ],
            tool_choice=self.tool_choice
            if isinstance(self.tool_choice, str)
            else self.tool_choice.as_choice(),
            parallel_tool_calls=self.parallel_tool_calls,
        )

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": item.output})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            elif item.type in ("message", "reasoning", "function_call"):
                if not (messages and messages[-1]["role"] == "assistant"):  # one turn is several items
                    messages.append({"role": "assistant", "content": [], "tool_calls": []})
                _add_to_turn(messages[-1], item)
            else:
                hint = _STATELESS if item.type == "item_reference" else "this worker has only function tools"
                raise ApiError(
                    400, f"input: the type {item.type!r:.40} is not supported; {hint}", field="input"
                )
        return messages

    def _constraints(self) -> list[tuple[str, Any]]:
        schema = self.text.format.constraint("text.format") if self.text and self.text.format else None
        return super()._constraints() + ([] if schema is None else [("json_schema", schema)])


def _add_to_turn(turn: Json, item: InputItem) -> None:
    parts = [{"text": item.content}] if isinstance(item.content, str) else item.content or []
    if item.type == "message":
        turn["content"] += parts
    elif item.type == "reasoning":
        texts = [str(part.get("text", "")) for part in parts] or [part.text for part in item.summary or ()]
        turn["reasoning_content"] = "\n".join(texts)
    else:
        call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
        turn["tool_calls"].append(call)


class OutputPart(BaseModel):
    type: Literal["output_text", "reasoning_text"]
    text: str


class OutputItem(BaseModel):
    type: Literal["message", "reasoning", "function_call"]
    id: str
    status: Literal["completed", "incomplete"]
    role: Literal["assistant"] | None = None
    content: list[OutputPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None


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
