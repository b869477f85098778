"""One version of an object. Every answer states its version, so the bytes of two never mix."""

import copy
from typing import TYPE_CHECKING

from iobench.core.errors import FileChangedError
from iobench.storage.base import Blob, Sizes, Starts
from iobench.storage.fetched import Fetched, pieces
from iobench.storage.pools import READ_AHEAD_BYTES, Slot
from iobench.storage.remote.client import Answer

if TYPE_CHECKING:
    from iobench.storage.remote.file_system import UrlFileSystem

BLOCK_BYTES = 64 * 1024
_MOST_AHEAD_BYTES = 8 * 2**20
# A request costs about as much CPU time as receiving this much.
_GAP_BYTES, _PIECE_BYTES = 128 * 1024, 2 * 2**20
_KEPT_ANSWERS = 4
_CLOCK_MARGIN_S = 2


class RemoteBlob(Slot[tuple[Answer, ...]], Blob):
    """It keeps its last answers for those who parse a header, until a read of its values takes them over."""

    fs: "UrlFileSystem"
    is_mappable = False

    def __init__(self, fs: "UrlFileSystem", path: str, start: int, size: int) -> None:
        self.fs, self.path, self.value = fs, path, None
        self._absences = fs.absences
        answer = fs.get(path, start, size)
        self._status, self._confirmed_s = answer.status, answer.answered_s
        self.size_bytes, self.version = answer.status.size_bytes, answer.status[1:]
        self._comes_whole = len(answer.data) > size
        """Whether the server sends all of it for any range."""
        self._keep(answer)

    def _keep(self, answer: Answer) -> None:
        READ_AHEAD_BYTES.admit(self, len(answer.data))
        self.value = (answer, *(self.value or ())[: _KEPT_ANSWERS - 1])

    def _get(self, offset: int, size: int) -> Answer:
        try:
            answer = self.fs.get(self.path, offset, size, self._status)
        except FileNotFoundError:
            answer = None
        if answer is None or answer.status != self._status:
            raise FileChangedError(f"{self.path}: was replaced or removed while it was being read")
        return answer

    def _kept(self, offset: int, size: int) -> Answer | None:
        for answer in self.value or ():
            if answer.start <= offset and offset + size <= answer.start + len(answer.data):
                return answer
        return None

    def _read_piece(self, offset: int, size: int) -> bytes:
        answer = self._kept(offset, size) or self._get(offset, size)
        return answer.data[offset - answer.start : offset - answer.start + size]

    def head(self, size: int, offset: int = 0) -> bytes:
        if (size := min(size, self.size_bytes - offset)) <= 0:
            return b""
        if size > _PIECE_BYTES and not self._kept(offset, size):
            return self._fetched([offset], size).head(size, offset)
        if (answer := self._kept(offset, size)) is None:
            before = self._kept(offset - 1, 1)  # whoever reads on from there will go on doing so
            ahead = min(4 * len(before.data), _MOST_AHEAD_BYTES) if before else 0
            self._keep(answer := self._get(offset, max(size, ahead, BLOCK_BYTES)))
        return answer.data[offset - answer.start : offset - answer.start + size]

    def _fetched(self, starts: Starts, sizes: Sizes) -> Fetched:
        limits = (self.size_bytes, self.size_bytes) if self._comes_whole else (_GAP_BYTES, _PIECE_BYTES)
        return Fetched(self, pieces(starts, sizes, *limits), self._read_piece)

    def fetch(self, starts: Starts, sizes: Sizes) -> Blob:
        taker = copy.copy(self)
        self.value = None
        return taker if taker._kept(0, self.size_bytes) else taker._fetched(starts, sizes)

    def apart(self) -> Blob:
        return copy.copy(self).release()

    def __copy__(self) -> "RemoteBlob":
        twin = RemoteBlob.__new__(RemoteBlob)
        vars(twin).update(vars(self))
        twin.value = self.value
        return twin

    def check(self) -> None:
        """This keeps new chunks from an old layout. While all that was met is older, it asks nothing."""
        fs, absences = self.fs, self.fs.absences
        if absences != self._absences or fs.newest_s >= self._confirmed_s - _CLOCK_MARGIN_S:
            self._confirmed_s, self._absences = self._get(0, 1).answered_s, absences

    def release(self) -> Blob:
        self.value = None
        return self
