import logging

import pytest

from runner.kernels.reference import ReferenceAttention
from runner.model import backends
from tests.runner.model.steps import assert_step_matches, load, own_model, random_tokens, span
from tests.tiny import save_tiny_model


class Faulty:
    """The reference kernel, with `fault` applied to each call's batch and settings."""

    name = "faulty"
    chunk_choice = None
    lay_out = ReferenceAttention.lay_out

    def __init__(self, fault):
        self._fault = fault

    def __call__(self, query, key, value, cache, batch, scoring, rotation=None):
        return ReferenceAttention()(query, key, value, cache, batch, scoring._replace(**self._fault(batch)))


FAULTS = {
    "raises": lambda batch: 1 / 0,
    "forgets the window": lambda batch: {"window": None},
    "forgets the cap": lambda batch: {"softcap": None},
    "is wrong only when decoding far in": lambda batch: (
        {"window": 512} if batch.max_query_len == 1 and batch.max_context_len > 512 else {}
    ),
    "is wrong only inside the model": lambda batch: {"scale": 1.0} if batch.max_context_len < 100 else {},
}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("gemma2"), "gemma2")


def test_a_correct_kernel_is_kept(gemma, monkeypatch):
    monkeypatch.setattr(backends, "native_attention", lambda *_: Faulty(lambda batch: {}))
    assert load(gemma, native_kernels="off").info.kernels == ("faulty attention",)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_gives_way_to_the_reference_with_a_log_line(gemma, monkeypatch, caplog, fault):
    monkeypatch.setattr(backends, "native_attention", lambda *_: Faulty(FAULTS[fault]))
    loaded = load(gemma, native_kernels="off")
    assert loaded.info.kernels == ("reference attention",)
    assert "Running without faulty attention" in caplog.text
    assert_step_matches(loaded.executor, own_model(gemma), span(0, random_tokens(60)))


def test_a_model_that_is_wrong_on_the_paged_backend_falls_back(tiny_model, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "runner")
    monkeypatch.setattr(ReferenceAttention, "__call__", lambda self, query, *_, **__: query)
    loaded = load(tiny_model, native_kernels="off")
    assert (loaded.info.paged, loaded.info.kernels) == (False, ("padded batches",))
    assert "Falling back to padded batches" in caplog.text
    assert_step_matches(loaded.executor, own_model(tiny_model), span(0, random_tokens(60)))
