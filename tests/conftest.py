import json
import multiprocessing
import os
import signal
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import soundfile
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("IOBENCH_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    if not os.environ.get("IOBENCH_CORPUS"):
        pytest.skip("IOBENCH_CORPUS names no folder of real files")
    return Path(os.environ["IOBENCH_CORPUS"]).resolve()


@pytest.fixture(scope="session")
def expected_entries(corpus):
    """The corpus was described with PyAV 18. Later ones trim an M4A, and are their own oracle."""
    entries = json.loads((corpus / "expected.json").read_text())
    for entry in entries:
        if entry["path"].endswith(".m4a") and int(av.__version__.split(".")[0]) > 18:
            with av.open(str(corpus / entry["path"])) as container:
                samples = np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], axis=1)
            entry.update(shape=list(samples.shape), rms=np.sqrt(np.mean(samples.astype(float) ** 2)))
    return entries


@pytest.fixture
def capped():
    """Run a function in a child, and fail if it raises, crashes, or passes a cap on time or memory."""
    resource = pytest.importorskip("resource")

    def work(function, seconds, memory_bytes):
        before = psutil.Process().memory_info()
        # The hard limit protects the machine. It lies higher, as a MemoryError would pass for a refusal.
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + 16 * memory_bytes, resource.RLIM_INFINITY))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        function()
        growth_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before.rss
        assert growth_bytes < memory_bytes, f"it grew by {growth_bytes:,} bytes"

    def capped(function, seconds=120, memory_bytes=2**28):
        child = multiprocessing.get_context("fork").Process(
            target=work, args=(function, seconds, memory_bytes)
        )
        child.start()
        child.join()
        assert child.exitcode != -signal.SIGALRM, f"it had not ended after {seconds} s"
        assert child.exitcode == 0, "it failed; see its stderr"

    return capped


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def clips(tmp_path, rng):
    """Twelve PCM16 clips of 0.5 to 1.6 s at 8 kHz, four for each of three speakers."""
    folder = tmp_path / "clips"
    for number in range(12):
        path = folder / f"id{number // 4}" / f"{number:02}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, rng.integers(-9000, 9000, 4000 + 800 * number, dtype=np.int16), 8000)
    return folder


@pytest.fixture
def cases(tmp_path, rng):
    """An nnDetection folder. Each mask is the sign of its image."""
    folder = tmp_path / "cases"
    folder.mkdir()
    for number in range(4):
        data = rng.normal(size=(2, 12 + number, 20, 24)).astype(np.float32)
        seg = (data[:1] > 0).astype(np.int8)
        np.savez_compressed(folder / f"case_{number}.npz", data=data, seg=seg)
        (folder / f"case_{number}.pkl").write_bytes(b"properties")
        if number < 3:
            np.save(folder / f"case_{number}.npy", data)
            np.save(folder / f"case_{number}_seg.npy", seg)
    return folder
