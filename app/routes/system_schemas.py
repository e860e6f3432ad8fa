"""What the worker says about itself."""

from pydantic import BaseModel, ConfigDict, Field

from app.serving.worker import Health


class HealthCheck(BaseModel):
    status: Health


class Readiness(BaseModel):
    ready: bool


class Capacity(BaseModel):
    capacity: int = Field(description="The most sequences admitted at once.")
    in_flight: int
    free: int = Field(
        description="0 also while the worker is not ready, others wait, or the speed promise leaves no room."
    )
    queued: int = Field(description="Requests that wait for admission.")
    queue_seconds: float = Field(description="How long each may wait.")
    min_tokens_per_second: float | None


class Identity(BaseModel):
    pipeline: str = "llm"
    model_id: str


class Version(Identity):
    version: str


class GpuMemory(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    memory_total: int
    memory_free: int


class GpuInfo(GpuMemory):
    major: int
    minor: int


class GpuStats(GpuMemory):
    utilization_compute: int
    utilization_memory: int


class HardwareInformation(Identity):
    gpu_info: dict[str, GpuInfo]


class HardwareStats(Identity):
    gpu_stats: dict[str, GpuStats]


class LoadedModel(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    tasks: list[str] = Field(description="Of generate, embed and rerank; its main one comes first.")
    vision: bool = Field(description="Whether it takes images.")
    embedding_dimensions: int | None
    dtype: str
    quantization: str
    device_map: dict[str, str]
    kernels: list[str]
    max_model_len: int
    cache_tokens: int
    kv_cache_dtype: str
    tool_call_format: str = Field(description="One call as the model writes it, with «slots».")
    reasoning_format: str | None


class Status(BaseModel):
    model: str
    version: str
    status: Health
    ready: bool
    failure: str | None = Field(description="Why the status is ERROR.")
    auth_required: bool
    capacity: int
    in_flight: int
    batch_size: int
    cache_usage: float
    prompt_tokens: int = Field(description="Since the start.")
    completion_tokens: int = Field(description="Since the start.")
    engine: LoadedModel | None = Field(description="Null while the model loads.")
