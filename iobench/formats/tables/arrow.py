"""Arrow's IPC stream and file, as `save_to_disk` writes them. Each cell is read by range."""

import functools
import io
import os
from typing import Any

import numpy as np

from iobench.core.errors import Error
from iobench.core.items import Array
from iobench.formats.base import Container, Library, Listing, StoredArray
from iobench.formats.contiguous import ContiguousArray
from iobench.formats.indexed import IndexedFile
from iobench.formats.tables import columns
from iobench.formats.tables.baselines import cell_as_array
from iobench.storage.base import Blob, Store
from iobench.storage.parts import Part
from iobench.storage.pools import LIBRARY_HANDLES, Held

_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1\0\0", b"\xff" * 4
_HEADER_BYTES = 4096
_COMPRESSED = "is compressed, or corrupt; write it uncompressed, or as Parquet"


class _Hollow(io.RawIOBase):
    """Gives pyarrow each message's body as untouched memory, so that only the wanted buffers are read."""

    def __init__(self, blob: Blob, position: int) -> None:
        self._blob, self._position, self._until_body = blob, position, 0
        self.bodies: list[tuple[int, Array]] = []

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> Any:
        start, size = self._position, min(size, self._blob.size_bytes - self._position)
        self._position += size
        self._until_body -= 1
        if self._until_body == 0 and size > len(_MESSAGE_MARK):  # a message may have no body
            self.bodies.append((start, body := np.zeros(size, np.uint8)))
            return body.data
        data = self._blob.read(start, size)
        if data == _MESSAGE_MARK and self._until_body <= 0:
            self._until_body = 3  # the metadata's length, the metadata, the body
        return data

    def read_buffer(self, size: int) -> Any:
        return self.read(size)

    def fill(self, unread: list[Any]) -> dict[int, int]:
        """Read the latest bodies but for these buffers. Return the offset in the file of each address."""
        offsets = {}
        for start, body in self.bodies:
            holes = sorted((buffer.address - body.ctypes.data, buffer.size) for buffer in unread if buffer)
            done = 0
            for at, size in (*(hole for hole in holes if 0 <= hole[0] < len(body)), (len(body), 0)):
                self._blob.read_into(start + done, body[done:at])
                offsets[body.ctypes.data + at], done = start + at, at + size
        self.bodies.clear()
        return offsets


class _ArrowFile(IndexedFile):
    def __init__(self, blob: Blob, column: str | None) -> None:
        super().__init__(blob)
        self._column = column

    def scan(self) -> Listing:
        stream = _Hollow(self.blob, len(_FILE_MAGIC) * (self.blob.head(8) == _FILE_MAGIC))
        reader = columns.arrow().ipc.open_stream(
            stream, options=columns.arrow().ipc.IpcReadOptions(use_threads=False)
        )
        listing, labels, places = Listing(), [], []
        column, label_names = columns.choose(self.blob.path, reader.schema, self._column, listing)
        rate = columns.stated_rate(reader.schema, column)
        try:
            for batch in reader:
                arrays = columns.flattened(batch.schema.names, batch.columns)
                offsets = stream.fill(
                    [a.buffers()[-1] for name, a in arrays.items() if name not in label_names]
                )
                if batch.num_rows:
                    places += self._places(arrays[column], offsets, rate)
                    # Copies, as a label would keep its whole body alive.
                    labels.append(
                        {name: columns.arrow().concat_arrays([arrays[name]]) for name in label_names}
                    )
        except (columns.arrow().ArrowInvalid, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"is truncated, or it {_COMPRESSED} ({error})") from None
        listing.names = list(map(str, range(len(places))))
        listing.hints = dict(zip(listing.names, places))
        columns.add_labels(listing, labels, label_names)
        return listing

    def _places(self, array: Any, offsets: dict[int, int], rate: int) -> list[str]:
        values, dtype, spans = columns.cell_spans(array)
        if values and values.size and values.address not in offsets:
            raise ValueError(_COMPRESSED)
        spans[:, 0] += (spans[:, 0] >= 0) * (offsets[values.address] if values and values.size else 0)
        kind = f"@{rate}" if columns.is_bytes(array.type) else dtype.str
        return [" ".join(map(str, (kind, *span))) for span in spans.tolist()]

    def fetch_header(self, place: str) -> None:
        if place[0] == "@":
            self.blob.fetch((max(0, int(place.split()[1])),), _HEADER_BYTES)

    def _cell(self, name: str, place: str) -> Part:
        offset, size = map(int, place.split()[1:])
        if offset < 0:
            raise ValueError(columns.NO_VALUE)
        return Part(self.blob.apart(), offset, size, f"{self.blob.path}/{name}")

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        if place[0] != "@":
            raise Error(f"{self.blob.path}: its items are lists of numbers, not files; convert to zarr")
        return columns.with_suffix(self._cell(name, place)), ""

    def open_at(self, name: str, place: str) -> StoredArray:
        if place[0] == "@":
            return columns.describe_cell(self._cell(name, place), int(place[1 : place.index(" ")]))
        dtype, offset, *shape = place.split()
        if int(offset) < 0:
            raise ValueError(columns.RAGGED)
        return ContiguousArray(self.blob, int(offset), list(map(int, shape)), np.dtype(dtype))


@functools.lru_cache(maxsize=1024)
def _held_column(files: Any, path: str, wanted: str | None) -> Held[Any]:
    """In a pool, as a file that is mapped cannot be evicted."""
    return Held(LIBRARY_HANDLES, functools.partial(_loaded_column, files, path, wanted))


def _loaded_column(files: Any, path: str, wanted: str | None) -> Any:
    """As `datasets` does: map a local file, and download any other."""
    arrow = columns.arrow()
    mapping = arrow.BufferReader(files.cat_file(path)) if files else arrow.memory_map(path)
    mapping.seek(len(_FILE_MAGIC) * (mapping.read(8) == _FILE_MAGIC))
    reader = arrow.ipc.open_stream(mapping)
    column = columns.choose(path, reader.schema, wanted, Listing())[0]
    return arrow.chunked_array(columns.flattened(b.schema.names, b.columns)[column] for b in reader)


class ArrowFormat(columns.TableFormat):
    name = "arrow"
    suffixes = (".arrow",)

    def open_in(self, store: Store, path: str) -> Container:
        return _ArrowFile(store.open(path), self.column)

    def claims_in(self, store: Store, path: str) -> bool:
        """`datasets` leaves the results of `map` and `filter` beside the data under this name."""
        return not os.path.basename(path).startswith("cache-")

    def libraries(self) -> tuple[Library, ...]:
        return (
            Library(
                "pyarrow",
                lambda path, row: cell_as_array(_held_column(None, path, self.column).get(), int(row)),
                open_remote=lambda files, url, row: cell_as_array(
                    _held_column(files, url, self.column).get(), int(row)
                ),
            ),
        )
