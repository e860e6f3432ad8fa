from dataclasses import replace

import pytest
from typer.testing import CliRunner

from app.cli import cli
from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import run_self_test, self_test


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    for name in ("_DENSE", "_MIXTURE"):
        shape = replace(getattr(self_test, name), layers=2, hidden=128, intermediate=64, vocab=512)
        monkeypatch.setattr(self_test, name, shape)
    monkeypatch.setattr(self_test, "_NEW_TOKENS", 6)
    monkeypatch.setattr(self_test, "_VOCABULARY", 3000)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_with_no_model_it_checks_every_form_of_weights_on_random_ones():
    findings = {finding.name: finding for finding in run_self_test()}
    assert all(finding.ok for finding in findings.values())
    assert {f"cpu {case}: replies" for case in ("dense", "int8", "int4", "nf4", "experts")} <= findings.keys()
    assert "times plain torch's, with native attention" in findings["cpu dense: replies"].detail
    assert findings["cpu dense: fused decoder layers"].ok
    assert {"cpu int8 cache: 8-bit KV cache", "cpu int8 cache: replies"} <= findings.keys()


def test_a_wrong_kernel_is_named_and_the_other_paths_still_pass(cards, tiny_model, monkeypatch):
    cards(Card(), Card())
    store = STAND_INS["store"]

    def rotating_wrongly(**arguments):
        store(**arguments | {"sin": None if arguments["sin"] is None else -arguments["sin"]})

    monkeypatch.setitem(STAND_INS, "store", rotating_wrongly)
    flags = ["--pipeline-parallel-size=2", "--max-num-seqs=4", "--max-model-len=64", "--dtype=float32"]
    result = CliRunner().invoke(cli, ["check", "--self-test", str(tiny_model), *flags])
    lines = result.output.splitlines()
    assert [line[:40] for line in lines if line.startswith("FAIL")] == [
        "FAIL  model: fused rotary  it is off by "
    ]
    for name in (
        "system",
        "cuda:1: sampling",
        "model: direct handover",
        "model: triton top-p",
        "model: CUDA graphs for prompts",
        "model: replies",
    ):
        assert any(line.startswith(f"ok    {name}  ") for line in lines), name
    assert result.exit_code == 1
