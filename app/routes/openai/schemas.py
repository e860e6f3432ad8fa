"""OpenAI's requests and replies. Replies are built as plain dicts; their models describe them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, PlainValidator

from app.http.errors import ApiError
from app.routes.fields import (
    Count,
    GenerationFields,
    Items,
    Json,
    Length,
    Messages,
    TemplateFields,
    Tools,
    example,
    limited,
)
from app.routes.left_out import forced_hosted_tool, leave_out
from app.settings import Settings
from runner import Chat, Infill, Prompt

FinishReason = Literal["stop", "length", "tool_calls"]
TextOrIds = str | list[int]


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) == {int}
    return isinstance(value, str)


def _prompt_list(value: Any) -> list[TextOrIds]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and value and all(map(_is_prompt, value)):
        return value
    raise ValueError("Input should be text, token ids, or a list of either, and not empty")


class StreamOptions(BaseModel):
    include_usage: bool | None = Field(
        default=False, description="End with a chunk that has usage and no choices."
    )
    continuous_usage_stats: bool | None = Field(
        default=False, description="Put the usage so far in every chunk."
    )


class OpenAIFields(GenerationFields):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        name: harmless for name, harmless in GenerationFields.unsupported.items() if name != "prompt_logprobs"
    }

    stream_options: StreamOptions | None = None
    prompt_logprobs: Count | None = Field(
        None, description="Report the prompt's logprobs, with this many alternatives. Not in a stream."
    )
    return_token_ids: bool | None = Field(
        None, description="Report the prompt's and each choice's token ids."
    )


class Conversation(TemplateFields):
    tools: Tools | None = None
    tool_choice: str | dict[str, Any] | None = Field(
        None, description="auto, none, required, a function or allowed_tools."
    )
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = Field(
        None, description="Absent: true, unless a message is continued."
    )
    continue_final_message: bool | None = None
    documents: Annotated[Items[dict[str, Any]], limited("max_messages")] | None = Field(
        None, description="For a chat template that reads them, such as Granite's or Command R's."
    )

    def conversation(self, messages: Messages, settings: Settings) -> Chat:
        return self.chat(
            messages,
            settings.reasoning_effort,
            tools=self._functions(),
            tool_choice=self.tool_choice or "auto",
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
            documents=self.documents or (),
        )

    def _functions(self) -> list[Json]:
        """The tools, less those of other types. If only those could meet `tool_choice`, it is refused."""
        functions = []
        for tool in self.tools or ():
            if tool.get("type") in ("function", None):
                functions.append(tool)
            else:
                leave_out("tool", tool["type"])
        if self.tool_choice == "required" and self.tools and not functions:
            raise forced_hosted_tool(self.tools[0]["type"])
        return functions


class ChatRequest(Conversation, OpenAIFields):
    model_config = example({"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 32})
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = OpenAIFields.unsupported | {
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"], []),
        "web_search_options": (),
    }

    messages: Messages
    max_completion_tokens: Length | None = Field(None, description="Absent: until the context is full.")
    logprobs: bool | None = None
    top_logprobs: Count | None = None


class CompletionRequest(OpenAIFields):
    model_config = example({"prompt": "Once upon a time", "max_tokens": 32})

    prompt: Annotated[
        list[TextOrIds], PlainValidator(_prompt_list, json_schema_input_type=TextOrIds | list[TextOrIds])
    ]
    max_tokens: Count | None = 16
    echo: bool | None = Field(False, description="Begin with the prompt, and with its logprobs if asked.")
    logprobs: Count | None = Field(None, description="Report logprobs, with this many alternatives.")
    suffix: str | None = Field(
        None, description="What follows the reply, for a model that fills in the middle."
    )

    def prompts(self) -> Sequence[Prompt]:
        if not self.suffix:
            return self.prompt
        texts = [prompt for prompt in self.prompt if isinstance(prompt, str)]
        if self.echo or len(texts) < len(self.prompt):
            raise ApiError(400, "suffix cannot be combined with echo, or with token ids", field="suffix")
        return [Infill(text, self.suffix) for text in texts]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class FunctionCall(BaseModel):
    name: str
    arguments: str


class MessageToolCall(BaseModel):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = None


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatTokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[ChatTokenLogprob]


class PromptLogprob(BaseModel):
    logprob: float
    rank: int | None = Field(description="Null for a prompt's token that is not among the alternatives.")
    decoded_token: str


PromptLogprobs = list[dict[str, PromptLogprob] | None]  # for each position, by token id


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    token_ids: list[int] | None = None
    finish_reason: FinishReason


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(BaseModel):
    index: int
    text: str
    logprobs: TextLogprobs | None
    prompt_logprobs: PromptLogprobs | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    finish_reason: FinishReason


class CompletionBase(BaseModel):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class ChatCompletion(CompletionBase):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class TextCompletion(CompletionBase):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "llm-runner"
    parent: str | None = Field(description="An adapter's base model.")
    max_model_len: int | None = Field(description="Null while the model loads.")
    tasks: tuple[str, ...] | None = Field(description="Of generate, embed and rerank. Null likewise.")
    input_modalities: tuple[str, ...] | None = Field(description="text, and image if it sees. Null likewise.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
