"""Stand-ins for adapters' products."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from dev.card.experts import experts_of_pairs
from dev.card.memory import spoil
from dev.card.stand_ins import stands_in


@stands_in
def lora_shrink(x: Tensor, down: Tensor, low_rank: Tensor, **routing: Any) -> None:
    spoil(low_rank)
    for part, adapter, rank, is_own in _products(routing):
        low_rank[part, is_own, :, :rank] = 0
        low_rank[part, is_own, 0, :rank] = x[is_own].float() @ down[part, adapter, :rank].float().T


@stands_in
def lora_expand(low_rank: Tensor, up: Tensor, out: Tensor, starts: Tensor, **routing: Any) -> None:
    for part, adapter, rank, is_own in _products(routing):
        columns = slice(*starts[part : part + 2].tolist())
        shrunk = low_rank[part, is_own, :, :rank].sum(1).to(up.dtype)
        change = shrunk.float() @ up[adapter, :rank, columns].float()
        out[is_own, columns] = (out[is_own, columns] + change).to(out.dtype)


def _products(routing: dict[str, Any]) -> Iterator[tuple[int, int, int, Tensor]]:
    """Each part and adapter that has work to do, with its rank and which tokens are its own."""
    blocks = routing["pairs"], routing["block_adapters"], routing["padded_count"]
    adapters = experts_of_pairs(*blocks, routing["ROWS"], routing["tokens"])
    for adapter in adapters[adapters >= 0].unique().tolist():
        for part, rank in enumerate(routing["ranks"][:, adapter].tolist()):
            if rank:
                yield part, adapter, rank, adapters == adapter
