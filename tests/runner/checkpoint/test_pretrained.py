"""A template or a vocabulary is used in whichever file it comes."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece

from runner import InvalidRequestError, LLMPipeline, LoadOptions, SamplingParams
from runner.checkpoint.contents import open_checkpoint
from tests.tiny import save_tiny_model


@pytest.fixture
def bare(tmp_path):
    """A model with no tokenizer."""
    save_tiny_model(tmp_path, "mistral", vocab_size=320, eos_token_id=None)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    return tmp_path


def test_a_template_only_in_chat_template_json_is_used(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "Q: {{ messages[0].content }}"}))
    with LLMPipeline(folder) as llm:
        assert llm.tokenize([{"role": "user", "content": "Why?"}]) == llm.tokenize("Q: Why?")


def test_a_vocabulary_only_in_tokenizer_model_is_used(bare):
    lines = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(file := io.BytesIO()),
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        minloglevel=2,
    )
    (bare / "tokenizer.model").write_bytes(file.getvalue())
    (bare / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}'
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue()).encode("the lazy café")
    with LLMPipeline(bare) as llm:
        assert llm.tokenize("the lazy café") == [1, *expected]
        assert llm.generate("the", SamplingParams(max_tokens=9, regex="fox")).text == "fox"


def test_a_vocabulary_only_in_tekken_json_is_used_with_its_first_and_last_tokens(bare):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the"]
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    tekken = {
        "config": {"pattern": r" ?\p{L}+|.", "default_vocab_size": 263, "default_num_special_tokens": 4},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(it).decode()} for rank, it in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": it, "is_control": True} for rank, it in enumerate(specials)
        ],
    }
    (bare / "tekken.json").write_text(json.dumps(tekken))
    checkpoint = open_checkpoint(bare, LoadOptions())
    assert checkpoint.tokenizer.encode("the the!") == [1, 4 + 257, 4 + 258, 4 + ord("!")]
    assert checkpoint.eos_token_ids == {2}

    question = [{"role": "user", "content": "Why?"}]
    with LLMPipeline(bare) as llm, pytest.raises(InvalidRequestError, match="CHAT_TEMPLATE"):
        llm.tokenize(question)
    (bare / "mine.jinja").write_text("[INST]{{ messages[0].content }}")
    with LLMPipeline(bare, chat_template=bare / "mine.jinja") as llm:
        assert llm.detokenize(llm.tokenize(question)) == "[INST]Why?"
