"""What is too long, or is no text, is refused by name; truncation is that of transformers."""

import pytest
from numpy.testing import assert_allclose
from transformers import AutoTokenizer

from runner import InvalidRequestError, LLMPipeline, PoolingParams
from tests.retrieval import LIMIT, QUERY, TEXTS, own_embeddings, own_logits, save_embedder, write_json

CUT = PoolingParams(truncate_prompt_tokens=-1)
LONG = "".join(f"{number} " for number in range(20_000))


def test_a_text_may_fill_the_limit_and_not_exceed_it(embedder):
    assert embedder.prepare_embed("a" * (LIMIT - 2)).prompt_tokens == LIMIT
    with pytest.raises(InvalidRequestError, match=r"input\[1\] is too long.* 97 .* 96 tokens") as raised:
        embedder.embed(["a", "a" * (LIMIT - 1)])
    assert (raised.value.field, raised.value.code) == ("input", "context_length_exceeded")


def test_a_truncated_text_keeps_its_special_tokens(embedder, bert):
    assert_allclose(embedder.embed([LONG], CUT), own_embeddings(bert, [LONG[: LIMIT - 2]]), atol=1e-5)
    from_left = PoolingParams(truncate_prompt_tokens=10, truncation_side="left")
    assert_allclose(embedder.embed([LONG], from_left), own_embeddings(bert, [LONG[-8:]]), atol=1e-5)


@pytest.mark.parametrize("query", [QUERY, LONG[:17], LONG[:30]])
@pytest.mark.parametrize("limit", [30, 31])
def test_a_pair_is_truncated_longest_first(reranker, cross_encoder, query, limit):
    documents = [LONG[100 : 100 + length] for length in (3, 14, 17, 60)]
    params = PoolingParams(truncate_prompt_tokens=limit, use_activation=False)
    output = reranker.submit_pooling(reranker.prepare_rerank(query, documents, params)).result()
    expected = own_logits(cross_encoder, query, documents, truncation=True, max_length=limit)
    assert_allclose(output.values[:, 0], expected, atol=1e-4)


def test_a_query_and_its_documents_can_be_cut_apart(reranker):
    params = PoolingParams(max_tokens_per_query=4, max_tokens_per_doc=9)
    assert reranker.rerank(QUERY, [LONG], params) == reranker.rerank(QUERY[:4], [LONG[:9]])


def test_token_ids_are_read_as_they_are(embedder, bert):
    token_ids = AutoTokenizer.from_pretrained(bert)(TEXTS).input_ids
    assert_allclose(embedder.embed(token_ids), embedder.embed(TEXTS), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "params", "message"),
    [
        ([], {}, "input is empty"),
        (None, {}, "input must be a text or a list"),
        (["a", None], {}, r"input\[1\] must be text"),
        ([[1], "a"], {}, r"input\[1\] must be a list of token ids"),
        ([[1.5]], {}, "must be a list of token ids"),
        ([[]], {}, r"input\[0\] is empty"),
        ([[1, 272]], {}, "holds token 272, but this model's ids go from 0 to 271"),
        ([[-1]], {}, "holds token -1"),
        ([[1] * 97], {}, "too long"),
        (LONG, {}, "too long"),
        ("\ud800", {}, "lone surrogate"),
        ("a", {"dimensions": 65}, "exceeds this model's 64"),
        ("a", {"dimensions": 0}, "dimensions must be"),
        ("a", {"prompt_name": "query"}, "no prompt named 'query'"),
        ("abc", {"truncate_prompt_tokens": 2}, "beside 2 special tokens"),
    ],
    ids=range(15),
)
def test_a_bad_input_is_refused_by_name(embedder, inputs, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        embedder.embed(inputs, PoolingParams(**params))


def test_max_model_len_raises_the_limit_as_far_as_the_positions_go(tmp_path):
    save_embedder(tmp_path, "xlm-roberta")
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 50, "do_lower_case": True})
    with LLMPipeline(tmp_path, max_model_len=4096) as llm:
        assert llm.info.max_model_len == 127  # Its positions begin after the padding token's id.
        assert_allclose(llm.embed(["A" * 200], CUT), own_embeddings(tmp_path, ["a" * 125]), atol=1e-5)
