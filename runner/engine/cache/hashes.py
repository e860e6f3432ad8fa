"""Block hashes. Each covers every input up to its block's end, so equal hashes mean equal prefixes."""

import hashlib
from array import array

from runner.engine.sequence import Sequence


def hash_blocks(sequence: Sequence, length: int, block_size: int) -> int:
    """Work out `sequence.block_hashes` for the full blocks within `length`, and return their number."""
    if sequence.salt is None:
        return 0
    count, hashes = length // block_size, sequence.block_hashes
    while len(hashes) < count:
        start = len(hashes) * block_size
        parent = hashes[-1] if hashes else _root_hash(sequence.salt, sequence.long_rope)
        contents = array("i", sequence.tokens[start : start + block_size]).tobytes()
        if sequence.request_inputs is not None:
            contents += sequence.request_inputs.digest(start, start + block_size)
        hashes.append(hashlib.sha256(parent + contents).digest())
    return count


def _root_hash(salt: bytes, long_rope: bool) -> bytes:
    # The prefix keeps a chosen salt from spelling out some other block's parent and tokens.
    return hashlib.sha512(b"root" + bytes([long_rope]) + salt).digest()
