"""Ranks that cannot start leave the model whole, and those that fail in a step retry it together."""

import logging
import shutil
import signal
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from runner import EngineError, GenerationError, LLMPipeline, Reply
from runner.model.parallel import agreement
from tests.checkpoints import edit_tensors, save_quantised, save_source
from tests.oracle import TINY_TOKENS, Oracle, greedy, tiny_prompt
from tests.tiny import save_tiny_model

PROMPT = tiny_prompt(50)
# Fails the middle of a pass of more than 45 tokens, which is more than any at load.
OUT_OF_MEMORY = """
import torch
from runner.model.parallel.collectives import Collectives
def all_reduce_residual(self, residual, total, real=Collectives._all_reduce_residual, torch=torch):
    if total.shape[1] > 45:
        raise torch.OutOfMemoryError("out of memory")
    return real(self, residual, total)
undo.enter_context(patch.object(Collectives, "_all_reduce_residual", all_reduce_residual))
"""


@pytest.fixture(scope="module")
def expected(tiny_model):
    return Oracle(tiny_model).generate(PROMPT, 6, TINY_TOKENS)


def warning(caplog):
    (record,) = (each for each in caplog.records if each.levelno >= logging.WARNING)
    return record.getMessage()


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"tensor_parallel_size": 4}, "k_proj cannot be split 4 ways: its number of heads is 2"),
        ("gpt2", {}, "transformers has no plan for splitting gpt2"),
        ("llama", {"tensor_parallel_size": 4096, "threads": None}, "4096 ranks need a processor each"),
        ("llama", {"device_map": {"": "cpu"}}, "device_map places the model"),
        ("gptq activation order", {}, "it is quantised in activation order"),
    ],
)
def test_what_cannot_be_split_is_served_whole(tmp_path, caplog, family, options, reason):
    if family.startswith("gptq"):
        model, _ = save_quantised(save_source(tmp_path / "source", "llama"), tmp_path, family)
    else:
        model = save_tiny_model(tmp_path, family)
    options = {"tensor_parallel_size": 2, "threads": 1, "max_memory": {"cpu": 2**30}, **options}
    with LLMPipeline(model, **options) as llm:
        assert list(llm.info.device_map) == ["cpu"]
        assert len(llm.generate(PROMPT, greedy(2)).token_ids) == 2
    assert reason in warning(caplog)


@pytest.mark.parametrize(
    ("cause", "told"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-a1B2c3 (size 9637888)", "--shm-size"),
        ("Cuda failure 'out of memory'", "Cuda failure 'out of memory'"),
    ],
)
def test_nccls_cause_is_not_cut_from_the_log(tiny_model, caplog, monkeypatch, cause, told):
    def fail(*_):
        raise RuntimeError(
            f"NCCL error in: NCCLUtils.cpp:94, NCCL version 2.27\nncclSystemError\nLast error:\n{cause}"
        )

    monkeypatch.setattr("runner.model.parallel.ranks.child_ranks", fail)
    LLMPipeline(tiny_model, tensor_parallel_size=2, threads=1).close()
    assert told in warning(caplog)


def test_a_rank_that_cannot_be_started_leaves_the_model_whole(tiny_model, expected, caplog, monkeypatch):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with LLMPipeline(tiny_model, tensor_parallel_size=2, threads=1) as llm:
        assert llm.generate(PROMPT, greedy(6)).token_ids == expected
    assert "rank 1 exited with status 1" in warning(caplog)


@pytest.mark.parametrize(
    ("theirs", "prelude", "reason"),
    [
        ({"model": "/no/such/folder"}, "", "on rank 1, "),
        ({"block_size": 8}, "", "the ranks differ in their BLOCK_SIZE"),
        (
            {},
            "from runner.model.parallel.collectives import Collectives as C\n"
            "wrong = lambda self, _, total: self.all_reduce(total)\n"
            "undo.enter_context(patch.object(C, '_all_reduce_residual', wrong))",
            "together they fail the probe",
        ),
    ],
    ids=["no model", "other settings", "wrong sums"],
)
def test_ranks_that_disagree_leave_the_model_whole(
    two_ranks, tiny_model, expected, caplog, theirs, prelude, reason
):
    with two_ranks(tiny_model, prelude, theirs) as llm:
        assert list(llm.info.device_map) == ["cpu"]
        assert llm.generate(PROMPT, greedy(6)).token_ids == expected
    assert reason in warning(caplog)


def test_ranks_with_other_weights_leave_the_model_whole(two_ranks, tiny_model, tmp_path, caplog):
    tuned = shutil.copytree(tiny_model, tmp_path / "tuned")
    edit_tensors(tuned / "model.safetensors", lambda tensors: [each.mul_(1.01) for each in tensors.values()])
    with two_ranks(tiny_model, theirs={"model": tuned}) as llm:
        assert list(llm.info.device_map) == ["cpu"]
    assert "the ranks differ in their model's files" in warning(caplog)


def test_ranks_take_the_smallest_cache_and_may_differ_in_kernels(two_ranks, tiny_model, expected, caplog):
    with two_ranks(tiny_model, theirs={"kv_cache_bytes": 2**16, "native_kernels": "off"}) as llm:
        assert (llm.info.cache_tokens, llm.info.cache_bytes) == (128, 2**16), caplog.text
        assert llm.generate(PROMPT, greedy(6)).token_ids == expected


@pytest.mark.parametrize("rank", [0, 1])
def test_a_step_that_fails_on_one_rank_is_retried_by_all(two_ranks, tiny_model, expected, caplog, rank):
    with ExitStack() as undo:
        exec("" if rank else OUT_OF_MEMORY, {"undo": undo, "patch": patch})
        with two_ranks(tiny_model, OUT_OF_MEMORY if rank else "") as llm:
            assert llm.generate(PROMPT, greedy(6)).token_ids == expected
    assert "A step of 50 tokens failed (StepFaultError); retrying it smaller" in warning(caplog)


def test_a_request_that_always_fails_on_another_rank_harms_no_other(two_ranks, tiny_model, expected):
    prelude = """
from runner.model.paged.executor import PagedExecutor
def forward(self, plan, drawn=None, real=PagedExecutor.forward):
    if any(span.length == 77 for span in plan.spans):
        raise RuntimeError("out of memory")
    return real(self, plan, drawn)
undo.enter_context(patch.object(PagedExecutor, "forward", forward))
"""
    with two_ranks(tiny_model, prelude) as llm, llm.stream(PROMPT, greedy(6)) as other:
        with pytest.raises(GenerationError, match="ran out of memory for this request"):
            llm.generate(tiny_prompt(77), greedy(6))
        assert Reply.from_chunks(other).token_ids == expected


def test_a_rank_that_hangs_in_a_step_ends_every_stream(two_ranks, tiny_model):
    prelude = """
from runner.model.parallel.lockstep import Lockstep
def forward(self, plan, drawn=None, real=Lockstep.forward):
    if plan.spans[0].length == 77:
        self._collectives.link.ended.result()
    return real(self, plan, drawn)
undo.enter_context(patch.object(Lockstep, "forward", forward))
"""
    with two_ranks(tiny_model, prelude, step_timeout_seconds=2) as llm:
        with pytest.raises(EngineError, match="a step took over 2 seconds"):
            llm.generate(tiny_prompt(77), greedy(6))
        assert llm.failure


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGSTOP, "does not answer"), (signal.SIGKILL, "has stopped")]
)
def test_a_frozen_or_killed_rank_ends_every_stream(two_ranks, tiny_model, monkeypatch, number, reason):
    monkeypatch.setattr(agreement, "LONGEST_SILENCE", 3.0)
    with two_ranks(tiny_model) as llm:
        streams = [llm.stream(PROMPT, greedy(1900)) for _ in range(3)]
        next(streams[-1])
        two_ranks.rank_1.send_signal(number)
        for stream in streams:
            with pytest.raises(EngineError, match=f"rank 1 {reason}"):
                list(stream)
    if number == signal.SIGKILL:
        two_ranks.rank_1.wait()
    two_ranks.rank_1.send_signal(signal.SIGCONT)
