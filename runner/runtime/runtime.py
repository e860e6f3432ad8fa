"""One loaded model with its engine: what pipelines on the same model have in common."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from runner.batching.client import EngineClient
from runner.delivery.delivery import Delivery
from runner.delivery.engine_request import engine_request
from runner.delivery.masks import MaskLimits
from runner.delivery.pooling import PoolingDelivery
from runner.engine.inputs import adapter_of
from runner.errors import GenerationError, ModelLoadError
from runner.model.fingerprint import fingerprint
from runner.model.interface import ServedModel
from runner.model.tasks import require_task
from runner.options import LoadOptions
from runner.params import SamplingParams
from runner.request import PoolingRequest, Recipe, Request
from runner.runtime.adapters import Adapters
from runner.runtime.pooling import PoolingPreparer
from runner.runtime.preparer import Preparer
from runner.sampling.state import Draw
from runner.status import Task

# (prompt tokens, choices) of the requests that seed the step cost. A speed promise needs more of them.
_WARM_UP = ((2, 1), (32, 4), (4, 1))
_WARM_UP_FOR_PROMISE = ((16, 16), (768, 1), (128, 8))


class Runtime:
    """Every method is safe from any thread."""

    def __init__(self, model: ServedModel, options: LoadOptions, chat_template: str | None = None) -> None:
        self.preparer = Preparer(model, options, chat_template)
        self._pooling_preparer = PoolingPreparer(model, model.pooler, chat_template) if model.pooler else None
        self.model = model
        generates = "generate" in model.info.tasks
        if generates:
            calls, reasoning = self.preparer.encoder.template.describe()
            info = replace(
                model.info,
                tool_call_format=calls,
                reasoning_format=reasoning,
                vision=self.preparer.encoder.takes_images,
            )
            self.model = replace(model, info=info)
        self.engine = EngineClient(model, options)
        self.adapters = Adapters(self.model, self.engine, options)
        self._pooling_backlog: set[object] = set()
        self._mask_limits = MaskLimits(options.max_grammar_seconds)
        if model.lost:
            loop = self.engine.loop
            model.lost.add_done_callback(lambda lost: loop.fail(f"the engine has stopped: {lost.result()}"))
        try:
            if options.vision == "on" and not self.model.info.vision:
                raise ModelLoadError("VISION is on, but the chat template has no place for an image")
            for name, source in (options.lora_modules or {}).items():
                self.adapters.load(name, source)
            if generates:
                self._warm_up(has_promise=options.min_tokens_per_second is not None)
        except BaseException:
            self.close()
            raise
        self._hf_overrides = options.hf_overrides

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.model, self._hf_overrides)

    def pooling_preparer(self, task: Task) -> PoolingPreparer:
        require_task(self.model.info, task)
        assert self._pooling_preparer is not None
        return self._pooling_preparer

    def delivery(
        self,
        request: Request,
        recipe: Recipe,
        *,
        context: int | None = None,
        earlier: Sequence[Draw] = (),
        max_unread: int | None = None,
    ) -> Delivery:
        """The request's own half, ready for `submit`."""
        spec = engine_request(
            self.model.info, request, recipe, context=context, earlier=earlier, max_unread=max_unread
        )
        return Delivery(
            request,
            recipe,
            spec,
            engine=self.engine,
            tokenizer=self.model.tokenizer,
            mask_limits=self._mask_limits,
            max_unread=max_unread,
        )

    def pooling_delivery(self, request: PoolingRequest) -> PoolingDelivery:
        """The request's own half, ready to start."""
        self.engine.loop.check()
        return PoolingDelivery(request, self.model, self.engine, self._pooling_backlog)

    def submit(self, *deliveries: Delivery) -> None:
        """Admit all of them, or none."""
        with self.adapters.kept(adapter_of(delivery.spec.request_inputs) for delivery in deliveries):
            self.engine.submit((delivery.spec, delivery.channel) for delivery in deliveries)

    def close(self) -> None:
        has_stopped = self.engine.close()
        if not has_stopped:
            return  # A step that is stuck may still be using the weights.
        if self.model.draft is not None:
            self.model.draft.executor.close()
        if self.model.tower is not None:
            self.model.tower.close()
        if self.model.lora is not None:
            self.model.lora.close()
        self.model.executor.close()

    def _warm_up(self, *, has_promise: bool) -> None:
        shapes = _WARM_UP + _WARM_UP_FOR_PROMISE if has_promise else _WARM_UP
        for wanted_length, choices in shapes:
            length = min(wanted_length, self.model.info.max_model_len - 1)
            prompt = random.Random(length).choices(range(self.model.token_limit), k=length)
            params = SamplingParams(max_tokens=3, n=choices, seed=0, ignore_eos=True)
            request = self.preparer.prepare(prompt, params, cache_prompt=False)
            delivery = self.delivery(request, request._recipe)
            self.submit(delivery)
            delivery.start()
            try:
                list(delivery.streamer)
            except GenerationError as error:
                raise ModelLoadError(f"The model failed its warm-up: {error}.") from error
        self.engine.reset_stats()
