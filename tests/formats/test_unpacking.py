"""Packed variables keep their stored values, with a warning, until they are asked for unpacked."""

import warnings

import h5py
import numpy as np
import pytest
import zarr

import iobench

NAN = np.nan
PACKINGS = {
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
@pytest.mark.parametrize("name", PACKINGS)
def test_any_packing_warns_once_and_unpacks(name, suffix, tmp_path):
    dtype, stored, attrs, meant = PACKINGS[name]
    stored, meant = np.array([stored] * 5, dtype), np.stack([meant] * 5)
    for month in ("jan", "jul"):
        write(tmp_path / f"{month}{suffix}", stored, {**attrs, "units": "K"})
    with pytest.warns(UserWarning, match="unpack=True") as caught:
        for values in iobench.open(tmp_path).read_batch([(0, None), (1, None)]):
            np.testing.assert_array_equal(values, stored, strict=True)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        reader = iobench.open(path := tmp_path / f"jan{suffix}", unpack=True)
        rows = iobench.Dataset(path, rows=True, unpack=True)[[0, 1, 2, 3, 4]].numpy()
        for values in (reader.read(0), rows, iobench.array(path, unpack=True)[[0, 1, 2, 3, 4]]):
            np.testing.assert_array_equal(values, meant, strict=True)
        assert reader.attrs(0) == {"units": "K"}


@pytest.mark.parametrize("attrs", [dict(_FillValue=np.float32([NAN])), dict(scale_factor=1.0, add_offset=0)])
def test_a_packing_that_changes_nothing_is_silent(attrs, tmp_path):
    write(tmp_path / "a.nc", np.float32([1, NAN]), attrs)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(iobench.open(tmp_path / "a.nc").read(0), [1, NAN])


def test_a_scale_that_is_no_number_is_refused(tmp_path):
    write(tmp_path / "a.nc", np.int16([1]), dict(scale_factor="see the paper"))
    with pytest.raises(iobench.Error, match=r"a\.nc.*scale_factor"):
        iobench.open(tmp_path / "a.nc", unpack=True).read(0)
