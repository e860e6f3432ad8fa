"""A context's tokens and its latest reply: all its state but the cache, which can be computed again."""

from dataclasses import dataclass, field

from runner.engine.inputs import Embeddings, LoadedAdapter, RequestInputs, adapter_of
from runner.request import Recipe
from runner.sampling.state import Draw


@dataclass
class Snapshot:
    """The tokens from `recipe.start` on were drawn under that recipe. `mus` has mirostat's μ after each."""

    tokens: list[int] = field(default_factory=list)
    cache_salt: str | None = None
    recipe: Recipe | None = None
    mus: list[float | None] = field(default_factory=list)
    inputs: RequestInputs | None = None

    @property
    def images(self) -> tuple[Embeddings, ...]:
        return () if self.inputs is None else self.inputs.embeddings

    @property
    def adapter(self) -> LoadedAdapter | None:
        return adapter_of(self.inputs)

    @property
    def draws(self) -> list[Draw]:
        drawn = self.tokens[len(self.tokens) - len(self.mus) :]
        return [Draw(token, mu) for token, mu in zip(drawn, self.mus, strict=True)]

    def add(self, draw: Draw) -> None:
        self.tokens.append(draw.token)
        self.mus.append(draw.mu)

    def first(self, length: int) -> "Snapshot":
        """A copy that ends after `length` tokens."""
        inputs = self.inputs and self.inputs.between(0, length)
        if self.recipe is None or length < self.recipe.start:
            return Snapshot(self.tokens[:length], self.cache_salt, inputs=inputs)
        mus = self.mus[: length - self.recipe.start]
        return Snapshot(self.tokens[:length], self.cache_salt, self.recipe, mus, inputs)

    def common_length(self, other: "Snapshot") -> int:
        """How many tokens both begin with. Placeholders count only if they stand for the same image."""
        length = min(len(self.tokens), len(other.tokens))
        ours, theirs = ({(run.start, run.digest) for run in each.images} for each in (self, other))
        for start, _ in ours ^ theirs:
            length = min(length, start)
        for position in range(length):
            if self.tokens[position] != other.tokens[position]:
                return position
        return length
