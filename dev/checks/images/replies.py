"""One question's greedy reply: from transformers, and from a worker through each API."""

import base64
from typing import Any, NamedTuple

import anthropic
import openai

from dev.checks.images.questions import Question
from dev.pictures import data_url

MAX_TOKENS = 24


class Reply(NamedTuple):
    text: str
    prompt_tokens: int


def from_transformers(model_id: str, questions: list[Question]) -> list[Reply]:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(model_id)
    model = AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.float32)
    replies = []
    for question in questions:
        content = [*({"type": "image"} for _ in question.pictures), {"type": "text", "text": question.text}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [picture.shown.convert("RGB") for picture in question.pictures]
        inputs = processor(text=text, images=images, return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        ids = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)[0, length:]
        replies.append(Reply(processor.decode(ids, skip_special_tokens=True).strip(), length))
    return replies


class Clients:
    def __init__(self, url: str, model_id: str) -> None:
        self._openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self._anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self._model = model_id

    def chat_completions(self, question: Question) -> Reply:
        urls = [data_url(picture.file) for picture in question.pictures]
        content: list[Any] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        content.append({"type": "text", "text": question.text})
        reply = self._openai.chat.completions.create(
            model=self._model,
            messages=[{"role": "user", "content": content}],
            max_tokens=MAX_TOKENS,
            temperature=0,
        )
        assert reply.usage
        return Reply((reply.choices[0].message.content or "").strip(), reply.usage.prompt_tokens)

    def responses(self, question: Question) -> Reply:
        urls = [data_url(picture.file) for picture in question.pictures]
        content: list[Any] = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in urls]
        content.append({"type": "input_text", "text": question.text})
        reply = self._openai.responses.create(
            model=self._model,
            input=[{"role": "user", "content": content}],
            max_output_tokens=MAX_TOKENS,
            temperature=0,
        )
        assert reply.usage
        return Reply(reply.output_text.strip(), reply.usage.input_tokens)

    def messages(self, question: Question) -> Reply:
        """Streamed, and with the prompt's length from the route that counts tokens."""
        content: list[Any] = []
        for picture in question.pictures:
            data = base64.b64encode(picture.file).decode()
            content.append(
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
            )
        content.append({"type": "text", "text": question.text})
        asked: Any = {"model": self._model, "messages": [{"role": "user", "content": content}]}
        count = self._anthropic.messages.count_tokens(**asked)
        with self._anthropic.messages.stream(
            **asked, max_tokens=MAX_TOKENS, extra_body={"temperature": 0}
        ) as stream:
            return Reply(stream.get_final_text().strip(), count.input_tokens)
