"""A read as a value: the bytes that it needs, apart from what is done with them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from iobench.storage.base import Blob, Sizes, Starts

Fetch: TypeAlias = tuple[Blob, Starts, Sizes]
Decode: TypeAlias = Callable[[Sequence[Blob], Any], Any]
"""Takes what each fetch returned, and fills an array. A plan for a whole batch returns a new one instead."""


class ReadPlan:
    __slots__ = ("decode", "fetches")  # one is made for every sample

    def __init__(self, fetches: Sequence[Fetch], decode: Decode) -> None:
        self.fetches, self.decode = fetches, decode

    def fetch(self) -> list[Blob]:
        fetched = []
        for blob, starts, sizes in self.fetches:
            fetched.append(blob.fetch(starts, sizes))
        return fetched
