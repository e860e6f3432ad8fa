"""Runs each fast path against its reference on this machine's own devices, and says how it went."""

import platform
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.pretrained import quiet_libraries
from runner.checkpoint.synthetic import ModelShape, save_random_model
from runner.kernels.timing import gathered_trials, mismatch, raised
from runner.kernels.top_filter import TopFilter
from runner.model.backends import choose_top_filter
from runner.model.machine import Finding, check_machine
from runner.model.memory.budgets import gpus_of, memory_budgets
from runner.options import LoadOptions
from runner.params import PoolingParams, SamplingParams
from runner.pipeline import LLMPipeline
from runner.replies import Reply
from runner.sampling.rules import TokenRules
from runner.sampling.sampler import sample
from runner.sampling.state import Draw, SamplingState

_PACKAGES = ("llm-runner", "triton", "accelerate", "numpy")
_DENSE = ModelShape(layers=4, heads=8, kv_heads=2, hidden=1024, intermediate=2048, vocab=4096)
_MIXTURE = replace(_DENSE, layers=2, intermediate=256, experts=16)
_SMALL = {"max_model_len": 512, "max_num_seqs": 16, "kv_cache_bytes": 2**26}
_PROMPT_LENGTHS, _NEW_TOKENS = (3, 20, 45, 150), 40
_TOLERANCE = 0.2  # of the spread of log-probabilities; a wrong path is off by 1 or more
_VOCABULARY = 128_000  # for the draws
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"top_p": 0.9},
    {"top_k": 40, "min_p": 0.05, "repetition_penalty": 1.2},
    {"typical_p": 0.5},
)


def run_self_test(model: str | Path | None = None, **options: Any) -> Iterator[Finding]:
    """`check_machine`, then a finding for each fast path. It takes minutes, so they come one by one.

    Without `model`, it writes small random ones, and tries each on every kind of device that is here.
    """
    settings = LoadOptions(**options)
    yield Finding("system", _system(), ok=True)
    yield Finding("settings", _changed(settings) or "the defaults", ok=True)
    yield from check_machine(model, **options)
    gpus = gpus_of(memory_budgets(settings))
    for gpu in gpus:
        yield _check_draws(gpu, settings)
    if model is not None:
        yield from _check_model("model", model, options)
        return
    for title, shape, choices in _cases(gpus):
        with tempfile.TemporaryDirectory() as folder:
            with quiet_libraries():
                save_random_model(folder, shape)
            yield from _check_model(title, folder, {"dtype": settings.dtype, **_SMALL, **choices})


def _system() -> str:
    parts = [platform.platform(), f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            parts.append(f"{name} {version(name)}")
    with suppress(OSError):
        parts.append(" ".join(Path("/proc/driver/nvidia/version").read_text().partition("\n")[0].split()))
    return ", ".join(parts)


def _changed(settings: LoadOptions) -> str:
    defaults = asdict(LoadOptions(model_dir=settings.model_dir))
    return ", ".join(f"{name}={value}" for name, value in asdict(settings).items() if value != defaults[name])


def _cases(gpus: Sequence[int]) -> Iterator[tuple[str, ModelShape, dict[str, Any]]]:
    kinds = {torch.cuda.get_device_name(gpu): gpu for gpu in reversed(gpus)}
    places: list[int | str] = [*sorted(kinds.values())] or ["cpu"]
    for place in places:
        name, pinned = (place if place == "cpu" else f"cuda:{place}"), {"device_map": {"": place}}
        yield f"{name} dense", _DENSE, pinned
        for quantization in ("int8", "int4", "nf4"):
            yield f"{name} {quantization}", _DENSE, pinned | {"quantization": quantization}
        yield f"{name} int8 cache", _DENSE, pinned | {"kv_cache_dtype": "int8"}
        yield f"{name} experts", _MIXTURE, pinned
        yield f"{name} int4 experts", _MIXTURE, pinned | {"quantization": "int4"}
        if place != "cpu":
            in_host_memory = {"": place, "model.layers.1.mlp.experts": "cpu"}
            yield f"{name} host experts", _MIXTURE, {"device_map": in_host_memory, "quantization": "int4"}
    if len(gpus) > 1:
        shape = replace(_DENSE, layers=2 * len(gpus))
        yield f"{len(gpus)} cards", shape, {"max_memory": dict.fromkeys(gpus, 2**30)}


def _check_model(title: str, model: str | Path, options: dict[str, Any]) -> Iterator[Finding]:
    with gathered_trials() as trials:
        try:
            detail, fault = _compare(model, options | {"speculation": "off"})
        except Exception as error:
            detail, fault = "", raised(error)
    for trial in {(each.name, each.fault): each for each in trials if each.kept or each.fault}.values():
        yield Finding(f"{title}: {trial.name}", str(trial), ok=not trial.fault)
    yield Finding(f"{title}: replies", fault or detail, ok=not fault)


def _compare(model: str | Path, options: dict[str, Any]) -> tuple[str, str | None]:
    """Write replies on the fast paths, and have plain torch score the same tokens."""
    with LLMPipeline(model, **options) as llm:
        if llm.info.tasks[0] != "generate":
            return _compare_pooled(llm, model, options)
        draw, info = random.Random(0), llm.info
        count = min(_NEW_TOKENS, info.max_model_len // 4)
        tokens = range(min(info.vocab_size, 2000) // 10, min(info.vocab_size, 2000) // 2)
        prompts = [draw.choices(tokens, k=min(length, 2 * count)) for length in _PROMPT_LENGTHS]
        params = SamplingParams(max_tokens=count, ignore_eos=True, top_p=0.99, seed=0, logprobs=0)
        replies, speed = _timed_replies(llm, prompts, params)
    with LLMPipeline(model, **options | {"native_kernels": "off"}) as llm:
        _, plain_speed = _timed_replies(llm, prompts, params)
        texts = [[*prompt, *reply.token_ids] for prompt, reply in zip(prompts, replies, strict=True)]
        scores = llm.generate_batch(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
    actual = torch.tensor([[each.logprob for each in reply.choices[0].logprobs] for reply in replies])
    expected = torch.tensor([[each.logprob for each in reply.prompt_logprobs[-count:]] for reply in scores])
    fault = mismatch(lambda: actual - expected.mean(), expected - expected.mean(), _TOLERANCE)
    speeds = f"{speed:,.0f} tokens/s in {len(prompts)} streams, {speed / plain_speed:.2g} times plain torch's"
    return f"right, {speeds}, with {', '.join(info.kernels)}", fault


def _compare_pooled(llm: LLMPipeline, model: str | Path, options: dict[str, Any]) -> tuple[str, str | None]:
    """Embed or score texts together on the fast paths, and one by one with plain torch."""
    texts = [" ".join(map(str, range(length))) for length in _PROMPT_LENGTHS]
    actual, kernels = _pooled(llm, texts), llm.info.kernels
    llm.close()  # A card may not have room for both.
    with LLMPipeline(model, **options | {"native_kernels": "off"}) as plain:
        expected = torch.cat([_pooled(plain, [text]) for text in texts])
    return f"right, with {', '.join(kernels)}", mismatch(lambda: actual, expected, _TOLERANCE)


def _pooled(llm: LLMPipeline, texts: list[str]) -> torch.Tensor:
    params = PoolingParams(truncate_prompt_tokens=-1, use_activation=False)
    if "embed" in llm.info.tasks:
        request = llm.prepare_embed(texts, params)
    else:
        request = llm.prepare_rerank("Count to ten.", texts, params)
    return torch.from_numpy(llm.submit_pooling(request).result().values)


def _timed_replies(
    llm: LLMPipeline, prompts: Sequence[list[int]], params: SamplingParams
) -> tuple[list[Reply], float]:
    """The replies, and their tokens a second."""
    start = time.perf_counter()
    replies = llm.generate_batch(prompts, params)
    return replies, sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


def _check_draws(gpu: int, settings: LoadOptions) -> Finding:
    """A seed must give the same tokens on the card as on the host, but for a rare tie in rounding."""
    logits = 3 * torch.randn((64, _VOCABULARY), generator=torch.Generator().manual_seed(0))
    name = f"cuda:{gpu}: sampling"
    try:
        states = _sampling_states(len(logits), choose_top_filter([gpu], _VOCABULARY, settings))
        on_device = partial(sample, logits.to(gpu), states)
        actual, start = on_device(), time.perf_counter()
        on_device()
        seconds = time.perf_counter() - start
    except Exception as error:
        return Finding(name, raised(error), ok=False)
    pairs = zip(actual, sample(logits, states), strict=True)
    same = sum(isinstance(one, Draw) and one == other for one, other in pairs)
    detail = f"{same} of {len(logits)} draws are the host's, in {seconds * 1000:.3g} ms"
    return Finding(name, detail, ok=same >= len(logits) - 1)


def _sampling_states(count: int, top_filter: TopFilter) -> list[SamplingState]:
    make = partial(
        TokenRules, prompt=(1, 2), end_tokens=frozenset[int](), token_limit=_VOCABULARY, top_filter=top_filter
    )
    rules = [make(SamplingParams(**each)) for each in _SAMPLINGS]
    return [SamplingState(rules[row % len(rules)], seed=row, index=0) for row in range(count)]
