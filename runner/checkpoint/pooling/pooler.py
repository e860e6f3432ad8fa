"""How a model's outputs for one text become an embedding, or a relevance score."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from runner.status import Task
from runner.text.inputs.settings import TextSettings


@dataclass(frozen=True, kw_only=True)
class Pooler:
    """The hidden states are pooled by `modes`, and go through `layers` and `activation`."""

    task: Task
    modes: tuple[str, ...] = ()  # With none, `layers` get the model's logits instead.
    includes_prompt: bool = True  # whether a prompt's own tokens are pooled
    layers: nn.Module = field(default_factory=nn.Identity)
    activation: nn.Module = field(default_factory=nn.Identity)  # normalising, or a score's sigmoid
    dimensions: int = 1  # of the result
    skipped_last_token: int | None = None  # A decoder's classifier takes this token for padding.
    text: TextSettings = field(default_factory=TextSettings)

    def finish(self, rows: Tensor, dimensions: int | None = None, *, activate: bool = True) -> Tensor:
        """[texts, dimensions]. A shortened embedding is normalised after it is cut, as OpenAI's are."""
        results: Tensor = self.layers(rows)[:, : dimensions or self.dimensions]
        if activate:
            results = self.activation(results)
        return results
