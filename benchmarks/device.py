"""What the disk itself does with given byte ranges, by fio."""

import json
import resource
import shutil
import subprocess
import tempfile

_PAGE = 4096
_LARGEST_READ = 2**20


def has_fio():
    return shutil.which("fio") is not None


def replay(ranges, *options):
    """Return the seconds that fio takes to read `(path, offset, size)` ranges, widened to whole pages."""
    paths = list(dict.fromkeys(path for path, _, _ in ranges))
    lines = ["fio version 2 iolog", *(f"{path} {action}" for action in ("add", "open") for path in paths)]
    for path, offset, size in ranges:
        start, end = offset // _PAGE * _PAGE, -(-(offset + size) // _PAGE) * _PAGE
        lines += [
            f"{path} read {at} {min(_LARGEST_READ, end - at)}" for at in range(start, end, _LARGEST_READ)
        ]

    def allow_all_files():
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

    with tempfile.NamedTemporaryFile("w") as log:
        print(*lines, sep="\n", file=log, flush=True)
        command = ["fio", "--readonly", "--name=replay", f"--read_iolog={log.name}", "--output-format=json"]
        command += ["--invalidate=0", "--fadvise_hint=0", f"--bs={_LARGEST_READ}", *options]
        # Some AMD processors copy eight times as slowly into a buffer that starts just past a page's start.
        command += [f"--iomem_align={_PAGE if '--direct=1' in options else 64}"]
        output = subprocess.run(command, capture_output=True, check=True, preexec_fn=allow_all_files).stdout
    return json.loads(output[output.index(b"{") :])["jobs"][0]["read"]["runtime"] / 1000


def limit_s(ranges):
    """Direct reads, at the better of two queue depths."""
    return min(replay(ranges, "--direct=1", "--ioengine=libaio", f"--iodepth={depth}") for depth in (32, 128))
