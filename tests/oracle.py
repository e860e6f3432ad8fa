"""The unmodified transformers model, as the judge of what is right, and ways to steer our engine."""

import random
import threading
from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from runner import SamplingParams


class Oracle:
    def __init__(self, model, device="cpu"):
        # Eager, because the other implementations leave out Gemma 2's soft cap.
        options = {"dtype": torch.float32, "attn_implementation": "eager"}
        self.model = AutoModelForCausalLM.from_pretrained(model, **options).to(device)
        self.model.generation_config = GenerationConfig(pad_token_id=0)  # no EOS, no sampling
        self._replies = {}

    def generate(self, prompt, count, token_limit=None):
        """Greedy `generate()`. Ids from `token_limit` up only pad the logits, and are never chosen."""
        return self.generate_each([(prompt, count)], token_limit)[0]

    def generate_each(self, requests, token_limit=None):
        """The same for each (prompt, count). Prompts of one length share a batch, which needs no padding."""
        keys = [(tuple(prompt), count) for prompt, count in requests]
        new = [key for key in keys if key not in self._replies]
        for length in {len(prompt) for prompt, _ in new}:
            self._run([key for key in new if len(key[0]) == length], token_limit)
        return [self._replies[key] for key in keys]

    def _run(self, keys, token_limit):
        ids = torch.tensor([prompt for prompt, _ in keys], device=self.model.device)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max(count for _, count in keys),
            suppress_tokens=list(range(token_limit, self.model.config.vocab_size)) if token_limit else None,
            return_dict_in_generate=True,
            output_scores=True,
        )
        for row, (prompt, count) in enumerate(keys):
            best, second = torch.stack([step[row] for step in output.scores[:count]]).topk(2).values.T
            # Rounding decides a tie: there `generate()` disagrees even with the model's own plain forward.
            assert (best - second > 5e-6 * best.abs()).all(), "this prompt leads to a tie; use another"
            self._replies[prompt, count] = tuple(output.sequences[row, len(prompt) :][:count].tolist())

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens], device=self.model.device)).logits[0].cpu()


TINY_TOKENS = 259


def greedy(count, **settings):
    return SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, **settings)


def tiny_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, TINY_TOKENS), k=length)


def runtime_of(llm):
    return llm._lease.shared


def engine_of(llm):
    return runtime_of(llm).engine


@contextmanager
def engine_held(llm):
    """No step runs inside the block, so all that is submitted there starts together."""
    held, released = threading.Event(), threading.Event()
    engine_of(llm).loop.check()
    engine_of(llm).loop.post(lambda: (held.set(), released.wait()))
    held.wait()
    try:
        yield
    finally:
        released.set()


def settled_stats(llm):
    """The statistics once the engine has seen every cancellation so far."""
    return engine_of(llm).loop.call(llm.stats)
