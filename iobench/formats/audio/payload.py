"""Where a header says that the audio lies, held against the file's size.

The libraries shorten, ignore or read on without a word where the two disagree.
"""

import re
import struct
import warnings
from dataclasses import dataclass
from typing import NamedTuple

from iobench.core.errors import TruncatedWarning
from iobench.formats.audio.tags import TAG_STARTS, end_before_tags
from iobench.storage.base import Blob

HEAD_BYTES = 512
CONTRADICTORY = "is corrupt: its header contradicts itself, so its rate, length or samples are not known"
UNSTATED = (
    "holds more than its header states, as an unfinished recording or joined files do; "
    "split it, or write it again with its true length"
)
_MAX_CHUNKS = 1000
_MAX_PADDING_BYTES = 4096
_SCAN_BYTES = 2**20
_HEADERS = [
    re.compile(header, re.DOTALL)
    for header in (rb"fLaC[\0\x80]\0\0\x22", rb"ftyp(?<=\0\0\0.ftyp)", rb"\x1aE\xdf\xa3.{1,8}B\x86\x81")
]
_CHUNK_NAME = re.compile(rb"[\w\xa9(][ -~]{3}")
_SPHERE_FIELD = re.compile(rb"(sample_count|channel_count|sample_n_bytes) -\w+ (\d{1,18})")


class _Layout(NamedTuple):
    first_chunk: int
    header: struct.Struct
    counted_header_bytes: int
    alignment: int
    audio_chunk: bytes


_RIFF = _Layout(12, struct.Struct("<4sI"), 0, 2, b"data")
_LAYOUTS = {
    b"RIFF": _RIFF,
    b"RF64": _RIFF,
    b"RIFX": _Layout(12, struct.Struct(">4sI"), 0, 2, b"data"),
    b"FORM": _Layout(12, struct.Struct(">4sI"), 0, 2, b"SSND"),
    b"riff": _Layout(40, struct.Struct("<4s12xQ"), 24, 8, b"data"),
    b"caff": _Layout(8, struct.Struct(">4sQ"), 0, 1, b"data"),
}
_PLAIN_FMT = b"fmt \x10\0\0\0"
_WAV_STARTS = (b"RIFF", b"RF64", b"RIFX")
_AU_ORDERS = {b".snd": ">II", b"dns.": "<II"}


@dataclass(slots=True)
class Payload:
    """The bytes of a file that hold its audio."""

    start: int
    size_bytes: int
    chunks: dict[bytes, bytes]
    """The first bytes of each chunk before the audio."""
    is_stated: bool = True
    """False where the audio is longer than the header says, which a library would not notice."""


def find_payload(blob: Blob, head: bytes) -> Payload | None:
    """Return `None` for a format that does not state the size of its audio."""
    magic = head[:4]
    if magic == b"RIFF" and head[12:20] == _PLAIN_FMT and head[36:40] == b"data":  # nearly every wav
        size = int.from_bytes(head[40:44], "little")
        if size == blob.size_bytes - 44:
            return Payload(44, size, {b"fmt ": head[20:36]})
    layout = _LAYOUTS.get(magic)
    chunks: dict[bytes, bytes] = {}
    if layout:
        stated = _find_audio_chunk(blob, head, layout, chunks)
        if stated is None:
            raise ValueError("is corrupt or truncated: its chunks do not lead to any audio")
    elif magic in _AU_ORDERS and len(head) >= 12:
        stated = struct.unpack_from(_AU_ORDERS[magic], head, 4)
    elif magic != b"NIST" or not (stated := _sphere_payload(blob, head)):
        return None
    start, size = stated
    if magic == b"RF64" and b"ds64" in chunks:
        size = int.from_bytes(chunks[b"ds64"][8:16], "little")
    present = blob.size_bytes - start
    if size == present:
        return Payload(start, size, chunks)
    is_wide = magic in (b"RF64", b"riff", b"caff", b"NIST")
    for true_size in range(size, present + 1, 2**64 if is_wide else 2**32):  # a size past 4 GiB wraps
        if _only_metadata_follows(blob, start + true_size, layout):
            return Payload(start, true_size, chunks, true_size == size)
    if present >= 0 and _means_unknown(size, is_wide):
        return Payload(start, present, chunks, present < size)
    if not size and present > 0:  # its writer was stopped before it could say
        return Payload(start, present, chunks, is_stated=False)
    if size < present:
        raise ValueError(UNSTATED)
    if magic not in _WAV_STARTS:
        raise EOFError("is truncated: it is shorter than its header states")
    if not present:
        raise EOFError("is truncated: it ends right after its header")
    warn_truncated(blob, f"it holds {present:,} of its {size:,} bytes of audio")
    return Payload(start, present, chunks)


def warn_truncated(blob: Blob, reason: str) -> None:
    warnings.warn(TruncatedWarning(f"{blob.path}: is truncated: {reason}"), stacklevel=1)


def is_joined(blob: Blob, start: int) -> bool:
    """Say whether the header of a second FLAC, MP4 or Matroska file follows. This reads the whole file."""
    head = blob.head(32, start)
    header = next((header for header in _HEADERS if header.search(head)), None)
    return header is not None and any(
        header.search(blob.head(min(_SCAN_BYTES + 32, blob.size_bytes - position), position))
        for position in range(start + 8, blob.size_bytes, _SCAN_BYTES)
    )


def _find_audio_chunk(
    blob: Blob, head: bytes, layout: _Layout, chunks: dict[bytes, bytes]
) -> tuple[int, int] | None:
    position, header, counted, alignment, audio_chunk = layout
    header_bytes, end = header.size, blob.size_bytes
    for _ in range(_MAX_CHUNKS):
        data, at = (head, position) if position + 64 <= HEAD_BYTES else (blob.head(64, min(position, end)), 0)
        if at + header_bytes > len(data):
            break
        name, size = header.unpack_from(data, at)
        if counted:
            size = max(0, size - counted)
        position += header_bytes
        if name == audio_chunk:
            return position, size
        at += header_bytes
        chunks[name] = data[at : at + size]
        position += size
        if size % alignment and not _is_chunk_at(blob, min(position, end), layout):
            position += -size % alignment
    return None


def _is_chunk_at(blob: Blob, position: int, layout: _Layout) -> bool:
    """Some writers leave out the padding after a chunk of odd size."""
    data = blob.head(layout.header.size, position)
    return data.startswith(layout.audio_chunk) or bool(
        _chunk_bytes(data, 0, layout, blob.size_bytes - position)
    )


def _sphere_payload(blob: Blob, head: bytes) -> tuple[int, int] | None:
    text = blob.head(1024)
    fields = {name: int(value) for name, value in _SPHERE_FIELD.findall(text)}
    if b"sample_count" not in fields or b"embedded" in text or not head[8:16].strip().isdigit():
        return None
    start, size = int(head[8:16]), fields[b"sample_count"] * fields.get(b"sample_n_bytes", 1)
    counts_all_channels = start + size == blob.size_bytes  # as some writers do
    return start, size if counts_all_channels else size * fields.get(b"channel_count", 1)


def _means_unknown(size: int, is_wide: bool) -> bool:
    """Programs that write to a pipe leave a size near the largest, signed or not."""
    return size >= 2**62 if is_wide else size >= 0xFFFF0000 or 0x7EFF0000 <= size <= 0x80010000


def _only_metadata_follows(blob: Blob, position: int, layout: _Layout | None) -> bool:
    """Say whether the file holds nothing from here on but chunks, tags and a little padding."""
    alignment = layout.alignment if layout else 1
    for _ in range(_MAX_CHUNKS):
        left = blob.size_bytes - position
        padding = -position % alignment
        if left <= padding:
            return True
        rest = blob.head(_MAX_PADDING_BYTES, position)
        if alignment == 1 and rest.startswith(b"\0"):
            padding = 1  # libsndfile pads audio of an odd size even where the format does not
        if layout and (
            size := _chunk_bytes(rest, padding, layout, left) or _chunk_bytes(rest, 0, layout, left)
        ):
            position += size  # some writers leave the padding out
            continue
        return (
            rest.count(0) == left
            or rest.startswith(TAG_STARTS)
            or rest.startswith(TAG_STARTS, padding)
            or 0 <= end_before_tags(blob) - position <= padding
        )
    return False


def _chunk_bytes(data: bytes, at: int, layout: _Layout, most_bytes: int) -> int:
    """Return where a chunk of metadata that starts at `at` ends, or 0 if there is none."""
    if len(data) < at + layout.header.size:
        return 0
    name, size = layout.header.unpack_from(data, at)
    end: int = at + layout.header.size + size - layout.counted_header_bytes
    is_metadata = _CHUNK_NAME.match(name) and name != layout.audio_chunk and name not in _LAYOUTS
    return end if is_metadata and at + layout.header.size <= end <= most_bytes else 0
