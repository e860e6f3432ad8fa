"""The worker's life: it loads a model, serves it behind the gate, and drains."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

from fastapi import Depends, Request

import runner
from app.http.errors import ApiError, RefusedError
from app.http.image_budget import ImageBudget
from app.http.record import RequestRecord
from app.serving.gate import Gate, NoRoomError, Permit
from app.serving.metrics import Metrics, WorkerLoad
from app.serving.wait_queue import WaitQueue, shutting_down
from app.settings import ANY_MODEL_NAME, Settings

logger = logging.getLogger(__name__)

Health = Literal["LOADING", "IDLE", "OK", "ERROR"]
_LAST_CHUNK_SECONDS = 0.5
_USES = {
    "generate": "is for generating text; call /v1/chat/completions",
    "embed": "is an embedding model; call /v1/embeddings",
    "rerank": "is a reranker; call /v1/rerank",
}


class Worker:
    """The state that routes share. Only the event loop touches it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.model_name = settings.model_name
        self.started_at = int(time.time())
        # A request waits first for its places, and then, holding them, for the speed promise.
        self._place_queue = WaitQueue(settings)
        self._speed_queue = WaitQueue(settings)
        self._queues = (self._place_queue, self._speed_queue)
        self.gate = Gate(settings.capacity, on_release=self._advance_queues)
        self.image_budget = ImageBudget(settings)
        self.metrics = Metrics(self.load)
        self.llm: runner.LLMPipeline | None = None
        self.slots: list[runner.Slot] = []
        self.load_failed = False
        self.draining = asyncio.Event()
        self.cut_off = False  # the time to drain has run out
        self.sessions = 0  # requests in progress that an orchestrator has relayed to this live runner
        self.streams: set[runner.Stream] = set()
        self.poolings: set[asyncio.Future[runner.PoolingOutput]] = set()

        # Each kind of blocking work has its own threads, so that none can queue ahead of another.
        self.prompt_threads = ThreadPoolExecutor(settings.capacity, "prepare")
        self.tokenize_thread = ThreadPoolExecutor(1, "tokenize")
        self.image_tokenize_thread = ThreadPoolExecutor(1, "tokenize-images")
        self.disk_thread = ThreadPoolExecutor(1, "slot-files")
        self.adapter_thread = ThreadPoolExecutor(1, "adapters")
        self._loading_over = asyncio.Event()

    @property
    def failure(self) -> str | None:
        """Why the worker will never serve again, in words safe for a client."""
        if self.load_failed:
            return "the model could not be loaded; the worker's log says why"
        return self.llm.failure if self.llm else None

    @property
    def phase(self) -> Literal["loading", "ready", "draining", "error"]:
        if self.failure:
            return "error"
        if self.draining.is_set():
            return "draining"
        return "loading" if self.llm is None else "ready"

    @property
    def ready(self) -> bool:
        return self.phase == "ready"

    @property
    def health(self) -> Health:
        if self.failure:
            return "ERROR"
        if self.llm is None:
            return "LOADING"
        return "OK" if self.gate.in_flight or self.draining.is_set() else "IDLE"

    @property
    def free(self) -> int:
        """The places that a request could take now."""
        if not self.ready or self.llm is None or not self.llm.has_room():
            return 0
        if any(queue.obstacle for queue in self._queues):
            return 0
        return self.gate.free

    @property
    def queued(self) -> int:
        return sum(map(len, self._queues))

    @property
    def room_for_images(self) -> ImageBudget | None:
        """None for a model that reads only text. One that is still loading may turn out to see."""
        return self.image_budget if self.llm is None or self.llm.info.vision else None

    def load(self) -> WorkerLoad:
        engine = self.llm.stats() if self.llm else runner.EngineStats()
        return WorkerLoad(
            ready=self.ready,
            capacity=self.gate.capacity,
            in_flight=self.gate.in_flight,
            queued=self.queued,
            queued_bytes=sum(queue.held_bytes for queue in self._queues),
            held_image_bytes=self.image_budget.held_bytes,
            engine=engine,
        )

    @property
    def adapters(self) -> tuple[str, ...]:
        """Their names. While the model loads, those that it will have."""
        return self.llm.adapters if self.llm else tuple(self.settings.lora_modules or ())

    def serves(self, name: str | None) -> bool:
        """Whether a client that asks for the model `name` may mean the base model."""
        return ANY_MODEL_NAME in self.settings.served_model_name or self.settings.names_base_model(name)

    def adapter_named(self, name: str | None) -> str | None:
        """The adapter that a client means by `name`, in any case."""
        wanted = (name or "").strip().casefold()
        return next((adapter for adapter in self.adapters if adapter.casefold() == wanted), None)

    @contextlib.asynccontextmanager
    async def admit(self, record: RequestRecord, count: int, slot_id: int | None) -> AsyncIterator[Permit]:
        """Hold places at the gate within the block. Waits for them if QUEUE_SECONDS allows, or refuses."""
        self.gate.check(count, slot_id)
        with contextlib.ExitStack() as held:

            def take_places() -> Permit:
                self._check_alive()
                if self.draining.is_set():
                    raise shutting_down()
                return held.enter_context(self.gate.take(count, slot_id))

            try:
                permit = await self._place_queue.admit(record, take_places)
            except NoRoomError as error:
                raise self._refusal_for(error) from None
            yield permit

    async def within_promise(self, record: RequestRecord, submit: Callable[[], None]) -> None:
        """Call `submit` until it stops raising `OverloadedError`, if QUEUE_SECONDS allows, or refuse."""

        def try_submit() -> None:
            try:
                submit()
            except runner.OverloadedError as error:
                raise NoRoomError("speed", str(error)) from None

        try:
            await self._speed_queue.admit(record, try_submit)
        except NoRoomError as error:
            raise self._refusal_for(error) from None

    def refusal(self, reason: str, detail: str, retry_after: float = 1.0) -> RefusedError:
        return RefusedError(self.settings.overload_status, reason, detail, retry_after)

    async def pipeline(self, task: str | None = None) -> runner.LLMPipeline:
        """The model, once it has loaded. An orchestrator sends a cold container its request at once."""
        await self._loading_over.wait()
        self._check_alive()
        if self.llm is None:
            raise self.refusal("draining", "the worker is shutting down")
        tasks = self.llm.info.tasks
        if task is not None and task not in tasks:
            message = f"this route cannot be served: {self.model_name} {_USES[tasks[0]]}"
            raise ApiError(400, message, field="model")
        return self.llm

    def start_loading(self, on_failure: Callable[[], None] | None) -> None:
        """Load on a thread that the process need not wait for. It imports torch too, which takes seconds."""
        loop = asyncio.get_running_loop()

        def finish(llm: runner.LLMPipeline | None) -> None:
            self.llm = llm
            self.load_failed = llm is None
            self._loading_over.set()
            if llm is not None:
                self.slots = [llm.slot() for _ in self.gate.places]
                logger.info("Ready: serving %s to %d at once", self.model_name, self.gate.capacity)
                _log_advice(self.settings, llm)
            elif on_failure:
                on_failure()

        def load() -> None:
            llm = _load_model(self.settings)
            gc.freeze()  # or each full collection would pause every stream to walk torch's objects
            gc.set_threshold(20_000)  # A crowd's step makes thousands of objects, and none of them lasts.
            with contextlib.suppress(RuntimeError):  # the loop has closed: the server stopped first
                loop.call_soon_threadsafe(finish, llm)

        threading.Thread(target=load, name="load-model", daemon=True).start()

    async def drain(self) -> None:
        """Admit nothing more, give streams DRAIN_SECONDS, then end the rest with a final chunk."""
        seconds = self.settings.drain_seconds
        self.draining.set()
        for queue in self._queues:
            queue.close()
        self._loading_over.set()
        if self.gate.in_flight:
            logger.info("Draining %d in flight for up to %g s", self.gate.in_flight, seconds)
        await self._until_idle(seconds)
        self.end_streams()
        await self._until_idle(_LAST_CHUNK_SECONDS)

    def end_streams(self) -> None:
        self.cut_off = True
        for stream in self.streams:
            stream.close()
        for pooling in self.poolings:
            pooling.cancel()

    def close(self) -> None:
        for threads in (
            self.prompt_threads,
            self.tokenize_thread,
            self.image_tokenize_thread,
            self.disk_thread,
            self.adapter_thread,
        ):
            threads.shutdown(wait=False, cancel_futures=True)
        if self.llm and not self.failure:  # a step that never returns would hold up the exit
            self.llm.close()

    def _advance_queues(self) -> None:
        for queue in self._queues:
            queue.advance()

    def _refusal_for(self, error: NoRoomError) -> RefusedError:
        status = 503 if error.reason == "slot" else self.settings.overload_status
        retry_after = self.llm.retry_after() if self.llm and error.reason != "draining" else 1.0
        return RefusedError(status, error.reason, str(error), retry_after)

    async def _until_idle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.gate.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    def _check_alive(self) -> None:
        if self.failure:
            # Not 503: an orchestrator would read that as an empty success, and charge for it.
            raise ApiError(500, self.failure)


def _load_model(settings: Settings) -> runner.LLMPipeline | None:
    logger.info("Loading %s", settings.model_id)
    try:
        llm = runner.LLMPipeline(settings.model_id, **settings.load_options())
        # The first grammar holds the GIL for a second to build its tables, so compile one before any stream.
        with contextlib.suppress(runner.RunnerError):
            llm.prepare([0], runner.SamplingParams(regex="a"))
        return llm
    except runner.ModelLoadError as error:
        logger.error("%s", error, exc_info=settings.verbose_logging)
    except Exception:
        logger.exception("Could not load %s", settings.model_id)
    return None


def _log_advice(settings: Settings, llm: runner.LLMPipeline) -> None:
    given = settings.model_fields_set
    if "max_num_seqs" in given and "capacity" not in given and settings.max_num_seqs > settings.capacity:
        message = "MAX_NUM_SEQS is %d, but the gate admits only %d at once; set CAPACITY to admit more"
        logger.info(message, settings.max_num_seqs, settings.capacity)
    if settings.min_tokens_per_second and "generate" not in llm.info.tasks:
        logger.info("MIN_TOKENS_PER_SECOND has no effect: the model writes no tokens")
    if settings.enable_lora and not (settings.lora_modules or settings.admin_token):
        logger.info("ENABLE_LORA has no effect: loading an adapter needs ADMIN_TOKEN")
    if llm.info.sampling_defaults and settings.generation_config == "off":
        advice = ", ".join(f"{name} {value}" for name, value in llm.info.sampling_defaults.items())
        logger.info("The model advises %s; GENERATION_CONFIG=auto makes that the default", advice)


async def _worker_of(request: Request) -> Worker:
    worker: Worker = request.app.state.worker
    return worker


CurrentWorker = Annotated[Worker, Depends(_worker_of)]
