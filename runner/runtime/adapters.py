"""The adapters that a model serves, by name, and their loading and unloading while it does."""

import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from runner.batching.client import EngineClient
from runner.checkpoint.hub.download import resolve_model
from runner.checkpoint.lora_modules import LoraWeights, not_shareable, read_lora, refusing_by_name
from runner.engine.inputs import LoadedAdapter
from runner.errors import InvalidRequestError, ModelLoadError
from runner.model.interface import ServedModel
from runner.model.layers.lora_slots import LoraLayers
from runner.options import LoadOptions, require_adapter_name

logger = logging.getLogger(__name__)


class Adapters:
    """Safe from any thread.

    Unloading only takes a name away. The weights stay at their index until another adapter needs it, and
    that waits until no request and no context uses them.
    """

    def __init__(self, model: ServedModel, engine: EngineClient, options: LoadOptions) -> None:
        self._model, self._engine, self._options = model, engine, options
        self._named: dict[str, LoadedAdapter] = {}  # replaced, never changed, so that readers take no lock
        self._resident: dict[bytes, LoadedAdapter] = {}  # by digest; those that lost a name last come last
        self._lock = threading.Lock()  # for both, and never held for long
        self._one_load = threading.Lock()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._named)

    @property
    def loaded(self) -> tuple[LoadedAdapter, ...]:
        return tuple(self._named.values())

    def named(self, name: str | None) -> LoadedAdapter | None:
        """None stands for the base model."""
        if name is None:
            return None
        adapter = self._named.get(name) if isinstance(name, str) else None
        if adapter is None:
            raise _not_found(f"no adapter named {name!r:.100} is loaded")
        return adapter

    @contextmanager
    def kept(self, adapters: Iterable[LoadedAdapter | None]) -> Iterator[None]:
        """They stay inside the block, in which the caller gives the engine whatever uses them."""
        wanted = list(filter(None, adapters))
        with self._lock if wanted else nullcontext():
            for adapter in wanted:
                if self._resident.get(adapter.digest) != adapter:
                    raise _not_found("its adapter has been unloaded")
            yield

    def load(self, name: str, source: str | Path, *, replace: bool = False) -> None:
        """Raises ModelLoadError, and then serves what it did before."""
        require_adapter_name(name)
        with self._one_load, refusing_by_name(name):
            layers = self._layers()
            self._require_room_for(name, layers.room.max_loaded, replace=replace)
            weights = self._read(source, layers)
            adapter = self._make_resident(weights, layers)
            with self._lock:
                self._note_name_lost(name)
                self._named = self._named | {name: adapter}
        logger.info("Loaded the adapter %r from %r", name, str(source))

    def unload(self, name: str) -> None:
        with self._lock:
            self.named(str(name))
            self._note_name_lost(name)
            self._named = {other: adapter for other, adapter in self._named.items() if other != name}
        logger.info("Unloaded the adapter %r", name)

    def _layers(self) -> LoraLayers:
        if "generate" not in self._model.info.tasks:
            raise not_shareable("only a model that generates text takes an adapter for each request")
        if not self._model.info.paged:
            raise not_shareable("this model runs on the fallback path, which takes none for each request")
        if not (self._options.lora_modules or self._options.enable_lora):
            raise ModelLoadError("the model has no room for adapters; start it with ENABLE_LORA")
        if self._model.lora is None:
            raise not_shareable("the kernel for adapters has failed its check")
        return self._model.lora

    def _require_room_for(self, name: str, max_loaded: int, *, replace: bool) -> None:
        if name in self._named and not replace:
            raise ModelLoadError("one of that name is loaded; unload it first, or load this one in its place")
        if name not in self._named and len(self._named) >= max_loaded:
            raise ModelLoadError(f"MAX_LORAS ({max_loaded}) are loaded; unload one, or raise that")

    def _read(self, source: str | Path, layers: LoraLayers) -> LoraWeights:
        dtype = getattr(torch, self._model.info.dtype)
        weights = read_lora(
            source, layers.skeleton, layers.room.max_rank, dtype, self._options, resolve_model
        )
        layers.require_fit(weights)
        if weights.changes_tower and self._model.info.vision:
            raise ModelLoadError("it changes the vision tower; set VISION=off, or serve it as MODEL_ID")
        has_other_template = weights.chat_template not in (None, self._model.tokenizer.chat_template)
        if has_other_template and self._options.chat_template is None:
            logger.warning(
                "The adapter in %r is served with the base model's chat template, not its own", str(source)
            )
        return weights

    def _make_resident(self, weights: LoraWeights, layers: LoraLayers) -> LoadedAdapter:
        """Adapters with the same content share an index."""
        with self._lock:
            resident = dict(self._resident)
        if weights.digest in resident:
            return resident[weights.digest]
        unused = set(range(layers.room.count)) - {adapter.index for adapter in resident.values()}
        adapter = LoadedAdapter(min(unused) if unused else self._evict().index, weights.digest)
        layers.write(adapter.index, weights)
        with self._lock:
            self._resident[adapter.digest] = adapter
        return adapter

    def _evict(self) -> LoadedAdapter:
        """The one that has been without a name the longest, of those that nothing uses."""
        with self._lock:
            needed = {*self._named.values(), *self._engine.adapters_in_use()}
            adapter = next((it for it in self._resident.values() if it not in needed), None)
            if adapter is None:
                raise ModelLoadError(
                    "requests, contexts or restored slots still use the adapters that were unloaded; "
                    "try again once they have ended, or raise MAX_LORAS"
                )
            del self._resident[adapter.digest]
        # A request that was cancelled a moment ago may be in the step that is running, and fill cache blocks.
        self._engine.loop.call(lambda: None)
        return adapter

    def _note_name_lost(self, name: str) -> None:
        """It will be evicted last, since requests for it may be on their way to the engine."""
        if name in self._named:
            digest = self._named[name].digest
            self._resident[digest] = self._resident.pop(digest)


def _not_found(message: str) -> InvalidRequestError:
    return InvalidRequestError(message, "adapter", code="model_not_found")
