"""What every paged attention kernel is given, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runner.kernels.transfer import upload


@dataclass(frozen=True)
class HeadShape:
    """What a layer caches for one token."""

    kv_heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # a value is the start of its key, and is not stored again

    @property
    def size(self) -> int:
        return self.kv_heads * (self.key_dim + (0 if self.latent else self.value_dim))


@dataclass(frozen=True)
class LayerCache:
    """One layer's keys and values. Strides are the kernel's choice; unwritten slots may hold anything."""

    keys: Tensor  # [blocks, kv_heads, block_size, key_dim]
    values: Tensor  # [blocks, kv_heads, block_size, value_dim]
    latent: bool = False  # `values` is a view of `keys`
    # If those are int8 codes, the key's scale and the value's: [blocks, kv_heads, block_size, 2] float32.
    scales: Tensor | None = None


class PromptChunk(NamedTuple):
    """A sequence that adds several tokens in a step."""

    sequence: int  # its row in the batch
    first_token: int  # in the step's row of tokens
    start: int  # its first token's position
    width: int


@dataclass(frozen=True)
class AttentionBatch:
    """Where a step's sequences lie in its row of tokens and in the cache.

    Padding tokens form sequences in a block that no real sequence owns. The last sequences may be empty.
    A table's entries before the window and past the context are valid ids, of blocks that may hold anything.
    """

    slot_mapping: Tensor  # [tokens] int64: block * block_size + offset, where each key and value goes
    query_starts: Tensor  # [sequences + 1] int32: each sequence's first token in the row
    context_lens: Tensor  # [sequences] int32: with this step's tokens, which are the last ones
    block_tables: Tensor  # [sequences, blocks] int32, contiguous
    max_query_len: int  # an upper bound, as is the next
    max_context_len: int
    chunks: Sequence[PromptChunk] = ()  # left out for a CUDA graph, which must serve any lengths
    # [tokens] int32: the last position that each token sees, if not its own, as in Gemma's images. It never
    # falls within a sequence, and lies in this step. A window's start stays where it was.
    last_seen: Tensor | None = None

    def to(self, device: torch.device) -> "AttentionBatch":
        names: tuple[str, ...] = ("slot_mapping", "query_starts", "context_lens", "block_tables")
        names += () if self.last_seen is None else ("last_seen",)
        moved: dict[str, Any] = {name: upload(getattr(self, name), device) for name in names}
        return replace(self, **moved)


class Scoring(NamedTuple):
    """How a layer scores a query against the keys before it."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    chunked: bool = False  # windows do not slide: they start at multiples of `window`
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero


class RmsNorm(NamedTuple):
    """Scales a row to a root mean square of 1, and then by `offset + weight`."""

    weight: Tensor
    epsilon: float
    offset: float


class Rotation(NamedTuple):
    """What is still to be done to a step's queries and keys: their norms, then rotary embedding by halves."""

    cos: Tensor  # [tokens, rotary_dim]; later dimensions pass through
    sin: Tensor
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None

    def apply(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:  # all [tokens, heads, dim]
        """The reference, for a kernel that does not do this itself."""
        return self._apply(query, self.query_norm), self._apply(key, self.key_norm)

    def _apply(self, heads: Tensor, norm: RmsNorm | None) -> Tensor:
        x = heads.float()
        if norm is not None:
            x = torch.rms_norm(x, norm.weight.shape, norm.weight.float() + norm.offset, norm.epsilon)
        rotary_dim = self.cos.shape[1]
        first, second = x[..., :rotary_dim].chunk(2, dim=-1)
        rotated = (
            x[..., :rotary_dim] * self.cos[:, None] + torch.cat([-second, first], -1) * self.sin[:, None]
        )
        return torch.cat([rotated, x[..., rotary_dim:]], dim=-1).to(heads.dtype)


class PagedAttention(Protocol):
    """Attention over a paged cache. It is causal, but for a batch's `last_seen`."""

    name: str
    chunk_choice: "ChunkChoice | None"  # another kernel that it hands wide prompt chunks to

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        """This kernel's views of `pages`, [blocks, block_size * shape.size], whose rows may lie far apart."""

    def __call__(
        self,
        query: Tensor,  # [tokens, heads, key_dim], any strides
        key: Tensor,  # [tokens, kv_heads, key_dim]
        value: Tensor,  # [tokens, kv_heads, value_dim]
        cache: LayerCache,
        batch: AttentionBatch,
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:  # [tokens, heads, value_dim]
        """Write `key` and `value` to the cache, then attend to what it holds.

        So 8 bits round a step's own tokens as they do earlier ones, and chunking changes nothing.
        """


class ChunkAttention(Protocol):
    """Attention for one chunk of one prompt, whose keys and values are in the cache already."""

    name: str

    def __call__(
        self,
        query: Tensor,  # [tokens, heads, key_dim]
        cache: LayerCache,
        table: Tensor,  # [blocks] int32: the sequence's block table
        start: int,  # the first token's position
        scoring: Scoring,
    ) -> Tensor: ...  # [tokens, heads, value_dim]


def chunk_kernel_name(kernel: ChunkAttention) -> str:
    return f"{kernel.name} attention for long prompts"


class ChunkChoice(NamedTuple):
    """A kernel that was timed to beat the paged one, for chunks of `least_width` tokens or more."""

    kernel: ChunkAttention
    least_width: int
    paged_seconds_per_pair: float  # what the paged kernel takes for a query and a key
