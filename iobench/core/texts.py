"""The dtype of a column of texts, which numpy has only from version 2."""

import numpy as np

from iobench.core.items import Array, DType

TEXT: DType
if hasattr(np.dtypes, "StringDType"):
    TEXT = np.dtypes.StringDType()
else:
    # Not a fixed width, which would pad every label to the longest. Indexing and pickling keep the mark.
    TEXT = np.dtype(object, metadata={"is_text": True})


def column_kind(column: Array) -> str:
    """Return the dtype's kind, which is "T" for `TEXT` under every numpy."""
    return "T" if "is_text" in (column.dtype.metadata or ()) else column.dtype.kind
