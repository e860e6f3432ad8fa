"""Reference-counted cache blocks, findable by hash until they are reused."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence


class BlockPool:
    """Hands out block ids. A block with a hash that nobody holds counts as free, and is reused last."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._blank = list(reversed(range(size)))  # a stack, so memory already touched is used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_hash: dict[Hashable, int] = {}
        self._hashes: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def find(self, block_hash: Hashable) -> int | None:
        return self._by_hash.get(block_hash)

    def has_hash(self, block: int) -> bool:
        return block in self._hashes

    def allocate(self) -> int:
        """A blank block if there is one, or else the least recently used of the prefix cache."""
        block = self._blank.pop() if self._blank else next(iter(self._cached))
        self.hold([block])
        self.forget_hash(block)
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a prefix is of use without its tail, and never the other way round.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hashes:
                self._cached[block] = None
            else:
                self._blank.append(block)

    def set_hash(self, block: int, block_hash: Hashable) -> None:
        """Make a full block findable. It replaces an equal one that nobody holds, since it lasts longer."""
        if self._by_hash.get(block_hash) in self._cached:
            self.forget(block_hash)
        if block_hash not in self._by_hash and block not in self._hashes:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def demote(self, block_hash: Hashable) -> None:
        """If nobody holds that block, reuse it before all other cached ones."""
        block = self._by_hash.get(block_hash)
        if block is not None and block in self._cached:
            self._cached.move_to_end(block, last=False)

    def forget(self, block_hash: Hashable) -> None:
        block = self._by_hash.get(block_hash)
        if block is not None:
            self.forget_hash(block)

    def forget_hash(self, block: int) -> None:
        if block in self._hashes:
            del self._by_hash[self._hashes.pop(block)]
        if block in self._cached:
            del self._cached[block]
            self._blank.append(block)
