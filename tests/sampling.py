"""Shorthand for the sampler's tests."""

from functools import partial

import torch

from runner import SamplingParams
from runner.sampling.grammar_state import GrammarState
from runner.sampling.rules import TokenRules
from runner.sampling.sampler import sample
from runner.sampling.state import SamplingState

END = 2
# The path for accelerators is plain torch, so it runs on CPU tensors as well.
PATHS = {"host": sample, "device": partial(sample, batched=True)}

EVERY_KIND = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 2, "logprobs": 3},
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_p": 0.3, "logprobs": 0},
    {"top_p": 0},
    {"top_k": 5, "min_tokens": 4},
    {"min_p": 0.1},
    {"typical_p": 0.5},
    {"temperature": 1.5, "top_k": 90, "top_p": 0.95, "min_p": 0.01, "typical_p": 0.9},
    {"mirostat": 1, "mirostat_tau": 3},
    {"mirostat": 2, "mirostat_tau": 3},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repeat_last_n": 6, "logit_bias": {7: 8, 9: -100}},
]


class ConstrainedState(SamplingState):
    """Follows its own grammar, as a request's thread would."""

    def __init__(self, rules, **options):
        super().__init__(rules, **options)
        self.grammar = GrammarState(rules)

    def advance(self, token, mu=None):
        super().advance(token, mu)
        if token != END:
            self.grammar.advance(token)

    def allowed(self):
        self.set_grammar_mask(self.grammar.next_mask())
        return super().allowed()


def new_state(vocab, *, seed=0, index=0, prompt=(3, 4, 5), grammar=None, rules=None, **settings):
    params, ends = SamplingParams(**settings), frozenset([END])
    rules = TokenRules(
        params, prompt=prompt, end_tokens=ends, token_limit=vocab, grammar=grammar, **rules or {}
    )
    return (ConstrainedState if grammar else SamplingState)(rules, seed=seed, index=index)


def random_logits(*shape, seed=0, spread=3.0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) * spread


def run(steps, states, path=sample):
    """Draw and commit at each of `steps` ([steps, rows, vocab]); return each row's draws."""
    rows = [[] for _ in states]
    for logits in steps:
        for draws, state, draw in zip(rows, states, path(logits, states), strict=True):
            if isinstance(draw, Exception):
                raise draw
            state.advance(draw.token, draw.mu)
            draws.append(draw)
    return rows


def tokens_of(draws):
    return [draw.token for draw in draws]
