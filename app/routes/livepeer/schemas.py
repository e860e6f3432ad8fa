"""The two forms of `/llm`."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationInfo

from app.http.json_text import parse_json
from app.routes.fields import (
    GenerationFields,
    History,
    Length,
    Message,
    Messages,
    Number,
    TemplateFields,
    example,
)
from app.settings import Settings


def _parse_history(value: str, info: ValidationInfo) -> Any:
    assert isinstance(info.context, Settings)
    return parse_json(value.strip() or "[]", "history", info.context) or []


class StreamFlag(BaseModel):
    """All that must be read of an invalid request to answer it."""

    stream: bool | None = False


class LLMFields(TemplateFields, GenerationFields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = GenerationFields.unsupported | {
        "logprobs": (False,),
        "tools": ([],),
    }

    max_tokens: Length | None = 256
    temperature: Number | None = 0.7


class LLMRequest(LLMFields):
    model_config = example({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32})

    messages: Messages


class LLMForm(LLMFields):
    model_config = example({"prompt": "Hello", "system_msg": "Be brief.", "max_tokens": 32})

    prompt: str
    system_msg: str = ""
    history: Annotated[History, BeforeValidator(_parse_history, json_schema_input_type=str)] = Field(
        default_factory=list, description="A JSON array of {role, content}."
    )
    model_id: str = ""

    @property
    def messages(self) -> list[Message]:
        system = [Message(role="system", content=self.system_msg)] if self.system_msg else []
        return [*system, *self.history, Message(role="user", content=self.prompt)]


class LLMMessage(BaseModel):
    role: str
    content: str
    reasoning_content: str | None = None


class LLMChoice(BaseModel):
    index: int
    message: LLMMessage
    finish_reason: str


class LLMTokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class LLMResponse(BaseModel):
    """The reply to JSON."""

    id: str
    model: str
    created: int
    choices: list[LLMChoice]
    usage: LLMTokenUsage


class LLMFormResponse(BaseModel):
    """The reply to a form. `tokens_used` counts the prompt too."""

    response: str
    tokens_used: int
