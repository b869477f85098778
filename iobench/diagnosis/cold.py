"""Whether reads that followed an eviction were really cold."""

from iobench.results import CacheCheck

_MOST_RESIDENT, _LEAST_FROM_DISK, _LEAST_SLOWDOWN = 0.1, 0.25, 1.3


def cold_check(resident: float | None, disk_share: float, slowdown: float) -> CacheCheck:
    """Judge by three signs, as no system shows them all.

    `resident` is the share of the files that stayed cached, if the kernel tells. `disk_share` is what the
    storage delivered over what the samples take on it. `slowdown` is the cold time over the warm one.
    """
    if resident is not None and resident > _MOST_RESIDENT:
        return "failed"
    if disk_share >= _LEAST_FROM_DISK:
        return "verified"
    if resident is not None or slowdown >= _LEAST_SLOWDOWN:
        return "unverified"
    return "failed"
