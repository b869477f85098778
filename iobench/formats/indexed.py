"""Containers that are listed once. Each item is then opened by where the listing found it."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

import xxhash

from iobench.core.errors import UnavailableError
from iobench.formats.base import Container, Listing, StoredArray
from iobench.storage.base import Blob

REPLACED = "has been changed or replaced since it was listed; open the dataset again"
_KEPT_NAMES = 64


class IndexedFile(Container):
    is_checked_by_version = True
    """False where each item's place can be checked in the file itself, so that hints outlive a copy."""

    def __init__(self, blob: Blob) -> None:
        self.blob, self._short_listing = blob, None
        # Two machines may give one shared file different inodes.
        version = blob.version if blob.fs.is_remote else blob.version[:2]
        self._stamp = xxhash.xxh32_hexdigest(repr(version).encode()) if self.is_checked_by_version else ""

    @abstractmethod
    def scan(self) -> Listing:
        """List the items, with a hint for each."""

    @abstractmethod
    def open_at(self, name: str, place: str) -> StoredArray:
        """`place` is the hint that `scan` gave."""

    def fetch_header(self, place: str) -> None:
        """Ask for what `open_at` will read, without waiting."""

    def file_at(self, name: str, place: str) -> tuple[Blob, str]:
        """Return the smallest whole file that holds an item, and the item's name in that."""
        return self.blob, name

    def listing(self) -> Listing:
        listing: Listing = self._short_listing or self.scan()
        if listing is not self._short_listing:
            listing.hints = {name: self._stamp + place for name, place in listing.hints.items()}
            listing.is_ordered = True
        if len(listing.names) <= _KEPT_NAMES:
            self._short_listing = listing  # type: ignore[assignment]
        return listing

    def place(self, name: str, hint: str) -> str:
        if not hint and (hint := self.listing().hints.get(name, "")) == "":
            raise ValueError(f"holds no array {name!r}")
        if not hint.startswith(self._stamp):
            raise UnavailableError(f"{self.blob.path}: {REPLACED}")
        return hint[len(self._stamp) :]

    def open(self, name: str) -> StoredArray:
        return self.open_hinted(name, "")

    def open_hinted(self, name: str, hint: str) -> StoredArray:
        return self.open_at(name, self.place(name, hint))

    def start_opening(self, name: str, hint: str, fetches_header: bool) -> Callable[[], StoredArray]:
        place = self.place(name, hint)
        if fetches_header:
            self.fetch_header(place)
        return partial(self.open_at, name, place)
