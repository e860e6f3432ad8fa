"""When a tower is loaded, where it goes, and what the log says when it is left out."""

import json
import shutil
from dataclasses import replace

import gguf
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, BitsAndBytesConfig

from dev.card import Card
from runner import InvalidRequestError, LLMPipeline, ModelLoadError, check_machine
from runner.checkpoint.contents import open_checkpoint
from runner.model.memory.plan import plan_load
from runner.model.paged import request_inputs
from runner.model.vision import plan
from runner.options import LoadOptions
from tests.checkpoints import edit_json, edit_tensors, save_gguf, save_source
from tests.oracle import runtime_of
from tests.runner.vision.test_parity import ONE, SMALL, TEXTS, THREE
from tests.seeing import SeeingOracle, plain_greedy
from tests.tiny import CHATML

AUTO = SMALL | {"vision": "auto"}
GIB = 2**30


@pytest.fixture
def copy(seeing, tmp_path):
    return lambda family: shutil.copytree(seeing(family)[0], tmp_path / family)


def without_image_processor(folder, monkeypatch):
    (folder / "preprocessor_config.json").unlink()


def with_a_tensor_missing(folder, monkeypatch):
    edit_tensors(folder / "model.safetensors", lambda it: it.pop("model.visual.merger.linear_fc1.weight"))


def with_infinite_weights(folder, monkeypatch):
    edit_tensors(
        folder / "model.safetensors", lambda it: it["model.visual.pos_embed.weight"].fill_(torch.inf)
    )


def with_a_template_for_text(folder, monkeypatch):
    (folder / "chat_template.jinja").write_text(CHATML)


def with_wrong_rotary_positions(folder, monkeypatch):
    right = request_inputs._rotary_positions
    monkeypatch.setattr(request_inputs, "_rotary_positions", lambda spans: right(spans)[:1])


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_image_processor, "no preprocessor_config.json"),
        (with_a_tensor_missing, "linear_fc1.weight"),
        (with_infinite_weights, "not finite"),
        (with_a_template_for_text, "no place for an image"),
        (with_wrong_rotary_positions, "fails the probe with an image"),
    ],
)
def test_a_model_whose_images_would_be_wrong_serves_text(seeing, copy, monkeypatch, caplog, damage, reason):
    folder = copy("qwen3_vl")
    damage(folder, monkeypatch)
    with LLMPipeline(folder, **AUTO) as llm:
        assert not llm.info.vision
        assert reason in caplog.text
        seeing("qwen3_vl")[1].check(
            TEXTS[0], llm.generate([{"role": "user", "content": "Hi"}], plain_greedy(2))
        )
        with pytest.raises(InvalidRequestError, match="reads only text"):
            llm.generate(ONE)


@pytest.mark.parametrize("damage", [without_image_processor, with_a_template_for_text])
def test_on_refuses_to_start_without_images(copy, monkeypatch, damage):
    folder = copy("mistral3")
    damage(folder, monkeypatch)
    with pytest.raises(ModelLoadError, match="VISION is on, but"):
        LLMPipeline(folder, **SMALL)


def test_the_processors_files_may_be_in_their_other_forms(seeing, copy):
    """Older repositories name a class that needs torchvision, and newer ones nest its settings."""
    folder = copy("gemma4")
    settings, template = folder / "preprocessor_config.json", folder / "chat_template.jinja"
    nested = json.loads(settings.read_text()) | {"image_processor_type": "Gemma4ImageProcessorFast"}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": nested}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    settings.unlink(), template.unlink()
    with LLMPipeline(folder, **SMALL) as llm:
        seeing("gemma4")[1].check(ONE, llm.generate(ONE, plain_greedy(4)))


def test_off_reads_no_tower_and_shares_saved_states_with_on(seeing, caplog):
    folder, _ = seeing("mistral3")
    with LLMPipeline(folder, **SMALL | {"vision": "off"}) as blind, LLMPipeline(folder, **SMALL) as llm:
        assert (blind.info.vision, llm.info.vision, caplog.text) == (False, True, "")
        assert blind.info.weight_bytes < llm.info.weight_bytes
        with pytest.raises(InvalidRequestError, match="reads only text"):
            blind.submit(llm.prepare(ONE))
        with blind.context() as saved, llm.context() as restored:
            saved.eval("Some text, which fills more than one block.")
            restored.load_state(saved.save_state())
            assert restored.logits.allclose(saved.logits, atol=1e-4)


def test_on_names_what_a_gguf_model_lacks_and_an_mmproj_file_is_refused(tmp_path, tiny_model):
    with pytest.raises(ModelLoadError, match="it has no vision tower"):
        LLMPipeline(tiny_model, vision="on")
    model, _ = save_gguf(save_source(tmp_path / "source", "llama"), tmp_path / "model.gguf", "F16")
    with pytest.raises(ModelLoadError, match=r"tower \(mmproj\) is not supported"):
        LLMPipeline(model, vision="on")
    writer = gguf.GGUFWriter(tmp_path / "mmproj-F16.gguf", "clip")
    writer.add_tensor("v.patch_embd.weight", torch.zeros(4, 4).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ModelLoadError, match=r"is a vision tower \(mmproj\)"):
        LLMPipeline(tmp_path / "mmproj-F16.gguf")


def test_auto_gives_up_the_tower_only_for_context_that_it_would_take(seeing, monkeypatch, caplog):
    """The cache gets half of what is left, at 512 bytes a token."""
    folder, _ = seeing("mistral3")
    monkeypatch.setattr(plan, "_peak_bytes", lambda *_: 2**20)

    def loaded(**options):
        with LLMPipeline(folder, dtype="float32", max_memory={"cpu": 2_500_000}, **options) as llm:
            return llm.info.vision, llm.info.max_model_len

    assert loaded() == (False, 1024)
    assert "which would leave a context of" in caplog.text
    assert loaded(max_model_len=256) == (True, 256)
    assert loaded(kv_cache_bytes=2**17) == (True, 256)
    sees, context = loaded(vision="on")
    assert sees
    assert 256 < context < 1024


@pytest.fixture
def qwen3_vl_8b(copy):
    """Only for planning: 15 GiB of weights, a tower of 1 GiB, and 4.4 GiB of cache for 32,000 tokens."""
    folder = copy("qwen3_vl")
    text = {"num_hidden_layers": 36, "intermediate_size": 12_288, "num_key_value_heads": 8}
    text |= {"max_position_embeddings": 262_144}
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config={"out_hidden_size": 4096})
    config.image_token_id = 259
    config.save_pretrained(folder)
    size = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    edit_json(folder / "preprocessor_config.json", patch_size=16, size=size)
    (folder / "model.safetensors").unlink()
    save_file({"unused": torch.zeros(1)}, folder / "model.safetensors")
    checkpoint = open_checkpoint(folder, LoadOptions())
    checkpoint = replace(checkpoint, tensors=None, tower=replace(checkpoint.tower, tensors=None))
    return lambda **options: plan_load(checkpoint, LoadOptions(**options))


def test_the_plan_keeps_a_tower_unless_it_costs_layers_or_context(qwen3_vl_8b, cards, caplog):
    cards(Card(memory=48 * GIB), Card(memory=48 * GIB))
    roomy = qwen3_vl_8b(max_model_len=32_000)
    assert roomy.tower.size == roomy.footprint.tower_bytes
    assert 1 < roomy.tower.weight_bytes / GIB < 1.2
    assert roomy.device_map == {"": 0}
    assert roomy.tower.family.most_tokens == 16_000, "half of the context"

    cards(Card(memory=28 * GIB))
    assert qwen3_vl_8b().tower.family.most_tokens == 4096

    cards(Card(memory=24 * GIB))
    filling = qwen3_vl_8b()
    assert filling.tower.family.most_tokens == 2048
    assert filling.expected_context() >= 32_000

    cards(Card(memory=22 * GIB))
    assert qwen3_vl_8b().tower is None
    assert "a context under 32,000 tokens; lower MAX_MODEL_LEN" in caplog.text
    assert qwen3_vl_8b(max_model_len=8192).tower is not None

    cards(Card(memory=18 * GIB))
    alone, insisting = qwen3_vl_8b(), qwen3_vl_8b(vision="on")
    assert (alone.tower, alone.device_map) == (None, {"": 0})
    assert "would move layers off the GPUs" in caplog.text
    assert insisting.tower is not None
    assert "cpu" in insisting.device_map.values()


def test_the_first_of_two_cards_gives_layers_up_for_the_tower(qwen3_vl_8b, cards):
    cards(Card(memory=24 * GIB), Card(memory=24 * GIB))
    plans = [qwen3_vl_8b(vision=vision) for vision in ("off", "auto")]
    without, beside = (list(each.device_map.values()).count(0) for each in plans)
    assert plans[1].tower is not None
    assert beside < without


def test_check_reports_the_tower(seeing):
    assert "vision tower" in check_machine(seeing("mistral3")[0])[-1].detail


def test_on_two_cards_the_tower_leaves_one_slice_in_the_queue(seeing, cards, monkeypatch):
    folder, oracle = seeing("qwen3_vl")
    machine = cards(Card(), Card())
    monkeypatch.setattr("runner.model.vision.tower._SLICE_PRODUCTS", {"cuda": 1})
    places = {"model.language_model.embed_tokens": 0, "model.language_model.layers.0": 0}
    places |= {f"model.language_model.{part}": 1 for part in ("layers.1", "layers.2", "norm", "rotary_emb")}
    with LLMPipeline(folder, **SMALL, device_map=places | {"lm_head": 1}) as llm:
        assert list(llm.info.device_map) == ["cuda:0", "cuda:1"]
        oracle.check(THREE, llm.generate(THREE, plain_greedy(3)))
        (run,), waits = llm.prepare(ONE)._inputs.embeddings, []
        queue = machine.defaults[machine.cards[0]]
        runtime_of(llm).model.tower.encode(
            run.image, lambda _: waits.append(machine.has_waited(queue.point()))
        )
        assert len(waits) > 8
        assert all(waits)


def test_a_language_model_quantised_at_load_has_the_same_tower(seeing):
    folder, _ = seeing("qwen3_vl")
    with LLMPipeline(folder, **SMALL) as plain, LLMPipeline(folder, **SMALL, quantization="int8") as llm:
        replies = [each.generate(ONE, plain_greedy(1, prompt_logprobs=0)) for each in (plain, llm)]
        exact, rounded = (torch.tensor([it.logprob for it in each.prompt_logprobs[1:]]) for each in replies)
        assert 0 < (exact - rounded).abs().mean() < 0.1 * exact.std()
        (run,) = llm.prepare(ONE)._inputs.embeddings
        features = [runtime_of(each).model.tower.encode(run.image, lambda _: None) for each in (plain, llm)]
        assert features[0].equal(features[1])


def test_a_checkpoint_that_bitsandbytes_quantised_tower_and_all(seeing, copy):
    source, folder = seeing("mistral3")[0], copy("mistral3")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForImageTextToText.from_pretrained(
        source, quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder)
    oracle = SeeingOracle(source)
    oracle.model.load_state_dict(model.dequantize(torch.float32).state_dict())
    with LLMPipeline(folder, **SMALL, native_kernels="off") as llm:
        assert llm.info.quantization == "nf4"
        oracle.check(ONE, llm.generate(ONE, plain_greedy(4)), tolerance=0.01)  # Scales are held in 16 bits.


def test_an_adapter_that_was_trained_on_the_tower_too(seeing, tmp_path):
    base, _ = seeing("qwen3_vl")
    oracle, tensors, generator = SeeingOracle(base), {}, torch.Generator().manual_seed(0)
    for name in ("model.visual.blocks.0.attn.proj", "model.language_model.layers.0.self_attn.q_proj"):
        up, down = 0.2 * torch.randn((2, 64, 4), generator=generator)
        oracle.model.get_submodule(name).weight.data += up @ down.T
        tensors[f"base_model.model.{name}.lora_A.weight"] = down.T.contiguous()
        tensors[f"base_model.model.{name}.lora_B.weight"] = up.clone()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "base_model_name_or_path": str(base)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    with LLMPipeline(tmp_path, **SMALL) as llm:
        oracle.check(ONE, llm.generate(ONE, plain_greedy(4)))


def test_a_draft_model_drafts_after_images_without_a_tower_of_its_own(seeing):
    folder, oracle = seeing("qwen3_vl")
    with LLMPipeline(folder, **SMALL, draft_model=folder) as llm:
        assert runtime_of(llm).model.draft.tower is None
        oracle.check(THREE, llm.generate(THREE, plain_greedy(24)))
        assert llm.stats().guessed_tokens > 0
