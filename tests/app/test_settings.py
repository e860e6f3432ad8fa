import dataclasses
import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import app.server
from app.cli import cli
from app.settings import Settings, SettingsError, load_settings
from runner import LoadOptions

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": ""})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *(("USE_8BIT", text, True) for text in ("True", "1", "yes", "ON")),
        *(("KV_CACHE_BYTES", text, 24 * 2**30) for text in ("24GiB", "24 gib", "24Gi", str(24 * 2**30))),
        *(("KV_CACHE_BYTES", text, 1_500_000_000) for text in ("1.5GB", "1500M")),
        *(
            ("MAX_MEMORY", text, {0: 2000, 1: 3000, "cpu": 4096})
            for text in (
                "0=2KB, 1=3KB, CPU=4KiB",
                '{"0": "2KB", "1": 3000, "cpu": "4KiB"}',
                "cuda:0=2K,1:3K,cpu:4Ki",
            )
        ),
        ("MAX_MEMORY", "2KB", 2000),
        *(
            ("ALLOWED_ORIGINS", text, ("http://a:81", "http://[::1]"))
            for text in (
                '["http://a:81", "http://[::1]"]',
                "[http://a:81,http://[::1]]",
                "HTTP://A:81/, http://[::1]:80,",
            )
        ),
        ("MAX_MODEL_LEN", "auto", None),
        ("QUANTIZATION", "AWQ", "none"),
        ("CAPACITY", "", 32),
        ("CAPACITY", '"8"\r', 8),
        ("AUTH_TOKEN", " ", None),
        ("DTYPE", "BF16", "bfloat16"),
        ("SPECULATION", "False", "off"),
        ("OVERLOAD_STATUS", "500", 500),
    ],
)
def test_variables_work_as_people_write_them(name, text, value):
    os.environ[name] = text
    assert getattr(load_settings(), name.lower()) == value


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CAPACITY": "0"}, "CAPACITY=0: should be greater than 0"),
        ({"KV_CACHE_BYTES": "1,5GB"}, "KV_CACHE_BYTES=1,5GB: should be a size"),
        ({"MAX_MEMORY": "gpu=1GB"}, "0=20GiB"),
        ({"GPU_MEMORY_UTILIZATION": "85"}, "less than or equal to 1"),
        ({"ALLOWED_ORIGINS": "app.example"}, "such as https://"),
        ({"OVERRIDE_GENERATION_CONFIG": '{"temperature": -1}'}, "temperature must be"),
        ({"OVERRIDE_GENERATION_CONFIG": '{"num_beams": 2}'}, "cannot set 'num_beams', only temperature"),
        ({"SSL_KEYFILE": "key"}, "needs SSL_CERTFILE"),
        ({"PIPELINE": "text-to-image"}, "should be 'llm'"),
        ({"USE_8BIT": "true", "QUANTIZATION": "nf4"}, "contradicts"),
        ({"RUNNER_URL": "worker:8000"}, "http://"),
        ({"ORCHESTRATOR_SECRET": "hush", "RUNNER_PRICE": "1"}, "needs ORCHESTRATOR_URL, RUNNER_URL$"),
    ],
)
def test_bad_setting_is_named_in_one_line(variables, message):
    os.environ.update(variables)
    with pytest.raises(SettingsError, match=message) as caught:
        load_settings()
    assert "\n" not in str(caught.value)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_env_file_works_as_editors_save_it(encoding):
    lines = ["capacity = 3 # three", "", "# a note", "export AUTH_TOKEN='a$b #c'", 'HF_TOKEN="hf"', "PORT="]
    Path(".env").write_bytes("\r\n".join(lines).encode(encoding))
    settings = load_settings()
    assert (settings.capacity, settings.auth_token.get_secret_value(), settings.port) == (3, "a$b #c", 8000)
    assert os.environ["HF_TOKEN"] == "hf"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["PORT=1\n", "PORT=1\r\n\x1a", "PORT=1", "PORT=1\n# a note"])
@pytest.mark.parametrize("name", ["AUTH_TOKEN", "export auth_token", "VLLM_API_KEY", "vllm_api_key"])
def test_a_token_in_the_second_of_two_joined_files_guards_the_worker(encoding, ending, name):
    Path(".env").write_bytes(ending.encode(encoding) + f"{name}=hush\n".encode(encoding))
    settings = load_settings()
    assert (settings.port, settings.auth_token.get_secret_value()) == (1, "hush")


@pytest.mark.parametrize("name", ["vllm_api_key", "\ufeffAUTH_TOKEN", "\ufeffVLLM_API_KEY"])
def test_so_does_one_that_docker_passes_on_from_such_a_file(name):
    os.environ[name] = "hush"
    assert load_settings().auth_token.get_secret_value() == "hush"


def test_an_empty_flag_or_variable_does_not_take_the_files_token_away():
    Path(".env").write_text("AUTH_TOKEN=hush\n")
    os.environ["AUTH_TOKEN"] = '""'
    assert load_settings(auth_token="").auth_token.get_secret_value() == "hush"


@pytest.mark.parametrize(
    ("second_file", "message"),
    [
        (b"AUTH_TOKEN=hush", "line 1: AUTH_TOKEN is inside another value"),
        ("\n\u200bAUTH_TOKEN=hush".encode(), "line 2: the name holds an invisible character"),
        (b"\n" + "AUTH_TOKEN=hush".encode("utf-16-le"), "line 2: the name holds an invisible character"),
        ("AUTH_TOKEN=hush".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_join_that_would_lose_the_token_stops_the_start(second_file, message):
    Path(".env").write_bytes(b"HF_TOKEN=hf" + second_file)
    with pytest.raises(SettingsError, match=message) as caught:
        load_settings()
    assert "hush" not in str(caught.value)


def test_unreadable_env_line_stops_the_start_without_being_shown():
    Path(".env").write_text("PORT=1\n\nAUTH_TOKEN: hush\n")
    with pytest.raises(SettingsError, match=r"^\.env, line 3: expected NAME=value$"):
        load_settings()


def test_flags_beat_variables_which_beat_the_file(monkeypatch):
    served = []
    monkeypatch.setattr(app.server, "serve", lambda settings, _: served.append(settings))
    Path(".env").write_text("PORT=1\nCAPACITY=1\nMAX_N=1\n")
    os.environ.update(CAPACITY="2", MAX_N="2", MODEL_ID="a/b")
    assert CliRunner().invoke(cli, ["serve", "c/d", "--max-n", "3", "--use-8bit"]).exit_code == 0
    (settings,) = served
    assert (settings.port, settings.capacity, settings.max_n, settings.model_id) == (1, 2, 3, "c/d")
    assert settings.load_options()["quantization"] == "int8"


def test_defaults_are_the_librarys_and_every_load_option_but_the_device_map_is_a_setting():
    assert load_settings().load_options() | {"device_map": None} == dataclasses.asdict(LoadOptions())


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("org/name", "org/name"),
        ("/srv/private/mine/", "mine"),
        ("/models/models--org--name/snapshots/0a", "org/name"),
    ],
)
def test_public_name_holds_no_path(model, name):
    assert load_settings(model_id=model).model_name == name


def test_one_page_lists_every_setting_once_with_its_default():
    rows = re.findall(r"^\| `([A-Z0-9_]+)` \|([^|]*)\|", (ROOT / "docs/configuration.md").read_text(), re.M)
    assert sorted(name.lower() for name, _ in rows) == sorted(Settings.model_fields)
    defaults = load_settings()
    for name, cell in rows:
        if stated := re.fullmatch(r" `(.*)` ", cell):
            given = load_settings(**{name.lower(): stated[1]})
            assert getattr(given, name.lower()) == getattr(defaults, name.lower()), name
        else:  # words, or nothing, stand for a default that is not a fixed value
            assert not getattr(defaults, name.lower()) or name == "VERSION", name
