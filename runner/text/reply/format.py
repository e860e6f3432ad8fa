"""What to look for in a reply, as plain values that can be saved as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from runner.text.tools.formats import CallFormat
from runner.text.tools.schemas import ArgumentTypes, argument_types


@dataclass(frozen=True, kw_only=True)
class Thinking:
    """The markup around a thought, with the whitespace that the template gives it."""

    opener: str
    closer: str
    sequel: str = ""  # the header that opens each later part of the reply, where parts are like turns
    opened: bool = False  # the prompt ends inside a thought

    @property
    def ending(self) -> str:
        return self.closer + self.sequel


THINK = Thinking(opener="<think>\n", closer="\n</think>\n\n")


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """By default, a reply is all answer."""

    thinking: Thinking | None = None
    answer_openers: tuple[str, ...] = ()
    answer_closer: str = ""
    calls: tuple[CallFormat, ...] = ()  # the first is the model's own; the others are only read
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)  # by name
    parallel_tool_calls: bool = True
    constrained: bool = False  # a grammar writes the answer, so even its leading whitespace is meant

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ReplyFormat":
        parts: dict[str, Any] = {
            "thinking": Thinking(**fields["thinking"]) if fields["thinking"] else None,
            "answer_openers": tuple(fields["answer_openers"]),
            "calls": tuple(map(CallFormat.from_json, fields["calls"])),
        }
        return cls(**fields | parts)

    def calling(self, functions: Sequence[Mapping[str, Any]]) -> "ReplyFormat":
        """The format of a reply that may call `functions`."""
        if not functions:
            return replace(self, calls=())
        untyped = [form.pairs for form in self.calls if form.pairs]  # JSON arguments show their own types
        nested = any(pairs.nesting for pairs in untyped)
        tools = {}
        for function in functions:
            parameters = function.get("parameters", {}) if untyped else {}
            tools[function["name"]] = argument_types(parameters, nested=nested)
        return replace(self, tools=tools)

    @property
    def interruption(self) -> str:
        """What to force to end a thought. Where no call can follow, it opens the answer too."""
        assert self.thinking is not None
        text = self.thinking.ending
        if self.thinking.sequel and self.answer_openers and not self.calls:
            text += self.answer_openers[0]
        return text.rstrip()  # some tokenizers cannot spell the whitespace exactly

    @property
    def markup(self) -> str:
        """All that the parser must see, even where the tokenizer makes it a special token."""
        thinking = [self.thinking.opener, self.thinking.ending] if self.thinking else []
        return "\n".join([*thinking, *self.answer_openers, self.answer_closer, *_strings_in(self.calls)])


def _strings_in(value: Any) -> list[str]:
    if isinstance(value, CallFormat):
        value = astuple(value)
    if isinstance(value, tuple):
        return [text for part in value for text in _strings_in(part)]
    return [value] if isinstance(value, str) else []
