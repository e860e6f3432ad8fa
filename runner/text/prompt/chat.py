"""Turn a conversation into a prompt's text, with the format and the grammar of its reply."""

from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from runner.errors import InvalidRequestError
from runner.params import Chat, SamplingParams
from runner.sampling.grammar import GrammarSource, grammar_source
from runner.text.lark import Lark
from runner.text.learning.dialect import Dialect
from runner.text.learning.known import GRANITE_ANSWER
from runner.text.prompt.control_tokens import ControlTokens
from runner.text.prompt.instructions import describe_answer
from runner.text.prompt.messages import allowed_functions, clean_messages, clean_tools
from runner.text.prompt.template import ChatTemplate
from runner.text.records import Record
from runner.text.reply.format import ReplyFormat
from runner.text.reply.grammar import reply_grammar
from runner.text.tools.values import properties_of, types_of
from runner.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    reply_format: ReplyFormat
    grammar: GrammarSource | None
    grammar_is_optional: bool  # the request is served without it, if it cannot be compiled


class ChatWriter:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, max_grammar_bytes: int) -> None:
        self._max_grammar_bytes = max_grammar_bytes
        self._template = template
        dialects = (template.with_tools, template.without_tools)
        markup = "".join(dialect.replies.markup for dialect in dialects)
        self.controls = ControlTokens(vocabulary, markup + "".join(dialect.source for dialect in dialects))
        self._tokens = {  # llguidance takes these for special, too
            text: token
            for token, text in vocabulary.added.items()
            if text in markup and (token in vocabulary.special or text[0] + text[-1] == "<>")
        }

    def write(self, chat: Chat, params: SamplingParams) -> ChatPrompt:
        tools = clean_tools(chat.tools)
        mode, functions = allowed_functions(chat.tool_choice, tools)
        must_call, answer = mode in ("required", "one"), grammar_source(params)
        is_bound, chooses = must_call or answer is not None, bool(answer and functions and not must_call)
        options, thinks = self._options(chat)
        messages = clean_messages(chat.messages)
        if chooses and params.json_schema is not None and any(each["role"] == "tool" for each in messages):
            # The grammar rules out the prose that the model has in mind, which leaves another call likeliest.
            messages = describe_answer(messages, params.json_schema)
        text, dialect = self._render(chat, messages, tools if functions else [], options)

        form = _format_of(dialect, functions, text, thinks=thinks)
        if chat.continue_final_message:
            form = _continued(form, text)
        # A model that expects to think chooses well between a call and an answer only after a thought.
        only_pauses = chooses and thinks is None and form.thinking is not None and not form.thinking.opened
        if form.thinking and not (thinks or only_pauses or (thinks is None and not is_bound)):
            text += _declined(
                dialect, form, explicitly=thinks is False and _opens_turn(chat), is_free=not is_bound
            )
            form = replace(form, thinking=None if is_bound else replace(form.thinking, opened=False))
        if answer and not (functions or form.thinking):  # nothing but the answer can follow
            opener = form.answer_openers[0] if form.answer_openers and _opens_turn(chat) else ""
            return ChatPrompt(text + opener, ReplyFormat(), answer, False)

        parallel = chat.parallel_tool_calls and mode != "one"
        form = replace(form, parallel_tool_calls=parallel, constrained=answer is not None)
        is_strict = any(function.get("strict") is True for function in functions)
        if not (is_bound or is_strict or 0 < len(functions) < len(tools)):
            return ChatPrompt(text, form, None, False)
        lark, grammar = Lark(self._tokens, self._max_grammar_bytes), None
        with nullcontext() if is_bound else suppress(InvalidRequestError):
            grammar = reply_grammar(
                lark,
                form,
                functions,
                must_call=must_call,
                answer=None if must_call else answer,
                only_pauses=only_pauses,
            )
        return ChatPrompt(text, form, grammar, not is_bound)

    def _options(self, chat: Chat) -> tuple[dict[str, Any], bool | None]:
        """The template's variables, and whether the request wants thinking; None if it does not say."""
        self._template.check_options(given := chat.chat_template_kwargs or {})
        dialect, effort = self._template.with_tools, given.get("reasoning_effort", chat.reasoning_effort)
        switches = {**self._template.without_tools.switches, **dialect.switches}
        thinks = None if effort is None else effort != "none"
        for name, on in ({"enable_thinking": True, "thinking": True} | switches).items():
            if isinstance(given.get(name), bool):
                thinks = given[name] == on
        options: dict[str, Any] = (
            {} if thinks is None else {name: on == thinks for name, on in switches.items()}
        )
        if effort is not None and not (thinks and effort == "none"):
            options["reasoning_effort"] = effort
        options |= given
        if dialect.has_channels and options.get("reasoning_effort") in ("none", "minimal"):
            options["reasoning_effort"] = "low"  # the least that it was trained with
        return self.controls.defuse(options), thinks

    def _render(
        self, chat: Chat, messages: list[Record], tools: list[Record], options: Mapping[str, Any]
    ) -> tuple[str, Dialect]:
        if chat.continue_final_message and chat.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise InvalidRequestError(message, "continue_final_message")
        return self._template.render(
            list(map(self.controls.defuse_message, messages)),
            self.controls.defuse(tools),
            options,
            add_generation_prompt=_opens_turn(chat),
            continue_final_message=bool(chat.continue_final_message),
        )


def _opens_turn(chat: Chat) -> bool:
    return not chat.continue_final_message and chat.add_generation_prompt is not False


def _format_of(dialect: Dialect, functions: list[Record], text: str, *, thinks: bool | None) -> ReplyFormat:
    """The parts of the model's format that apply after the prompt `text`."""
    form = dialect.replies
    if form.thinking and text.rstrip().endswith(form.thinking.opener.strip()):
        form = replace(form, thinking=replace(form.thinking, opened=True))
    if thinks and "".join(GRANITE_ANSWER) in dialect.source:
        form = replace(form, answer_openers=GRANITE_ANSWER[:1], answer_closer=GRANITE_ANSWER[1])
    if not functions:
        return replace(form, calls=())
    is_untyped = any(each.pairs for each in form.calls)
    tools = {}
    for function in functions:
        schema = function.get("parameters", {}) if is_untyped else {}
        tools[function["name"]] = {key: types_of(each, schema) for key, each in properties_of(schema).items()}
    return replace(form, tools=tools)


def _continued(form: ReplyFormat, text: str) -> ReplyFormat:
    """The message's text has begun: only a thought that it left open can go on."""
    thinking = form.thinking
    if thinking and text.rfind(thinking.opener.strip()) > text.rfind(thinking.closer.strip()):
        return replace(form, thinking=replace(thinking, opened=True))
    return replace(form, thinking=None, answer_openers=())


def _declined(dialect: Dialect, form: ReplyFormat, *, explicitly: bool, is_free: bool) -> str:
    """What to add to the prompt so that no thought is open, or, `explicitly`, so that none will be."""
    assert form.thinking is not None
    if form.thinking.opened:
        return form.thinking.ending
    if not (explicitly and dialect.always_thinks):
        return ""
    return form.thinking.opener + (form.interruption if is_free else form.thinking.ending)
