"""Tiny random models that take images, and what transformers alone makes of a conversation with images."""

import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.oracle import TINY_TOKENS, greedy
from tests.tiny import tiny_tokenizer

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
IMAGE, OPENER, CLOSER, OTHER = range(TINY_TOKENS, TINY_TOKENS + 4)  # the ids of a family's own tokens
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = _SIZES | {
    "vocab_size": 272,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
_TOWER = _SIZES | {"num_hidden_layers": 1, "patch_size": 4, "initializer_range": 0.2}
# The window is shorter than an image.
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = _WINDOWS | {
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 8,
    "use_bidirectional_attention": "vision",
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0},
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 4,
    "out_hidden_size": 64,
    "patch_size": 4,
    "num_position_embeddings": 64,
    "initializer_range": 0.2,
}
_QWEN_IDS = {"vision_start_token_id": OPENER, "vision_end_token_id": CLOSER, "video_token_id": OTHER}
_QWEN_TOKENS = ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>")
_QWEN_PIXELS = ("qwen2_vl.Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3200}})
_TILE_TOKENS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]


class Family(NamedTuple):
    config: dict
    tokens: tuple[str, ...]  # from IMAGE on
    placeholder: str
    image_processor: tuple[str, dict]


def _qwen(text, **tower):
    config = {"text_config": _TEXT | text, "vision_config": _QWEN_TOWER | tower, "image_token_id": IMAGE}
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(config | _QWEN_IDS, _QWEN_TOKENS, placeholder, _QWEN_PIXELS)


_FAMILIES = {
    "gemma3": Family(
        {
            "text_config": _TEXT | _WINDOWS,
            "vision_config": _TOWER | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
            "image_token_index": IMAGE,
            "boi_token_index": OPENER,
            "eoi_token_index": CLOSER,
        },
        ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "<start_of_image>",
        ("gemma3.Gemma3", {"size": {"height": 48, "width": 48}}),
    ),
    "gemma4": Family(
        {
            "text_config": _TEXT | _GEMMA4,
            "vision_config": _TOWER
            | {"num_key_value_heads": 4, "head_dim": 16, "position_embedding_size": 256}
            | {"pooling_kernel_size": 2, "standardize": True},
            "image_token_id": IMAGE,
            "boi_token_id": OPENER,
            "eoi_token_id": CLOSER,
        },
        ("<|image|>", "<|image>", "<image|>"),
        "<|image|>",
        ("gemma4.Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    ),
    "qwen3_5": _qwen(_HYBRID),
    "qwen3_vl": _qwen(_MROPE | {"num_hidden_layers": 3}, deepstack_visual_indexes=[0, 1]),
    "mistral3": Family(
        {
            "text_config": _TEXT | {"model_type": "mistral"},
            "vision_config": _TOWER | {"head_dim": 16, "image_size": 64},
            "image_token_index": IMAGE,
            "tie_word_embeddings": False,
        },
        ("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        "[IMG]",
        ("pixtral.Pixtral", {"patch_size": 4, "size": {"longest_edge": 64}}),
    ),
    "idefics3": Family(
        {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"image_size": 16},
            "image_token_id": IMAGE,
            "scale_factor": 2,
            "pad_token_id": 0,
        },
        ("<image>", "<fake_token_around_image>", "<global-img>", *_TILE_TOKENS),
        "<image>",
        ("idefics3.Idefics3", {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}),
    ),
}
FAMILIES = tuple(_FAMILIES)[:-1]
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_FAMILIES |= {
    "qwen3_vl_moe": _qwen(_MROPE | _EXPERTS, deepstack_visual_indexes=[0, 1]),
    "qwen3_5_moe": _qwen(_HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "smolvlm": _FAMILIES["idefics3"]._replace(
        image_processor=("smolvlm.SmolVLM", _FAMILIES["idefics3"].image_processor[1])
    ),
}
RELATIVES = ("qwen3_vl_moe", "qwen3_5_moe", "idefics3", "smolvlm")


def _class(path, module_prefix, suffix):
    package, name = path.split(".")
    return getattr(import_module(f"transformers.models.{package}.{module_prefix}_{package}"), name + suffix)


@cache
def _whole_processor(path):
    """Pixtral's imports one function from a module that needs torchvision. Its Pillow twin has it too."""
    needs_torchvision = "transformers.models.pixtral.image_processing_pixtral"
    with pytest.MonkeyPatch.context() as patch:
        twin = import_module(needs_torchvision.replace("processing_", "processing_pil_"))
        patch.setitem(sys.modules, needs_torchvision, twin)
        return _class(path, "processing", "Processor")


def save_seeing_model(folder, family, **text_settings) -> Path:
    """A float32 model with its tokenizer and image processor; the same weights every time."""
    settings, tokens, placeholder, (processor, processing) = _FAMILIES[family]
    config = AutoConfig.for_model(
        family,
        **settings
        | {
            "text_config": settings["text_config"] | text_settings,
            "vision_config": {**settings["vision_config"]},
        },
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
        for tensor in model.state_dict().values():
            if tensor.ndim == 1 or not tensor.any():  # Gemma 3's projection starts at zero.
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    _class(processor, "image_processing_pil", "ImageProcessorPil")(**processing).save_pretrained(folder)
    return Path(folder)


@cache
def noise(seed, size=(56, 40)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))


def user(*parts):
    """A message of texts and Pillow images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def plain_greedy(count, **settings):
    """Never an image's own token, which transformers would take for a placeholder."""
    return greedy(count, allowed_token_ids=tuple(range(TINY_TOKENS)), logprobs=0, **settings)


class SeeingOracle:
    """transformers' whole model, and its own processor's text for each image."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.model.generation_config = GenerationConfig(pad_token_id=0)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        self._kind = self.model.config.model_type.removesuffix("_moe")

    def inputs(self, messages):
        text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        parts = [part for it in messages if not isinstance(it["content"], str) for part in it["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        if not images:
            return {"input_ids": torch.tensor([self.tokenizer.encode(text)])}
        pixels, texts = self.process(images)
        first, *others = text.split(self._token(OPENER if self._kind == "gemma3" else IMAGE))
        text = first + "".join(image + after for image, after in zip(texts, others, strict=True))
        ids = torch.tensor([self.tokenizer.encode(text)])
        types = {"gemma3": "token_type_ids", "gemma4": "mm_token_type_ids"}
        types |= dict.fromkeys(("qwen3_5", "qwen3_vl"), "mm_token_type_ids")
        if self._kind in types:
            pixels[types[self._kind]] = (ids == IMAGE).long()
        return {"input_ids": ids, **pixels}

    def process(self, images):
        """The whole processors need torchvision, so their method for the text is lent its few attributes."""
        image, opener, closer = map(self._token, (IMAGE, OPENER, CLOSER))
        own, options = {"image_token": image, "image_processor": self.image_processor}, {}
        match self._kind:
            case "gemma3":
                processor = "gemma3.Gemma3"
                own["full_image_sequence"] = f"\n\n{opener}{image * 36}{closer}\n\n"
            case "gemma4":
                processor = "gemma4.Gemma4"
                own |= {"boi_token": opener, "eoi_token": closer}
            case "mistral3":
                processor, options = "pixtral.Pixtral", {"patch_size": 8}
                own |= {"patch_size": 4, "spatial_merge_size": 2}
                own |= {"image_break_token": opener, "image_end_token": closer}
            case "idefics3" | "smolvlm":
                processor, options, images = "idefics3.Idefics3", {"return_row_col_info": True}, [images]
                own |= {"image_seq_len": 4, "fake_image_token": opener, "global_image_tag": closer}
            case _:
                processor = "qwen3_vl.Qwen3VL"
        pixels = dict(self.image_processor(images, return_tensors="pt", **options))
        replace = _whole_processor(processor).replace_image_token
        count = len(images[0]) if isinstance(images[0], list) else len(images)
        texts = [replace(SimpleNamespace(**own), pixels, index) for index in range(count)]
        for name in ("num_crops", "num_soft_tokens_per_image", "rows", "cols"):
            pixels.pop(name, None)
        return pixels, texts

    def generate(self, messages, count):
        """The tokens of greedy `generate()`, and their log-probabilities."""
        inputs = self.inputs(messages)
        self.model.model.rope_deltas = None  # Qwen's models keep the last prompt's.
        output = self.model.generate(
            **inputs,
            attention_mask=torch.ones_like(inputs["input_ids"]),
            max_new_tokens=count,
            suppress_tokens=list(range(TINY_TOKENS, 272)),
            return_dict_in_generate=True,
            output_logits=True,
        )
        tokens = output.sequences[0, -count:]
        logprobs = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        return tuple(tokens.tolist()), logprobs.tolist()

    def check(self, messages, reply, tolerance=1e-3):
        """Log-probabilities too, since a wrong mask or position may leave the likeliest tokens alone."""
        tokens, logprobs = self.generate(messages, len(reply.token_ids))
        assert reply.usage.prompt_tokens == self.inputs(messages)["input_ids"].shape[1]
        for choice in reply.choices:
            assert choice.token_ids == tokens
            assert [entry.logprob for entry in choice.logprobs] == pytest.approx(logprobs, abs=tolerance)

    def _token(self, token_id):
        return self.tokenizer.convert_ids_to_tokens(token_id)
