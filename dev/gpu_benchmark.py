"""Run the `gpu` tests, then time random-weight models: Llama-3.1-8B's shape, and a mixture of experts.

python -m dev.gpu_benchmark            on a GPU with 40 GB or more; writes 16 GB to a temporary folder, twice
python -m dev.gpu_benchmark --tiny     a small model on any machine, to check this script
"""

import argparse
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from dev.results import say
from runner import LLMPipeline, Reply, SamplingParams
from runner.checkpoint.synthetic import ModelShape, save_random_model

T = TypeVar("T")
ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STREAMS = 64
_ON_GPU = re.compile(r"mark\.gpu|def test_\w+\(\s*gpu\b")  # the marker, or the fixture as first argument
GREEDY, TOP_P = {"temperature": 0.0}, {"temperature": 0.8, "top_p": 0.9}


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Scale:
    """A dense model and a mixture of experts, and the longest prompt and reply that they are given."""

    dense: ModelShape
    mixture: ModelShape
    longest: int
    cache_bytes: int | None = None

    def requests(self, count: int, seed: int) -> list[Request]:
        """Lengths are uniform from a sixteenth of the longest up; no two prompts share a prefix."""
        draw = random.Random(seed)
        lengths = range(self.longest // 16, self.longest + 1)
        return [
            Request(draw.choices(range(self.dense.vocab), k=draw.choice(lengths)), draw.choice(lengths))
            for _ in range(count)
        ]


FULL = Scale(
    ModelShape(layers=32, heads=32, kv_heads=8, hidden=4096, intermediate=14336, vocab=128256),
    ModelShape(layers=12, heads=16, kv_heads=4, hidden=2048, intermediate=768, vocab=128256, experts=128),
    longest=1024,
)
_TINY = ModelShape(layers=2, heads=4, kv_heads=2, hidden=64, intermediate=128, vocab=512)
TINY = Scale(_TINY, replace(_TINY, experts=8), longest=32, cache_bytes=2**26)


def run_gpu_tests() -> bool:
    """Collects only the files that have such tests, since the others may import packages that are missing."""
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if _ON_GPU.search(path.read_text()))
    return (
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], cwd=ROOT).returncode == 0
    )


def seconds(work: Callable[[], object]) -> float:
    """The time that `work` takes, with whatever it leaves queued on the device."""
    synchronize = getattr(torch, DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def memory_bandwidth() -> float:
    """Bytes a second, read plus written, of a copy too large for any cache."""
    source = torch.rand(2**29 if DEVICE == "cuda" else 2**25, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / statistics.median(seconds(lambda: target.copy_(source)) for _ in range(11))


def throughput(serve: Callable[[list[Request]], list[int]], scale: Scale) -> float:
    """Wanted tokens a second, after a warm-up on other prompts. `serve` returns each reply's length."""
    serve([Request(request.prompt, 8) for request in scale.requests(STREAMS, seed=1)])
    requests = scale.requests(STREAMS, seed=0)
    lengths: list[int] = []
    elapsed = seconds(lambda: lengths.extend(serve(requests)))
    if any(length < request.new_tokens for length, request in zip(lengths, requests, strict=True)):
        raise RuntimeError("a reply ended early")
    return sum(request.new_tokens for request in requests) / elapsed


def _params(new_tokens: int, sampling: dict[str, Any]) -> SamplingParams:
    return SamplingParams(max_tokens=new_tokens, ignore_eos=True, **sampling)


def _pipeline(folder: str, scale: Scale) -> LLMPipeline:
    llm = LLMPipeline(folder, dtype="bfloat16", speculation="off", kv_cache_bytes=scale.cache_bytes)
    say(f"llm-runner's kernels: {', '.join(llm.info.kernels)}")
    return llm


def alone(llm: LLMPipeline, scale: Scale) -> float:
    """One stream's tokens a second, after its prompt."""
    chunks = iter(llm.stream(list(range(scale.longest // 8)), _params(257, GREEDY)))
    next(chunks)
    return 256 / seconds(lambda: list(chunks))


def crowd(llm: LLMPipeline, scale: Scale, sampling: dict[str, Any]) -> float:
    def serve(requests: list[Request]) -> list[int]:
        each = [
            llm.prepare(it.prompt, _params(it.new_tokens, sampling), cache_prompt=False) for it in requests
        ]
        return [len(Reply.from_chunks(stream).token_ids) for stream in llm.submit_all(each)]

    return throughput(serve, scale)


def staggered(llm: LLMPipeline, scale: Scale, tokens_per_second: float) -> str:
    """Requests come at random moments, asking for so many tokens a second, and each has a reading thread."""
    requests, draw = scale.requests(2 * STREAMS, seed=2), random.Random(0)
    rate = tokens_per_second / statistics.mean(request.new_tokens for request in requests)
    start = time.perf_counter()
    arrivals = accumulate((draw.expovariate(rate) for _ in requests), initial=start)

    def read(request: Request, arrival: float) -> list[float]:
        time.sleep(max(0.0, arrival - time.perf_counter()))
        stream = llm.stream(request.prompt, _params(request.new_tokens, TOP_P))
        return [arrival, *(time.perf_counter() for _ in stream)]

    with ThreadPoolExecutor(len(requests)) as readers:
        timelines = list(readers.map(read, requests, arrivals))
    firsts = [1000 * (times[1] - times[0]) for times in timelines]
    longest = max(1000 * (later - earlier) for times in timelines for earlier, later in pairwise(times[1:]))
    speed = statistics.median((len(times) - 1) / (times[-1] - times[0]) for times in timelines)
    return (
        f"{rate:.1f} requests/s: first token in {statistics.median(firsts):,.0f} ms (median) to "
        f"{max(firsts):,.0f} ms, a median reader gets {speed:,.0f} tokens/s, longest gap {longest:,.0f} ms"
    )


def time_dense(folder: str, scale: Scale, bandwidth: float) -> float:
    """Returns the greedy crowd's tokens a second."""
    with _pipeline(folder, scale) as llm:
        greedy, speed = crowd(llm, scale, GREEDY), alone(llm, scale)
        embedding_bytes = 2 * scale.dense.vocab * scale.dense.hidden  # a step reads only one of its rows
        share = speed * (llm.info.weight_bytes - embedding_bytes) / bandwidth
        say(f"1 stream: {speed:,.1f} tokens/s, {share:.0%} of memory bandwidth")
        say(f"{STREAMS} streams: {greedy:,.0f} tokens/s")
        top_p = crowd(llm, scale, TOP_P)
        say(f"{STREAMS} streams with top-p: {top_p:,.0f} tokens/s, {top_p / greedy:.2f} times greedy")
        say(f"staggered at half of that load, {staggered(llm, scale, top_p / 2)}")
    return greedy


def time_mixture(folder: str, scale: Scale) -> float:
    with _pipeline(folder, scale) as llm:
        greedy = crowd(llm, scale, GREEDY)
        say(f"1 stream: {alone(llm, scale):,.1f} tokens/s\n{STREAMS} streams: {greedy:,.0f} tokens/s")
    return greedy


def _load(folder: str) -> Any:
    settings = {"dtype": torch.bfloat16, "device_map": DEVICE, "use_kernels": False}  # those are downloads
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings)


def time_padded_generate(folder: str, scale: Scale) -> float:
    model = _load(folder)

    def serve(requests: list[Request]) -> list[int]:
        rows = [torch.tensor(request.prompt, device=DEVICE) for request in requests]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        longest = max(request.new_tokens for request in requests)
        output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), max_new_tokens=longest)
        return [output.shape[1] - ids.shape[1]] * len(requests)

    return throughput(serve, scale)


def time_continuous_batching(folder: str, scale: Scale) -> float:
    config = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    # Its default cache is most of the free memory, which suits a GPU but not a shared CPU.
    sizes = {} if DEVICE == "cuda" else {"num_blocks": 2 * STREAMS, "max_batch_tokens": 256}
    batching = transformers.ContinuousBatchingConfig(**sizes)
    model = _load(folder)
    with model.continuous_batching_context_manager(config, continuous_batching_config=batching) as manager:

        def serve(requests: list[Request]) -> list[int]:
            for request in requests:
                manager.add_request(request.prompt, max_new_tokens=request.new_tokens)
            results = [manager.get_result(timeout=300) for _ in requests]
            lengths = {tuple(result.prompt_ids): len(result.generated_tokens) for result in results}
            return [lengths[tuple(request.prompt)] for request in requests]

        return throughput(serve, scale)


def isolated(function: Callable[..., T], *arguments: object) -> T:
    """Call `function` in a process of its own, so that it finds the device empty."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=logging.basicConfig) as process:
        return process.submit(function, *arguments).result()


def benchmark(scale: Scale) -> None:
    bandwidth = isolated(memory_bandwidth)
    say(f"memory bandwidth (copy): {bandwidth / 1e9:,.0f} GB/s")
    peers = {"padded generate()": time_padded_generate, "continuous batching": time_continuous_batching}
    for title, shape, time_ours in (
        ("dense", scale.dense, partial(time_dense, bandwidth=bandwidth)),
        ("mixture of experts", scale.mixture, time_mixture),
    ):
        say(f"\n{title}")
        with tempfile.TemporaryDirectory() as folder:
            isolated(save_random_model, folder, shape, DEVICE)
            ours = isolated(time_ours, folder, scale)
            for name, time_peer in peers.items():
                peer = isolated(time_peer, folder, scale)
                say(f"greedy, {ours / peer:.2f} times transformers' {name} ({peer:,.0f} tokens/s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="use a small model; needs no GPU")
    parser.add_argument("--only", choices=["tests", "benchmark"], help="run one of the two halves")
    arguments = parser.parse_args()
    if DEVICE == "cpu" and not arguments.tiny:
        parser.error("torch sees no CUDA device; add --tiny to try the script on the CPU")
    # Continuous batching would look for kernels on the hub.
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

    passed = arguments.only == "benchmark" or run_gpu_tests()
    if arguments.only != "tests":
        card = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
        say(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
        benchmark(TINY if arguments.tiny else FULL)
    sys.exit(0 if passed else "some gpu tests failed")


if __name__ == "__main__":
    main()
