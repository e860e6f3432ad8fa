import os
import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import app.server
from app.cli import cli
from app.vllm_flags import FLAGS


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Returns the settings and the needless flags of a line, or the error that it prints."""
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.chdir(tmp_path)

    def run(line):
        calls = []
        monkeypatch.setattr(app.server, "serve", lambda *arguments: calls.append(arguments))
        result = CliRunner().invoke(cli, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == (0 if calls or "--help" in line else 2)
        return calls[0] if calls else result.output

    return run


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (
            "--model a/b --download_dir=/m -tp 1 --dtype float",
            {"model_id": "a/b", "model_dir": Path("/m"), "dtype": "float32"},
        ),
        (
            "--max-model-len 8k --max-num-batched-tokens 2K",
            {"max_model_len": 8000, "max_num_batched_tokens": 2048},
        ),
        ("--kv-cache-dtype fp8_E5M2 --calculate-kv-scales", {"kv_cache_dtype": "int8"}),
        ("--language-model-only a/b", {"vision": "off", "model_id": "a/b"}),
        ("--max-model-len 25.6k", {"max_model_len": 25_600}),
        ("--max-model-len -1 a/b", {"max_model_len": None, "model_id": "a/b"}),
        ("-q bitsandbytes --load-format bitsandbytes", {"quantization": "nf4"}),
        ("-q AWQ_marlin --generation-config vllm", {"quantization": "none", "generation_config": "off"}),
        ("--chat-template t.jinja -pp 2", {"chat_template": Path("t.jinja"), "pipeline_parallel_size": 2}),
        ("""--default-chat-template-kwargs '{"enable_thinking": false}'""", {"reasoning_effort": "none"}),
        ("--enforce-eager a/b --tool-call-parser hermes", {"model_id": "a/b"}),
        ("a/b --served-model-name x y --port 1", {"served_model_name": ("x", "y"), "model_id": "a/b"}),
        ("--served-model-name x y --model a/b", {"served_model_name": ("x", "y"), "model_id": "a/b"}),
        (
            "--served-model-name x --served-model-name=y a/b",
            {"served_model_name": ("x", "y"), "model_id": "a/b"},
        ),
        ("--served-model-name 'x, y' a/b", {"served_model_name": ("x, y",), "model_id": "a/b"}),
        (
            "--runner-label --model --version 2 -- -odd",
            {"runner_label": "--model", "version": "2", "model_id": "-odd"},
        ),
        ("""--allowed-origins '["*"]'""", {"allowed_origins": ("*",)}),
    ],
)
def test_their_spelling_sets_our_settings(serve, line, expected):
    settings, _ = serve(line)
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    "line",
    [
        "m/n --enable-lora --lora-modules a=/x 'b=org/y z' --port 1",
        "--lora-modules=a=/x --lora_modules 'b=org/y z' m/n",
        """--lora-modules '{"name": "a", "path": "/x", "base_model_name": "m/n"}' 'b=org/y z' m/n""",
        """m/n --lora-modules '[{"name": "a", "path": "/x"}, {"name": "b", "path": "org/y z"}]'""",
        """m/n --lora-modules '{"a": "/x", "b": "org/y z"}'""",
        "m/n --lora-modules 'a=/x b=org/y z'",
        "m/n --lora-modules 'a=/x, b=org/y z'",
    ],
)
def test_adapters_in_each_spelling(serve, line):
    settings, _ = serve(line)
    assert (settings.model_id, settings.lora_modules) == ("m/n", {"a": "/x", "b": "org/y z"})


def test_adapters_need_names_of_their_own_and_get_spare_room_only_with_an_admin(serve):
    for mistake in ("/x", "a=", """'{"name": "a"}'""", "'[1]'"):
        assert "should be name=path" in serve(f"--lora-modules {mistake}")
    assert "a name of its own" in serve("--lora-modules a=/x A=/y")
    assert "stands for the base model" in serve("m/n --lora-modules m/n=/x")
    line = "--enable-lora --max-loras 2 --max-cpu-loras 6 --max-lora-rank 64"
    options = serve(f"{line} --admin-token t")[0].load_options()
    assert [options[name] for name in ("enable_lora", "max_loras", "max_lora_rank")] == [True, 6, 64]
    assert not serve(line)[0].load_options()["enable_lora"]


def test_rope_scaling_joins_the_other_overrides(serve):
    settings, _ = serve("""--hf-overrides '{"sliding_window": 8}' --rope-scaling '{"factor": 4}'""")
    assert settings.load_options()["hf_overrides"] == {"sliding_window": 8, "rope_scaling": {"factor": 4}}
    assert "should be a JSON object" in serve("--rope-scaling {factor:4}")
    assert "give --hf-overrides one JSON object" in serve("--hf-overrides.sliding_window 8")


def test_their_key_guards_the_worker_however_it_is_given(serve):
    def token(line=""):
        return serve(line)[0].auth_token.get_secret_value()

    Path(".env").write_text("VLLM_API_KEY=file\n")
    assert token() == "file"
    os.environ.update(VLLM_API_KEY="theirs", AUTH_TOKEN="")
    assert token() == "theirs"
    os.environ["AUTH_TOKEN"] = "ours"
    assert (token(), token("--api-key flag a/b")) == ("ours", "flag")


def test_all_that_cannot_be_honoured_is_refused_at_once_and_no_value_is_shown(serve):
    line = "a/b --cpu-offload-gb 8 --enable-sleep-mode --hf-token hush --api-key hush hush2 --capcity 3"
    error = serve(f"{line} --load-format tensorizer --allowed-methods GET POST --enable-prefix-caching")
    assert re.findall(r"^  (--[\w-]+)", error, re.M) == [
        *("--cpu-offload-gb", "--enable-sleep-mode", "--hf-token", "--api-key", "--capcity"),
        *("--load-format", "--allowed-methods"),
    ]
    assert "did you mean --capacity?" in error
    assert "hush" not in error
    assert all(line.partition(": ")[2] for line in error.splitlines()[1:])  # each says what to do


@pytest.mark.parametrize("key", FLAGS)
def test_every_entry_of_the_table_does_what_it_says(serve, key):
    value = "0.5" if "utilization" in key else "none" if key == "-q *" else "2"
    outcome, entry = serve(shlex.join(key.replace("*", value).split())), FLAGS[key]
    if entry is None:
        assert outcome == (serve("")[0], [key.removesuffix(" *")])
    elif isinstance(entry, str):
        assert outcome == serve(entry if " " in entry else f"{entry} {value}")
    else:
        assert entry.instead in outcome


def test_help_opens_with_the_ten_settings_that_matter(serve):
    first = serve("--help").partition("Most used settings")[2].partition("╰")[0]
    assert len(re.findall(r"^│ --[\w-]+", first, re.M)) == 10
    assert "--capacity" in first
