"""Runs transformers' own vision tower on an image, in slices between which the engine's steps can run."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from runner.errors import GenerationError
from runner.images.reader import InputImage
from runner.kernels.transfer import Mark, download, upload
from runner.model.passes import computing
from runner.model.vision.families.family import Family

# The multiplications in a slice's linear layers: some tens of milliseconds' worth.
_SLICE_PRODUCTS = {"cpu": 2e9, "cuda": 5e11}
_CHECKED_SIZE = (96, 32)

AfterSlice = Callable[[float], None]  # given the slice's seconds; it may rest, or raise to give the image up


class Tower:
    """`model` is the whole model without its language model. One thread at a time may use it."""

    def __init__(self, model: Any, family: Family, device: torch.device, threads: int) -> None:
        self.family = family
        self._model = model
        self._device = device
        self._threads = threads

    def encode(self, image: InputImage, after_slice: AfterSlice) -> Tensor:
        """The image's features on the CPU: [image tokens, 1 + deepstack layers, hidden]."""
        calls = image.apply(self.family.tower_inputs)
        slices = _Slices(self._device, after_slice)
        with ExitStack() as hooks:
            for module in self._model.modules():
                if hasattr(module, "in_features"):
                    hooks.enter_context(module.register_forward_pre_hook(slices.before_product))
            rows = torch.cat([self._run(arguments) for arguments in calls])
        self._require_count(len(rows), image.size)
        return rows

    def check(self) -> None:
        """Raise unless a small image gives features for all of its tokens. Of tiles, one is enough."""
        image = Image.radial_gradient("L").resize(_CHECKED_SIZE).convert("RGB")
        calls = self.family.tower_inputs(image)
        self._require_count(len(calls) * len(self._run(calls[0])), image.size)

    def close(self) -> None:
        self._model = None

    def _run(self, arguments: dict[str, Tensor]) -> Tensor:
        with computing(self._threads):
            arguments = {name: upload(tensor, self._device) for name, tensor in arguments.items()}
            output = self._model.get_image_features(**arguments, return_dict=True)
            depths = [output.pooler_output, *output.get("deepstack_features", ())]  # each by image
            rows = download(torch.stack([images[0] for images in depths], dim=1))
            Mark(self._device).wait()
            if not rows.isfinite().all():
                raise GenerationError("the vision tower's output is not finite; another DTYPE may help")
            return rows

    def _require_count(self, rows: int, size: tuple[int, int]) -> None:
        tokens = self.family.layout(size).tokens
        if rows != tokens:
            raise GenerationError(f"the vision tower gave {rows} rows for an image of {tokens} tokens")


class _Slices:
    """Ends a slice whenever the linear layers have done enough work.

    A card runs its launches in order, so a whole tower in its queue would hold up every step behind it.
    Waiting here keeps one slice there at most. A stream of its own would not help: large kernels fill a card.
    """

    def __init__(self, device: torch.device, after_slice: AfterSlice) -> None:
        self._device = device
        self._after_slice = after_slice
        self._limit = _SLICE_PRODUCTS[device.type]
        self._products = 0
        self._began = time.monotonic()

    def before_product(self, linear: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if self._products >= self._limit:
            Mark(self._device).wait()
            self._after_slice(time.monotonic() - self._began)
            self._products = 0
            self._began = time.monotonic()
        self._products += arguments[0].numel() * linear.out_features  # type: ignore[operator,assignment]
