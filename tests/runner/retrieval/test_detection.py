"""What a model is for comes from its files, and whatever it is not for is refused in those words."""

import pytest
from transformers import AutoModelForCausalLM

from runner import InvalidRequestError, LLMPipeline, ModelLoadError, check_machine, run_self_test
from runner.checkpoint.storage.files import small_files
from tests.oracle import greedy
from tests.retrieval import save_decoder_embedder, save_embedder, save_reranker, write_json, write_modules


def test_each_model_says_what_it_is_for(embedder, reranker, tiny_llm):
    for call in (lambda: embedder.generate("a"), embedder.context, lambda: embedder.rerank("a", ["b"])):
        with pytest.raises(InvalidRequestError, match="this model is for embedding, not"):
            call()
    with pytest.raises(InvalidRequestError, match="for reranking, not embedding"):
        reranker.embed("a")
    with pytest.raises(InvalidRequestError, match="for generating text, not embedding"):
        tiny_llm.embed("a")


def with_module(folder, kind, path="2_Other"):
    write_json(folder / "modules.json", [{"path": path, "type": kind}])


def with_dense(folder, settings):
    write_modules(folder, "Pooling", "Dense")
    write_json(folder / "2_Dense/config.json", settings)


DAMAGE = {
    "SpladePooling module is not supported": lambda at: write_modules(at, "SpladePooling"),
    "custom.Pooling module is not supported": lambda at: with_module(at, "custom.Pooling"),
    "outside its folder": lambda at: with_module(at, "sentence_transformers.models.Dense", "../other"),
    "no Pooling module": lambda at: write_modules(at, "Normalize"),
    "1_Pooling/config.json is missing": lambda at: (at / "1_Pooling/config.json").unlink(),
    "'median', is none of": lambda at: write_json(at / "1_Pooling/config.json", {"pooling_mode": "median"}),
    "model.safetensors is damaged": lambda at: with_dense(at, {}),
    "modules.json is damaged": lambda at: (at / "modules.json").write_text("["),
    "3 labels": lambda at: ((at / "modules.json").unlink(), save_reranker(at, num_labels=3)),
    "os.abort, is not one of": lambda at: (
        (at / "modules.json").unlink(),
        save_reranker(at, sentence_transformers={"activation_fn": "os.abort"}),
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_an_encoder_that_cannot_be_served_is_refused_with_the_reason(tmp_path, message):
    DAMAGE[message](save_embedder(tmp_path))
    with pytest.raises(ModelLoadError, match=message):
        LLMPipeline(tmp_path)


@pytest.mark.parametrize(
    "save",
    [
        lambda at: write_modules(save_decoder_embedder(at), "SpladePooling"),
        lambda at: save_reranker(at, "qwen3", num_labels=3),
        lambda at: save_embedder(at, "bloom", auto_class=AutoModelForCausalLM),
    ],
    ids=["unknown module", "three labels", "not paged"],
)
def test_a_decoder_that_cannot_embed_goes_on_generating(tmp_path, caplog, save):
    save(tmp_path)
    with LLMPipeline(tmp_path) as llm:
        assert llm.info.tasks == ("generate",)
        assert len(llm.generate([5, 6], greedy(3)).token_ids) == 3
    assert "will generate text, but cannot" in caplog.text


def test_an_encoder_is_served_whole_when_ranks_are_asked_for(bert, caplog):
    with LLMPipeline(bert, tensor_parallel_size=2, threads=1) as llm:
        assert llm.embed("a").shape == (64,)
    assert "it is an encoder" in caplog.text


def test_check_says_what_the_model_is_for_and_tries_it(bert, cross_encoder):
    assert "for embedding in 64 dimensions (mean pooling)" in check_machine(bert)[-1].detail
    *_, last = run_self_test(cross_encoder)
    assert (last.ok, last.detail[:5]) == (True, "right")


def test_a_download_takes_the_modules_and_no_exported_copies():
    wanted = [
        "modules.json",
        "sentence_bert_config.json",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
    ]
    assert small_files([*wanted, "onnx/config.json", "onnx/model.onnx"], with_code=False) == wanted
