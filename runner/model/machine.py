"""Check that this machine can serve, by running a little work on each device."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from runner.checkpoint.hub.download import Finder, find_local, preview_model
from runner.checkpoint.pretrained import quiet_libraries
from runner.errors import ModelLoadError, RunnerError, summary
from runner.model.backends import native_attention
from runner.model.draft import DraftPlan
from runner.model.local import plan_whole
from runner.model.memory.budgets import describe_budgets
from runner.model.memory.plan import LoadPlan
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
    devices = [*gpus, torch.device("cpu")]
    versions = f"{torch.__version__}, with transformers {transformers.__version__}"
    with quiet_libraries():
        findings = [Finding("torch", versions, ok=True), _attempt("CUDA", _cuda)]
        for device in devices:
            findings.append(_attempt(str(device), partial(_device, device, settings)))
        if gpus:
            findings.append(_attempt("humming-kernels", _humming, needed=False))
        quantizing = partial(_bitsandbytes, devices[0])
        is_used = bool(gpus) and settings.quantization in ("int8", "nf4")
        findings.append(_attempt("bitsandbytes", quantizing, needed=is_used))
        if model is not None:
            findings.append(_attempt(str(model), partial(_fit, model, settings)))
    return findings


def _attempt(name: str, check: Callable[[], str], *, needed: bool = True) -> Finding:
    try:
        return Finding(name, check(), ok=True)
    except Exception as error:
        detail = str(error) if isinstance(error, RunnerError) else summary(error)
    if needed:
        return Finding(name, detail, ok=False)
    return Finding(name, f"unusable, but not needed: {detail}", ok=True)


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
        verdict, draft = _plan(model, options, partial(preview_model, scratch=Path(scratch)))
    if draft:
        verdict += f", and a draft model that takes {describe_budgets(draft.memory)}"
    if not find_local(model, options):
        verdict += "; not downloaded yet"
    return verdict


def _plan(model: str | Path, options: LoadOptions, find: Finder) -> tuple[str, DraftPlan | None]:
    """As `load_model` decides: on ranks if it can be, and otherwise whole."""
    fits = "fits"
    ranks = options.tensor_parallel_size
    if ranks > 1:
        try:
            *_, load_plan, draft = plan_first_rank(model, options, Seat.on_one_machine(0, ranks), find)
        except ModelLoadError as error:
            fits = f"fits without TENSOR_PARALLEL_SIZE={ranks} ({error})"
        else:
            return f"fits: {_weights(load_plan)} on each of {ranks} ranks, {_context(load_plan)}", draft

    checkpoint, load_plan, draft = plan_whole(model, options, find)
    places = "; ".join(f"{device}: {share}" for device, share in load_plan.shares.items())
    verdict = f"{fits}: {_weights(load_plan)} ({places}), {_context(load_plan)}"
    if load_plan.tower:
        verdict += f", and a vision tower that takes {size_text(load_plan.tower.size)}"
    if checkpoint.pooler:
        verdict += f", for {describe_purpose(checkpoint.pooler)}"
    return verdict, draft


def _weights(load_plan: LoadPlan) -> str:
    return f"{size_text(load_plan.forecast.weights.total())} of weights"


def _context(load_plan: LoadPlan) -> str:
    expected = load_plan.expected_context()
    text = f"with a context of {expected:,} tokens"
    if expected < load_plan.context:
        text = f"with a context of about {expected:,} of its {load_plan.context:,} tokens"
    forecast = load_plan.forecast
    if forecast.options.quantises_cache and forecast.footprint.is_paged:
        text += f" and an 8-bit KV cache of {size_text(1000 * forecast.token_bytes)} for every 1,000"
    return text


def _humming() -> str:
    from runner.kernels.cuda.humming_matrix import import_humming, install_command  # imports Triton

    try:
        return f"{import_humming().__version__}, for quantised weights"
    except ImportError as error:
        raise RunnerError(f"{error}; for faster quantised weights, run {install_command()}") from error
