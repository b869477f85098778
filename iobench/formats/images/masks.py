"""Telling a mask, whose values name classes and must never be blended, from a picture."""

import numpy as np

from iobench.core.items import Array
from iobench.formats.base import StoredArray
from iobench.formats.images.colour import InColour
from iobench.formats.views import layers

_MOST_LOOKED_AT = 2**15
_FEW_VALUES = 32
_FLAT_SHARE = 0.7
_LOSSY_STEP, _LOSSY_SHARE = 32, 0.9
_LEAST_HOLES, _HOLE_DEPTH = 0.001, 0.25


def holds_classes(array: StoredArray) -> bool:
    """Whether it has a palette's indices, truth values, or wider integers than any picture has."""
    dtype = array.info.dtype
    has_palette = any(layer.picture.colour_model == "palette" for layer in layers(array))
    is_wide = dtype.kind in "iu" and dtype.itemsize > 2
    return dtype.kind == "b" or is_wide or (has_palette and not isinstance(array, InColour))


def _some_rows(values: Array) -> Array:
    planes = values.reshape(-1, *values.shape[-2:])[:4]
    return np.nan_to_num(planes[:, :: max(1, planes[0].size // _MOST_LOOKED_AT)].astype(np.float64))


def _colours(planes: Array) -> Array:
    return np.asarray(sum(plane * 257.0**number for number, plane in enumerate(planes)))


def _has_holes(plane: Array) -> bool:
    """As a depth map has, where zero means that nothing was measured."""
    is_valid = plane != 0
    rims = np.abs(plane[:, 1:] + plane[:, :-1])[is_valid[:, 1:] != is_valid[:, :-1]]
    usual = np.median(np.abs(plane[is_valid]))
    return bool(len(rims) > _LEAST_HOLES * plane.size and np.median(rims) > _HOLE_DEPTH * usual)


def looks_like_mask(values: Array) -> bool:
    """Whether it has few colours, is flat between edges, or has holes. A background says nothing."""
    colours = _colours(planes := _some_rows(values))
    distinct, counts = np.unique(colours, return_counts=True)
    if len(distinct) <= _FEW_VALUES or (len(planes) == 1 < values.itemsize and _has_holes(colours)):
        return True
    others = colours[:, 1:] != distinct[counts.argmax()]
    return bool(((colours[:, 1:] == colours[:, :-1]) & others).sum() > _FLAT_SHARE * others.sum())


def looks_like_lossy_mask(values: Array) -> bool:
    """Whether nearly all of it is close to three colours. So are some photos, so it needs another sign."""
    counts = np.unique(_colours(_some_rows(values) // _LOSSY_STEP), return_counts=True)[1]
    return bool(np.sort(counts)[-3:].sum() > _LOSSY_SHARE * counts.sum())
