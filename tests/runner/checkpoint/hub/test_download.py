import json
import os
import shutil
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from huggingface_hub import constants

from dev.card import Card
from runner import LLMPipeline, LoadOptions, ModelLoadError, check_machine, download_model
from runner.checkpoint.hub.download import resolve_model
from runner.checkpoint.storage.files import choose_gguf, large_files, small_files
from runner.model.loading import load_model
from tests.checkpoints import (
    gap,
    move_scheme_to_modelopt_file,
    own_logprobs,
    save_adapter,
    save_gguf,
    save_quantised,
    save_source,
    served,
)
from tests.runner.checkpoint.hub.mock_hub import running_hub

MODEL = "acme/tiny"
EXTRAS = {"pytorch_model.bin": b"1", "onnx/config.json": b"2", "README.md": b"3", "modeling.py": b"4"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("wide"), "llama")


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    with running_hub() as server:
        server.repositories[MODEL] = contents(tiny_model) | EXTRAS
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        file_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", file_url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        resolve = socket.getaddrinfo

        def only_the_mock(host, port, *args, **kwargs):
            assert (host, port) == server.server_address, "a request was about to leave the mock hub"
            return resolve(host, port, *args, **kwargs)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        yield server


@pytest.fixture
def models(tmp_path):
    return tmp_path / "models"


def test_download_fetches_only_what_serving_reads(hub, models, tiny_model, capfd):
    folder = download_model(MODEL, model_dir=models, progress=False)
    assert sorted(hub.downloads) == sorted(path.name for path in tiny_model.iterdir())
    assert folder.is_relative_to(models)
    assert capfd.readouterr() == ("", "")


def test_code_is_fetched_only_once_it_is_trusted(hub, models):
    assert not (resolve_model(MODEL, LoadOptions(model_dir=models)) / "modeling.py").exists()
    trusting = LoadOptions(model_dir=models, trust_remote_code=True)
    assert (resolve_model(MODEL, trusting) / "modeling.py").exists()


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (
            ["model.safetensors.index.json", "model-00001-of-00002.safetensors", "tokenizer.model"],
            ["consolidated.safetensors", "original/tokenizer.model", "pytorch_model.bin", "q4.gguf"],
        ),
        (["pytorch_model.bin", "vocab.json", "merges.txt"], ["tf_model.h5", "training_args.bin"]),
    ],
)
def test_one_format_of_weights_is_chosen(wanted, unwanted, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": wanted[1]}}))
    listing = wanted + unwanted
    assert {*small_files(listing, with_code=False), *large_files(listing, tmp_path)} == set(wanted)


def test_the_index_decides_which_shards_are_fetched(hub, tiny_model):
    files = hub.repositories[MODEL]
    files["layers-[0].safetensors"] = files.pop("model.safetensors")
    files["model-00001-of-00009.safetensors"] = b"left from an earlier upload"
    files["model.safetensors.index.json"] = json.dumps(
        {"weight_map": {"a": "layers-[0].safetensors"}}
    ).encode()
    assert gap(served(MODEL)[0], own_logprobs(tiny_model)) < 1e-4
    assert [name for name in hub.downloads if name.endswith("safetensors")] == ["layers-[0].safetensors"]


def test_an_index_may_not_name_a_file_outside_its_folder(hub):
    files = hub.repositories[MODEL]
    del files["model.safetensors"]
    files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": "../other.safetensors"}}).encode()
    with pytest.raises(ModelLoadError, match="outside its folder"):
        download_model(MODEL, progress=False)


GGUF_NAMES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-Q4_K.gguf", "m.f16.gguf", "m-BF16.gguf", "mmproj-F16.gguf"),
    *(
        "m-UD-Q4_K_XL.gguf",
        "Q8_0/m-Q8_0-00002-of-00002.gguf",
        "Q8_0/m-Q8_0-00001-of-00002.gguf",
        "config.json",
    ),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, 0),
        ("q4_k_m", 0),
        ("UD-Q4_K_M", 1),
        ("Q4_K", 2),
        ("F16", 3),
        ("m-BF16.gguf", 4),
        ("Q4_K_XL", 6),
        ("Q8_0", 8),
    ],
)
def test_a_tag_chooses_one_gguf_file(tag, chosen):
    assert choose_gguf(GGUF_NAMES, tag, MODEL) == GGUF_NAMES[chosen]


@pytest.mark.parametrize("draft", ["mtp-m", "MTP/mtp-m", "eagle3-m", "dflash-m"])
def test_a_draft_is_not_taken_for_the_model(draft):
    drafts = [f"{draft}-{kind}.gguf" for kind in ("Q4_K_M", "Q8_0", "BF16")]
    assert choose_gguf([*drafts, "m-Q5_K_M.gguf"], None, MODEL) == "m-Q5_K_M.gguf"
    assert choose_gguf([*drafts, *GGUF_NAMES], "BF16", MODEL) == "m-BF16.gguf"
    with pytest.raises(ModelLoadError, match="no GGUF files for 'Q8_0'"):
        choose_gguf([*drafts, "m-Q5_K_M.gguf"], "Q8_0", MODEL)


def test_a_model_that_includes_its_draft_is_chosen_if_there_is_no_other():
    assert choose_gguf(["m-mtp-Q4_K_M.gguf", "m-Q8_0.gguf"], None, MODEL) == "m-mtp-Q4_K_M.gguf"
    assert choose_gguf(["m-MTP-Q4_K_M.gguf", "m-Q4_K_M.gguf"], None, MODEL) == "m-Q4_K_M.gguf"


@pytest.mark.parametrize("name", ["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"])
def test_a_cached_gguf_file_is_found_without_its_draft(hub, wide, tmp_path, name):
    path, _ = save_gguf(wide, tmp_path / name, "Q8_0")
    hub.repositories["acme/gguf"] = {name: path.read_bytes(), "mtp-tiny-Q4_K_M.gguf": b"1"}
    fetched = download_model("acme/gguf", progress=False)
    hub.down = True
    assert resolve_model("acme/gguf", LoadOptions()) == fetched


def test_modelopts_own_file_is_fetched_and_completes_a_cache_that_lacks_it(hub, wide, tmp_path):
    folder, plain = save_quantised(wide, tmp_path, "modelopt fp8")
    move_scheme_to_modelopt_file(folder)
    hub.repositories["acme/fp8"] = contents(folder)
    (download_model("acme/fp8", progress=False) / "hf_quant_config.json").unlink()
    assert gap(served("acme/fp8")[0], own_logprobs(plain)) < 0.05

    hub.repositories["acme/awq"] = contents(folder)
    hub.repositories["acme/awq"]["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "W4A16_AWQ"}}'
    hub.downloads.clear()
    with pytest.raises(ModelLoadError, match="modelopt with W4A16_AWQ"):
        download_model("acme/awq", progress=False)
    assert "model.safetensors" not in hub.downloads


def test_a_gguf_file_is_fetched_by_its_tag_and_then_found_without_the_hub(hub, wide, tmp_path):
    path, model = save_gguf(wide, tmp_path / "tiny-Q8_0.gguf", "Q8_0")
    hub.repositories[MODEL] |= {path.name: path.read_bytes(), "tiny-Q4_0.gguf": b"1"}
    assert gap(served(f"{MODEL}:Q8_0")[0], own_logprobs(model)) < 0.05
    assert hub.downloads == [path.name]
    hub.requests.clear()
    assert resolve_model(f"{MODEL}:q8_0", LoadOptions()).name == path.name
    assert hub.requests == []
    assert (resolve_model(MODEL, LoadOptions()) / "model.safetensors").exists(), "no tag still means these"


def test_an_adapter_brings_its_base_model(hub, tiny_model, tmp_path):
    expected = own_logprobs(save_adapter(tmp_path / "adapter", MODEL, plain=tiny_model))
    hub.repositories["acme/lora"] = contents(tmp_path / "adapter")
    assert check_machine("acme/lora")[-1].ok
    assert not [name for name in hub.downloads if name.endswith("safetensors")]
    download_model("acme/lora", progress=False)
    hub.down = True
    assert gap(served("acme/lora")[0], expected) < 1e-4


@pytest.mark.parametrize(
    "fetch", [partial(download_model, progress=False), LLMPipeline], ids=["download", "serve"]
)
def test_what_cannot_be_read_is_refused_before_its_weights_are_fetched(hub, wide, tmp_path, fetch):
    files = hub.repositories[MODEL]
    config = json.loads(files["config.json"]) | {"quantization_config": {"quant_method": "exl3"}}
    path, _ = save_gguf(wide, tmp_path / "Q8_0.gguf", "Q8_0", {"general.architecture": "rwkv7"})
    files |= {"config.json": json.dumps(config).encode(), path.name: path.read_bytes()}
    for model, named in ((MODEL, "quantised as exl3"), (f"{MODEL}:Q8_0", "architecture 'rwkv7'")):
        with pytest.raises(ModelLoadError, match=named):
            fetch(model)
    assert hub.bytes_sent < len(files["model.safetensors"]) / 4


def test_a_full_cache_is_loaded_without_a_write_or_a_word_to_the_hub(hub, models):
    download_model(MODEL, model_dir=models, progress=False)
    hub.requests.clear()
    before = {path: path.lstat().st_mtime_ns for path in models.rglob("*")}
    assert load_model(MODEL, LoadOptions(model_dir=models, native_kernels="off")).info.model_id == MODEL
    assert hub.requests == []
    assert {path: path.lstat().st_mtime_ns for path in models.rglob("*")} == before


def test_model_dir_comes_before_the_default_cache(hub, models):
    default = download_model(MODEL, progress=False)
    assert resolve_model(MODEL, LoadOptions(model_dir=models)) == default
    own = download_model(MODEL, model_dir=models, progress=False)
    assert resolve_model(MODEL, LoadOptions(model_dir=models)) == own != default


def test_a_plain_folder_in_model_dir_is_found_by_name(hub, models, tiny_model):
    shutil.copytree(tiny_model, models / "mine")
    assert resolve_model("mine", LoadOptions(model_dir=models)) == models / "mine"


def test_a_read_only_model_dir_sends_a_download_to_the_default_cache(hub, models, monkeypatch):
    models.mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != models)  # root ignores a mode
    assert resolve_model(MODEL, LoadOptions(model_dir=models)).is_relative_to(constants.HF_HUB_CACHE)


@pytest.mark.parametrize("lost", ["model.safetensors", "tokenizer.json", "chat_template.jinja"])
def test_a_half_downloaded_model_is_reported_offline_and_completed_online(hub, models, lost):
    file = download_model(MODEL, model_dir=models, progress=False) / lost
    file.resolve().unlink()
    file.unlink()
    hub.down = True
    with pytest.raises(ModelLoadError, match=r"only partly in .*llm-runner download acme/tiny"):
        resolve_model(MODEL, LoadOptions(model_dir=models))
    hub.down = False
    hub.downloads.clear()
    resolve_model(MODEL, LoadOptions(model_dir=models))
    assert hub.downloads == [lost]


def test_download_settles_for_a_full_cache_when_the_hub_is_down(hub):
    folder = download_model(MODEL, progress=False)
    hub.down = True
    assert download_model(MODEL, progress=False) == folder


@pytest.mark.parametrize(
    ("model", "revision", "advice"),
    [
        ("acme/absent", None, "check the name"),
        ("acme/gated", None, "accept its terms .* HF_TOKEN"),
        ("acme/onnx", None, "transformers' format"),
        ("acme/gguf", None, "q4.gguf in acme/gguf is damaged"),
        ("acme/gguf:Q9", None, r"no GGUF files for 'Q9'.*it has q4\.gguf"),
        (MODEL, "v9", "no revision 'v9'"),
        ("/no/such/folder", None, "neither a folder nor a hub id"),
        ("", None, "neither a folder nor a hub id"),
    ],
)
def test_a_model_that_cannot_be_had_gets_one_line_of_advice(hub, model, revision, advice):
    hub.repositories |= {"acme/gated": hub.repositories[MODEL], "acme/gguf": {"q4.gguf": b"1"}}
    hub.repositories["acme/onnx"] = {"model.onnx": b"1"}
    hub.gated.add("acme/gated")
    with pytest.raises(ModelLoadError, match=advice) as caught:
        load_model(model, LoadOptions(revision=revision))
    assert "\n" not in str(caught.value)


def test_check_tells_whether_a_model_fits_without_its_weights(hub):
    findings = {finding.name: finding for finding in check_machine(MODEL)}
    assert all(findings[name].ok for name in ("torch", "cpu", "bitsandbytes", MODEL))
    assert "layers 0-1" in findings[MODEL].detail
    assert "int8 and nf4 work" in findings["bitsandbytes"].detail
    assert "model.safetensors" not in hub.downloads

    verdict = check_machine(MODEL, max_memory={"cpu": 1000})[-1]
    assert not verdict.ok
    assert "QUANTIZATION" in verdict.detail


def test_check_plans_by_rank_without_the_weights(hub):
    split, whole = (check_machine(MODEL, tensor_parallel_size=size, threads=1)[-1] for size in (2, 3))
    assert split.ok
    assert "of weights on each of 2 ranks" in split.detail
    assert whole.ok
    assert "fits without TENSOR_PARALLEL_SIZE=3 (" in whole.detail
    assert "cannot be split 3 ways" in whole.detail
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("gpus", "quantization", "ok"),
    [(0, "int8", True), (1, "int4", True), (1, "int8", False), (1, "nf4", False)],
)
def test_check_asks_for_bitsandbytes_only_where_it_is_used(cards, monkeypatch, gpus, quantization, ok):
    if gpus:
        cards(Card())
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    found = check_machine(quantization=quantization)[-1]
    assert (found.name, found.ok) == ("bitsandbytes", ok)


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("form", ["awq", "gguf"])
def test_check_sizes_a_model_on_the_hub_from_its_headers(hub, wide, tmp_path, form, takes_ranges):
    if form == "gguf":
        (folder := tmp_path / form).mkdir()
        save_gguf(wide, folder / "tiny.gguf", "Q4_K", {"general.description": "long " * 10_000})
    else:
        folder, _ = save_quantised(wide, tmp_path, form)
    files = hub.repositories["acme/small"] = contents(folder)
    hub.takes_ranges = takes_ranges
    assert check_machine("acme/small")[-1].detail == check_machine(folder)[-1].detail + "; not downloaded yet"
    assert not takes_ranges or hub.bytes_sent < max(map(len, files.values())) / 4


def test_check_goes_by_the_configuration_where_weights_have_no_header(hub):
    del hub.repositories[MODEL]["model.safetensors"]
    assert check_machine(MODEL)[-1].ok
    assert "pytorch_model.bin" not in hub.downloads


def test_downloading_needs_no_torch():
    code = "import sys; from runner import download_model; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
