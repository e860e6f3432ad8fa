"""The baseline without batching: each request runs its own greedy `generate()` on its own thread.

Usage: thread_per_request.py MODEL PORT DTYPE
"""

import json
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer


def create_app(model_id: str, dtype: str) -> FastAPI:
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    model = AutoModelForCausalLM.from_pretrained(model_id, dtype=getattr(torch, dtype))
    app = FastAPI()

    @app.get("/health")
    def health() -> dict[str, str]:
        return {"status": "OK"}

    @app.post("/v1/chat/completions")
    def chat(body: dict[str, Any]) -> StreamingResponse:
        inputs = tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
        length = body["max_tokens"]
        options = dict(
            inputs, streamer=streamer, do_sample=False, max_new_tokens=length, min_new_tokens=length
        )
        threading.Thread(target=model.generate, kwargs=options).start()

        def events() -> Iterator[str]:
            for text in streamer:
                yield f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"
            yield f"data: {json.dumps({'choices': [], 'usage': {'completion_tokens': length}})}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


if __name__ == "__main__":
    model_id, port, dtype = sys.argv[1:]
    uvicorn.run(create_app(model_id, dtype), host="127.0.0.1", port=int(port), log_level="warning")
