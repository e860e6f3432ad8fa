"""What a draft model gains for one stream, and costs a crowd. Prompt lookup is off on both sides.

python -m dev.drafting
python -m dev.drafting --prompts 4 --no-crowd
"""

import argparse
import asyncio
import json
import sys
import time
from collections.abc import Sequence
from urllib.request import Request, urlopen

from dev.compare_peers import Contender, measure
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, worker

_PROMPTS = (
    "Explain why the sky is blue to a ten-year-old.",
    "Write a Python function that merges two sorted lists.",
    "Write a short story about a lighthouse keeper.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show each step.",
    "Draft a polite email that asks my landlord to mend the heating.",
    "What are the main differences between TCP and UDP?",
    "Plan a weekend in Lisbon for two people who like food and museums.",
    "Give me a recipe for lentil soup.",
)
_WANTED = {0.0: 1.7, 0.7: 1.4}  # by temperature
_REPLY_TOKENS = 96


def ask(url: str, prompt: str, temperature: float) -> tuple[str, float]:
    """The reply, and the seconds from asking until it is whole."""
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": temperature, "seed": 1}
    data = json.dumps(body | {"max_tokens": _REPLY_TOKENS, "cache_prompt": False}).encode()
    request = Request(f"{url}/v1/chat/completions", data, {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]["content"], time.perf_counter() - start


def one_stream(urls: Sequence[str], prompts: Sequence[str], temperature: float) -> list[Check]:
    plain = drafted = 0.0
    same = 0
    for prompt in prompts:
        (expected, before), (text, after) = (ask(url, prompt, temperature) for url in urls)
        plain, drafted, same = plain + before, drafted + after, same + (text == expected)
        say(f"temperature {temperature}: {before:.1f} s, with the draft {after:.1f} s: {prompt}")
    wanted, name = _WANTED[temperature], f"temperature {temperature}"
    return [
        Check(f"Speed at {name}", f"{plain / drafted:.2f}×", f"{wanted}×", plain / drafted >= wanted),
        Check(f"Replies unchanged at {name}", str(same), str(len(prompts)), same == len(prompts)),
    ]


def crowd(urls: Sequence[str], model: str) -> Check:
    sides = [Contender(name, ["crowd"]) for name in ("plain", "with the draft")]
    for side, url in zip(sides, urls, strict=True):
        asyncio.run(measure(side, url, model, seed=0))
    plain, drafted = ((row := side.results["crowd"]) and row.tokens_per_second for side in sides)
    ratio = drafted / plain if plain and drafted else 0.0
    return Check("Speed on `crowd`", f"{ratio:.2f}×", "0.95×", ratio >= 0.95)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default=REFERENCE_MODEL)
    parser.add_argument("--prompts", type=int, default=len(_PROMPTS))
    parser.add_argument("--no-crowd", action="store_true")
    args = parser.parse_args()
    settings = {"SPECULATION": "off", "CAPACITY": 64, "SERVED_MODEL_NAME": args.model}
    with (
        worker(args.model, **settings, DRAFT_MODEL="") as plain,
        worker(args.model, **settings, DRAFT_MODEL=args.draft) as drafted,
    ):
        urls, prompts = (plain.url, drafted.url), _PROMPTS[: args.prompts]
        checks = [check for temperature in _WANTED for check in one_stream(urls, prompts, temperature)]
        return conclude(checks if args.no_crowd else [*checks, crowd(urls, args.model)])


if __name__ == "__main__":
    sys.exit(main())
