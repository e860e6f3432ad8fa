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
        if (key := (tuple(prompt), count)) not in self._replies:
            ids = torch.tensor([prompt], device=self.model.device)
            padding = list(range(token_limit, self.model.config.vocab_size)) if token_limit else None
            output = self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=count,
                suppress_tokens=padding,
                return_dict_in_generate=True,
                output_scores=True,
            )
            best, second = torch.cat(output.scores).topk(2).values.T
            # Rounding decides a tie: there `generate()` disagrees even with the model's own plain forward.
            assert (best - second > 5e-6 * best.abs()).all(), "this prompt leads to a tie; use another"
            self._replies[key] = tuple(output.sequences[0, len(prompt) :].tolist())
        return self._replies[key]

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


@contextmanager
def engine_held(llm):
    """No step runs inside the block, so all that is submitted there starts together."""
    held, released = threading.Event(), threading.Event()
    runtime_of(llm).loop.check()
    runtime_of(llm).loop.post(lambda: (held.set(), released.wait()))
    held.wait()
    try:
        yield
    finally:
        released.set()


def settled_stats(llm):
    """The statistics once the engine has seen every cancellation so far."""
    return runtime_of(llm).loop.call(llm.stats)
