"""What the benchmarks share: their data, memory pressure, and their tables in benchmarks/README.md."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import iobench
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.synthetic import synthesize
from iobench.system.limits import file_system, usable_cpus

TABLES_PAGE = Path(__file__).with_name("README.md")
PATCH = (96, 128, 128)


@contextlib.contextmanager
def data_folder():
    """A temporary folder, or `IOBENCH_BENCH_DIR`, whose data is kept for the next run."""
    if kept := os.environ.get("IOBENCH_BENCH_DIR"):
        os.makedirs(kept, exist_ok=True)
        yield Path(kept)
    else:
        with tempfile.TemporaryDirectory(prefix="iobench-bench-") as folder:
            yield Path(folder)


def made(path, make):
    """Return `path`, calling `make(path)` unless an earlier run has finished doing so."""
    marker = path.with_name(f".{path.name}.made")
    if not marker.exists():
        remove(path)
        make(path)
        evict(walk_files(LOCAL, str(path)))
        marker.touch()
    return path


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def speech(folder, count, formats=("wav",)):
    name = f"speech-{count}-{'-'.join(formats)}"
    return made(folder / name, lambda path: synthesize("speech", path, count=count, formats=list(formats)))


def volumes(folder, count):
    settings = {"count": count, "shape": (192, 512, 512), "masks": False}
    return made(folder / f"ct-{count}", lambda path: synthesize("ct", path, **settings))


def tokens(folder):
    """2 GiB of uint16."""
    return made(folder / "tokens", lambda path: synthesize("tokens", path, count=2**30)) / "train.bin"


def photos(folder, count=512, size=(500, 375)):
    """Class folders of smooth pictures with grain, by default of about the size of ImageNet's."""

    def write(path):
        rng = np.random.default_rng(0)
        for item in range(count):
            smooth = Image.fromarray(rng.integers(0, 240, (12, 16, 3), np.uint8)).resize(size)
            (path / f"class{item % 8}").mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray(smooth + rng.integers(0, 16, (*size[::-1], 3), np.uint8))
            picture.save(path / f"class{item % 8}/{item}.jpg", quality=92)

    return made(folder / f"photos-{count}-{size[0]}", write)


def through_loader(dataset, package=iobench, *, is_first_visit=False, **options):
    """Return a function that loads the items of some batches of requests. It draws its own crops."""
    for source in dataset._table.sources.values() if is_first_visit else ():
        source.close()  # of the headers that the Dataset has looked at
    indices = []
    loader = package.Loader(dataset, batch_sampler=indices, **options)

    def epoch(batches):
        indices[:] = [[item for item, _ in batch] for batch in batches]
        return loader

    return epoch


def machine(folder, *packages):
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = "".join(f", {name} {metadata.version(name)}" for name in packages)
    return (
        f"{usable_cpus()} cores ({processor[1] if processor else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {file_system(str(folder))}, Linux "
        f"{platform.release().partition('-')[0]}. iobench {iobench.__version__}, Python "
        f"{platform.python_version()}{versions}."
    )


def announced(rows):
    """Print each row as it is measured, for scripts that take long."""
    for row in rows:
        print(*row, sep=" | ", flush=True)
        yield row


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def publish(name, text, *, write=None):
    """Print a section. With `--publish`, also put it between its markers in benchmarks/README.md."""
    print(text, flush=True)
    if "--publish" in sys.argv if write is None else write:
        before, _, rest = TABLES_PAGE.read_text().partition(f"<!-- {name} -->")
        after = rest.partition(f"<!-- /{name} -->")[2]
        TABLES_PAGE.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")


@contextlib.contextmanager
def slow_mount(profile, folder, mount):
    """Serve a folder through FUSE with the delays of `share`, `busy` or `disk`. Needs libfuse3-dev."""
    subprocess.run([Path(__file__).parent / "slow/mount", profile, folder, mount], check=True, timeout=60)
    try:
        yield mount
    finally:
        subprocess.run(["fusermount3", "-uz", mount], check=True, timeout=60)


@contextlib.contextmanager
def slow_bucket(folder, *flags):
    """Serve each subfolder as a bucket, and point every S3 client at it with dummy credentials."""
    command = [sys.executable, Path(__file__).parent / "slow/bucket", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            os.environ.update(
                AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", AWS_ENDPOINT_URL=address
            )
            os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
            yield address
        finally:
            server.kill()
