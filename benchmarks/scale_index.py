"""How long a million items take to open, and how large their index is.

python -m benchmarks.scale_index [--count N] [--scratch DIR] [--no-folder] [--publish]
"""

import argparse
import multiprocessing
import pickle
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks import common

LISTS = {
    "paths.txt": ("", "{path}"),
    "voxceleb.txt": ("", "{speaker} {path}"),
    "table.csv": ("path,speaker,duration\n", "{path},{speaker},{duration}"),
    "nemo.json": ("", '{{"audio_filepath": "{path}", "duration": {duration}}}'),
}


def entries(count):
    """Paths shaped like VoxCeleb's, with 25 clips in a folder."""
    for number in range(count):
        speaker = f"id{number // 200:05}"
        path = f"{speaker}/v{number // 25:010}/{number % 25:05}.wav"
        yield {"path": path, "speaker": speaker, "duration": 4 + number % 64 / 8}


def measure(path):
    from iobench import open as open_source

    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    reader = open_source(path)
    open_s = time.perf_counter() - start
    grown_bytes = psutil.Process().memory_info().rss - before
    return len(reader), open_s, len(pickle.dumps(reader)) / 1e6, grown_bytes / 1e6


def report(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        count, open_s, pickled_mb, grown_mb = fresh_process.submit(measure, path).result()
    return path.name, f"{count:,}", f"{open_s:.1f} s", f"{pickled_mb:.0f} MB", f"{grown_mb:.0f} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--scratch", help="where to make the lists and the empty files")
    parser.add_argument(
        "--no-folder", action="store_true", help="skip the folder, which needs an inode a file"
    )
    parser.add_argument("--publish", action="store_true", help="write the table to benchmarks/README.md")
    arguments = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        for name, (header, line) in LISTS.items():
            with open(path := Path(scratch, name), "w") as stream:
                stream.write(header)
                stream.writelines(line.format_map(entry) + "\n" for entry in entries(arguments.count))
            rows.append(report(path))
        if not arguments.no_folder:
            for entry in entries(arguments.count):
                path = Path(scratch, "folder", entry["path"])
                if path.name == "00000.wav":
                    path.parent.mkdir(parents=True)
                open(path, "w").close()
            rows.append(report(Path(scratch, "folder")))
    header = ("Source", "Items", "Opens in", "Index", "The process grows by")
    common.publish("index", common.table(header, rows))


if __name__ == "__main__":
    main()
