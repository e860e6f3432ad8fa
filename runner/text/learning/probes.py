"""Small conversations of made-up words, rendered to see what a template does with each."""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from runner.text.markup import atoms, shared_end, shared_start
from runner.text.records import Record

QUESTION, ANSWER, THOUGHT, RESULT = "Qquestion", "Qanswer", "Qthought", "Qresult"
FUNCTIONS, CALL_IDS = ("qfirst", "qsecond"), ("Qid0aaaaa", "Qid1bbbbb")  # Mistral's ids have nine characters
KEYS, TEXTS, NUMBERS = ("qkeya", "qkeyb"), ("Qtexta", "Qtextb"), (73019, 73027)
DESCRIPTION = "Qdescription"

_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "Any"} for key in KEYS},
    "required": [],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in FUNCTIONS
]
_WORDS = re.compile("|".join(map(str, [ANSWER, THOUGHT, *FUNCTIONS, *KEYS, *TEXTS, *NUMBERS])))

Render = Callable[..., str]
Options = Mapping[str, Any] | None


def say(role: str, content: Any, **more: Any) -> Record:
    return {"role": role, "content": content, **more}


def calls(*arguments: Mapping[str, Any], as_text: bool = False) -> list[Record]:
    """A call with each of `arguments`, which go `as_text` as JSON, and otherwise as objects."""
    made = []
    for call_id, name, each in zip(CALL_IDS, FUNCTIONS, arguments, strict=False):
        function = {"name": name, "arguments": json.dumps(each) if as_text else each}
        made.append({"id": call_id, "type": "function", "function": function})
    return made


def gaps_around(text: str, *words: str) -> list[str]:
    """The text before each of `words` in turn, and after the last. Raises ValueError if one is missing."""
    gaps = []
    for word in words:
        start = text.index(word)
        gaps.append(text[:start])
        text = text[start + len(word) :]
    return [*gaps, text]


ASK = say("user", QUESTION)


class Prober:
    """`render` takes `apply_chat_template`'s arguments. `ends` are the tokens that end a reply."""

    def __init__(self, render: Render, source: str, ends: Collection[str], *, with_tools: bool) -> None:
        self.source = source
        self._render = render
        self._ends = ends
        self._tools = TOOLS if with_tools else None

    def without_tools(self) -> "Prober":
        return Prober(self._render, self.source, self._ends, with_tools=False)

    def text(self, messages: Sequence[Record], options: Options = None, *, prompt: bool = True) -> str:
        """What the template writes; nothing if it refuses."""
        try:
            return self._render(
                self.source, messages, self._tools, add_generation_prompt=prompt, **options or {}
            )
        except Exception:  # a template is a program, and can raise anything
            return ""

    def shows(self, messages: Sequence[Record], *words: str) -> bool:
        """Whether the template takes `messages`, and writes out each of `words`."""
        text = self.text(messages)
        return bool(text) and all(word in text for word in words)

    def after_question(self, *messages: Record, options: Options = None) -> str:
        """The text from the question on: up to the reply's start, or else to the end of `messages`."""
        return self.text([ASK, *messages], options, prompt=not messages).rpartition(QUESTION)[2]

    def question_end(self, options: Options = None) -> str:
        """What closes the question's turn, without the header that opens the reply's."""
        return self.text([ASK], options, prompt=False).rpartition(QUESTION)[2]

    def reply(self, message: Record) -> str:
        """What the model would have written to give `message`, less what begins and ends every turn."""
        turn_start, _, turn_end = self.after_question(say("assistant", ANSWER)).partition(ANSWER)
        text = self.after_question(message)
        text = text.removeprefix(shared_start(turn_start, text))
        last_word_end = max((word.end() for word in _WORDS.finditer(text)), default=0)
        body, tail = text[:last_word_end], text[last_word_end:]
        tail = tail.removesuffix(shared_end(turn_end, tail))
        # The tag that closes a plain answer ends a reply too, even if it is no end-of-sequence token.
        closing_tags = [atom for atom in atoms(turn_end.strip())[:1] if len(atom) > 1]
        return body + self.before_end(tail, *closing_tags)

    def before_end(self, text: str, *more_ends: str) -> str:
        """`text` up to the first token that ends a reply."""
        for end in (*self._ends, *more_ends):
            text = text.partition(end)[0]
        return text
