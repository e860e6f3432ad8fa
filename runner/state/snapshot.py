"""A context's tokens and its latest reply: all its state but the cache, which can be computed again."""

from dataclasses import dataclass, field

from runner.request import Recipe
from runner.sampling.state import Draw


@dataclass
class Snapshot:
    """The tokens from `recipe.start` on were drawn under that recipe. `mus` has mirostat's μ after each."""

    tokens: list[int] = field(default_factory=list)
    cache_salt: str | None = None
    recipe: Recipe | None = None
    mus: list[float | None] = field(default_factory=list)

    @property
    def draws(self) -> list[Draw]:
        drawn = self.tokens[len(self.tokens) - len(self.mus) :]
        return [Draw(token, mu) for token, mu in zip(drawn, self.mus, strict=True)]

    def add(self, draw: Draw) -> None:
        self.tokens.append(draw.token)
        self.mus.append(draw.mu)

    def first(self, length: int) -> "Snapshot":
        """A copy that ends after `length` tokens."""
        if self.recipe is None or length < self.recipe.start:
            return Snapshot(self.tokens[:length], self.cache_salt)
        mus = self.mus[: length - self.recipe.start]
        return Snapshot(self.tokens[:length], self.cache_salt, self.recipe, mus)
