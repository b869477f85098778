"""What zarr stores mean beyond their chunks: packing, links, and our own mark on them."""

import base64
import json
import os
import shutil
import struct
import warnings

import numpy as np
import pytest
import zarr

import iobench
from iobench.formats.base import open_in
from iobench.formats.zarr import ZarrFormat
from iobench.storage.local import LOCAL

VALUES = np.arange(1, 25, dtype=np.float32).reshape(6, 4)
AXES = {"_ARRAY_DIMENSIONS": ["y", "x"]}
ENCODED = base64.b64encode(struct.pack("<d", -9.5)).decode()


@pytest.mark.parametrize(
    ("version", "fill_value", "attrs", "packing"),
    [
        (2, -9.5, {**AXES, "add_offset": 3}, {"_FillValue": -9.5, "add_offset": 3}),
        (2, 0, AXES, {"_FillValue": 0}),
        (2, None, AXES, {}),
        (2, -9.5, {}, {}),
        (3, 0, {"_FillValue": ENCODED}, {"_FillValue": -9.5}),
        (3, -9.5, AXES, {}),
    ],
)
def test_a_fill_value_is_packing_only_where_xarray_says_so(tmp_path, version, fill_value, attrs, packing):
    zarr.create_array(
        tmp_path / "a", data=VALUES, zarr_format=version, fill_value=fill_value, attributes=attrs
    )
    array = open_in(ZarrFormat(), LOCAL, str(tmp_path / "a"))
    assert array.encoding.scaling == packing
    assert array.attrs() == attrs | packing


def test_the_zeros_of_an_ome_image_are_values(tmp_path):
    group = zarr.create_group(tmp_path / "a", zarr_format=2, attributes={"multiscales": []})
    group.create_array("0", data=VALUES, fill_value=0, attributes=AXES)
    assert not open_in(ZarrFormat(), LOCAL, str(tmp_path / "a")).open("0").encoding.scaling


@pytest.fixture(params=["zarr", "zarr2"])
def converted(request, tmp_path):
    """The array of a conversion, without the manifest whose checksums would tell as well."""
    np.save(tmp_path / "a.npy", VALUES * (VALUES < 9))
    iobench.convert(tmp_path / "a.npy", tmp_path / "a.zarr", request.param, chunks=(2, 4), jobs=1)
    (tmp_path / "a.zarr/iobench-index").unlink()
    return tmp_path / "a.zarr"


def test_a_conversion_that_zarr_python_copied_or_rewrote_has_the_right_values(converted, tmp_path):
    array = zarr.open_array(converted, mode="r+")
    array[...] = expected = array[...] * 2
    zarr.create_array(tmp_path / "copy.zarr", data=expected, chunks=(1, 4), attributes=dict(array.attrs))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(iobench.open(tmp_path / "copy.zarr").read(0), expected)
    del array.attrs["iobench_complete"]
    np.testing.assert_array_equal(iobench.open(converted).read(0), expected)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_file_that_a_conversion_has_lost_is_not_silent(converted, zipped):
    def read():
        path = shutil.make_archive(str(converted), "zip", converted) if zipped else converted
        return iobench.open(path).read(0, np.s_[:2])

    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(read(), VALUES[:2])
    next(path for path in (converted / "c/0/0", converted / "0.0") if path.exists()).unlink()
    with pytest.raises(iobench.DamagedError, match="lacks a chunk file"):
        read()


@pytest.mark.parametrize("filters", [None, [zarr.codecs.TransposeCodec(order=(1, 0))]])
@pytest.mark.parametrize("key", ["c/1/0", "c/1"])
def test_a_chunk_behind_a_broken_link_is_not_absent(tmp_path, filters, key):
    zarr.create_array(tmp_path / "a.zarr", data=VALUES, chunks=(2, 4), filters=filters)
    os.rename(tmp_path / "a.zarr" / key, tmp_path / "moved")
    os.symlink(tmp_path / "gone", tmp_path / "a.zarr" / key)
    with pytest.raises(iobench.Error, match="links to something that is missing"):
        iobench.open(tmp_path / "a.zarr").read(0)


@pytest.mark.filterwarnings("ignore")  # that some of these types are in no specification
@pytest.mark.parametrize("version", [2, 3])
def test_names_and_times_are_passed_over_but_records_and_blobs_are_not(version, tmp_path):
    group = zarr.create_group(tmp_path / "a.zarr", zarr_format=version)
    group["x"] = VALUES
    for number, dtype in enumerate((str, "U3", "S3", "M8[s]", "m8[s]")):
        group.create_array(f"about{number}", shape=(6,), dtype=dtype)
    assert iobench.open(tmp_path / "a.zarr").keys == ["x"]
    for dtype in (zarr.dtype.VariableLengthBytes(), np.dtype([("a", "f4"), ("b", "i4")])):
        group.create_array("more", shape=(6,), dtype=dtype, overwrite=True)
        with pytest.raises(iobench.Error, match="exclude='more'"):
            iobench.open(tmp_path / "a.zarr")


def test_loops_and_groups_that_are_linked_many_times_end_the_listing(tmp_path):
    root = tmp_path / "a.zarr"
    zarr.create_group(root).create_array("x", data=VALUES)
    os.symlink(".", root / "again")
    os.symlink("knot", root / "knot")
    with pytest.raises(iobench.Error, match="knot: is a broken link"):
        iobench.open(root)
    assert iobench.open(root, exclude="knot").keys == ["x"]
    folder = root
    for _ in range(15):
        os.symlink("a", folder / "b")
        (folder := folder / "a").mkdir()
    with pytest.raises(iobench.Error, match="too many places"):
        iobench.open(root)


@pytest.mark.parametrize("layout", [{}, {"zarr_format": 2, "order": "F"}, {"shards": (6, 4)}])
def test_an_array_that_is_rewritten_while_it_is_opened_is_read_afresh(tmp_path, monkeypatch, layout):
    def write(values):
        zarr.create_array(tmp_path / "a.zarr", data=values, chunks=(2, 4), overwrite=True, **layout)

    def parse_then_rewrite(text):
        monkeypatch.undo()
        write(VALUES.astype(np.int32))
        return json.loads(text)

    write(VALUES)
    reader = iobench.open(tmp_path / "a.zarr")
    reader.close()
    monkeypatch.setattr(json, "loads", parse_then_rewrite)
    np.testing.assert_array_equal(reader.read(0), VALUES.astype(np.int32), strict=True)
