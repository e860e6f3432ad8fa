"""The benchmarks' driver counts only whole runs, and takes its ratios within a round."""

from dev.bench.contenders import Contender
from dev.bench.driver import compare
from dev.bench.figures import Figures
from dev.bench.shapes import SHAPES, shrunk, write_model
from dev.bench.workloads import THROUGHPUT, Load, Perplexity


def test_a_slow_round_does_not_change_a_ratio(capsys):
    figures = Figures(["old", "new"])
    for speeds in [(100, 150), (10, 16), (50, 70), (80, None)]:
        figures.begin_round()
        for column, speed in enumerate(speeds):
            figures.add(column, "solo", {THROUGHPUT: speed})
    figures.print()
    assert "| Tokens/s | `solo` | 65 | 70, 1.500× (1.400–1.600) |" in capsys.readouterr().out


def test_a_random_model_serves_and_a_run_with_too_few_tokens_or_an_error_does_not_count(tmp_path, capsys):
    write_model(shrunk(SHAPES["qwen3-30b-a3b-awq"]), tmp_path / "model")
    (tmp_path / "text").write_text("w50 w60 river w70")
    workloads = {
        "words": Load(2, 3, (4, 8), (3, 5), shared_tokens=4),
        "ids": Load(2, 3, (4, 8), (3, 5), token_ids=range(512)),
        "too long": Load(1, 1, (30, 30), (5, 5), token_ids=range(512)),
        "perplexity": Perplexity(tmp_path / "text"),
    }
    with Contender.parse("MAX_MODEL_LEN=32").running(str(tmp_path / "model"), tmp_path) as server:
        assert server.start_figures()["Weights, MiB"] < 2
        contenders = [Contender.parse(server.url), Contender.parse(f"{server.url} temperature=-1")]
        figures = compare(contenders, "", workloads, rounds=1)
    counted = [name for name in workloads for column in (0, 1) if figures.median(THROUGHPUT, name, column)]
    assert (counted, figures.failures) == (["words", "ids"], 5)
    assert 100 < figures.median("Perplexity", "perplexity", 0) < 10_000  # about the vocabulary's size
    assert "too long DOES NOT COUNT: a reply had 2 of 5 tokens" in capsys.readouterr().out
