import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from runner import ModelLoadError
from runner.engine.plan import Plan
from runner.model import local
from tests.runner.model.steps import load, own_logits, own_model, random_tokens, relative_error, span

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head size, float32


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


@pytest.mark.filterwarnings("error")
def test_loading_logs_the_budget_the_map_and_the_cache_and_prints_nothing(tiny_model, caplog, capfd):
    caplog.set_level(logging.INFO, "runner")
    info = load(tiny_model, kv_cache_bytes=4096 * TOKEN_BYTES, native_kernels="off").info
    assert (info.cache_tokens, info.cache_bytes, info.vocab_size) == (4096, 4096 * TOKEN_BYTES, 272)
    for line in ("budget: 1.0 GiB on cpu", "cpu: embed_tokens, layers 0-1", "Cache: 4,096 tokens"):
        assert line in caplog.text
    assert max(record.levelno for record in caplog.records) == logging.INFO
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({}, 2048),
        ({"max_model_len": 100}, 100),
        ({"max_model_len": 8192}, 2048),
        ({"kv_cache_bytes": 64 * TOKEN_BYTES}, 64),
        ({"kv_cache_bytes": 64 * TOKEN_BYTES, "max_model_len": 100}, 64),
    ],
)
def test_the_context_fits_both_the_model_and_the_cache(tiny_model, options, context):
    assert load(tiny_model, native_kernels="off", **options).info.max_model_len == context


def test_threads_default_to_the_containers_limit(tiny_model, monkeypatch):
    monkeypatch.setattr(local, "_TORCH_THREADS", 64)
    monkeypatch.setattr(local, "cpu_limit", lambda: 2)
    load(tiny_model, threads=None, native_kernels="off")
    assert torch.get_num_threads() == 2


def test_every_end_token_in_the_models_files_counts(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[5, 6, 7])
    edit_json(folder / "config.json", eos_token_id=8)
    assert load(folder, native_kernels="off").eos_token_ids == {2, 5, 6, 7, 8}


def test_an_end_token_that_no_file_states_does_not_count(folder):
    (folder / "generation_config.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["eos_token_id"]  # Llama's class fills in 2
    (folder / "config.json").write_text(json.dumps(config))
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    assert load(folder, native_kernels="off").eos_token_ids == {0}


@pytest.mark.parametrize("kernels", ["off", "auto"])
@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.1), ("nf4", 0.6)])
def test_quantised_weights_are_smaller_and_run_quietly(tiny_model, caplog, quantization, limit, kernels):
    plain = load(tiny_model, native_kernels="off").info
    loaded = load(tiny_model, quantization=quantization, native_kernels=kernels)
    assert (loaded.info.quantization, loaded.info.paged) == (quantization, True)
    assert loaded.info.weight_bytes < plain.weight_bytes / 2
    tokens = random_tokens(30)
    logits = loaded.executor.forward(Plan([span(0, tokens, outputs=30)])).logits
    assert 1e-3 < relative_error(logits, own_logits(own_model(tiny_model), tokens)) < limit
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


DAMAGE = {
    "model.safetensors is damaged or incomplete": lambda at: cut_short(at / "model.safetensors"),
    "lacks model.safetensors": lambda at: (at / "model.safetensors").unlink(),
    "lacks tokenizer.json": lambda at: (at / "tokenizer.json").unlink(),
    "cannot read the configuration": lambda at: cut_short(at / "config.json"),
    "cannot read the tokenizer": lambda at: cut_short(at / "tokenizer.json"),
    "such as model.norm.weight": lambda at: edit_weights(at, lambda all: all.pop("model.norm.weight")),
    "do not match config.json": lambda at: edit_json(at / "config.json", intermediate_size=96),
    "not finite": lambda at: edit_weights(at, lambda all: all["model.norm.weight"].fill_(torch.nan)),
    "no text-generation model": lambda at: edit_json(at / "config.json", model_type="unheard_of"),
    "choose a causal language model": lambda at: edit_json(at / "config.json", model_type="t5"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_ends_with_one_line_that_says_so(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(ModelLoadError, match=message) as caught:
        load(folder, native_kernels="off")
    assert "\n" not in str(caught.value)


def test_a_missing_shard_is_named(folder):
    model = own_model(folder)
    model.save_pretrained(sharded := folder / "sharded", max_shard_size="200KB")
    shutil.copy(folder / "tokenizer.json", sharded)
    (lost := sorted(sharded.glob("model-*"))[-1]).unlink()
    with pytest.raises(ModelLoadError, match=f"lacks {lost.name}"):
        load(sharded)


def test_a_models_own_code_is_not_run_unless_trusted(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(ModelLoadError, match="TRUST_REMOTE_CODE"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"max_memory": {"cpu": 100_000}}, "raise MAX_MEMORY"), ({"kv_cache_bytes": 10}, "less than one block")],
)
def test_too_little_memory_names_the_setting_to_raise(tiny_model, options, message):
    with pytest.raises(ModelLoadError, match=message):
        load(tiny_model, native_kernels="off", **options)
