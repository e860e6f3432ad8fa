"""What the requests of a run ask for."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from app.client.events import token_count
from app.client.records import Body

# Common words, so that most tokenizers make one token of each.
_WORDS = (  # noqa: SIM905
    "river market engine winter garden letter bridge doctor music paper island school window "
    "forest energy village machine history ocean family road light stone train city farm "
    "builds carries finds opens follows changes needs keeps small quiet early green heavy"
).split()


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(_WORDS, k=count))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Synthetic prompts of given lengths, or the `prompts` of a file in turn."""

    prompt_tokens: tuple[int, int] = (128, 128)
    max_tokens: tuple[int, int] = (128, 128)
    shared_prefix_tokens: int = 0  # a system message that all requests have in common
    prompts: Sequence[Body] = ()
    parameters: Mapping[str, object] = field(default_factory=dict)  # these win over every other field

    def bodies(self, seed: int, name: str = "") -> Iterator[Body]:
        """Requests without end. Lengths depend on `name` alone, so every seed asks for the same work."""
        lengths, text = random.Random(name), random.Random(f"{name}{seed}")
        prefix = words(text, self.shared_prefix_tokens)
        system = [{"role": "system", "content": prefix}] if prefix else []
        from_file = itertools.cycle(self.prompts)
        while True:
            if self.prompts:
                prompt = next(from_file)
            else:
                content = words(text, lengths.randint(*self.prompt_tokens))
                prompt = {"messages": [{"role": "user", "content": content}]}
            body = {"max_tokens": lengths.randint(*self.max_tokens), **prompt}
            yield {**body, "messages": [*system, *prompt["messages"]], **self.parameters}

    def least_max_tokens(self) -> int:
        """The lowest limit that any request can carry."""
        for name in ("max_completion_tokens", "max_tokens"):
            limit = token_count(self.parameters.get(name))
            if limit is not None:
                return limit
        lowest, _ = self.max_tokens
        return min((int(prompt.get("max_tokens", lowest)) for prompt in self.prompts), default=lowest)
