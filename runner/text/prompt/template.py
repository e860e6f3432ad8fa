"""Render a conversation with the model's chat template."""

import codecs
import inspect
import logging
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from runner.errors import InvalidRequestError, ModelLoadError
from runner.text.learning.dialect import Dialect, learn
from runner.text.learning.probes import Prober
from runner.text.learning.shipped import ResponseTemplate
from runner.text.prompt.fitting import fit
from runner.text.prompt.images import place_images
from runner.text.prompt.instructions import describe_tools
from runner.text.prompt.simple_schemas import simplified_tool
from runner.text.records import Record
from runner.text.vocabulary import vocabulary_of

logger = logging.getLogger(__name__)

PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_NO_MISTRAL_TEMPLATE = (
    "this Mistral model has no chat template, so it takes only raw prompts; "
    "set CHAT_TEMPLATE to a Jinja file, or serve a copy that has one"
)


def read_template(path: str | Path) -> str:
    """The template in an operator's file."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        data = Path(path).expanduser().read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        source = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        render_jinja_template([], chat_template=source)  # compiles it
    except (OSError, UnicodeError) as error:
        raise ModelLoadError(f"CHAT_TEMPLATE ({path}) cannot be read: {error}.") from None
    except TemplateSyntaxError as error:
        raise ModelLoadError(f"CHAT_TEMPLATE ({path}) has an error on line {error.lineno}: {error}") from None
    if "messages" not in source:
        raise ModelLoadError(f"CHAT_TEMPLATE ({path}) is not a chat template: it never reads `messages`.")
    return source


class ChatTemplate:
    """A tokenizer's templates, or `source` in their place, or a plain one for a base model."""

    def __init__(self, tokenizer: Any, eos_token_ids: Collection[int], source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.is_plain = not (source or tokenizer.chat_template)
        self._needs_template = self.is_plain and _has_only_tekken(tokenizer)
        if self._needs_template:
            logger.warning("Chat requests will be refused: %s", _NO_MISTRAL_TEMPLATE)
        self._logged: set[str] = set()
        self._reserved = {
            *inspect.signature(tokenizer.apply_chat_template).parameters,
            *tokenizer.special_tokens_map,
            *("self", "messages", "conversations", "raise_exception", "strftime_now"),
        }
        given = source or tokenizer.chat_template or PLAIN_TEMPLATE
        sources = {"default": given} if isinstance(given, str) else given
        default = sources.get("default") or next(iter(sources.values()))
        added = vocabulary_of(tokenizer).added
        ends = [end for end in (tokenizer.eos_token, *map(added.get, eos_token_ids)) if end]
        shipped = ResponseTemplate(tokenizer)
        prober = Prober(self._apply, sources.get("tool_use", default), ends, with_tools=True)
        self.with_tools = self.without_tools = learn(prober, shipped, added.values())
        if prober.source != default:
            prober = Prober(self._apply, default, ends, with_tools=False)
            self.without_tools = learn(prober, shipped, added.values(), like=self.with_tools)

    @property
    def image_placeholder(self) -> str:
        """What the template writes for an image. Empty if it has no place for one."""
        return self.without_tools.abilities.image_placeholder

    def describe(self) -> tuple[str, str | None]:
        """A call and a thought as the model writes them, for people to read."""
        call = self.with_tools.replies.calls[0].example
        thinking = self.with_tools.replies.thinking
        thought = f"{thinking.opener}«thought»{thinking.closer}".strip() if thinking else None
        logger.info("Reading tool calls as %r, and reasoning as %r", call, thought)
        return call, thought

    def render(
        self, messages: list[Record], tools: list[Record], options: Mapping[str, Any], **ending: bool
    ) -> tuple[str, Dialect]:
        """The prompt's text, and what is known of the template that wrote it."""
        if self._needs_template:
            raise InvalidRequestError(_NO_MISTRAL_TEMPLATE, "messages")
        if self.is_plain:
            self._log_once("The model has no chat template; using a plain 'User: ... Assistant:' transcript")
        errors = []
        for dialect, tried_messages, tried_tools in self._attempts(messages, tools):
            if "documents" in options and "documents" not in dialect.source:
                self._log_once("The chat template does not read `documents`, so the model does not see them")
            fitted = fit(tried_messages, dialect.abilities, dialect.replies.calls[0])
            fitted = [place_images(message, dialect.abilities) for message in fitted]
            try:
                return self._apply(dialect.source, fitted, tried_tools, **options, **ending), dialect
            except Exception as error:  # a template is a program, and can raise anything
                errors.append(error)
        message = f"the model's chat template refused the messages: {errors[0]!s:.300}"
        raise InvalidRequestError(message, "messages") from errors[0]

    def check_options(self, options: Any) -> None:
        field = "chat_template_kwargs"
        if not isinstance(options, Mapping):
            raise InvalidRequestError(f"{field} must be an object", field)
        for name in options:
            if not isinstance(name, str) or name in self._reserved:
                raise InvalidRequestError(f"{field} cannot set {name!r:.40}, which is reserved", field)

    def _log_once(self, line: str) -> None:
        if line not in self._logged:
            self._logged.add(line)
            logger.info(line)

    def _attempts(
        self, messages: list[Record], tools: list[Record]
    ) -> Iterator[tuple[Dialect, list[Record], list[Record] | None]]:
        """The tools as they are; then in the simpler form that some templates need; then in our words."""
        if tools and self.with_tools.abilities.tools:
            yield self.with_tools, messages, tools
            yield self.with_tools, messages, list(map(simplified_tool, tools))
        if tools:
            messages = describe_tools(messages, tools, self.with_tools.replies.calls[0])
        yield self.without_tools, messages, None
        yield self.without_tools, messages, []

    def _apply(
        self, source: str, messages: list[Record], tools: list[Record] | None, /, **options: Any
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=source, tokenize=False, **options
        )
        return text


def _has_only_tekken(tokenizer: Any) -> bool:
    """Such a repository leaves its prompts to Mistral's own library. A plain transcript would be wrong."""
    folder = Path(tokenizer.name_or_path)
    return (folder / "tekken.json").is_file() and not (folder / "tokenizer.json").is_file()
