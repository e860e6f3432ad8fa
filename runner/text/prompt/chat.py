"""Turn a conversation into a prompt's text, with the format and the grammar of its reply."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import InvalidRequestError
from runner.images.reader import ImageReader, InputImage, Requester
from runner.params import Chat, SamplingParams
from runner.sampling.grammar import GrammarSource, grammar_source
from runner.text.lark import Lark
from runner.text.learning.dialect import Dialect
from runner.text.learning.known import GRANITE_ANSWER
from runner.text.prompt.checks import objects
from runner.text.prompt.control_tokens import ControlTokens
from runner.text.prompt.instructions import describe_answer
from runner.text.prompt.messages import clean_messages
from runner.text.prompt.template import ChatTemplate
from runner.text.prompt.thinking_options import thinking_options
from runner.text.prompt.toolbox import Toolbox
from runner.text.records import Record
from runner.text.reply.format import ReplyFormat
from runner.text.reply.grammar import reply_grammar
from runner.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    reply_format: ReplyFormat
    grammar: GrammarSource | None = None
    grammar_is_optional: bool = False  # the request is served without it, if it cannot be compiled
    images: tuple[InputImage, ...] = ()


@dataclass(frozen=True, kw_only=True)
class _Demands:
    """What a request asks of its reply."""

    functions: list[Record]  # those that it may call
    must_call: bool
    answer: GrammarSource | None  # the constraint on its answer
    thinks: bool | None  # None: the request does not say

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.answer is not None

    @property
    def is_call_or_answer(self) -> bool:
        """Whether the model chooses between a call and a constrained answer."""
        return self.answer is not None and bool(self.functions) and not self.must_call

    def only_pauses(self, form: ReplyFormat) -> bool:
        """A model that expects to think makes that choice well only after a thought, even an empty one."""
        may_open_thought = form.thinking is not None and not form.thinking.opened
        return self.is_call_or_answer and self.thinks is None and may_open_thought

    def allow_thought(self, form: ReplyFormat) -> bool:
        if self.thinks is not None:
            return self.thinks
        return not self.is_constrained or self.only_pauses(form)


class ChatWriter:
    def __init__(
        self,
        template: ChatTemplate,
        vocabulary: Vocabulary,
        max_grammar_bytes: int,
        images: ImageReader | None,
    ) -> None:
        self._image_reader = images
        self._max_grammar_bytes = max_grammar_bytes
        self._template = template
        dialects = (template.with_tools, template.without_tools)
        markup = "".join(dialect.replies.markup for dialect in dialects)
        self.controls = ControlTokens(vocabulary, markup + "".join(dialect.source for dialect in dialects))
        # A grammar names these by id. llguidance takes any added token in angle brackets for special.
        self._markup_tokens = {
            text: token
            for token, text in vocabulary.added.items()
            if text in markup and (token in vocabulary.special or text[0] + text[-1] == "<>")
        }

    def write(self, chat: Chat, params: SamplingParams, requester: Requester) -> ChatPrompt:
        toolbox = Toolbox(chat.tools, chat.tool_choice)
        continues = bool(chat.continue_final_message)
        messages, images = clean_messages(
            chat.messages, toolbox, self._image_reader, requester, continues_last=continues
        )
        return replace(self._write(chat, params, messages, toolbox), images=tuple(images))

    def _write(
        self, chat: Chat, params: SamplingParams, messages: list[Record], toolbox: Toolbox
    ) -> ChatPrompt:
        options, thinks = thinking_options(chat, self._template)
        demands = _Demands(
            functions=toolbox.allowed,
            must_call=toolbox.must_call,
            answer=grammar_source(params),
            thinks=thinks,
        )
        if demands.is_call_or_answer and params.json_schema is not None:
            messages = describe_answer(messages, params.json_schema)
        text, dialect = self._render(chat, messages, toolbox.listed, options)

        form = _reply_format(dialect, demands, text)
        if chat.continue_final_message:
            form = _continued(form, text)
        only_pauses = demands.only_pauses(form)
        if form.thinking and not demands.allow_thought(form):
            text += _declined_thought(chat, dialect, form, demands)
            thinking = None if demands.is_constrained else replace(form.thinking, opened=False)
            form = replace(form, thinking=thinking)
        if demands.answer and not (demands.functions or form.thinking):  # nothing but the answer can follow
            opener = form.answer_openers[0] if form.answer_openers and _opens_turn(chat) else ""
            return ChatPrompt(text + opener, ReplyFormat(), demands.answer)

        parallel = chat.parallel_tool_calls and toolbox.mode != "one"
        form = replace(form, parallel_tool_calls=parallel, constrained=demands.answer is not None)
        has_strict_tool = any(function.get("strict") is True for function in demands.functions)
        if not (demands.is_constrained or has_strict_tool or toolbox.is_narrowed):
            return ChatPrompt(text, form)
        grammar = self._grammar(form, demands, only_pauses)
        return ChatPrompt(text, form, grammar, grammar_is_optional=not demands.is_constrained)

    def _render(
        self, chat: Chat, messages: list[Record], tools: list[Record], options: Mapping[str, Any]
    ) -> tuple[str, Dialect]:
        if chat.continue_final_message and chat.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError(message, "continue_final_message")
        if chat.documents:
            options = {**options, "documents": objects(chat.documents, "documents")}
        return self._template.render(
            list(map(self.controls.defuse_message, messages)),
            self.controls.defuse(tools),
            self.controls.defuse(options),
            add_generation_prompt=_opens_turn(chat),
            continue_final_message=bool(chat.continue_final_message),
        )

    def _grammar(self, form: ReplyFormat, demands: _Demands, only_pauses: bool) -> GrammarSource | None:
        """None if it cannot be written, and the request does not insist on it."""
        try:
            return reply_grammar(
                Lark(self._markup_tokens, self._max_grammar_bytes),
                form,
                demands.functions,
                must_call=demands.must_call,
                answer=None if demands.must_call else demands.answer,
                only_pauses=only_pauses,
            )
        except InvalidRequestError:
            if demands.is_constrained:
                raise
            return None


def _opens_turn(chat: Chat) -> bool:
    return not chat.continue_final_message and chat.add_generation_prompt is not False


def _reply_format(dialect: Dialect, demands: _Demands, text: str) -> ReplyFormat:
    """The parts of the model's format that apply after the prompt `text`."""
    form = dialect.replies
    if form.thinking and text.rstrip().endswith(form.thinking.opener.strip()):
        form = replace(form, thinking=replace(form.thinking, opened=True))
    if demands.thinks and "".join(GRANITE_ANSWER) in dialect.source:
        opener, closer = GRANITE_ANSWER
        form = replace(form, answer_openers=(opener,), answer_closer=closer)
    return form.calling(demands.functions)


def _continued(form: ReplyFormat, text: str) -> ReplyFormat:
    """The message's text has begun: only a thought that it left open can go on."""
    thinking = form.thinking
    if thinking and text.rfind(thinking.opener.strip()) > text.rfind(thinking.closer.strip()):
        return replace(form, thinking=replace(thinking, opened=True))
    return replace(form, thinking=None, answer_openers=())


def _declined_thought(chat: Chat, dialect: Dialect, form: ReplyFormat, demands: _Demands) -> str:
    """What to add to the prompt to close an open thought, or to forestall one that the request declines."""
    assert form.thinking is not None
    if form.thinking.opened:
        return form.thinking.ending
    if demands.thinks is False and dialect.always_thinks and _opens_turn(chat):
        ending = form.thinking.ending if demands.is_constrained else form.interruption
        return form.thinking.opener + ending
    return ""
