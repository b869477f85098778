"""Loading the same samples again and again under a setup, in a fork. iobench compares the digests."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import time
from typing import Any, Callable

from .caching import digest_of
from .replacing import call_in, served_call
from .variants import Setup, is_iterable, some_indices, variant_of

_DRAWS = 3


def _forked(loader: Any, setup: Setup, indices: Any, cache_folder: str) -> Any:
    """Spawned workers would run the script again."""
    served_call.serve(call_in(setup), cache_folder)
    variant = variant_of(loader, {**setup, "pins": False}, indices)
    if variant.num_workers:
        variant.multiprocessing_context = multiprocessing.get_context("fork")
    return variant


def digests(loader: Any, own_iter: Callable[[Any], Any], setups: list[Setup], samples: int) -> dict[str, Any]:
    """In each of two epochs, each worker loads one small batch until it has loaded `samples`.

    A stream gives its first batches, once.
    """
    batch, draws, epochs = None, 2, 1
    if not is_iterable(loader):
        batch, draws, epochs = some_indices(loader, 1)[0], samples, 2
        if loader.batch_sampler is not None:
            batch = list(batch)[: max(1, samples // _DRAWS)]
        if type(batch) is list:
            draws = max(_DRAWS, samples // len(batch))
    found = []
    for setup in setups:
        count = draws * max(1, setup["workers"])
        variant = _forked(loader, setup, [batch] * count, "")
        found.append([_digests_of(own_iter(variant), count) for _ in range(epochs)])
    return {"digests": found}


def _digests_of(batches: Any, count: int) -> list[str]:
    found = [digest_of(batch) for batch in itertools.islice(batches, count)]
    finish(batches)
    return found


def finish(batches: Any) -> None:
    """Let the workers of an iterator end the batches that they have begun, and take those from them."""
    if getattr(batches, "_shutdown", True):
        return
    batches._sampler_iter = iter(())
    with contextlib.suppress(Exception):  # its end, or a batch that nobody needs any more
        while True:
            batches._next_data()


def fill(
    loader: Any, own_iter: Callable[[Any], Any], setup: Setup, indices: Any, folder: str, seconds: float
) -> dict[str, Any]:
    """Load batches only to fill the cache. The model gets each of them later, in its turn."""
    started_s = time.perf_counter()
    rest = iter(indices)
    in_time = itertools.takewhile(lambda _: time.perf_counter() - started_s < seconds, rest)
    batches = own_iter(_forked(loader, {**setup, "persistent": False}, in_time, folder))
    times_s = [time.perf_counter() - started_s for _ in batches]
    # The first batches also pay for starting the workers.
    later_s = times_s[max(1, setup["workers"]) - 1 :]
    batch_s = (later_s[-1] - later_s[0]) / (len(later_s) - 1) if len(later_s) > 1 else sum(later_s)
    return {"batches": len(times_s), "batch_s": batch_s, "is_cut": any(True for _ in rest)}
