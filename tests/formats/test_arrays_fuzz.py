"""Mutated headers and metadata end in the values that the format's library gives, or in an `iobench.Error`.

`IOBENCH_EXAMPLES` scales the number of cases.
"""

import copy
import io
import json
import random
import warnings
from functools import partial

import numpy as np
import pytest
import zarr
from hypothesis import settings

import iobench

CASES = 5 * settings().max_examples
SECONDS = 120 + CASES // 10
VALUES = np.arange(1, 61, dtype="<i2").reshape(6, 10)
MOST_BYTES = 2**20
TOKENS = [b"-1", b"0", b"9" * 12, b"(" * 300, b"()", b"True", b"1.5", b"'>f2'", b"'O'", b"[('a','u1')]", b"L"]
ODD_VALUES = [
    *(None, True, -1, 0, 1, 2, 3, 7, 1.5, 2**31, 2**70, 1e400, "", "NaN", "0x7fc0", "7", "/", ".", "F", "x"),
    *("<f2", ">i2", "|b1", "|O", "i2,i2", "float16", "uint16", "bool", "big", "start", "v2", "group"),
    *("gzip", "zlib", "lz4", "zstd", "blosc", "crc32c", "bytes", "transpose", "sharding_indexed"),
    *([], {}, [0], [1, 2], [10, 6], [3, 5], [6.0, 10.0], [1] * 65, [2**15, 2**15], [{}], {"id": "zlib"}),
]


def assert_right_or_refused(path, item, oracle, case):
    """Where only the library refuses, the values must be the ones that were written."""
    try:
        reader = iobench.open(path)
        info = reader.info(item)
        region = tuple(slice(12) for _ in info.shape) if info.size_bytes > MOST_BYTES else ...
        values = reader.read(item, region)
    except iobench.Error:
        return False
    try:
        expected = np.asarray(oracle()[region])
    except Exception:
        expected = VALUES
    np.testing.assert_array_equal(
        values, expected.astype(expected.dtype.name), strict=True, err_msg=str(case)
    )
    return True


def mutate_bytes(data, places, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice(places) % len(data)
        new = rng.choice(
            [bytes([data[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1), b"\xff" * 4, *TOKENS[:2]]
        )
        data[at : at + len(new)] = new
    return data[: rng.randrange(len(data))] if rng.random() < 0.05 else data


def mutate_text(data, rng):
    """Replace a part of an npy header, and keep its length field right."""
    at = rng.choice([data.index(word) for word in (b"'<", b"False", b"6,", b"10)", b"(")])
    header = data[10:at] + rng.choice(TOKENS) + data[at + rng.choice([0, 1, 2, 5]) : 128]
    return data[:8] + len(header).to_bytes(2, "little") + header + data[128:]


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_mutated_numpy_files(tmp_path, capped, save):
    save(stream := io.BytesIO(), VALUES)
    intact, is_npy = stream.getvalue(), save is np.save

    def fuzz():
        warnings.simplefilter("ignore")
        rng, opened = random.Random(save.__name__), 0
        for case in range(CASES):
            path = tmp_path / f"{case}.{'npy' if is_npy else 'npz'}"
            data = mutate_bytes(intact, range(80 if is_npy else len(intact)), rng)
            path.write_bytes(mutate_text(intact, rng) if is_npy and case % 2 else data)
            oracle = (
                partial(np.load, path) if is_npy else lambda path=path: next(iter(np.load(path).values()))
            )
            opened += assert_right_or_refused(path, 0, oracle, path.read_bytes())
            path.unlink()
        assert 0 < opened < CASES

    capped(fuzz, SECONDS)


def slots(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from slots(node[key])


@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2}, {"zarr_format": 2, "compressors": None}, {"compressors": None}, {"shards": (6, 5)}],
    ids=str,
)
def test_mutated_zarr_metadata(tmp_path, capped, layout):
    zarr.create_array(path := tmp_path / "a.zarr", data=VALUES, chunks=(3, 5), **layout)
    document = path / (".zarray" if "zarr_format" in layout else "zarr.json")
    intact = document.read_text()

    def fuzz():
        warnings.simplefilter("ignore")
        rng, opened = random.Random(str(layout)), 0
        for _ in range(CASES):
            metadata = json.loads(intact)
            for _ in range(rng.choice([1, 1, 2])):
                node, key = rng.choice(list(slots(metadata)))
                node[key] = copy.deepcopy(rng.choice(ODD_VALUES))
                if rng.random() < 0.1:
                    del node[key]
            document.write_text(json.dumps(metadata))
            opened += assert_right_or_refused(path, 0, lambda: zarr.open_array(path, mode="r"), metadata)
        assert 0 < opened < CASES

    capped(fuzz, SECONDS)
