"""The public routes that orchestrators, load balancers and monitors poll. None waits for the model."""

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from app.hardware import visible_gpus
from app.http.errors import ApiError, documented
from app.routes import system_schemas as schemas
from app.serving.worker import CurrentWorker

router = APIRouter(tags=["System"])


@router.get("/health", operation_id="health")
async def health(worker: CurrentWorker) -> schemas.HealthCheck:
    """Always 200: LOADING, IDLE, OK (a request is in flight) or ERROR."""
    return schemas.HealthCheck(status=worker.health)


@router.get("/ready", operation_id="ready", responses=documented(503))
async def ready(worker: CurrentWorker) -> schemas.Readiness:
    """503 while loading, draining or broken; 200 otherwise, even when full."""
    if not worker.ready:
        reason = "the worker is shutting down" if worker.draining.is_set() else "the model is loading"
        raise ApiError(503, worker.failure or reason, headers={"Retry-After": "5"})
    return schemas.Readiness(ready=True)


@router.get("/capacity", operation_id="capacity")
async def capacity(worker: CurrentWorker) -> schemas.Capacity:
    """The gate's limit, what is in flight, what is free and what waits."""
    return schemas.Capacity(
        capacity=worker.gate.capacity,
        in_flight=worker.gate.in_flight,
        free=worker.free,
        queued=worker.queued,
        queue_seconds=worker.settings.queue_seconds,
        min_tokens_per_second=worker.settings.min_tokens_per_second,
    )


@router.get("/status", operation_id="status")
async def status(worker: CurrentWorker) -> schemas.Status:
    """The model, where it lies and how busy it is."""
    load = worker.load()
    return schemas.Status(
        model=worker.model_name,
        version=worker.settings.version,
        status=worker.health,
        ready=load.ready,
        failure=worker.failure,
        auth_required=worker.settings.auth_token is not None,
        capacity=load.capacity,
        in_flight=load.in_flight,
        batch_size=load.engine.batch_size,
        cache_usage=load.cache_usage,
        prompt_tokens=load.engine.prompt_tokens,
        completion_tokens=load.engine.completion_tokens,
        engine=schemas.LoadedModel.model_validate(worker.llm.info) if worker.llm else None,
    )


@router.get("/version", operation_id="version")
async def version(worker: CurrentWorker) -> schemas.Version:
    """The VERSION setting, which defaults to the package's."""
    return schemas.Version(model_id=worker.model_name, version=worker.settings.version)


@router.get("/hardware/info", operation_id="hardware_info")
def hardware_info(worker: CurrentWorker) -> schemas.HardwareInformation:
    """Each GPU's identity, memory and compute capability."""
    gpus = {str(index): schemas.GpuInfo.model_validate(gpu) for index, gpu in enumerate(visible_gpus())}
    return schemas.HardwareInformation(model_id=worker.model_name, gpu_info=gpus)


@router.get("/hardware/stats", operation_id="hardware_stats")
def hardware_stats(worker: CurrentWorker) -> schemas.HardwareStats:
    """Each GPU's memory and utilisation."""
    gpus = {str(index): schemas.GpuStats.model_validate(gpu) for index, gpu in enumerate(visible_gpus())}
    return schemas.HardwareStats(model_id=worker.model_name, gpu_stats=gpus)


@router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def metrics(worker: CurrentWorker) -> Response:
    """Prometheus text."""
    return Response(worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)
