"""Find the calls that end a thought.

A model may call a tool without closing its thought first, and then end its reply. It may also quote a call
while it thinks. Only what follows tells the two apart, so a call in a thought is held back until then.
"""

import json
from collections import defaultdict
from collections.abc import Sequence

from runner.text.reply.format import ReplyFormat
from runner.text.scanner import Choices, Found, Scanner, Sink, Waiting, discard
from runner.text.tools.calls import CallReader
from runner.text.tools.formats import CallFormat


class _RecordingScanner(Scanner):
    def __init__(self) -> None:
        super().__init__()
        self._taken: list[str] = []

    def take(self, count: int) -> str:
        text = super().take(count)
        self._taken.append(text)
        return text

    def drain(self) -> str:
        """What was read since the last time."""
        taken, self._taken = self._taken, []
        return "".join(taken)


class ThoughtCalls:
    """Passes a thought's text on to `reasoning`, except for the calls that no text has followed yet.

    `heads` are the starts of calls, and `forms` the format of each.
    """

    def __init__(
        self, form: ReplyFormat, heads: Choices, forms: Sequence[CallFormat], reasoning: Sink
    ) -> None:
        self._tools = form.tools
        self._reasoning = reasoning
        self._scanner = _RecordingScanner()
        self._calls = CallReader(self._scanner, self._tools)
        self._reading = self._read(heads, forms)

    def feed(self, text: str) -> None:
        self._scanner.add(text)
        next(self._reading, None)

    def finish(self, *, ends_reply: bool) -> str:
        """End the thought. Return the text of its last calls, if they are whole and nothing follows them."""
        self._scanner.ended = True
        next(self._reading, None)
        if ends_reply and self._are_whole():
            return self._scanner.drain()
        self._release()
        return ""

    def _read(self, heads: Choices, forms: Sequence[CallFormat]) -> Waiting[None]:
        while head := (yield from self._scanner.until(heads, self._between_calls)):
            yield from self._section(forms[head.choice], head)

    def _section(self, form: CallFormat, head: Found | None) -> Waiting[None]:
        while head:
            not_a_call = yield from self._calls.read(form, head)
            if not_a_call is not None:
                self._release()
                return
            yield from self._scanner.spaces(discard)
            head = yield from self._calls.next_head(form)
        yield from self._calls.skip_closer(form)

    def _between_calls(self, text: str) -> None:
        if text.strip() or not self._calls.count:
            self._release()

    def _release(self) -> None:
        """All that was read is reasoning after all."""
        self._reasoning(self._scanner.drain())
        if self._calls.count:
            self._calls = CallReader(self._scanner, self._tools)

    def _are_whole(self) -> bool:
        pieces = defaultdict(list)
        for delta in self._calls.drain():
            pieces[delta.index].append(delta.arguments)
        try:
            for arguments in pieces.values():
                json.loads("".join(arguments), strict=False)
        except (ValueError, RecursionError):
            return False
        return True
