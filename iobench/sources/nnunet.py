"""What nnU-Net 2 reads of a preprocessed dataset, by its plans."""

import json
import math
import os
from typing import NamedTuple

import numpy as np

from iobench.storage.base import FileSystem

_PREFERRED = ("3d_fullres", "3d_lowres", "2d")
_STEPS_IN_AN_EPOCH = 250
_ANISOTROPIC_FROM, _LEAST_SCALE = 3, 0.85


class Plans(NamedTuple):
    folder: str
    """Of one configuration's cases."""
    configuration: str
    crop: tuple[int, ...]
    batch_size: int
    epoch_samples: int


def loaded_patch(patch: list[int]) -> tuple[int, ...]:
    """nnU-Net reads more than its patch: enough to rotate it about each axis, and to scale it."""
    is_flat = len(patch) == 3 and max(patch) / patch[0] > _ANISOTROPIC_FROM
    if len(patch) == 2 and max(patch) / min(patch) > 1.5:
        degrees = 15
    elif len(patch) == 2 or is_flat:
        degrees = 90
    else:
        degrees = 30
    cosine, sine = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    sides = np.array(patch, float)
    for first, second in ((1, 2), (2, 0), (0, 1)) if len(patch) == 3 else ((0, 1),):
        turned = cosine * patch[first] + sine * patch[second], cosine * patch[second] - sine * patch[first]
        sides[[first, second]] = np.maximum(sides[[first, second]], np.abs(turned))
    loaded = (sides / _LEAST_SCALE).astype(int).tolist()
    if len(patch) == 2:
        return (1, *loaded)
    return (patch[0], *loaded[1:]) if is_flat else tuple(loaded)


def find_plans(fs: FileSystem, path: str) -> Plans | None:
    """`path` is a dataset's folder, or that of one of its configurations."""
    for dataset in (path, os.path.dirname(path)) if fs.is_folder(path) else ():
        if fs.is_optional_file(file := f"{dataset}/nnUNetPlans.json"):
            blob = fs.open(file)
            try:
                configurations = json.loads(blob.read(0, blob.size_bytes))["configurations"]
                for name in dict.fromkeys([*_PREFERRED, *configurations]):
                    planned = configurations.get(name, {})
                    folder = f"{dataset}/{planned.get('data_identifier')}"
                    if "patch_size" in planned and path in (dataset, folder) and fs.is_folder(folder):
                        size = planned["batch_size"]
                        return Plans(
                            folder, name, loaded_patch(planned["patch_size"]), size, _STEPS_IN_AN_EPOCH * size
                        )
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"nnUNetPlans.json is not as nnU-Net 2 writes it ({error!r})") from None
    return None
