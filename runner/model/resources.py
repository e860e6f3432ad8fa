"""The processors and memory that this process may use, which a container limits below the host's."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")


def cpu_limit(root: Path = _ROOT) -> int:
    """How many threads can run at once without being throttled."""
    process = psutil.Process()
    limits = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1]
    for group in _control_groups(root, "cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(max(1, int(quota[0]) // int(quota[1])))
    return min(limits)


def free_memory(root: Path = _ROOT) -> int:
    """Bytes that can still be taken. Cached files count as free, because the kernel gives them up."""
    free = [psutil.virtual_memory().available]
    for group in _control_groups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            counts = dict(zip(words[::2], words[1::2], strict=False))
            free.append(max(0, int(limit[0]) - int(counts.get("anon") or counts.get("total_rss") or 0)))
    return int(min(free))


def size_text(count: float) -> str:
    """A number of bytes, for a person to read."""
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{max(count, 0):.0f} bytes"


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and all above it, in either version's layout."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
