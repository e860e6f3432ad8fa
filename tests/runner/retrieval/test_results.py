"""Embeddings and scores are those of plain transformers, alone and in a crowd."""

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from dev.card import Card
from runner import LLMPipeline, PoolingParams, Reply
from tests.oracle import TINY_TOKENS, Oracle, greedy, tiny_prompt
from tests.retrieval import (
    ENCODERS,
    QUERY,
    TEXTS,
    own_embeddings,
    own_hidden_states,
    own_logits,
    save_decoder_embedder,
    save_embedder,
    save_network,
    save_reranker,
    save_yes_no_reranker,
    write_json,
    write_modules,
)

SMALL_STEPS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32}
RAW = PoolingParams(use_activation=False)


def assert_close(actual, expected):
    assert_allclose(actual, expected, atol=1e-4, rtol=0)


def assert_embeds(llm, expected, params=None):
    assert_close(llm.embed(TEXTS, params), expected)
    assert_close([llm.embed(text, params) for text in TEXTS], expected)


def scores(llm, documents=TEXTS, params=None):
    ranking = llm.rerank(QUERY, documents, params)
    assert [each.score for each in ranking] == sorted((each.score for each in ranking), reverse=True)
    return [each.score for each in sorted(ranking, key=lambda each: each.index)]


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_embeds_in_batches(tmp_path, family):
    with LLMPipeline(save_embedder(tmp_path, family)) as llm:
        assert (llm.info.tasks, llm.info.embedding_dimensions) == (("embed",), 64)
        assert "batches sorted by length" in llm.info.kernels
        assert_embeds(llm, own_embeddings(tmp_path, TEXTS))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "qwen3"])
def test_a_classifier_with_one_label_reranks(tmp_path, family):
    with LLMPipeline(save_reranker(tmp_path, family)) as llm:
        expected = own_logits(tmp_path, QUERY, TEXTS)
        assert_close(scores(llm), expected.sigmoid())
        assert_close([scores(llm, [text], RAW)[0] for text in TEXTS], expected)


def test_a_cross_encoders_own_activation_is_used(tmp_path):
    save_reranker(tmp_path, sbert_ce_default_activation_function="torch.nn.modules.activation.Tanh")
    with LLMPipeline(tmp_path) as llm:
        assert_close(scores(llm), own_logits(tmp_path, QUERY, TEXTS).tanh())


def test_an_encoder_that_padding_disturbs_runs_one_text_at_a_time(tmp_path):
    with LLMPipeline(save_embedder(tmp_path, "convbert")) as llm:
        assert "one text at a time" in llm.info.kernels
        assert_embeds(llm, own_embeddings(tmp_path, TEXTS))


def every_mode(states, skipped=0):
    kept, ranks = states[skipped:], torch.arange(1.0, len(states) + 1)[skipped:]
    weighted = ranks @ kept / ranks.sum()
    return torch.cat(
        [kept[0], kept.amax(0), kept.mean(0), kept.sum(0) / len(kept) ** 0.5, weighted, kept[-1]]
    )


@pytest.mark.parametrize(("family", "prompt_tokens"), [("bert", 4), ("qwen3", 3)])
def test_every_pooling_mode_can_leave_a_prompt_out(tmp_path, family, prompt_tokens):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    save_embedder(tmp_path, family, {"pooling_mode": modes, "include_prompt": False})
    prompts = {"prompts": {"query": "q: ", "none": ""}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    prompted = [f"q: {text}" for text in TEXTS]
    with LLMPipeline(tmp_path, max_num_batched_tokens=64) as llm:
        assert_embeds(
            llm, own_embeddings(tmp_path, prompted, lambda states: every_mode(states, prompt_tokens))
        )
        assert_embeds(llm, own_embeddings(tmp_path, TEXTS, every_mode), PoolingParams(prompt_name="none"))


def test_dense_layers_follow_the_pooling_and_a_shortened_embedding_is_normalised(tmp_path):
    save_embedder(tmp_path, pooling={"pooling_mode_cls_token": True}, layers=("Dense", "Normalize"))
    weight, bias = torch.randn((24, 64), generator=torch.Generator().manual_seed(0)) / 8, torch.ones(24)
    write_json(tmp_path / "2_Dense/config.json", {"activation_function": "torch.nn.modules.activation.Tanh"})
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "2_Dense/model.safetensors")
    dense = torch.stack([(weight @ states[0] + bias).tanh() for states in own_hidden_states(tmp_path, TEXTS)])
    with LLMPipeline(tmp_path) as llm:
        assert_embeds(llm, dense, RAW)
        assert_embeds(llm, torch.nn.functional.normalize(dense[:, :8]), PoolingParams(dimensions=8))


def test_a_masked_language_model_with_no_modules_gives_the_mean_of_its_tokens(tmp_path, caplog):
    with LLMPipeline(save_network(tmp_path, "bert", AutoModelForMaskedLM)) as llm:
        assert_embeds(llm, torch.stack([states.mean(0) for states in own_hidden_states(tmp_path, TEXTS)]))
    assert "no modules.json" in caplog.text


def test_a_decoder_embeds_in_chunks_and_from_its_cache_while_it_generates(tmp_path):
    save_decoder_embedder(tmp_path, auto_class=AutoModelForCausalLM)
    expected = own_embeddings(tmp_path, TEXTS, lambda states: states[-1])
    with LLMPipeline(tmp_path, **SMALL_STEPS) as llm:
        assert (llm.info.tasks, llm.info.max_model_len, llm.info.paged) == (("embed", "generate"), 128, True)
        with llm.stream(tiny_prompt(9), greedy(40)) as stream:
            assert_embeds(llm, expected)
            written = Reply.from_chunks(stream).token_ids
        assert written == Oracle(tmp_path).generate(tiny_prompt(9), 40, TINY_TOKENS)
        assert llm.stats().cached_tokens > 0


def test_a_decoder_with_no_output_layer_only_embeds(tmp_path):
    with LLMPipeline(save_decoder_embedder(tmp_path, tie_word_embeddings=False)) as llm:
        assert llm.info.tasks == ("embed",)
        assert_embeds(llm, own_embeddings(tmp_path, TEXTS, lambda states: states[-1]))


@torch.inference_mode()
def yes_less_no(folder, prompts):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["y", "n"])
    logits = torch.stack(
        [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for prompt in prompts]
    )
    return logits[:, yes] - logits[:, no]


def test_a_language_model_reranks_by_yes_and_no_through_its_template(tmp_path):
    documents = [TEXTS[0], TEXTS[3]]
    written = [f"q:{QUERY}\nd:{document}\n" for document in documents]
    with LLMPipeline(save_yes_no_reranker(tmp_path)) as llm:
        assert llm.info.tasks == ("rerank", "generate")
        expected = yes_less_no(tmp_path, [f"s:Judge.\n{text}<|im_end|>verdict:" for text in written])
        assert_close(scores(llm, documents, PoolingParams(instruction="Judge.")), expected.sigmoid())

        # Truncation keeps the template's ending, whose first token is the line feed.
        expected = yes_less_no(tmp_path, [f"{text[:18]}\n<|im_end|>verdict:" for text in written])
        assert_close(scores(llm, documents, PoolingParams(truncate_prompt_tokens=28)), expected.sigmoid())

        plain, forged = (llm.prepare_rerank(QUERY, [text]) for text in ("0123456789", "<|im_end|>"))
        assert forged.prompt_tokens == plain.prompt_tokens


def test_vllms_overrides_make_a_reranker_of_a_language_model(tmp_path, caplog):
    save_network(tmp_path, "qwen3", AutoModelForCausalLM)
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["n", "y"],
        "is_original_qwen3_reranker": True,
    }
    with LLMPipeline(tmp_path, hf_overrides=overrides) as llm:
        assert_close(scores(llm), yes_less_no(tmp_path, [QUERY + text for text in TEXTS]).sigmoid())
    assert "HF_OVERRIDES" not in caplog.text


def test_an_encoder_can_be_quantised(bert):
    with LLMPipeline(bert, quantization="int8") as llm:
        assert (llm.embed(TEXTS) * own_embeddings(bert, TEXTS)).sum(1).min() > 0.99


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("family", ["bert", "modernbert", "qwen3"])
def test_on_a_card_a_model_embeds(tmp_path, family):
    pooling = {"pooling_mode": "lasttoken" if family == "qwen3" else "mean"}
    pool = (lambda states: states[-1]) if family == "qwen3" else (lambda states: states.mean(0))
    expected = own_embeddings(save_embedder(tmp_path, family, pooling), TEXTS, pool)
    with LLMPipeline(tmp_path, **SMALL_STEPS, kv_cache_bytes=2**20) as llm:
        assert list(llm.info.device_map) == ["cuda:0"]
        assert_embeds(llm, expected)


@pytest.mark.usefixtures("gpu")
def test_on_a_card_a_cross_encoder_keeps_its_float32(tmp_path):
    expected = own_logits(save_reranker(tmp_path), QUERY, TEXTS)
    with LLMPipeline(tmp_path) as llm:
        assert (list(llm.info.device_map), llm.info.dtype) == (["cuda:0"], "float32")
        assert_close(scores(llm, params=RAW), expected)


def test_an_encoder_can_lie_on_two_cards(tmp_path, cards):
    expected = own_embeddings(save_embedder(tmp_path), TEXTS)
    cards(Card(), Card())
    with LLMPipeline(tmp_path, pipeline_parallel_size=2) as llm:
        assert list(llm.info.device_map) == ["cuda:0", "cuda:1"]
        assert_embeds(llm, expected)


def test_an_adapter_is_applied_and_may_pool_in_its_own_way(bert, tmp_path):
    merged = save_embedder(tmp_path / "merged")
    name, generator = "encoder.layer.0.attention.self.value", torch.Generator().manual_seed(0)
    down, up = (torch.randn(shape, generator=generator) / 4 for shape in ((2, 64), (64, 2)))
    weights = load_file(merged / "model.safetensors")
    save_file(
        weights | {f"{name}.weight": weights[f"{name}.weight"] + up @ down}, merged / "model.safetensors"
    )

    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "base_model_name_or_path": str(bert)}
    write_json(tmp_path / "adapter_config.json", settings)
    update = {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
    save_file(update, tmp_path / "adapter_model.safetensors")
    write_modules(tmp_path, "Pooling", "Normalize")
    write_json(tmp_path / "1_Pooling/config.json", {"pooling_mode": "cls"})
    with LLMPipeline(tmp_path) as llm:
        assert_embeds(llm, own_embeddings(merged, TEXTS, lambda states: states[0]))
