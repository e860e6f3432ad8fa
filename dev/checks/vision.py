"""A real model that takes images, through the library: its answers, and a stream's gaps beside its tower.

python -m dev.checks.vision [MODEL]
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from runner import LLMPipeline, SamplingParams

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ANSWER = SamplingParams(temperature=0, max_tokens=24)
_LONGEST_GAP = 1.0  # seconds

Messages = list[dict[str, Any]]


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else _MODEL
    with LLMPipeline(model, dtype="float32", vision="on", speculation="off") as llm:
        passed = [*_check_answers(llm, model), _check_gap(llm)]
    sys.exit(0 if all(passed) else 1)


def _check_answers(llm: LLMPipeline, name: str) -> list[bool]:
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(name)
    passed = []
    for messages, word in _questions():
        began = time.monotonic()
        reply = llm.generate(messages, _ANSWER)
        ours = time.monotonic() - began
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        prompt = inputs["input_ids"][0].tolist()
        expected = model.generate(**inputs, do_sample=False, max_new_tokens=_ANSWER.max_tokens)[0].tolist()
        theirs = time.monotonic() - began - ours
        matches = [*llm.tokenize(messages), *reply.token_ids] == expected
        passed.append(matches and word in reply.text.lower())
        verdict = "as generate()" if matches else f"generate(): {processor.decode(expected[len(prompt) :])!r}"
        print(f"{reply.text!r} ({verdict}; {len(prompt)} tokens; {ours:.1f} s against {theirs:.1f} s)")
    return passed


def _questions() -> list[tuple[Messages, str]]:
    circle, word = Image.new("RGB", (800, 200), "white"), Image.new("RGB", (640, 160), "white")
    ImageDraw.Draw(circle).ellipse((320, 20, 480, 180), fill="red")
    ImageDraw.Draw(word).text((140, 20), "LEMON", fill="black", font_size=100)
    return [(_ask(circle, "What colour is the circle?"), "red"), (_ask(word, "What does it say?"), "lemon")]


def _ask(image: Image.Image, question: str) -> Messages:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def _check_gap(llm: LLMPipeline) -> bool:
    """One stream runs for as long as a 12-megapixel photograph is read."""
    colours = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
    photograph = _ask(Image.fromarray(colours).resize((4000, 3000)), "Describe it.")
    endless = SamplingParams(temperature=0, ignore_eos=True)
    times = []
    with llm.stream("Once upon a time", endless) as stream, ThreadPoolExecutor(1) as thread:
        next(stream)
        reading = thread.submit(llm.generate, photograph, SamplingParams(max_tokens=1))
        for _ in stream:
            times.append(time.monotonic())
            if reading.done():
                break
        tokens = reading.result().usage.prompt_tokens
    gaps = [later - earlier for earlier, later in pairwise(times)]
    print(
        f"A photograph ({tokens} tokens) took {sum(gaps):.1f} s. "
        f"Beside it a stream wrote {len(gaps)} tokens: "
        f"median gap {np.median(gaps):.3f} s, longest {max(gaps):.3f} s"
    )
    return max(gaps) < _LONGEST_GAP


if __name__ == "__main__":
    main()
