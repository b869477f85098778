"""hdf5plugin is optional. Its filters stay registered once imported, so each case has its own process."""

import subprocess
import sys

import h5py
import hdf5plugin
import numpy as np
import pytest

VALUES = np.arange(64 * 64, dtype=np.int16).reshape(64, 64)


def run_without(code, folder):
    program = f"import sys; sys.modules['hdf5plugin'] = None\nimport iobench, numpy as np\n{code}"
    return subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("codec", "level"), [("lz4", 5), ("zstd", 3)])
def test_a_result_is_written_and_read_without_it_and_opens_with_it(codec, level, tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    done = run_without(
        f"iobench.convert('a.npy', 'a.h5', 'hdf5', codec={codec!r}, chunks=(16, 32))\n"
        "iobench.verify('a.h5')\n"
        "assert np.array_equal(iobench.open('a.h5').read(0), np.load('a.npy'))",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        (ours,) = (node for node in file.values() if isinstance(node, h5py.Dataset))
        np.testing.assert_array_equal(ours, VALUES)
        theirs = file.create_dataset("b", data=VALUES, chunks=ours.chunks, **hdf5plugin.Blosc(codec, level))
        assert ours.id.get_create_plist().get_filter(0)[:3] == theirs.id.get_create_plist().get_filter(0)[:3]


def test_another_filter_names_the_extra_and_is_no_damage(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("a", data=VALUES, **hdf5plugin.Bitshuffle())
    last_line = run_without("iobench.open('a.h5').read(0)", tmp_path).stderr.splitlines()[-1]
    assert "UnavailableError" in last_line and "a.h5" in last_line and "'.[hdf5-filters]'" in last_line
