"""The tags that programs put before and after audio of any format."""

from iobench.storage.base import Blob

ID3V1_BYTES = 128
TAG_STARTS = (b"ID3\2\0", b"ID3\3\0", b"ID3\4\0", b"APETAGEX", b"LYRICSBEGIN")


def id3_bytes(head: bytes) -> int:
    """Return the size of the ID3v2 tag that starts with these bytes, or 0."""
    if len(head) < 10 or not head.startswith(b"ID3") or (head[6] | head[7] | head[8] | head[9]) & 0x80:
        return 0
    return (20 if head[5] & 0x10 else 10) + (head[6] << 21 | head[7] << 14 | head[8] << 7 | head[9])


def end_before_tags(blob: Blob) -> int:
    """Return where the ID3v1 and APE tags at the file's end start."""
    end = blob.size_bytes
    if end >= ID3V1_BYTES and blob.head(3, end - ID3V1_BYTES) == b"TAG":
        end -= ID3V1_BYTES
    footer = blob.head(32, max(0, end - 32))
    if len(footer) == 32 and footer.startswith(b"APETAGEX"):
        has_header = footer[23] & 0x80
        end -= int.from_bytes(footer[12:16], "little") + (32 if has_header else 0)
    return max(0, end)
