"""Random LoRA adapters in PEFT's layout, and the model that each makes of its base.

dev/checks/adapters compares with PEFT itself.
"""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from runner import SamplingParams

PROMPT = list(range(3, 259, 7))
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)
# Each adapter's rank, and the ends of the layers' names that it changes.
FOUR = {
    "all": (8, ""),
    "wide": (17, ""),
    "query": (3, ("q_proj", "v_proj", "c_attn", "qkv_proj", "q_b_proj")),
    "one": (1, ""),
}


def read_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.requires_grad_(False)


def save_lora(folder, base, rank=4, targets="", seed=0, skipped=("kv_b_proj", "router")):
    """Returns `base` with the adapter merged into it. Llama 4's router is no plain linear layer."""
    model, generator, tensors = read_model(base), torch.Generator().manual_seed(seed), {}
    for name, module in model.named_modules():
        is_layer = (
            isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
        )
        if not is_layer or not name.endswith(targets) or name.endswith(skipped):
            continue
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        up = torch.randn((len(weight), rank), generator=generator) * weight.std() / 4
        down = torch.randn((rank, weight.shape[1]), generator=generator) / rank**0.5
        weight += 2 * up @ down
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "base_model_name_or_path": str(base)}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return model


def save_four(folder, base):
    """Their folders by name, and the merged models by name, with the base model's under None."""
    models = {None: read_model(base)}
    for seed, (name, (rank, targets)) in enumerate(FOUR.items()):
        models[name] = save_lora(folder / name, base, rank, targets, seed)
    return {name: folder / name for name in FOUR}, models


def error(model, prompt, choice):
    """The mean distance of a reply's log-probabilities from those that `model` gives its tokens."""
    tokens = list(choice.token_ids)
    logprobs = model(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0].log_softmax(1)
    expected = logprobs[range(len(prompt) - 1, len(prompt) + len(tokens) - 1), tokens]
    return float((torch.tensor([entry.logprob for entry in choice.logprobs]) - expected).abs().mean())


def assert_crowd_matches(llm, models, tolerance=1e-4):
    """Each has a prompt that all share and one of its own length, and all are sent at once."""
    names = [*models] * 2
    prompts = [PROMPT] * len(models) + [PROMPT[number : 3 * number + 1] for number in range(len(models))]
    before = llm.stats().steps
    replies = llm.generate_batch(prompts, GREEDY, adapter=names)
    assert llm.stats().steps - before < len(prompts) * GREEDY.max_tokens  # They shared steps.
    for name, prompt, reply in zip(names, prompts, replies, strict=True):
        assert error(models[name], prompt, reply.choices[0]) < tolerance, name
    for name, reply in zip(models, replies, strict=False):
        assert name is None or error(models[None], PROMPT, reply.choices[0]) > 2 * tolerance, name
