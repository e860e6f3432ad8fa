"""A run of tokens and its place in the cache."""

import itertools
from dataclasses import dataclass, field

from runner.engine.inputs import RequestInputs
from runner.engine.layout import Table

_keys = itertools.count()


@dataclass(eq=False, slots=True)
class Sequence:
    """Once it has been given to the scheduler, only the engine's thread changes it.

    While a device is drawing its last token, a negative placeholder stands there, as in a `Span`.
    """

    tokens: list[int]
    salt: bytes | None = b""  # only sequences with the same salt share cached prefixes; None shares none
    max_length: int = 0  # drafts stay short of this; 0 asks for none
    score_from: int | None = None  # logits are wanted from this position on, not just at the last
    key: int = field(default_factory=lambda: next(_keys))
    request_inputs: RequestInputs | None = None
    wants_hidden_states: bool = False

    arrival: int = 0  # its place in the order in which sequences were queued
    tables: tuple[Table, ...] = ()  # one for each group of layers, or none while it holds nothing
    writable: int = 0  # its tables are known to be its own from `computed` up to here
    computed: int = 0  # positions that the blocks hold, once the steps launched so far have run
    block_hashes: list[bytes] = field(default_factory=list)  # of its full blocks, as far as worked out
    published: int = 0  # blocks already offered to the prefix cache
    checkpoints: set[int] = field(default_factory=set)  # block boundaries that others may go on from
    states: dict[int, int] = field(default_factory=dict)  # the ids of its recurrent states, by position
    reply_states: tuple[bytes, ...] = ()  # hashes of the states that its reply published last, newest first
    long_rope: bool = False  # which of LongRoPE's two frequency sets its keys were rotated with
    cached_tokens: int | None = None  # positions that it did not have to compute when it first ran

    @property
    def blocks(self) -> list[int]:
        return [block for table in self.tables for block in table.blocks]

    @property
    def pending(self) -> int:
        """Tokens left to compute; 0 while it waits for its next one to be drawn."""
        return len(self.tokens) - self.computed

    @property
    def known(self) -> int:
        """Its length without a placeholder."""
        tokens = self.tokens
        return len(tokens) - 1 if tokens and tokens[-1] < 0 else len(tokens)

    @property
    def first_output(self) -> int:
        """The first position whose logits are wanted."""
        return len(self.tokens) - 1 if self.score_from is None else self.score_from
