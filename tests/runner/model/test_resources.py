import psutil
import pytest

from runner.model.resources import cpu_limit, free_memory

V1, V2 = "4:cpu,cpuacct:/docker/abc\n5:memory:/docker/abc\n", "0::/pod/worker\n"


def machine(root, membership, files):
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        path = (root / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 2),
        (V2, {"pod/worker/cpu.max": "max 100000\n", "pod/cpu.max": "450000 100000\n"}, 4),
        (V2, {"pod/worker/cpu.max": "50000 100000\n"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_containers_limit_on_a_64_core_host(
    tmp_path, monkeypatch, membership, files, threads
):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda self: range(64), raising=False)
    assert cpu_limit(machine(tmp_path, membership, files)) == threads


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (V2, {"pod/memory.max": "9000\n", "pod/memory.stat": "anon 2000\nfile 6000\n"}),
        (V1, {"memory/memory.limit_in_bytes": "9000\n", "memory/memory.stat": "total_rss 2000\n"}),
    ],
)
def test_free_memory_is_the_containers_limit_less_what_it_cannot_give_up(tmp_path, membership, files):
    assert free_memory(machine(tmp_path, membership, files)) == 7000
