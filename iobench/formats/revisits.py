"""A bound on listing a container whose groups are linked from several places."""

from collections.abc import Hashable

_FREE_LINKS, _REPEATS_PER_LINK = 10_000, 100


class Revisits:
    """A group is listed under each of its names, and two links on every level double their number."""

    def __init__(self) -> None:
        self._seen: set[Hashable] = set()
        self._allowance = _FREE_LINKS

    def enter(self, group: Hashable, links: int) -> None:
        self._allowance += -links if group in self._seen else links * _REPEATS_PER_LINK
        self._seen.add(group)
        if self._allowance < 0:
            raise ValueError(
                "links the same groups from too many places to be listed "
                f"(the limit is {_REPEATS_PER_LINK} names for each link)"
            )
