"""Turns the settings that speak of text into the sampler's rules, which speak of this model's tokens."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from runner.errors import InvalidRequestError
from runner.model.interface import ServedModel
from runner.request import Recipe
from runner.sampling.grammar import Grammar
from runner.sampling.rules import TokenRules
from runner.sampling.thinking import ThinkingBudget
from runner.text.vocabulary import token_bytes


def token_rules(
    model: ServedModel, recipe: Recipe, prompt: Sequence[int], grammar: Grammar | None
) -> TokenRules:
    return TokenRules(
        recipe.params,
        prompt=prompt,
        end_tokens=end_tokens(model, recipe),
        token_limit=model.token_limit,
        grammar=grammar,
        bad_words=_spellings(model.tokenizer, recipe.params.bad_words),
        thinking=_thinking_budget(model.tokenizer, recipe),
        top_filter=model.top_filter,
    )


def end_tokens(model: ServedModel, recipe: Recipe) -> frozenset[int]:
    """The tokens that end a reply. A finished grammar allows nothing but EOS, so there it always counts."""
    stop_tokens = frozenset(recipe.params.stop_token_ids)
    if recipe.params.ignore_eos and recipe.grammar_source is None:
        return stop_tokens
    return stop_tokens | model.eos_token_ids


def _spellings(tokenizer: Any, words: Sequence[str]) -> Iterator[list[int]]:
    """Each word's tokens at the start of a text, and after a space."""
    for word in filter(None, map(str.lstrip, words)):
        try:
            word.encode()
        except UnicodeEncodeError:
            message = "bad_words holds a lone surrogate, which is not valid Unicode"
            raise InvalidRequestError(message, "bad_words") from None
        for text in (word, f" {word}"):
            tokens = _encode(tokenizer, text)
            if tokens:
                yield tokens


def _thinking_budget(tokenizer: Any, recipe: Recipe) -> ThinkingBudget | None:
    budget, thinking = recipe.params.thinking_token_budget, recipe.reply_format.thinking
    if budget is None or thinking is None:
        return None
    return ThinkingBudget(
        tokens=budget,
        opener=thinking.opener.strip().encode(),
        closer=thinking.closer.strip().encode(),
        opened=thinking.opened,
        ending=tuple(_encode(tokenizer, recipe.reply_format.interruption)),
        token_bytes=partial(token_bytes, tokenizer),
    )


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
