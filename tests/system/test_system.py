import mmap
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from iobench.storage.eviction import can_evict, evict, resident_share
from iobench.system.limits import cache_memory_bytes, disk_bytes_read, file_system, is_in_memory, usable_cpus
from iobench.system.signals import children_deaf_to_ctrl_c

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


def test_a_cgroup_v1_parent_that_is_not_mounted_still_limits(tmp_path):
    stat = f"total_rss {100 * MB}\nhierarchical_memory_limit {300 * MB}\n"
    lay_out(
        tmp_path, {"proc/self/cgroup": "odd\n4:memory:/job/step\n", "sys/fs/cgroup/memory/memory.stat": stat}
    )
    assert cache_memory_bytes(tmp_path) == 200 * MB


def test_an_odd_line_in_the_mount_table_spoils_no_other(monkeypatch):
    table = "/dev/a / ext4 rw 0 0\nC: /c 9p path=C:\\My Files 0 0\n\n"
    table += " /a\\040b\\011c tmpfs rw 0 0\nx /d nfs4 rw 0 0\n"
    monkeypatch.setattr(Path, "read_text", lambda *arguments, **options: table)
    assert list(map(file_system, ["/c/x", "/a b\tc/x", "/d", "/e"])) == ["9p", "tmpfs", "nfs4", "ext4"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_scratch_goes_whatever_signals_come_during_the_clean_up(name, tmp_path):
    script = f"""if True:
        import os, signal, sys
        from iobench.system.signals import scratch_folder
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, _: event == "os.remove" and signal.raise_signal(signal.{name}))
        with scratch_folder("scratch", sys.argv[1]) as folder:
            for file in "abc":
                open(os.path.join(folder, file), "w").close()
            print("made", flush=True)
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.stdout, list(tmp_path.iterdir())) == ("made\n", [])
    assert done.returncode


def test_a_child_starts_deaf_to_ctrl_c_and_its_parent_does_not_stay_so():
    script = "import signal; signal.raise_signal(signal.SIGINT); print('alive')"
    with children_deaf_to_ctrl_c():
        assert subprocess.check_output([sys.executable, "-c", script]) == b"alive\n"
    assert signal.SIGINT not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
