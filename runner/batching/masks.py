"""Takes in the grammar masks that requests' threads compute while the forward pass runs."""

import time
from collections.abc import Iterable
from queue import Empty

from runner.batching.running import RunningChoice


def receive_masks(choices: Iterable[RunningChoice], seconds: float) -> None:
    """Wait at most `seconds` in all, and only for requests whose last masks were quick."""
    deadline = time.monotonic() + seconds
    for choice in choices:
        request = choice.request
        while choice.state.lacks_mask:
            timeout = 0.0 if request.has_slow_masks else max(0.0, deadline - time.monotonic())
            try:
                mask = request.channel.masks.get(timeout=timeout)
            except Empty:
                break
            request.has_slow_masks = mask.is_slow
            request.choices[mask.choice].state.set_grammar_mask(mask.allowed)
