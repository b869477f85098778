"""Surround channels come in the order of wav and FLAC: left, right, centre, LFE, then the rest."""

from typing import Any

from iobench.storage.base import Blob

# For each wav channel, its place in the stream. PyAV reorders by itself, and soundfile does not.
_VORBIS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}
_ALAC = {
    3: [1, 2, 0],
    4: [1, 2, 0, 3],
    5: [1, 2, 0, 3, 4],
    6: [1, 2, 0, 5, 3, 4],
    7: [1, 2, 0, 6, 3, 4, 5],
    8: [3, 4, 0, 7, 5, 6, 1, 2],
}
# Core Audio's tags for a bitmap, for layouts that are in wav order, and for channels without a place.
_UNMOVED_LAYOUTS = {1, 107, 108, 113, 115, 117, 121, 125, 126, 128, *range(131, 138), 147, 190, 191, 0xFFFF}


def wav_order(blob: Blob, sound: Any) -> list[int] | None:
    """Return the index that puts soundfile's channels in order, if they need one."""
    if sound.channels < 3:
        return None
    if sound.subtype == "OPUS":
        # Only mapping family 1 names speakers.
        is_surround = blob.head(512).partition(b"OpusHead")[2][10:11] == b"\1"
        return _VORBIS.get(sound.channels) if is_surround else None
    if sound.subtype == "VORBIS":
        return _VORBIS.get(sound.channels)
    return _ALAC.get(sound.channels) if sound.subtype.startswith("ALAC") else None


def layout_caveats(chunks: dict[bytes, bytes], channels: int) -> tuple[str, ...]:
    """PCM in CAF and AIFF may name any of some hundred layouts."""
    layout = chunks.get(b"chan") or chunks.get(b"CHAN")
    if channels < 3 or not layout or int.from_bytes(layout[:2], "big") in _UNMOVED_LAYOUTS:
        return ()
    return ("names a channel layout of its own; its channels come as stored, which may not be wav's order",)
