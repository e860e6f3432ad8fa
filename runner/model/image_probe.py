"""Check at load that a prompt with an image gives the logits of transformers' whole model."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.checkpoint.tower import around_language_model
from runner.engine.inputs import RequestInputs
from runner.engine.plan import Plan, Span
from runner.kernels.timing import mismatch
from runner.model.backends import PagedBackend
from runner.model.passes import input_device
from runner.model.probe import centred, spread
from runner.model.tuning import TunedModel
from runner.model.vision.families.family import PROBE_GRID
from runner.model.vision.plan import TowerPlan
from runner.text.prompt.placeholders import ImageLayout, image_embeddings

_IMAGE_TOKENS = prod(PROBE_GRID)
_START, _LENGTH = 5, 24  # of the image, and of the whole prompt


class ImageProbe:
    """Taken from the untouched language model. Words' embeddings stand in for the image's features.

    So it needs no tower, which only rank 0 has, and it rounds no worse than the probe of text does.
    """

    @torch.inference_mode()
    def __init__(self, network: Any, plan: TowerPlan) -> None:
        family, config = plan.family, plan.parts.config
        generator, ordinary = np.random.default_rng(0), _ordinary_tokens(plan)
        positions = np.arange(_START, _START + _IMAGE_TOKENS)
        tokens = generator.choice(ordinary, _LENGTH)
        tokens[positions] = family.image_token_id
        self._tokens: list[int] = tokens.tolist()

        depth = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
        words = torch.from_numpy(generator.choice(ordinary, (depth, _IMAGE_TOKENS)))
        embed = network.get_input_embeddings()
        features = [embed(row[None])[0] for row in words.to(input_device(network))]

        has_grid = family.layout((64, 64)).grid is not None
        layout = ImageLayout("", _IMAGE_TOKENS, PROBE_GRID if has_grid else None)
        run = image_embeddings(positions, layout, family)
        self._inputs = RequestInputs((replace(run, rows=torch.stack(features, dim=1).cpu()),))
        self._logits = _whole_models_logits(network, plan, self._tokens, features)

    def fault(self, tuned: TunedModel) -> str | None:
        """Why the paged path cannot be trusted with an image; None if it can."""
        backend = tuned.backend
        assert isinstance(backend, PagedBackend)
        layout = backend.probe_layout(tuned.probe)
        layout = replace(layout, blocks=layout.blocks_for(_LENGTH) * len(layout.windows))
        executor = backend.executor(tuned.model, layout, tuned.threads)

        def logits() -> Tensor:
            """The prompt, and then its last token as a stream's."""
            rows = []
            for turn, (start, stop) in enumerate([(0, _LENGTH - 1), (_LENGTH - 1, _LENGTH)]):
                span = Span.of(0, self._tokens, start, stop, range(layout.blocks_for(_LENGTH)), stop - start)
                span = span._replace(request_inputs=self._inputs.between(start, stop))
                rows.append(executor.forward(Plan([spread(span, layout, turn)])).logits)
            return centred(torch.cat(rows))

        return mismatch(logits, centred(self._logits), tuned.probe.tolerance_on(executor))


def _ordinary_tokens(plan: TowerPlan) -> list[int]:
    """Clear of the placeholders of images, video and audio."""
    config = plan.parts.config
    placeholders = [value for name, value in config.to_dict().items() if name.endswith("_token_id")]
    placeholders.append(plan.family.image_token_id)
    vocabulary = min(config.get_text_config().vocab_size, 5000)
    return [token for token in range(vocabulary // 10, vocabulary) if token not in placeholders]


def _whole_models_logits(network: Any, plan: TowerPlan, tokens: list[int], features: list[Tensor]) -> Tensor:
    """transformers places the features, and makes the masks and the rotary positions."""
    ids = torch.tensor([tokens], device=input_device(network))
    is_image = (ids == plan.family.image_token_id).long()
    arguments, tower_output = plan.family.probe_inputs(is_image, features)
    whole = around_language_model(plan.checkpoint, network)
    whole.model.get_image_features = lambda *_, **__: tower_output
    no_pixels = torch.zeros(1, device=ids.device)
    logits: Tensor = whole(input_ids=ids, pixel_values=no_pixels, use_cache=False, **arguments).logits
    return logits[0]
