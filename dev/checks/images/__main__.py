"""Ask a real model about drawn pictures through each API, and compare with transformers' generate().

    python -m dev.checks.images                    SmolVLM-256M, in float32
    python -m dev.checks.images --only photograph  the questions whose names hold that word

Each reply and each count of prompt tokens must equal transformers', and the reply must be right.
"""

import argparse
import sys

from dev.checks.images.questions import questions
from dev.checks.images.replies import Clients, from_transformers
from dev.results import Check, conclude, say
from dev.servers import worker

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD")
    args = parser.parse_args()
    asked = [question for question in questions() if any(word in question.name for word in args.only)]
    expected = from_transformers(args.model, asked)
    checks = []
    with worker(args.model, DTYPE="float32", SERVED_MODEL_NAME="model") as server:
        clients = Clients(server.url, "model")
        for question, wanted in zip(asked, expected, strict=True):
            replies = [
                ask(question) for ask in (clients.chat_completions, clients.responses, clients.messages)
            ]
            say(f"{question.name}: {question.text} {replies[0].text}")
            distinct = list(dict.fromkeys(replies))
            measured = "; ".join(f"{reply.text!r} after {reply.prompt_tokens:,} tokens" for reply in distinct)
            target = f"{wanted.text!r} after {wanted.prompt_tokens:,}, with {question.answer!r}"
            is_right = question.answer in replies[0].text.lower()
            checks.append(Check(question.name, measured, target, distinct == [wanted] and is_right))
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
