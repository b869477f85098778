"""Scaled variables read as what they stand for, unless their stored values are asked for."""

import warnings

import h5py
import numpy as np
import pytest
import zarr

import iobench

NAN = np.nan
SCALINGS = {
    "all": (
        "i2",
        [-4, 6, -99],
        dict(scale_factor=0.5, add_offset=10.0, _FillValue=-99),
        np.float32([8, 13, NAN]),
    ),
    "offset": ("i4", [0, 1, 2**30], dict(add_offset=[0.5]), np.float64([0.5, 1.5, 2**30 + 0.5])),
    "missing": ("f4", [1e20, 2, -9], dict(missing_value=[1e20, -9]), np.float32([NAN, 2, NAN])),
    "unsigned": ("i1", [-1, 1, -128], dict(_Unsigned="true"), np.uint8([255, 1, 128])),
    "unsigned fill": ("i1", [-1, -2, 3], dict(_Unsigned="true", _FillValue=-1), np.float32([NAN, 254, 3])),
}


def write(path, values, attrs):
    if path.suffix == ".zarr":
        zarr.create_array(path, data=values, attributes=attrs)
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("t", data=values).attrs.update(attrs)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("name", SCALINGS)
def test_any_scaling_is_applied_unless_declined(name, suffix, tmp_path):
    dtype, stored, attrs, meant = SCALINGS[name]
    stored, meant = np.array([stored] * 5, dtype), np.stack([meant] * 5)
    for month in ("jan", "jul"):
        write(tmp_path / f"{month}{suffix}", stored, {**attrs, "units": "K"})
    for values in iobench.open(tmp_path, unpack=False).read_batch([(0, None), (1, None)]):
        np.testing.assert_array_equal(values, stored, strict=True)
    path, everything = tmp_path / f"jan{suffix}", [0, 1, 2, 3, 4]
    for unpack, right in ((None, meant), (True, meant), (False, stored)):
        reader = iobench.open(path, unpack=unpack)
        rows = iobench.Dataset(path, rows=True, unpack=unpack)[everything].numpy()
        windows = np.concatenate(reader.read_batch([(0, slice(row, row + 1)) for row in everything]))
        for values in (reader.read(0), rows, windows, iobench.array(path, unpack=unpack)[everything]):
            np.testing.assert_array_equal(values, right, strict=True)
        assert reader.attrs(0).keys() == {"units", *(() if unpack else attrs)}


def test_steps_that_float32_would_merge_are_kept_apart(tmp_path):
    write(tmp_path / "a.nc", np.int16([0, 1]), dict(scale_factor=1e-3, add_offset=1e6))
    assert iobench.open(tmp_path / "a.nc").read(0).tolist() == [1e6, 1e6 + 1e-3]


@pytest.mark.parametrize("attrs", [dict(_FillValue=np.float32([NAN])), dict(scale_factor=1.0, add_offset=0)])
def test_a_packing_that_changes_nothing_is_silent(attrs, tmp_path):
    write(tmp_path / "a.nc", np.float32([1, NAN]), attrs)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(iobench.open(tmp_path / "a.nc").read(0), [1, NAN])


def test_a_scale_that_is_no_number_is_refused(tmp_path):
    write(tmp_path / "a.nc", np.int16([1]), dict(scale_factor="see the paper"))
    with pytest.raises(iobench.Error, match=r"a\.nc.*scale_factor.*unpack=False"):
        iobench.open(tmp_path / "a.nc").read(0)
