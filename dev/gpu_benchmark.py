"""Run the `gpu` tests, then time a random-weight model of Llama-3.1-8B's shape. Nothing is downloaded.

python -m dev.gpu_benchmark            on a GPU with 40 GB or more; writes 16 GB to a temporary folder
python -m dev.gpu_benchmark --tiny     a small model on any machine, to check this script
"""

import argparse
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from runner import LLMPipeline, SamplingParams

T = TypeVar("T")
ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STREAMS = 64


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Scale:
    """A model's shape, and the longest prompt and reply that it is given."""

    layers: int
    heads: int
    kv_heads: int
    hidden: int
    intermediate: int
    vocab: int
    longest: int
    cache_bytes: int | None = None

    def requests(self, count: int, seed: int) -> list[Request]:
        """Lengths are uniform from a sixteenth of the longest up; no two prompts share a prefix."""
        draw = random.Random(seed)
        lengths = range(self.longest // 16, self.longest + 1)
        return [
            Request(draw.choices(range(self.vocab), k=draw.choice(lengths)), draw.choice(lengths))
            for _ in range(count)
        ]


LLAMA_8B = Scale(layers=32, heads=32, kv_heads=8, hidden=4096, intermediate=14336, vocab=128256, longest=1024)
TINY = Scale(
    layers=2, heads=4, kv_heads=2, hidden=64, intermediate=128, vocab=512, longest=32, cache_bytes=2**26
)


def run_gpu_tests() -> bool:
    """Collects only the files that have such tests, since the others may import packages that are missing."""
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text())
    return (
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], cwd=ROOT).returncode == 0
    )


def save_model(folder: str, scale: Scale) -> None:
    config = transformers.LlamaConfig(
        num_hidden_layers=scale.layers,
        num_attention_heads=scale.heads,
        num_key_value_heads=scale.kv_heads,
        hidden_size=scale.hidden,
        intermediate_size=scale.intermediate,
        vocab_size=scale.vocab,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"▁w{token}": token for token in range(scale.vocab)}, "▁w0"))
    words.decoder = decoders.Metaspace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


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


def _greedy(new_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)


def time_runner(folder: str, scale: Scale) -> tuple[float, float, float]:
    """One stream's tokens a second and bytes of weights read a second, then the crowd's tokens a second."""
    with LLMPipeline(folder, dtype="bfloat16", speculation="off", kv_cache_bytes=scale.cache_bytes) as llm:
        print(f"llm-runner's kernels: {', '.join(llm.info.kernels)}", flush=True)

        def serve(requests: list[Request]) -> list[int]:
            params = [_greedy(request.new_tokens) for request in requests]
            replies = llm.generate_batch([request.prompt for request in requests], params)
            return [len(reply.token_ids) for reply in replies]

        crowd = throughput(serve, scale)
        chunks = iter(llm.stream(list(range(scale.longest // 8)), _greedy(257)))
        next(chunks)  # the prompt's step
        alone = 256 / seconds(lambda: list(chunks))
        embedding_bytes = 2 * scale.vocab * scale.hidden  # a step reads only one of its rows
        return alone, alone * (llm.info.weight_bytes - embedding_bytes), crowd


def _load(folder: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=DEVICE)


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


def benchmark(folder: str, scale: Scale) -> None:
    isolated(save_model, folder, scale)
    bandwidth = isolated(memory_bandwidth)
    print(f"memory bandwidth (copy): {bandwidth / 1e9:,.0f} GB/s", flush=True)
    alone, read, crowd = isolated(time_runner, folder, scale)
    print(f"1 stream: {alone:,.1f} tokens/s, {read / bandwidth:.0%} of memory bandwidth")
    print(f"{STREAMS} streams: {crowd:,.0f} tokens/s", flush=True)
    peers = {"padded generate()": time_padded_generate, "continuous batching": time_continuous_batching}
    for name, time_peer in peers.items():
        peer = isolated(time_peer, folder, scale)
        print(f"{crowd / peer:.2f} times transformers' {name} ({peer:,.0f} tokens/s)", flush=True)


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
        print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            benchmark(folder, TINY if arguments.tiny else LLAMA_8B)
    sys.exit(0 if passed else "some gpu tests failed")


if __name__ == "__main__":
    main()
