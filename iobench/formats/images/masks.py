"""Telling a mask, whose values name classes and must never be blended, from a picture."""

import numpy as np

from iobench.core.items import Array
from iobench.formats.base import StoredArray
from iobench.formats.images.colour import InColour
from iobench.formats.views import layers

_MOST_LOOKED_AT = 2**15
_FEW_VALUES = 32
_FLAT_SHARE = 0.7


def holds_classes(array: StoredArray) -> bool:
    """Whether it has a palette's indices, truth values, or wider integers than any picture has."""
    dtype = array.info.dtype
    has_palette = any(layer.picture.colour_model == "palette" for layer in layers(array))
    is_wide = dtype.kind in "iu" and dtype.itemsize > 2
    return dtype.kind == "b" or is_wide or (has_palette and not isinstance(array, InColour))


def looks_like_mask(values: Array) -> bool:
    """Whether it has few colours, or is flat between edges. The commonest, a background, says nothing."""
    planes = values.reshape(-1, *values.shape[-2:])[:4]
    planes = planes[:, :: max(1, planes[0].size // _MOST_LOOKED_AT)].astype(np.float64)
    colours = np.tensordot(257.0 ** np.arange(len(planes)), planes, 1)
    distinct, counts = np.unique(colours, return_counts=True)
    if len(distinct) <= _FEW_VALUES:
        return True
    others = colours[:, 1:] != distinct[counts.argmax()]
    return bool(((colours[:, 1:] == colours[:, :-1]) & others).sum() > _FLAT_SHARE * others.sum())
