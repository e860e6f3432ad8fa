"""Time single steps of a model on the CPU, beside the limits of its memory and arithmetic."""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoConfig

from runner.engine.plan import Plan, Span
from runner.kernels.cpu.memory import reserve
from runner.model.interface import ServedModel
from runner.model.loading import load_model
from runner.options import LoadOptions, Quantization


@dataclass(frozen=True)
class Case:
    sequences: int
    width: int  # new tokens of each sequence
    context: int  # with the new tokens

    def __str__(self) -> str:
        kind = f"decode x {self.sequences}" if self.width == 1 else f"prompt of {self.width}"
        return f"{kind}, context {self.context:,}"


BASE, MORE_STREAMS, MORE_CONTEXT = Case(5, 1, 200), Case(50, 1, 200), Case(5, 1, 2000)
CASES = (
    Case(1, 1, 200),
    BASE,
    Case(32, 1, 200),
    MORE_STREAMS,
    Case(1, 1, 2000),
    MORE_CONTEXT,
    Case(1, 256, 256),
    Case(1, 256, 2000),
)


def best_seconds(work: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def machine_limits(runs: int) -> tuple[float, float]:
    """Bytes read and float32 operations in a second, as torch reaches them."""
    memory = reserve(2**29).view(torch.float32).fill_(1)  # far larger than the last-level cache
    square = torch.randn(2048, 2048)
    bandwidth = memory.nbytes / best_seconds(memory.sum, runs)
    return bandwidth, 2 * len(square) ** 3 / best_seconds(lambda: square @ square, runs)


def step_seconds(model: ServedModel, case: Case, runs: int) -> float:
    each = -(-case.context // model.info.block_size)
    tokens = random.Random(0).choices(range(model.info.vocab_size), k=case.context)
    spans = [
        Span.of(
            key, tokens, case.context - case.width, case.context, list(range(key * each, (key + 1) * each)), 1
        )
        for key in range(case.sequences)
    ]
    # Every sequence gets a real past in blocks of its own: memory never written would be read from one page.
    for start in range(0, case.context, 256):
        past = Span.of(0, tokens, start, min(start + 256, case.context), spans[0].tables[0].blocks, 0)
        model.executor.forward(Plan([past]))
    copies = [
        pair
        for span in spans[1:]
        for pair in zip(spans[0].tables[0].blocks, span.tables[0].blocks, strict=True)
    ]
    if copies:
        model.executor.copy_blocks(copies)
    model.executor.forward(Plan(spans))
    return best_seconds(lambda: model.executor.forward(Plan(spans)), runs)


def step_work(model: ServedModel, config: Any, case: Case) -> tuple[float, float]:
    """The bytes that a step must read and its operations, counted for a Llama-like model."""
    info, size = model.info, config.hidden_size
    head_dim = getattr(config, "head_dim", None) or size // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    layer_weights = size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    seen = case.context - (case.width - 1) / 2
    token_products = config.num_hidden_layers * (layer_weights + 2 * queries * seen)
    cache_bytes = case.sequences * case.context * info.cache_bytes / info.cache_tokens
    products = case.sequences * (case.width * token_products + size * info.vocab_size)
    return info.weight_bytes + cache_bytes, 2 * products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantization", default="none", choices=get_args(Quantization))
    parser.add_argument("--runs", type=int, default=10, help="each figure is the best of this many")
    arguments = parser.parse_args()

    model = load_model(arguments.model, LoadOptions(quantization=arguments.quantization))
    info = model.info
    config = AutoConfig.from_pretrained(model.weight_files[0].path).get_text_config()
    if not info.paged or not hasattr(config, "num_key_value_heads"):
        parser.error("the work is counted for Llama-like models on the paged path; choose one of those")
    bandwidth, flops = machine_limits(arguments.runs)
    print(f"{info.model_id}: {info.weight_bytes / 1e6:.0f} MB of weights; {', '.join(info.kernels)}")
    print(
        f"{torch.get_num_threads()} threads: {bandwidth / 1e9:.1f} GB/s, {flops / 1e9:.0f} GFLOP/s in torch"
    )

    table = Table("Step", "ms", "Tokens/s", "Of bandwidth", "Of FLOP/s", box=None)
    times = {}
    for case in CASES:
        if (
            case.context > info.max_model_len
            or case.sequences * (case.context + info.block_size) > info.cache_tokens
        ):
            table.add_row(str(case), "does not fit")
            continue
        seconds = times[case] = step_seconds(model, case, arguments.runs)
        read, operations = step_work(model, config, case)
        shares = (f"{read / seconds / bandwidth:.0%}", f"{operations / seconds / flops:.0%}")
        table.add_row(
            str(case), f"{seconds * 1e3:.1f}", f"{case.sequences * case.width / seconds:.0f}", *shares
        )
    Console().print(table)
    for what, case in (("streams", MORE_STREAMS), ("context", MORE_CONTEXT)):
        if case in times and BASE in times:
            print(f"Ten times the {what}: {times[case] / times[BASE]:.1f} times the time of a step")


if __name__ == "__main__":
    main()
