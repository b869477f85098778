"""Arrow's IPC stream and file, as `save_to_disk` writes them. Uncompressed cells are read by range."""

import functools
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.core.urls import base_name
from iobench.formats.base import Library, Listing, StoredPath
from iobench.formats.tables import columns
from iobench.formats.tables.baselines import as_table, cell_as_array
from iobench.formats.tables.spans import Spans, lies_in_place, spans_of
from iobench.formats.tables.table import TableFile, TableFormat, holds_files
from iobench.storage.base import Blob
from iobench.storage.parts import Extracted, Part
from iobench.storage.pools import LIBRARY_HANDLES, ROW_GROUPS, Held

_FILE_MAGIC, _MESSAGE_MARK = b"ARROW1\0\0", b"\xff" * 4
_HEADER_BYTES = 4096
# A place starts with one of these.
_IN_PLACE, _IN_BATCH, _PATH, _NULL = "@#=-"


class _NotInPlaceError(Exception):
    """pyarrow has to decode the batches."""


class _Stream(io.RawIOBase):
    """Gives no more than the file holds, whatever a message claims."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self.position = blob, len(_FILE_MAGIC) if blob.head(8) == _FILE_MAGIC else 0
        self.is_file, self.is_cut = bool(self.position), False

    def readable(self) -> bool:
        return True

    def _take(self, size: int) -> tuple[int, int]:
        start, held = self.position, min(size, self._blob.size_bytes - self.position)
        self.position += held
        self.is_cut |= held < size
        return start, held

    def read(self, size: int = -1) -> Any:
        return self._blob.read(*self._take(size))

    def check_end(self) -> None:
        """pyarrow takes a stream that was cut between two batches for a whole one."""
        size_bytes = self._blob.size_bytes
        if self.is_cut or (self.is_file and self._blob.read(size_bytes - 6, 6) != _FILE_MAGIC[:6]):
            raise ValueError("is truncated: it has no end mark")
        if not self.is_file and self.position < size_bytes:
            raise ValueError(f"is corrupt: it has an end mark at byte {self.position:,}, and goes on")


class _Hollow(_Stream):
    """Gives pyarrow each message's body as untouched memory, so that only the wanted buffers are read."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._until_body = 0
        self.bodies: list[tuple[int, Array]] = []

    def read(self, size: int = -1) -> Any:
        start, size = self._take(size)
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


def _reader(stream: Any, **options: Any) -> Any:
    ipc = columns.arrow().ipc
    return ipc.open_stream(stream, options=ipc.IpcReadOptions(use_threads=False, **options))


def _is_plain(kind: Any) -> bool:
    """Say whether its last buffer has the values, and nothing else depends on that."""
    return (columns.is_bytes(kind) or columns.is_numeric_list(kind)) and lies_in_place(kind)


class _ArrowFile(TableFile):
    def __init__(self, blob: Blob, column: str | None) -> None:
        super().__init__(blob)
        stream = _Stream(blob)
        self._start, self._schema = stream.position, _reader(stream).schema
        self._schema_end, self.columns = stream.position, columns.choose(blob.path, self._schema, column)
        self._batches: dict[int, Held[Spans]] = {}

    def scan(self) -> Listing:
        if lies_in_place(self.columns.kinds[self.columns.items]):
            try:
                return self._scan(self._in_place)
            except (_NotInPlaceError, columns.arrow().ArrowException, OSError) as error:
                if getattr(error, "errno", None):
                    raise
        try:
            return self._scan(self._decoded)
        except (columns.arrow().ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise ValueError(f"is corrupt or truncated: {error}") from None

    def _scan(self, batches: Any) -> Listing:
        labels: dict[str, list[Any]] = {name: [] for name in self.columns.labels}
        doubtful = {name for name in labels if columns.is_bytes(self.columns.kinds[name])}
        places, files = [], []
        for arrays, found in batches(labels):
            for name in [name for name in labels if name in doubtful]:
                if (verdict := holds_files(arrays[name])) is not None:
                    doubtful.remove(name)
                if verdict:
                    files.append(name)
                    del labels[name]
            for name, chunks in labels.items():
                chunks.append(
                    columns.arrow().concat_arrays([arrays[name]])
                )  # a view would keep the body alive
            for row in np.flatnonzero(arrays[self.columns.items].is_null().to_numpy(False)).tolist():
                path = self.columns.file_paths and arrays[self.columns.file_paths][row].as_py()
                found[row] = _PATH + path if path else _NULL
            places += found
        return self.listed(places, labels, files)

    def _in_place(self, labels: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
        """Yield each batch's columns, of which only the labels have values, and its rows' places."""
        stream = _Hollow(self.blob)
        for batch in (reader := _reader(stream)):
            batch.validate()
            arrays = columns.flattened(batch.schema.names, batch.columns)
            unread = [
                a.buffers()[-1] for name, a in arrays.items() if name not in labels and _is_plain(a.type)
            ]
            offsets = stream.fill(unread)
            if reader.stats.num_dictionary_deltas:  # they were joined before they were read
                raise _NotInPlaceError
            batch.validate(full=True)
            if batch.num_rows:
                arrays = columns.flattened(batch.schema.names, batch.columns)  # now with their structs' nulls
                values, _, rows = spans_of(arrays[self.columns.items])
                if values and values.size:
                    if values.address not in offsets:
                        raise _NotInPlaceError
                    rows[rows[:, 0] >= 0, 0] += offsets[values.address]
                yield (
                    arrays,
                    [_IN_PLACE + " ".join(map(str, row)) if row[0] >= 0 else _NULL for row in rows.tolist()],
                )
        stream.check_end()

    def _decoded(self, labels: dict[str, Any]) -> Iterator[tuple[dict[str, Any], list[str]]]:
        stream, start, first_stop = _Stream(self.blob), self._schema_end, 0
        for batch in (reader := _reader(stream)):
            batch.validate(full=True)
            # pyarrow wants the dictionaries that came with the first batch before any other.
            head = first_stop if first_stop and reader.stats.num_dictionary_batches else self._schema_end
            place = f"{_IN_BATCH}{head} {start} {stream.position} {batch.num_rows}"
            start, first_stop = stream.position, first_stop or stream.position
            if batch.num_rows:
                arrays = columns.flattened(batch.schema.names, batch.columns)
                yield arrays, [f"{place} {row}" for row in range(batch.num_rows)]
        stream.check_end()

    def _batch(self, head: int, start: int, stop: int) -> Spans:
        self.blob.check()
        data = self.blob.read(self._start, head - self._start) + self.blob.read(start, stop - start)
        index = self._schema.names.index(self.columns.paths[self.columns.items][0])
        *_, batch = _reader(data, included_fields=[index])
        return spans_of(columns.flattened(batch.schema.names, batch.columns)[self.columns.items])

    def fetch_header(self, place: str) -> None:
        if place[0] == _IN_PLACE and self.columns.holds_files:
            self.blob.fetch((int(place[1:].split()[0]),), _HEADER_BYTES)

    def cell(self, name: str, place: str) -> tuple[Blob | None, list[int]]:
        path = f"{self.blob.path}/{name}"
        if place[0] == _IN_PLACE:
            offset, *shape = map(int, place[1:].split())
            return Part(
                self.blob.apart(), offset, math.prod(shape) * self.columns.dtype.itemsize, path
            ), shape
        if place[0] != _IN_BATCH:
            return None, []
        head, start, stop, _, row = map(int, place[1:].split())
        batch = self._batches.setdefault(
            start, Held(ROW_GROUPS, functools.partial(self._batch, head, start, stop))
        )
        first, *shape = batch.get().rows[row].tolist()
        return None if first < 0 else Extracted(
            self.blob, path, lambda: batch.get().cell(row)[0] or b""
        ), shape

    def path_at(self, name: str, place: str) -> str | None:
        return place[1:] if place[0] == _PATH else None

    def paths_without_bytes(self) -> list[str]:
        return [place[1:] for place in self.scan().hints.values() if place[0] == _PATH]

    def group_rows(self, name: str, place: str) -> int:
        return int(place.split()[3]) if place[0] == _IN_BATCH else 0


@functools.lru_cache(maxsize=1024)
def _held_column(files: Any, path: str, wanted: str | None) -> Held[Any]:
    """In a pool, as a file that is mapped cannot be evicted."""
    return Held(LIBRARY_HANDLES, functools.partial(_loaded_column, files, path, wanted))


def _loaded_column(files: Any, path: str, wanted: str | None) -> Any:
    """As `datasets` does: map a local file, and download any other."""
    arrow = columns.arrow()
    mapping = arrow.BufferReader(files.cat_file(path)) if files else arrow.memory_map(path)
    if mapping.read(len(_FILE_MAGIC)) != _FILE_MAGIC:
        mapping.seek(0)
    reader = arrow.ipc.open_stream(mapping)
    chosen = columns.choose(path, reader.schema, wanted)
    return as_table(chosen, [columns.flattened(batch.schema.names, batch.columns) for batch in reader])


def is_cache_of_datasets(path: str) -> bool:
    """Hugging Face's `datasets` leaves the results of `map` and `filter` beside the data."""
    name = base_name(path)
    return name.startswith("cache-") and name.lower().endswith(".arrow")


class ArrowFormat(TableFormat):
    name = "arrow"
    suffixes = (".arrow",)

    def open(self, path: StoredPath) -> TableFile:
        return _ArrowFile(path.open(), self.column)

    def claims(self, path: StoredPath) -> bool:
        return not is_cache_of_datasets(path)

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
