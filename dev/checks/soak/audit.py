"""Compares the clients' account with the log and /metrics, and counts what the worker holds."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any
from urllib.request import ProxyHandler, build_opener

import psutil
from prometheus_client.parser import text_string_to_metric_families

from dev.checks.soak.visits import Visit
from dev.results import Check, say
from dev.servers import Server

MEMORY_GROWTH = 0.01  # of resident memory, from one stretch of rounds to the next
_STRETCH = 3  # rounds; one alone varies by 2%, with what large images leave in the heap
_SECONDS_TO_SETTLE = 10


@dataclass(frozen=True)
class Holdings:
    places: int
    queued: int
    queued_bytes: int
    held_image_bytes: int
    blocks: int
    threads: int
    descriptors: int
    resident_mb: float = field(compare=False)

    def __str__(self) -> str:
        held = f"{self.places} places, {self.queued} queued, {self.blocks} blocks, {self.threads} threads"
        return f"{held}, {self.descriptors} descriptors, {self.resident_mb:.1f} MB"


def read_metrics(server: Server) -> Counter[str]:
    """Each metric, summed over its labels; requests are also counted under each outcome's name."""
    with build_opener(ProxyHandler({})).open(f"{server.url}/metrics", timeout=60) as reply:
        text = reply.read().decode()
    totals: Counter[str] = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            name = sample.name.removeprefix("llm_runner_")
            totals[name] += round(sample.value)
            if name == "requests_total":
                totals[sample.labels["outcome"]] += round(sample.value)
    return totals


def settled_holdings(server: Server) -> Holdings:
    """What the worker holds once it is idle and has stopped changing, or after a while if it never is."""
    process = psutil.Process(server.pid)
    deadline = time.monotonic() + _SECONDS_TO_SETTLE
    previous = None
    while True:
        metrics = read_metrics(server)
        time.sleep(0.3)  # for the worker to close that connection too
        memory = process.memory_info()
        now = Holdings(
            metrics["in_flight"],
            metrics["queued"],
            metrics["queued_bytes"],
            metrics["held_image_bytes"],
            metrics["cache_blocks_used"],
            process.num_threads(),
            process.num_fds(),
            (memory.rss - memory.shared) / 1e6,  # without files' pages, which the system takes back at will
        )
        is_settled = now == previous and not now.places and not now.blocks
        if is_settled or time.monotonic() > deadline:
            return now
        previous = now


def check_holdings(history: Sequence[Holdings]) -> list[Check]:
    first, last = history[0], history[-1]
    checks = []
    for name in ("places", "queued", "queued_bytes", "held_image_bytes", "blocks", "threads", "descriptors"):
        before = getattr(first, name) if name in ("threads", "descriptors") else 0
        after = getattr(last, name)
        label = name.replace("_", " ").capitalize()
        checks.append(Check(f"{label} at the end", str(after), f"{before}", after <= before))
    return [*checks, _check_memory([each.resident_mb for each in history])]


def _check_memory(sizes: Sequence[float]) -> Check:
    """The first half of the soak fills the caches."""
    before, after = fmean(sizes[-2 * _STRETCH : -_STRETCH] or sizes[:1]), fmean(sizes[-_STRETCH:])
    return Check(
        f"Resident MB: start, the last {_STRETCH} rounds' mean and the {_STRETCH} before",
        f"{sizes[0]:.1f}, {after:.1f} and {before:.1f}",
        f"at most {MEMORY_GROWTH:.0%} more in the last",
        after <= before * (1 + MEMORY_GROWTH),
    )


def check_accounts(server: Server, visits: Sequence[Visit]) -> list[Check]:
    metrics = read_metrics(server)
    entries, complaints = _read_log(server)
    by_id = {entry["request_id"]: entry for entry in entries}
    times_logged = Counter(entry["request_id"] for entry in entries)
    outcomes = Counter(entry["outcome"] for entry in entries)
    say(f"Outcomes: {dict(outcomes.most_common())}")
    exercised = ("cached_tokens_total", "preemptions_total", "accepted_guesses_total")
    say(f"Engine: { {name.removesuffix('_total'): metrics[name] for name in exercised} }")
    # A client that leaves early may never be noticed.
    miscounted = [v for v in visits if times_logged[v.id] > 1 or (v.status and not times_logged[v.id])]
    mismatched = [v for v in visits if v.status and v.id in by_id and not _agrees(v, by_id[v.id])]
    wrong = [f"{v.fault} ← {v.ask.path} {v.ask.data[-200:]!r}" for v in visits if v.fault]
    admitted = sum("completion_tokens" in entry for entry in entries)
    logged_tokens = sum(entry.get("completion_tokens", 0) for entry in entries)
    return [
        _none("Wrong replies", wrong),
        _none("Requests not logged exactly once", [f"{times_logged[v.id]} × {v}" for v in miscounted]),
        _none("Replies that differ from their log line", [f"{by_id[v.id]} ← {v}" for v in mismatched]),
        _none("Failures in the log", [*complaints, *(str(e) for e in entries if e["outcome"] == "failed")]),
        _equal("Requests in /metrics", metrics["requests_total"], len(entries)),
        *(_equal(f"… {name}", metrics[name], outcomes[name]) for name in sorted(outcomes)),
        _equal("Admitted requests in /metrics", metrics["request_seconds_count"], admitted),
        _equal("Completion tokens in /metrics", metrics["completion_tokens_total"], logged_tokens),
    ]


def check_waits(server: Server) -> list[Check]:
    """Each way in which a wait at the gate can end must have been tried."""
    entries, _ = _read_log(server)
    endings = Counter(entry["outcome"] for entry in entries if "gate_ms" in entry)
    checks = [_equal("Waits in /metrics", read_metrics(server)["gate_seconds_count"], endings.total())]
    for name in ("ok", "refused", "cancelled"):
        checks.append(Check(f"… that ended {name}", f"{endings[name]:,}", "some", endings[name] > 0))
    return checks


def _read_log(server: Server) -> tuple[list[Any], list[str]]:
    """The request lines, and every line that is a warning, an error or not JSON."""
    entries, complaints = [], []
    for line in server.log.read_text(errors="replace").splitlines():
        entry = json.loads(line) if line.startswith('{"') else {}
        if "request_id" in entry:
            entries.append(entry)
        elif entries and entry.get("level") != "INFO":
            complaints.append(line)
    return entries, complaints


def _agrees(visit: Visit, entry: Any) -> bool:
    logged = {name: entry.get(name, 0) for name in ("prompt_tokens", "completion_tokens")}
    logged["total_tokens"] = sum(logged.values())
    ended_well = visit.status != 200 or entry["outcome"] == "ok"
    return ended_well and entry["status"] == visit.status and (visit.usage or {}).items() <= logged.items()


def _none(name: str, faults: Sequence[str]) -> Check:
    for fault in faults[:8]:
        say(f"{name}: {fault:.3000}")
    return Check(name, str(len(faults)), "0", not faults)


def _equal(name: str, counted: int, logged: int) -> Check:
    return Check(name, f"{counted:,}", f"{logged:,}, as logged", counted == logged)
