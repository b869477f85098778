"""What HDF5 files mean beyond their own numbers: conventions, links, virtual sources and external storage."""

import ctypes
import errno
import os
import resource

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import iobench
from iobench.core.errors import DamagedError, UnavailableError
from iobench.formats.hdf5 import Hdf5Format
from iobench.storage.local import LOCAL
from iobench.storage.pools import DESCRIPTORS, LIBRARY_HANDLES

VALUES = np.arange(1, 25, dtype=np.int32).reshape(6, 4)


def write(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)
    return path


def stitch(path, sources, shape=VALUES.shape):
    layout = h5py.VirtualLayout((len(sources), *shape), VALUES.dtype)
    for place, source in enumerate(sources):
        layout[place] = h5py.VirtualSource(str(source), "x", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def refuse(monkeypatch):
    """Make opening one file fail, which permissions cannot do for root."""

    def refuse(path, number):
        def failing(name, *arguments, real=os.open, **options):
            if os.fspath(name) == str(path):
                raise OSError(number, os.strerror(number), name)
            return real(name, *arguments, **options)

        monkeypatch.setattr(os, "open", failing)

    return refuse


@pytest.mark.parametrize("layout", [{}, {"chunks": (2, 2)}, {"compression": "lzf"}])
def test_packing_is_reported_as_plain_numbers(tmp_path, layout):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file.create_dataset("packed", data=VALUES, **layout).attrs.update(
            scale_factor=[0.5], _FillValue=np.int32(-1), missing_value=[1, 2], _Unsigned=np.bytes_("true")
        )
        file.create_dataset("plain", data=VALUES, **layout).attrs["units"] = "K"
    packed, plain = map(iobench.open(tmp_path / "a.nc")._source.catalog.open, (0, 1))
    assert packed.encoding.scaling == {
        "scale_factor": 0.5,
        "_FillValue": -1,
        "missing_value": [1, 2],
        "_Unsigned": "true",
    }
    assert not plain.encoding.scaling


def test_a_netcdf_dimension_without_a_variable_is_no_item(tmp_path):
    with h5py.File(write(tmp_path / "a.nc", v=VALUES, time=np.arange(6)), "r+") as file:
        file["time"].make_scale("time")
        file.create_dataset("bin", (4,), "f4").make_scale(
            "This is a netCDF dimension but not a netCDF variable. 4"
        )
    assert iobench.open(tmp_path / "a.nc").keys == ["time", "v"]


def test_matlab_variables_read_as_what_they_mean_or_are_refused(tmp_path):
    pairs = np.rec.fromarrays([VALUES, -VALUES], [("real", "f4"), ("imag", "f4")])
    variables = {
        "complex": (pairs, "single"),
        "empty": (np.array([0, 4], "u8"), "int16"),
        "logical": (np.eye(2, dtype="u1"), "logical"),
        "text": (np.array([[104], [105]], "u2"), "char"),
        "object": (np.ones((1, 6), "u4"), "datetime"),
        "cell": (np.array([0, 0], "u8"), "cell"),
    }
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        for name, (values, kind) in variables.items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(kind)
        file["empty"].attrs["MATLAB_empty"] = file["cell"].attrs["MATLAB_empty"] = np.uint8(1)
        file.update({"sparse/data": [1.0], "sparse/ir": [0], "sparse/jc": [0, 1]})
        file["sparse"].attrs["MATLAB_sparse"] = 3
    with pytest.raises(iobench.Error, match="exclude='sparse'"):
        iobench.open(tmp_path / "a.mat")
    reader = iobench.open(tmp_path / "a.mat", exclude="sparse")
    assert reader.keys == ["complex", "empty", "logical"]
    assert_same(reader.read("complex", np.s_[1:3]), (VALUES - 1j * VALUES)[1:3].astype("c8"))
    assert_same(reader.read("empty"), np.empty((4, 0), "i2"))
    assert_same(reader.read("logical"), np.eye(2, dtype="u1"))
    for name in ("text", "object", "cell", "sparse"):
        with pytest.raises(iobench.Error, match="MATLAB"):
            reader.read(name)


@pytest.mark.parametrize(("shape", "chunks"), [((), None), ((2,), None), ((2,), (1,))])
def test_elements_that_are_arrays_become_further_axes(tmp_path, shape, chunks):
    values = np.broadcast_to(VALUES, (*shape, 6, 4))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", shape, np.dtype((">i4", (6, 4))), chunks=chunks)[...] = values
    assert_same(iobench.open(tmp_path / "a.h5").read("x", np.s_[..., 2:5, 1:]), values[..., 2:5, 1:])


@pytest.mark.parametrize("deflate", [False, True])
def test_edge_chunks_that_were_left_unfiltered_are_read_so(tmp_path, deflate):
    values = np.arange(77, dtype="i4").reshape(7, 11)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_chunk((4, 4))
    settings.set_shuffle()
    if deflate:
        settings.set_deflate()
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(settings.id), 2) == 0
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=values, dcpl=settings)
    for region in (np.s_[:4, :8], np.s_[:4], np.s_[5:, :3], ...):
        assert_same(iobench.open(tmp_path / "a.h5").read("x", region), values[region])


def test_a_group_is_listed_under_each_name_up_to_a_limit(tmp_path):
    for depth in (2, 14):
        with h5py.File(tmp_path / f"{depth}.h5", "w") as file:
            group = file
            for _ in range(depth):
                group["b"] = group.create_group("a")
                group = group["a"]
            group["x"] = VALUES
    assert iobench.open(tmp_path / "2.h5").keys == ["a/a/x", "a/b/x", "b/a/x", "b/b/x"]
    with pytest.raises(iobench.Error, match="too many places"):
        iobench.open(tmp_path / "14.h5")


@st.composite
def selections(draw, counts, size=12):
    """Pick `counts` indices along each axis: a slice with any step, or on the first axis any list."""
    parts = []
    for count in counts:
        step = draw(st.integers(1, (size - 1) // max(1, count - 1)))
        start = draw(st.integers(0, size - 1 - (count - 1) * step))
        parts.append(slice(start, start + (count - 1) * step + 1, step))
    listed = st.lists(st.integers(0, size - 1), min_size=counts[0], max_size=counts[0], unique=True)
    return (draw(st.just(parts[0]) | listed.map(sorted)), *parts[1:])


@given(data=st.data(), dtype=st.sampled_from(["i4", "u1", ">f8"]))
def test_a_virtual_dataset_reads_as_h5py_reads_it(tmp_path_factory, data, dtype):
    folder = tmp_path_factory.mktemp("virtual")
    layout = h5py.VirtualLayout((12, 12), dtype)
    for number in range(3):
        write(folder / f"{number}%.h5", x=np.arange(-99, 12**3 - 99, dtype="i2").reshape(12, 12, 12) + number)
        taken = data.draw(st.sampled_from([(3, 4, 1), (1, 3, 4), (2, 2, 3), (1, 1, 12)]))
        placed = data.draw(st.sampled_from([(3, 4), (2, 6), (1, 12)]))
        source = h5py.VirtualSource(f"{number}%%.h5", "x", (12, 12, 12))
        layout[data.draw(selections(placed))] = source[data.draw(selections(taken))]
    with h5py.File(folder / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout, fillvalue=7)
    with h5py.File(folder / "all.h5") as file:
        expected = file["x"][...].astype(np.dtype(dtype).name)
    reader = iobench.open(folder / "all.h5")
    for region in (..., data.draw(st.tuples(st.slices(12), st.slices(12)))):
        assert_same(reader.read("x", region), expected[region])


SPOILERS = {
    "missing": os.unlink,
    "no dataset": lambda path: write(path, other=VALUES),
    "another shape": lambda path: write(path, x=VALUES[:2]),
    "truncated": lambda path: os.truncate(path, 2100),
    "not hdf5": lambda path: path.write_bytes(b"text"),
}


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("opened_before", [False, True])
def test_a_virtual_source_that_is_spoilt_is_an_error(tmp_path, spoil, nested, opened_before):
    path = stitch(tmp_path / "all.h5", [write(tmp_path / f"{name}.h5", x=VALUES) for name in ("good", "bad")])
    if nested:
        path = stitch(tmp_path / "outer.h5", [path], (2, 6, 4))
    reader = iobench.open(path)
    if opened_before:
        reader.read(0)
    SPOILERS[spoil](tmp_path / "bad.h5")
    with pytest.raises(DamagedError, match=r"bad\.h5"):
        reader.read(0)
    assert_same(reader.read(0, np.s_[..., 0, :, :]).squeeze(), VALUES)


def test_a_virtual_dataset_may_have_more_sources_than_may_be_open(tmp_path, capped):
    path = stitch(tmp_path / "all.h5", [write(tmp_path / f"{n}.h5", x=VALUES + n) for n in range(60)])

    def read():
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 40,) * 2)
        DESCRIPTORS.capacity = LIBRARY_HANDLES.capacity = 8
        assert_same(iobench.open(path).read(0), np.stack([VALUES + n for n in range(60)]))

    capped(read)


def test_a_virtual_dataset_of_itself_is_refused(tmp_path):
    with pytest.raises(iobench.Error, match="back to itself"):
        iobench.open(stitch(tmp_path / "a.h5", ["."], (1,))).read(0)


def growing(path, names, block):
    """Interleave blocks of rows from each of the sources, without end."""
    endless, settings = h5py.h5s.UNLIMITED, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    for place, name in enumerate(names):
        target, source = (h5py.h5s.create_simple((block, 4), (endless, 4)) for _ in range(2))
        target.select_hyperslab((place * block, 0), (endless, 1), (len(names) * block, 1), (block, 4))
        if "%b" not in name:
            source.select_hyperslab((0, 0), (1, 1), (1, 1), (endless, 4))
        settings.set_virtual(target, name.encode(), b"x", source)
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT32, target, settings)
    with h5py.File(path) as file:
        return file["x"][...]


def test_a_growing_virtual_dataset_needs_all_of_its_sources(tmp_path):
    write(tmp_path / "a.h5", x=VALUES), write(tmp_path / "b.h5", x=-VALUES[:3])
    expected = growing(tmp_path / "all.h5", ["a.h5", "b.h5"], 2)
    assert_same(iobench.open(tmp_path / "all.h5").read(0), expected)
    os.unlink(tmp_path / "a.h5")
    with pytest.raises(DamagedError, match=r"a\.h5.*missing"):
        iobench.open(tmp_path / "all.h5").info(0)


def test_numbered_virtual_sources_leave_no_silent_gap(tmp_path):
    for number, name in enumerate(["a0", "b0", "a1", "b1"]):
        write(tmp_path / f"{name}.h5", x=VALUES + number)
    expected = growing(tmp_path / "all.h5", ["a%b.h5", "b%b.h5"], 6)
    assert_same(iobench.open(tmp_path / "all.h5").read(0), expected)
    os.unlink(tmp_path / "a1.h5")
    with pytest.raises(DamagedError, match=r"a1\.h5.*missing"):
        iobench.open(tmp_path / "all.h5").read(0)


def test_numbered_virtual_sources_after_a_gap_are_not_passed_over(tmp_path):
    for number in range(4):
        write(tmp_path / f"a{number}.h5", x=VALUES)
    growing(tmp_path / "all.h5", ["a%b.h5"], 6)
    os.unlink(tmp_path / "a1.h5")
    with pytest.raises(DamagedError, match=r"a2\.h5.*after a1\.h5"):
        iobench.open(tmp_path / "all.h5").info(0)


def test_numbers_that_cannot_be_served_have_to_be_left_out_and_texts_do_not(tmp_path):
    data = ["ragged", "table", "encoded", "part2", "cells"]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(x=VALUES, names=["a", "b"], latest=h5py.SoftLink("/gone"), nothing=h5py.Empty("f4"))
        file.update(table=np.zeros(2, "f4,S3"), encoded=np.void(b"abc"), part2=h5py.ExternalLink("b.h5", "x"))
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("f4"))
        for name, kind in (("cells", "double"), ("words", "char")):
            (cell := file.create_dataset(f"#refs#/{name}", data=[1])).attrs["MATLAB_class"] = np.bytes_(kind)
            file.create_dataset(name, data=[cell.ref], dtype=h5py.ref_dtype).attrs["MATLAB_class"] = "cell"
    for name in data:
        with pytest.raises(iobench.Error, match=f"exclude='{name}'"):
            iobench.open(tmp_path / "a.h5", exclude=list({*data} - {name}))
    assert iobench.open(tmp_path / "a.h5", exclude=data).keys == ["x"]


def raw_storage(path, target):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, external=[(str(target), 8, h5py.h5f.UNLIMITED)])
    return path


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, VALUES.nbytes)])
def test_external_storage_that_is_missing_or_short_is_an_error(tmp_path, spoil):
    reader = iobench.open(raw_storage(tmp_path / "a.h5", tmp_path / "values"))
    assert_same(reader.read(0), VALUES)
    spoil(tmp_path / "values")
    with pytest.raises(DamagedError, match="values"):
        reader.read(0)


def test_a_change_anywhere_along_a_chain_of_links_is_noticed(tmp_path):
    write(tmp_path / "end.h5", **{"g/x": VALUES, "h/x": VALUES + 1})
    write(tmp_path / "middle.h5", soft=h5py.SoftLink("/out"), out=h5py.ExternalLink("end.h5", "g"))
    reader = iobench.open(write(tmp_path / "top.h5", a=h5py.ExternalLink("middle.h5", "soft")))
    assert_same(reader.read("a/x"), VALUES)
    os.replace(write(tmp_path / "new", soft=h5py.ExternalLink("end.h5", "h")), tmp_path / "middle.h5")
    assert_same(reader.read("a/x"), VALUES + 1)
    os.replace(write(tmp_path / "new", **{"h/x": VALUES + 2}), tmp_path / "end.h5")
    assert_same(reader.read("a/x"), VALUES + 2)


def test_a_link_to_a_damaged_or_unreadable_file_is_not_a_broken_link(tmp_path, refuse):
    top = write(tmp_path / "top.h5", a=h5py.ExternalLink("part.h5", "x"), b=VALUES, c=h5py.SoftLink("c"))
    assert iobench.open(top).keys == ["b"]
    (tmp_path / "part.h5").write_bytes(b"text")
    with pytest.raises(DamagedError):
        iobench.open(top).read("a")
    refuse(tmp_path / "part.h5", errno.EACCES)
    for path in (top, stitch(tmp_path / "all.h5", ["part.h5"])):
        with pytest.raises(UnavailableError):
            iobench.open(path).read(0)


def test_linked_files_are_followed_to_their_end(tmp_path):
    raw_storage(tmp_path / "raw.h5", tmp_path / "values")
    stitch(tmp_path / "virtual.h5", ["raw.h5", "gone.h5"])
    top = write(
        tmp_path / "top.h5", a=h5py.ExternalLink("virtual.h5", "x"), b=h5py.ExternalLink("top.h5", "a")
    )
    names = ["gone.h5", "raw.h5", "values", "virtual.h5"]
    assert Hdf5Format().linked_files(LOCAL, str(top)) == [str(tmp_path / name) for name in names]
