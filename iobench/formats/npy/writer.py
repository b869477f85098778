"""npy. Each task writes its own bytes of the file."""

import io
import math
import os

import numpy as np

from iobench.core.items import Box, whole
from iobench.formats.staging_folder import StagingFolder
from iobench.formats.writing import ArrayPlan, Slabs, Target


class NpyTarget(Target):
    name = format_name = "npy"
    suffix = ".npy"
    packs_from = 10_000

    def write(self, folder: StagingFolder, array: ArrayPlan, block: Box, slabs: Slabs) -> dict[str, bool]:
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
        )
        strides = [
            math.prod(array.shape[axis + 1 :]) * array.dtype.itemsize for axis in range(len(array.shape))
        ]
        path = folder.path(array.name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o666)) as stream:
            stream.write(header.getvalue())
            for slab, values in slabs:
                # From the last axis that the slab covers only in part, its bytes are contiguous in the file.
                outer = max(
                    (axis for axis, size in enumerate(values.shape) if size < array.shape[axis]), default=0
                )
                first = header.tell() + sum(axis.start * stride for axis, stride in zip(slab, strides))
                for index in np.ndindex(values.shape[:outer]):
                    stream.seek(first + sum(step * stride for step, stride in zip(index, strides)))
                    stream.write(values[(*index, ...)].reshape(-1).view(np.uint8).data)
        return {path: block == whole(array.shape)}
