"""The processors and memory that this process may use, which a container limits below the host's."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def cpu_limit(root: Path = _ROOT) -> int:
    """How many threads can run at once without being throttled."""
    limits = [_allowed_processors()]
    for group in _control_groups(root, "cpu"):
        quota = _cpu_quota(group)
        if quota is not None:
            limits.append(max(1, quota))
    return min(limits)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be taken. Cached files count as free, because the kernel gives them up."""
    free = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        limit = _memory_limit(group)
        if limit is not None:
            free.append(max(0, limit - _anonymous_memory(group)))
    return int(min(free))


def size_text(count: float) -> str:
    """A number of bytes, for a person to read."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{max(count, 0):.0f} bytes"


def _allowed_processors() -> int:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):
        return len(process.cpu_affinity())
    return psutil.cpu_count() or 1


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and all above it, in either version's layout."""
    for line in _words(root / "proc/self/cgroup"):
        _, _, entry = line.partition(":")
        controllers, _, name = entry.partition(":")
        if not controllers:  # version 2
            mount = root / "sys/fs/cgroup"
        elif controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controller
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            yield mount / group


def _cpu_quota(group: Path) -> int | None:
    """In whole processors. Here and below, version 2's names come first."""
    words = _words(group / "cpu.max")
    if not words:
        words = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
    if len(words) != 2 or not words[0].isdigit():
        return None
    quota, period = map(int, words)
    return quota // period


def _memory_limit(group: Path) -> int | None:
    words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
    return int(words[0]) if words and words[0].isdigit() else None


def _anonymous_memory(group: Path) -> int:
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get("anon") or counts.get("total_rss") or 0)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
