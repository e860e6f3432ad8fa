"""Hand-made steps, and the logits that transformers gives for the same tokens."""

import random
from collections import Counter
from weakref import WeakKeyDictionary

import torch
from transformers import AutoModelForCausalLM

from runner import LoadOptions
from runner.engine.plan import Plan, Span
from runner.model.loading import load_model
from runner.model.paged.executor import PagedExecutor
from runner.model.probe import spread

BLOCKS_EACH = 32
_WHOLE = {}  # the sequence that each span was cut from
_TURNS = WeakKeyDictionary()  # the spans that each executor has run, by key


def load(folder, **options):
    return load_model(folder, LoadOptions(**{"max_memory": {"cpu": 2**30}, "threads": 1, **options}))


def own_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def own_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


def span(key, tokens, start=0, stop=None, outputs=1, drafts=()):
    """Each key has blocks of its own, in falling order."""
    blocks = list(range(key * BLOCKS_EACH, (key + 1) * BLOCKS_EACH))[::-1]
    made = Span.of(key, tokens, start, len(tokens) if stop is None else stop, blocks, outputs, drafts)
    _WHOLE[made] = tokens
    return made


def forward(executor, spans):
    """Run hand-made spans, in whatever groups and states the model has."""
    if isinstance(executor, PagedExecutor):
        turns = _TURNS.setdefault(executor, Counter())
        turns.update(span.key for span in spans)
        spans = [spread(span, executor.cache.layout, turns[span.key]) for span in spans]
    return executor.forward(Plan(list(spans))).logits


def assert_step_matches(executor, model, *spans):
    expected = [own_logits(model, [*_WHOLE[s], *s.drafts])[s.end - s.outputs : s.end] for s in spans]
    torch.testing.assert_close(forward(executor, spans), torch.cat(expected), atol=5e-4, rtol=0)


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
