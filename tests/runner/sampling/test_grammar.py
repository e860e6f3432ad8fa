import json
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import psutil
import pytest
import torch

from runner import GenerationError, InvalidRequestError, OverloadedError, SamplingParams
from runner.sampling import grammar_cache
from runner.sampling.compiler import GrammarCompiler
from runner.sampling.grammar import grammar_source
from runner.sampling.sampler import sample
from tests.chat_formats import sentencepiece_tokenizer
from tests.e2e.worker import wait_until
from tests.sampling import END, PATHS, new_state, random_logits, run, tokens_of
from tests.tiny import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
VOCAB, WIDTH = len(TOKENIZER), 272


def new_compiler(max_seconds=60):
    return GrammarCompiler(
        TOKENIZER, vocab_size=WIDTH, eos_token_ids=[END], max_bytes=250_000, max_seconds=max_seconds
    )


COMPILER = new_compiler()


def compiled(compiler=COMPILER, **constraint):
    return compiler.compile(grammar_source(SamplingParams(**constraint)))


def write(grammar, path=sample, **settings):
    state, tokens = new_state(VOCAB, grammar=grammar, **settings), []
    for logits in random_logits(200, 1, WIDTH):
        tokens.append(run([logits], [state], path)[0][0].token)
        if tokens[-1] == END:
            return TOKENIZER.decode(tokens[:-1])
    pytest.fail("the reply did not end")


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}"}, r"\d{3}-[a-f]{2}"),
        ({"choice": ["oui", "naïve 😀", 'a "b"\n']}, 'oui|naïve 😀|a "b"\n'),
        ({"grammar": '\ufeffroot ::= "(" item ")"\r\nitem ::= [x-z]{1,3}\r\n'}, r"\([x-z]{1,3}\)"),
        ({"grammar": r'root ::= "\u00e9\[\\u0041" [\u0041\-]'}, r"é\[\\u0041[A-]"),
    ],
)
def test_replies_follow_the_constraint_and_end(constraint, pattern, path):
    for seed in range(5):
        assert re.fullmatch(pattern, write(compiled(**constraint), path, seed=seed))


def test_a_sentencepiece_vocabulary_is_constrained_by_its_bytes():
    tokenizer = sentencepiece_tokenizer()
    vocab = len(tokenizer)
    compiler = GrammarCompiler(tokenizer, vocab_size=vocab, eos_token_ids=[END], max_bytes=99, max_seconds=60)
    state = new_state(vocab, grammar=compiled(compiler, regex="é is P"))
    tokens = tokens_of(run(random_logits(9, 1, vocab), [state])[0])
    assert tokenizer.decode(tokens[: tokens.index(END)]) == "é is P"


def test_a_model_that_wants_whitespace_still_writes_an_object():
    bias = dict.fromkeys(TOKENIZER.encode(" \n\t\r"), 100) | {TOKENIZER.encode("}")[0]: 50}
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    assert json.loads(write(compiled(json_schema=schema), logit_bias=bias)) == {}


def test_min_tokens_holds_a_grammar_open_until_it_has_no_more_to_say():
    grammar = compiled(regex="a{1,5}")
    replies = [write(grammar, min_tokens=least, logit_bias={END: 100}) for least in (0, 3, 9)]
    assert replies == ["a", "aaa", "aaaaa"]


def test_a_token_outside_the_grammar_fails_only_its_own_sequence():
    grammar = compiled(regex="a{1,5}")
    broken, healthy = new_state(VOCAB, grammar=grammar), new_state(VOCAB, grammar=grammar)
    broken.advance(TOKENIZER.encode("b")[0])
    fault, draw = sample(torch.zeros(2, WIDTH), [broken, healthy])
    assert isinstance(fault, GenerationError)
    assert TOKENIZER.decode(draw.token) == "a"


def test_a_burst_of_one_constraint_shares_one_grammar():
    with ThreadPoolExecutor(4) as pool:
        grammars = list(pool.map(lambda _: compiled(regex="burst"), range(4)))
    assert all(grammar is grammars[0] for grammar in grammars)


CHAIN = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3500)} | {"3500": {}}


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("regex", "(a", "unclosed group"),
        ("regex", "\ud800", "surrogate"),
        ("regex", "a" * 250_001, "250,001 bytes.*250,000"),
        ("grammar", "root ::= missing", "'missing' not found"),
        ("grammar", "root ::= root", "no text can satisfy it"),
        ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("json_schema", {"const": {1}}, "JSON object"),
        ("json_schema", {"$ref": "#/$defs/0", "$defs": CHAIN}, "too deeply nested"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_constraint_is_refused_with_its_field_and_the_reason(field, value, reason):
    with pytest.raises(InvalidRequestError, match=reason) as refusal:
        compiled(**{field: value})
    assert refusal.value.field == field


def test_compiling_stops_at_the_time_limit():
    with pytest.raises(InvalidRequestError, match="MAX_GRAMMAR_SECONDS"):
        compiled(new_compiler(max_seconds=1e-6), regex="a")


LABELS = [f"label {number}" for number in range(2100)]


@pytest.mark.parametrize(
    "constraint",
    [{"choice": LABELS}, {"grammar": "root ::= " + " | ".join(map(json.dumps, LABELS))}],
    ids=["choice", "grammar"],
)
def test_thousands_of_labels_give_one_of_them(constraint):
    assert write(compiled(**constraint)) in LABELS


@pytest.fixture
def trials(monkeypatch):
    """Each child that is started. A regex's never ends."""
    children, popen = SimpleQueue(), subprocess.Popen

    def start(command, **options):
        children.put(child := popen(["sleep", "600"] if command[-1] == "regex" else command, **options))
        return child

    monkeypatch.setattr(subprocess, "Popen", start)
    return children


def test_large_compiles_leave_room_for_a_small_one_and_end_with_their_clients(trials):
    compiler, left = new_compiler(), threading.Event()
    sources = [grammar_source(SamplingParams(regex=letter * 20_000)) for letter in "abcde"]
    with ThreadPoolExecutor(5) as pool:
        large = [pool.submit(compiler.compile, source, left) for source in sources]
        running = trials.get()
        assert write(compiled(compiler, choice=["yes"])) == "yes"
        left.set()
        assert all("cancelled" in str(each.exception()) for each in large)
    assert running.poll() is not None


def test_a_refusal_is_remembered_for_a_minute_however_often_it_is_asked_for(trials, monkeypatch):
    compiler, began, counts = new_compiler(), time.monotonic(), []
    for seconds in (0, 40, 80):
        monkeypatch.setattr(grammar_cache, "time", SimpleNamespace(monotonic=lambda at=began + seconds: at))
        with pytest.raises(InvalidRequestError, match="not found"):
            compiled(compiler, grammar="root ::= missing")
        counts.append(trials.qsize())
    assert counts == [1, 1, 2]


def test_a_trial_that_works_for_all_its_time_is_refused_and_remembered(monkeypatch):
    children, popen = [], subprocess.Popen

    def start(command, **options):
        children.append(child := popen(["sh", "-c", "while :; do :; done"], **options))
        wait_until(lambda: psutil.Process(child.pid).cpu_times().user > 0.1, "it has used its time")
        return child

    monkeypatch.setattr(subprocess, "Popen", start)
    compiler = new_compiler(max_seconds=0.1)
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match="MAX_GRAMMAR_SECONDS"):
            compiled(compiler, regex="a")
    assert len(children) == 1


@pytest.mark.parametrize("trouble", [signal.SIGSTOP, signal.SIGKILL, signal.SIGTERM, "no process"], ids=repr)
def test_a_trial_that_is_paused_or_killed_can_be_tried_again_at_once(monkeypatch, trouble):
    popen = subprocess.Popen

    def start(command, **options):
        if trouble == "no process":
            raise BlockingIOError
        child = popen(command, **options)  # It cannot finish before it has been given its input.
        child.send_signal(trouble)
        return child

    compiler = new_compiler(max_seconds=0.5 if trouble == signal.SIGSTOP else 60)
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "Popen", start)
        with pytest.raises(OverloadedError, match=r"could not compile regex.*try again"):
            compiled(compiler, regex="a")
    compiler._max_seconds = 60
    assert write(compiled(compiler, regex="a")) == "a"


def test_waiting_too_long_for_a_turn_is_the_workers_fault_and_is_not_remembered():
    compiler = new_compiler(max_seconds=0.1)
    with compiler._turns, compiler._turns, pytest.raises(OverloadedError):
        compiled(compiler, regex="a")
    compiler._max_seconds = 60
    assert write(compiled(compiler, regex="a")) == "a"
