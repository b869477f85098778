import mmap

import pytest

from iobench.system.cache import can_evict, evict, resident_share
from iobench.system.limits import cache_memory_bytes, disk_bytes_read, is_in_memory, usable_cpus

MB = 10**6


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/memory.max": 300 * MB,
            "sys/fs/cgroup/pod/memory.stat": f"anon {90 * MB}\nfile {150 * MB}\nshmem {10 * MB}",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 300 * MB,
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {100 * MB}\ntotal_cache {150 * MB}",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 100000,
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_decide(files, tmp_path):
    lay_out(tmp_path, files)
    assert (cache_memory_bytes(tmp_path), usable_cpus(tmp_path)) == (200 * MB, 1)


def test_dirty_pages_are_evicted_and_mapped_ones_are_seen_to_stay(tmp_path):
    if not can_evict() or is_in_memory(str(tmp_path)):
        pytest.skip("nothing can be cold here")
    path = tmp_path / "data"
    path.write_bytes(b"x" * 4 * MB)
    assert resident_share([path]) == 1
    evict([path])
    assert resident_share([path]) == 0
    before = disk_bytes_read()
    with open(path, "rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        assert mapping[:].count(b"x") == 4 * MB
        evict([path])
        assert resident_share([path]) == 1
    assert disk_bytes_read() - before >= 4 * MB
