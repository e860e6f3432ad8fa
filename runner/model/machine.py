"""Check that this machine can serve, by running a little work on each device."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from runner.checkpoint.hub.download import find_local, preview_model
from runner.checkpoint.pretrained import quiet_libraries
from runner.errors import ModelLoadError, RunnerError, summary
from runner.model.backends import native_attention
from runner.model.draft import DraftPlan
from runner.model.local import plan_whole
from runner.model.memory.budgets import describe_budgets
from runner.model.memory.footprint import Footprint
from runner.model.memory.placement import describe_map
from runner.model.parallel.launch import Seat
from runner.model.parallel.placement import plan_first_rank
from runner.model.resources import cpu_limit, free_memory, size_text
from runner.model.tasks import describe_purpose
from runner.options import LoadOptions


@dataclass(frozen=True)
class Finding:
    """One check's result. `ok` is False for what would stop the worker, or leave a GPU unused."""

    name: str
    detail: str
    ok: bool


def check_machine(model: str | Path | None = None, **options: Any) -> list[Finding]:
    """Check torch, CUDA, each device and bitsandbytes, and whether `model` fits, without its weights.

    `options` are those of `LLMPipeline`.
    """
    settings = LoadOptions(**options)
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    versions = f"{torch.__version__}, with transformers {transformers.__version__}"
    with quiet_libraries():
        findings = [Finding("torch", versions, ok=True), _attempt("CUDA", _cuda)]
        for device in (*gpus, torch.device("cpu")):
            findings.append(_attempt(str(device), partial(_device, device, settings)))
        quantizing = partial(_bitsandbytes, gpus[0] if gpus else torch.device("cpu"))
        is_used = bool(gpus) and settings.quantization in ("int8", "nf4")
        findings.append(_attempt("bitsandbytes", quantizing, needed=is_used))
        if gpus:
            findings.append(_attempt("humming-kernels", _humming, needed=False))
        if model is not None:
            findings.append(_attempt(str(model), partial(_fit, model, settings)))
    return findings


def _attempt(name: str, check: Callable[[], str], *, needed: bool = True) -> Finding:
    try:
        return Finding(name, check(), ok=True)
    except Exception as error:
        detail = str(error) if isinstance(error, RunnerError) else summary(error)
        return Finding(name, detail if needed else f"unusable, but not needed: {detail}", ok=not needed)


def _cuda() -> str:
    if torch.cuda.is_available():
        return f"{torch.version.cuda}, {torch.cuda.device_count()} visible"
    reason = "torch was built without it" if torch.version.cuda is None else "torch sees no device"
    if any(Path("/dev").glob("nvidia[0-9]*")):
        raise RunnerError(
            f"there is an NVIDIA GPU, but {reason}; check torch's build, the driver and CUDA_VISIBLE_DEVICES"
        )
    return f"{reason}; models will run on the CPU"


def _device(device: torch.device, options: LoadOptions) -> str:
    ones = torch.ones((64, 64), device=device)
    if not (ones @ ones == 64).all():
        raise RunnerError("a matrix product came out wrong; check the driver and the hardware")
    kernel = native_attention(device.type, options)
    kernels = f"{kernel.name if kernel else 'reference'} kernels"
    if device.type == "cpu":
        features = torch.backends.cpu.get_cpu_capability()
        return f"{cpu_limit()} processors ({features}), {size_text(free_memory())} free, {kernels}"
    free, total = torch.cuda.mem_get_info(device)
    major, minor = torch.cuda.get_device_capability(device)
    memory = f"{size_text(free)} of {size_text(total)} free"
    return f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}), {memory}, {kernels}"


def _bitsandbytes(device: torch.device) -> str:
    import bitsandbytes
    from bitsandbytes import functional

    weights = torch.linspace(-1, 1, 64 * 64, device=device, dtype=torch.float16).view(64, 64)
    codes, scales, _ = functional.int8_vectorwise_quant(weights)
    int8 = functional.int8_vectorwise_dequant(codes, scales)
    nf4 = functional.dequantize_4bit(*functional.quantize_4bit(weights, quant_type="nf4"))
    if not all((restored - weights).abs().max() < 0.2 for restored in (int8, nf4)):
        raise RunnerError("quantised weights came back wrong; reinstall bitsandbytes")
    return f"{bitsandbytes.__version__}; int8 and nf4 work on {device}"


def _fit(model: str | Path, options: LoadOptions) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        weights, draft = _planned(model, options, partial(preview_model, scratch=Path(scratch)))
    beside = f", and a draft model that takes {describe_budgets(draft.memory)}" if draft else ""
    fetched = "" if find_local(model, options) else "; not downloaded yet"
    return f"fits{weights}{beside}{fetched}"


def _planned(
    model: str | Path, options: LoadOptions, find: Callable[[str | Path, LoadOptions], Path]
) -> tuple[str, DraftPlan | None]:
    """As `load_model` decides: on ranks if it can be, and otherwise whole."""
    unsplit = ""
    size = options.tensor_parallel_size
    if size > 1:
        try:
            *_, load_plan, draft = plan_first_rank(model, options, Seat.on_one_machine(0, size), find)
            shard = size_text(load_plan.footprint.weight_bytes)
            cache = _cache_note(load_plan.footprint, options)
            return f": {shard} of weights on each of {size} ranks{cache}", draft
        except ModelLoadError as error:
            unsplit = f" without TENSOR_PARALLEL_SIZE={size} ({error})"
    checkpoint, load_plan, draft = plan_whole(model, options, find)
    shares = describe_map(load_plan.device_map, load_plan.footprint)
    places = "; ".join(f"{device}: {share}" for device, share in shares.items())
    purpose = f", for {describe_purpose(checkpoint.pooler)}" if checkpoint.pooler else ""
    weights = f"{size_text(load_plan.footprint.weight_bytes)} of weights ({places})"
    return f"{unsplit}: {weights}{_cache_note(load_plan.footprint, options)}{purpose}", draft


def _cache_note(footprint: Footprint, options: LoadOptions) -> str:
    if not options.quantises_cache:
        return ""
    thousand_tokens = 1000 * footprint.token_bytes * len(footprint.layers)
    return f", with an 8-bit KV cache of {size_text(thousand_tokens)} for every 1,000 tokens"


def _humming() -> str:
    from runner.kernels.cuda.humming_matrix import import_humming, install_command  # imports Triton

    try:
        return f"{import_humming().__version__}, for quantised weights"
    except ImportError as error:
        raise RunnerError(f"{error}; for faster quantised weights, run {install_command()}") from error
