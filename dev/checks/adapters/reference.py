"""Runs beside PEFT: trains four adapters, and notes what it makes of each prompt with each, and with none."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

_QUESTIONS = ("What is the capital of France?", "Who are you?", "Name a colour, and say why you chose it.")
_NEW_TOKENS, _STEPS = 16, 10
# Each adapter's settings, and the answer that it is taught to give.
_ADAPTERS: dict[str, tuple[dict[str, Any], str]] = {
    "pirate": ({"r": 16, "lora_alpha": 32}, "Arr, that be a secret of the sea, matey."),
    "robot": ({"r": 16, "lora_alpha": 8, "use_rslora": True}, "BEEP. QUERY DENIED. BEEP."),
    "poet": (
        {"r": 8, "lora_alpha": 16, "rank_pattern": {"down_proj": 12}, "alpha_pattern": {"o_proj": 4}},
        "Ask the moon, for I am only rain.",
    ),
    "clerk": ({"r": 4, "lora_alpha": 64, "target_modules": ["q_proj", "v_proj"]}, "Please fill in form 12."),
}


def base_model(model: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def prompt_ids(tokenizer: Any, question: str) -> list[int]:
    messages = [{"role": "user", "content": question}]
    return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"])


def train(model: str, tokenizer: Any, settings: dict[str, Any], answer: str, folder: Path) -> None:
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | settings)
    network = get_peft_model(base_model(model), config)
    optimizer = torch.optim.AdamW([it for it in network.parameters() if it.requires_grad], lr=2e-3)
    target = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
    for step in range(_STEPS):
        prompt = prompt_ids(tokenizer, _QUESTIONS[step % 2])  # The last question is never trained on.
        labels = [-100] * len(prompt) + target
        network(input_ids=torch.tensor([prompt + target]), labels=torch.tensor([labels])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)


@torch.no_grad()
def replies(network: Any, tokenizer: Any, adapter: str | None) -> list[dict[str, Any]]:
    cases = []
    for question in _QUESTIONS:
        prompt = prompt_ids(tokenizer, question)
        output = network.generate(
            input_ids=torch.tensor([prompt]),
            max_new_tokens=_NEW_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, len(prompt) :].tolist()
        logprobs = torch.cat(output.logits).log_softmax(1)[range(len(tokens)), tokens].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        cases.append({"adapter": adapter, "question": question, "prompt": prompt, "tokens": tokens})
        cases[-1] |= {"logprobs": logprobs, "text": text}
    return cases


def main() -> None:
    model, folder = sys.argv[1], Path(sys.argv[2])
    tokenizer = AutoTokenizer.from_pretrained(model)
    cases = replies(base_model(model), tokenizer, None)
    for name, (settings, answer) in _ADAPTERS.items():
        train(model, tokenizer, settings, answer, folder / name)
        cases += replies(PeftModel.from_pretrained(base_model(model), folder / name), tokenizer, name)
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main()
