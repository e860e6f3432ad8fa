"""Check that lm-evaluation-harness gets the same log-likelihoods from the worker as from its `hf` backend.

PYTHON is the interpreter of an environment that has `lm-eval[api]`, torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, worker

TOLERANCE = 1e-3
QUESTIONS = {  # The right answer comes first.
    "The opposite of hot is": ["cold", "a kettle", "warmer than the sun"],
    "Two plus three makes": ["five", "6", "twenty-three, or thereabouts"],
    "Bees live together in a": ["hive", "kennel", "submarine"],
    "A French coffee house is called a": ["café", "Straße", "図書館"],
    "def double(x):\n    return x": ["* 2", "/ 0", "is None\n"],
    "The river rose for three days, and the village moved its animals up the hill. " * 6 + "They feared a": [
        "flood",
        "drought that would last all summer",
        "letter",
    ],
}


def write_task(folder: Path) -> None:
    rows = [json.dumps({"question": question, "answers": answers}) for question, answers in QUESTIONS.items()]
    data = folder / "questions.jsonl"
    data.write_text("\n".join(rows))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))  # JSON is YAML


def evaluate(python: str, folder: Path, backend: str, options: str) -> list[tuple[float, str]]:
    """Each answer's log-likelihood, and whether it is the greedy one."""
    say(f"Running the {backend} backend")
    command = [python, "-m", "lm_eval", "--model", backend, "--model_args", options, "--device", "cpu"]
    command += ["--tasks", str(folder / "local.yaml"), "--batch_size", "4"]
    command += ["--log_samples", "--output_path", str(folder / backend)]
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}  # The worker has fetched the model by now.
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"lm_eval failed:\n{done.stderr[-3000:]}")
    [log] = (folder / backend).rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    return [(float(score), str(greedy)) for sample in samples for score, greedy in sample["filtered_resps"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--model", default=REFERENCE_MODEL)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_task(folder)
        with worker(args.model, DTYPE="float32", SERVED_MODEL_NAME=args.model) as server:
            options = f"model={args.model},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
            ours = evaluate(args.python, folder, "local-completions", options)
        theirs = evaluate(args.python, folder, "hf", f"pretrained={args.model},dtype=float32")
    pairs = list(zip(ours, theirs, strict=True))
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    disagreements = sum(a[1] != b[1] for a, b in pairs)
    return conclude(
        [
            Check(
                f"Largest difference among {len(pairs)} log-likelihoods",
                f"{worst:.1e}",
                f"at most {TOLERANCE:g}",
                worst <= TOLERANCE,
            ),
            Check("Answers that only one backend calls greedy", str(disagreements), "0", not disagreements),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
