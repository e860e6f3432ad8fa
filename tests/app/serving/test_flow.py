"""A client of a lightly loaded GPU sees each token as it comes."""

import threading
import time

from dev.card import Card
from tests.app.server import serving
from tests.oracle import runtime_of

TOKENS = 12


def test_no_token_waits_for_the_next_ones(cards, tiny_model, monkeypatch):
    """The engine runs a step ahead of its tokens. Here it may go no further before the client has them."""
    cards(Card())
    received, in_time = threading.Semaphore(2), []
    options = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128, "speculation": "off"}
    with serving(tiny_model, **options) as server:
        executor = runtime_of(server.worker.llm).model.executor
        forward = executor.forward

        def forward_after_the_client(plan, drawn):
            time.sleep(0.002)  # as a real step takes at least
            in_time.append(all(in_time) and received.acquire(timeout=20))
            return forward(plan, drawn)

        monkeypatch.setattr(executor, "forward", forward_after_the_client)
        letter = server.worker.llm.tokenize("a")
        body = {"prompt": "b", "max_tokens": TOKENS, "allowed_token_ids": letter, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if '"text":"a"' in line:
                    received.release()
    assert in_time == [True] * TOKENS
