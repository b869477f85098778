"""The planned path equals each format's own library, and is the path that is taken."""

import math
import zlib

import h5py
import hdf5plugin
import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import iobench
from iobench.formats.base import PlannedArray
from iobench.formats.contiguous import ContiguousArray

CODES = ["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
dtypes = st.builds(lambda order, code: np.dtype(order + code), st.sampled_from("<>"), st.sampled_from(CODES))
shapes = hnp.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=9)
any_shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=7)
# Wide enough for every way in which a contiguous array is read: one range, many ranges and a mapping.
wide_shapes = st.sampled_from([(40, 9000), (5, 70, 600), (9000, 40), (300_000,)])


def values_of(shape, dtype):
    values = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 120, shape)
    return np.asarray(values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)


def regions_of(shape):
    boxes = st.tuples(*(st.builds(slice, st.integers(0, size // 2), st.integers(0, size)) for size in shape))
    return st.lists(boxes | hnp.basic_indices(shape, allow_newaxis=True), min_size=3, max_size=5)


def chunks_of(shape, spare=0):
    return st.tuples(*(st.integers(-(-size // 3), size + spare) for size in shape))


def assert_same(actual, expected):
    expected = np.asarray(expected)
    np.testing.assert_array_equal(actual, expected.astype(expected.dtype.newbyteorder("=")), strict=True)


def assert_reads_as(reader, expected, data, *, planned=True):
    assert isinstance(reader._source.array(0), PlannedArray) == planned
    assert_same(reader.read(0), expected)
    regions = [(region,) if region is None else region for region in data.draw(regions_of(expected.shape))]
    for region, block in zip(regions, reader.read_batch([(0, region) for region in regions])):
        assert_same(block, expected[region])
        assert block.flags.c_contiguous and block.flags.writeable


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    return lambda name: tmp_path_factory.mktemp("example") / name


@pytest.mark.parametrize("kind", ["npy", "npz", "deflated", "raw"])
@given(shape=any_shapes | wide_shapes, dtype=dtypes, order=st.sampled_from("CF"), data=st.data())
def test_numpy_files_read_as_numpy_reads_them(fresh, kind, shape, dtype, order, data):
    if kind == "deflated" and math.prod(shape) > 3000:
        shape = (30, 40)
    if kind == "raw":
        shape = tuple(max(size, 1) for size in shape) or (1,)
    values, options = np.asarray(values_of(shape, dtype), order=order), {}
    if kind == "npy":
        np.save(path := fresh("a.npy"), values)
    elif kind == "raw":
        offset = data.draw(st.integers(0, 9))
        (path := fresh("a.bin")).write_bytes(b"h" * offset + values.tobytes(order))
        options = {"dtype": dtype, "shape": (-1, *shape[1:]), "offset": offset, "order": order}
    else:
        (np.savez if kind == "npz" else np.savez_compressed)(path := fresh("a.npz"), a=values)
    assert_reads_as(iobench.open(path, **options), values, data, planned=kind != "deflated")


def fill_values(dtype):
    if dtype.kind in "fc":
        return st.sampled_from([0, 1.5, math.nan, -math.inf])
    return st.sampled_from([False, True] if dtype.kind == "b" else [0, 7, int(np.iinfo(dtype).max)])


def write_a_part(array, data):
    corner = tuple(slice(data.draw(st.integers(0, size - 1)), None) for size in array.shape)
    array[corner] = values_of(array.shape, np.dtype(array.dtype))[corner]


@given(shape=shapes, dtype=dtypes, data=st.data())
def test_zarr_v2_reads_as_zarr_python_reads_it(fresh, shape, dtype, data):
    plain = [None, numcodecs.Blosc(), numcodecs.Zlib(), numcodecs.GZip(), numcodecs.Zstd(), numcodecs.LZ4()]
    compressor = data.draw(st.sampled_from([*plain, numcodecs.BZ2()]))
    order = data.draw(st.sampled_from("CCCF"))
    array = zarr.create_array(
        path := fresh("a.zarr"),
        shape=shape,
        dtype=dtype,
        chunks=data.draw(chunks_of(shape, 2)),
        compressors=compressor,
        fill_value=data.draw(fill_values(dtype)),
        order=order,
        zarr_format=2,
        chunk_key_encoding={"name": "v2", "separator": data.draw(st.sampled_from("./"))},
    )
    write_a_part(array, data)
    planned = compressor in plain and (order == "C" or len(shape) == 1)
    assert_reads_as(iobench.open(path), array[...], data, planned=planned)


@given(shape=shapes, code=st.sampled_from(CODES), data=st.data())
def test_zarr_v3_reads_as_zarr_python_reads_it(fresh, shape, code, data):
    codecs = zarr.codecs
    choices = [codecs.BloscCodec(), codecs.ZstdCodec(), codecs.GzipCodec(), codecs.Crc32cCodec()]
    chunks = data.draw(chunks_of(shape, 2))
    shards = {
        "shape": tuple(chunk * data.draw(st.integers(1, 3)) for chunk in chunks),
        "index_location": data.draw(st.sampled_from(["start", "end"])),
    }
    array = zarr.create_array(
        path := fresh("a.zarr"),
        shape=shape,
        dtype=code,
        chunks=chunks,
        shards=data.draw(st.sampled_from([shards, None])),
        serializer=codecs.BytesCodec(endian=data.draw(st.sampled_from(["little", "big"]))),
        compressors=[choices[n] for n in data.draw(st.lists(st.integers(0, 3), max_size=2, unique=True))],
        fill_value=data.draw(fill_values(np.dtype(code))),
        chunk_key_encoding={
            "name": data.draw(st.sampled_from(["default", "v2"])),
            "separator": data.draw(st.sampled_from("./")),
        },
    )
    write_a_part(array, data)
    assert_reads_as(iobench.open(path), array[...], data)


PLANNED_FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"shuffle": True},
    dict(hdf5plugin.Blosc()),
    {**hdf5plugin.Blosc("zstd"), "shuffle": True},
    dict(hdf5plugin.Zstd()),
]
OTHER_FILTERS = [{"compression": "lzf"}, {"fletcher32": True}]


@given(shape=shapes, dtype=dtypes, data=st.data())
def test_chunked_hdf5_reads_as_h5py_reads_it(fresh, shape, dtype, data):
    filters = data.draw(st.sampled_from(PLANNED_FILTERS + OTHER_FILTERS))
    user_block = data.draw(st.sampled_from([0, 0, 0, 512]))
    version = data.draw(st.sampled_from(["earliest", "latest"]))
    limits = [data.draw(st.sampled_from([size, size + 9, None])) for size in shape]
    with h5py.File(path := fresh("a.h5"), "w", userblock_size=user_block, libver=version) as file:
        dataset = file.create_dataset(
            "group/a",
            shape,
            dtype,
            chunks=data.draw(chunks_of(shape)),
            maxshape=limits,
            fillvalue=np.array(data.draw(fill_values(dtype)), dtype),
            **filters,
        )
        write_a_part(dataset, data)
    with h5py.File(path) as file:
        expected = file["group/a"][...]
    grows_sideways = limits.count(None) == 1 and limits[0] is not None
    planned = filters in PLANNED_FILTERS and not user_block and not grows_sideways
    assert_reads_as(iobench.open(path), expected, data, planned=planned)


@pytest.mark.parametrize("limits", [(4, None), (None, 6), (None, None), (9, 9)])
def test_a_growable_hdf5_dataset_keeps_its_chunks_in_place(tmp_path, limits):
    values = np.arange(24).reshape(4, 6)
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("a", data=values, chunks=(2, 3), maxshape=limits)
    assert_same(iobench.open(tmp_path / "a.h5").read("a"), values)


@given(
    shape=shapes,
    dtype=dtypes,
    kind=st.sampled_from(["plain", "unwritten", "block", "external"]),
    data=st.data(),
)
def test_contiguous_hdf5_reads_as_h5py_reads_it(fresh, shape, dtype, kind, data):
    path = fresh("a.h5")
    external = [(str(path.with_suffix(".bytes")), 16, h5py.h5f.UNLIMITED)] if kind == "external" else None
    with h5py.File(path, "w", userblock_size=1024 * (kind == "block")) as file:
        dataset = file.create_dataset("a", shape, dtype, external=external, fillvalue=np.ones((), dtype))
        if kind != "unwritten":
            dataset[...] = values_of(shape, dtype)
        expected = dataset[...]
    assert_reads_as(iobench.open(path), expected, data, planned=kind == "plain")


@pytest.mark.parametrize("mask", [0b00, 0b01, 0b10, 0b11])
def test_an_hdf5_chunk_that_skipped_filters_is_read_without_them(tmp_path, mask):
    values = np.arange(1000, 1016, dtype="<i4")
    stored = values[8:].tobytes() if mask & 1 else values[8:].view("u1").reshape(-1, 4).T.tobytes()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", (16,), "<i4", chunks=(8,), shuffle=True, compression="gzip")
        dataset[:8] = values[:8]
        dataset.id.write_direct_chunk((8,), stored if mask & 2 else zlib.compress(stored), mask)
    assert_same(iobench.open(tmp_path / "a.h5").read("a"), values)


@st.composite
def indices(draw, shape):
    parts = []
    count = draw(st.integers(0, 4))
    for size in shape[: draw(st.integers(1, len(shape)))]:
        positions = st.integers(-size, size - 1)
        arrays = hnp.arrays(np.int64, st.sampled_from([(count,), (2, 1), ()]), elements=positions)
        lists = st.lists(positions, min_size=count, max_size=count)
        parts.append(draw(st.slices(size) | positions | arrays | lists | hnp.arrays(bool, size)))
    for extra in draw(st.lists(st.sampled_from([None, ..., True]), max_size=2, unique=True)):
        parts.insert(draw(st.integers(0, len(parts))), extra)
    return tuple(parts)


@pytest.mark.parametrize("order", "CF")
@settings(max_examples=5 * settings().max_examples)
@given(shape=shapes, data=st.data())
def test_an_array_indexes_as_numpy_does(fresh, order, shape, data):
    values = np.arange(math.prod(shape)).reshape(shape)
    np.save(path := fresh("a.npy"), np.asarray(values, order=order))
    index = data.draw(indices(shape) | hnp.basic_indices(shape, allow_newaxis=True) | hnp.arrays(bool, shape))
    try:
        expected = values[index]
    except IndexError:
        with pytest.raises(IndexError):
            iobench.array(path)[index]
    else:
        actual = iobench.array(path)[index]
        assert type(actual) is type(expected)
        assert_same(actual, expected)


@pytest.fixture
def gathers(monkeypatch):
    calls, gather = [], ContiguousArray.plan_runs
    monkeypatch.setattr(ContiguousArray, "plan_runs", lambda *args: calls.append(1) or gather(*args))
    return calls


@given(shape=shapes, dtype=dtypes, order=st.sampled_from("CF"), data=st.data())
def test_a_batch_of_rows_equals_the_rows(fresh, shape, dtype, order, data):
    np.save(path := fresh("a.npy"), values := np.asarray(values_of(shape, dtype), order=order))
    rows = data.draw(
        st.lists(st.integers(data.draw(st.sampled_from([0, -shape[0]])), shape[0] - 1), min_size=4)
    )
    for row, block in zip(rows, iobench.open(path, rows=True).read_batch([(row, None) for row in rows])):
        assert type(block) is np.ndarray
        assert_same(block, values[row])


@given(starts=st.lists(st.integers(-60, 60), min_size=4, max_size=6), length=st.integers(-3, 9), dtype=dtypes)
def test_a_batch_of_windows_equals_the_slices(fresh, starts, length, dtype):
    np.save(path := fresh("a.npy"), values := values_of((50, 2), dtype))
    for windows in ([slice(s, s + length) for s in starts], [slice(s % 40, s % 40 + length) for s in starts]):
        for window, block in zip(windows, iobench.open(path).read_batch([(0, w) for w in windows])):
            assert_same(block, values[window])


def test_rows_and_windows_are_gathered_in_one_copy(tmp_path, gathers):
    np.save(tmp_path / "a.npy", np.arange(40).reshape(20, 2))
    iobench.open(tmp_path / "a.npy", rows=True).read_batch([(row, None) for row in range(8)])
    iobench.open(tmp_path / "a.npy").read_batch([(0, np.s_[row : row + 3]) for row in range(8)])
    iobench.array(tmp_path / "a.npy")[[5, 1, 9]]
    assert len(gathers) == 3


def test_the_rows_of_several_files_follow_each_other(tmp_path):
    values = np.arange(24).reshape(8, 3)
    for name, part in zip("abc", np.split(values, [5, 5])):
        np.save(tmp_path / f"{name}.npy", part)
    reader = iobench.open(tmp_path, rows=True)
    assert_same(np.stack(reader.read_batch([(row, None) for row in range(8)])), values)
    assert_same(reader.read("c.npy/1"), values[6])


@pytest.mark.parametrize("order", "CF")
def test_a_cold_patch_is_read_without_a_mapping_and_is_the_same(order, tmp_path, rng, monkeypatch):
    values = rng.integers(0, 999, (2, 12, 400, 128)).astype(">i4")
    region = np.s_[:, 2:11, 5:70, 3:100]
    values, region = (values, region) if order == "C" else (values.T, region[::-1])
    np.save(tmp_path / "a.npy", values)
    monkeypatch.setattr("iobench.storage.local.is_cached", lambda descriptor, offset: False)
    monkeypatch.delattr("mmap.mmap")
    assert np.array_equal(iobench.open(tmp_path / "a.npy").read(0, region), values[region])
