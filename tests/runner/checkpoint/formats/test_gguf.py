import io
import logging
import shutil

import pytest

from runner import LLMPipeline, LoadOptions, ModelLoadError, check_machine
from runner.checkpoint.contents import open_checkpoint
from runner.checkpoint.formats.gguf.header import read_header
from tests.checkpoints import gap, own_logprobs, save_gguf, save_source, served

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("llama"), "llama", rope_parameters=LLAMA3)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("mixtral"), "mixtral")


@pytest.fixture(scope="module")
def q8(llama, tmp_path_factory):
    return save_gguf(llama, tmp_path_factory.mktemp("q8") / "tiny-Q8_0.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("kind", "most"),
    [
        *((kind, 1.15) for kind in ("Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "NVFP4", "F16")),
        ("Q3_K", 1.2),
        ("IQ3_S", 1.35),
        ("Q2_K", 1.55),
    ],
)
def test_a_file_is_served_with_its_rotary_scaling_and_stays_small(llama, tmp_path, kind, most):
    path, model = save_gguf(llama, tmp_path / "tiny.gguf", kind)
    logprobs, info = served(path)
    assert gap(logprobs, own_logprobs(model)) < 0.05
    assert info.weight_bytes < most * path.stat().st_size
    assert info.quantization == ("none" if kind == "F16" else "gguf")


def test_experts_stay_quantised(mixtral, tmp_path):
    path, model = save_gguf(mixtral, tmp_path / "tiny.gguf", "Q4_0")
    assert gap(served(path, native_kernels="off")[0], own_logprobs(model)) < 2e-3
    assert served(path)[1].weight_bytes < 1.15 * path.stat().st_size


@pytest.mark.parametrize(
    ("gate", "up", "most"), [("Q4_0", "Q8_0", 1.25), ("IQ3_S", "Q3_K", 1.6), ("Q5_K", "IQ4_XS", 1.6)]
)
def test_experts_whose_gate_and_up_differ_in_type_stay_quantised(mixtral, tmp_path, gate, up, most, caplog):
    path, model = save_gguf(mixtral, tmp_path / "tiny.gguf", gate, up_kind=up)
    logprobs, info = served(path)
    assert gap(logprobs, own_logprobs(model)) < 0.05
    assert info.weight_bytes < most * path.stat().st_size
    assert "Dequantising" not in caplog.text


def test_three_bit_experts_stay_quantised_on_a_card(gpu, mixtral, tmp_path):
    path, model = save_gguf(mixtral, tmp_path / "tiny.gguf", "Q3_K")
    logprobs, info = served(path, max_num_batched_tokens=64)
    assert gap(logprobs, own_logprobs(model)) < 0.05
    assert info.weight_bytes < 1.2 * path.stat().st_size


def test_other_types_are_dequantised_with_a_log_line(llama, tmp_path, caplog):
    path, model = save_gguf(llama, tmp_path / "tiny.gguf", "IQ1_S")
    assert gap(served(path)[0], own_logprobs(model)) < 5e-3
    levels = [record.levelno for record in caplog.records if "15 of IQ1_S" in record.message]
    assert levels == [logging.WARNING]


def test_gates_beside_plain_up_projections_are_dequantised_with_a_log_line(mixtral, tmp_path, caplog):
    path, model = save_gguf(mixtral, tmp_path / "tiny.gguf", "IQ4_XS", up_kind="F16")
    assert gap(served(path)[0], own_logprobs(model)) < 0.05
    assert "(2 of IQ4_XS)" in caplog.text


def test_the_tokenizer_and_the_template_come_from_the_file(q8, llama, tmp_path):
    shutil.copy(llama / "tokenizer.json", tmp_path)  # another model's, which lacks the token "hi"
    checkpoint = open_checkpoint(shutil.copy(q8[0], tmp_path), LoadOptions())
    prompt = checkpoint.tokenizer.apply_chat_template([{"role": "user", "content": "hi"}])["input_ids"]
    assert checkpoint.tokenizer.decode(prompt) == "<|im_start|>user\nhi<|im_end|>\n"
    assert (prompt[0], prompt[-3:-1]) == (1, [259, 2])
    assert checkpoint.eos_token_ids == {0, 2}, "the file states only 0, but <|im_end|> ends a turn"


def test_a_file_in_parts_is_served_by_its_folder_or_any_part_and_needs_them_all(llama, tmp_path):
    _, model = save_gguf(llama, tmp_path / "tiny.gguf", "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    for name in (tmp_path, second):
        assert gap(served(name)[0], own_logprobs(model)) < 0.05
    third.unlink()
    with pytest.raises(ModelLoadError, match=f"lacks {third.name}"):
        LLMPipeline(first)


def test_a_state_belongs_to_its_file(q8, llama, tmp_path):
    with LLMPipeline(q8[0]) as llm, llm.context() as context:
        state = context.save_state()
    other, _ = save_gguf(llama, tmp_path / q8[0].name, "Q4_0")
    with LLMPipeline(other) as llm, llm.context() as context, pytest.raises(ValueError, match="weights"):
        context.load_state(state)


@pytest.mark.parametrize("kept", [0, 3, 30, 2000, 0.5, 0.999])
def test_a_file_that_is_cut_short_gets_one_line_from_check_and_serve_alike(q8, tmp_path, kept):
    whole = q8[0].read_bytes()
    (path := tmp_path / "tiny.gguf").write_bytes(
        whole[: kept if isinstance(kept, int) else int(kept * len(whole))]
    )
    with pytest.raises(ModelLoadError, match=r"tiny\.gguf is damaged or incomplete") as caught:
        LLMPipeline(path)
    assert check_machine(path)[-1].detail == str(caught.value)


def test_a_header_with_any_byte_changed_is_read_or_refused(q8):
    whole = q8[0].read_bytes()
    refused = 0
    for at in range(600):
        try:
            read_header(io.BytesIO(whole[:at] + b"\xff" + whole[at + 1 : 20_000]).read)
        except ValueError:
            refused += 1
    assert 100 < refused < 600


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7' cannot be read"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"llama.attention.head_count": None}, "does not describe a whole model"),
        ({"llama.block_count": 3}, "do not match its header.*layers.2"),
        ({"llama.block_count": 1}, "more layers than it states, such as model.layers.1"),
        ({"llama.block_count": 0}, "misstates its number of layers, 0"),
        ({"llama.block_count": 2_000_000_000}, "misstates its number of layers, 2,000,000,000"),
        ({"llama.feed_forward_length": 512}, "do not match its header"),
        ({"tokenizer.ggml.model": "rwkv"}, "cannot read the tokenizer"),
    ],
)
def test_a_file_that_cannot_be_served_says_why(llama, tmp_path, changes, message):
    path, _ = save_gguf(llama, tmp_path / "tiny.gguf", "Q8_0", changes)
    with pytest.raises(ModelLoadError, match=message):
        LLMPipeline(path)
