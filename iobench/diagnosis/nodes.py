"""`--scheduler`: dask's workers read at once, on ever more nodes, to find where the storage stops scaling."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from iobench.core.crops import Crop, clip, place
from iobench.core.errors import Error
from iobench.diagnosis.contenders.contenders import READER, Contenders
from iobench.reading.source import Source
from iobench.results import Scaling
from iobench.storage.eviction import evict

_MOST_PASSES, _MOST_SAMPLES = 4, 20_000


def _make_cold(source: Source, positions: list[int], files: list[str]) -> None:
    evict(files)
    source.close()


def _read(
    source: Source, positions: list[int], crop: Crop, batch_size: int, seconds: float
) -> tuple[int, float]:
    started_s, done, generator = time.perf_counter(), 0, np.random.default_rng()
    while done < len(positions) and time.perf_counter() - started_s < seconds:
        arrays = source.describe(batch := positions[done : done + batch_size])
        boxes = []
        for info in (array.info for array in arrays):
            fractions = generator.random(len(info.shape) + 1).tolist()
            boxes.append(clip(place(crop.lengths_in(info, ""), info.shape, fractions), info.shape))
        source.read(batch, arrays, boxes)
        done += len(batch)
    took_s = time.perf_counter() - started_s
    source.close()
    return done, took_s


def _nodes(client: Any) -> list[tuple[str, str]]:
    """Return a worker on each machine, with that machine. On a single machine each worker is a node."""
    workers = [(address, address.rpartition(":")[0]) for address in sorted(client.nthreads())]
    if not workers:
        raise Error("the dask scheduler has no workers")
    apart = list({machine: (address, machine) for address, machine in workers}.values())
    return apart if len(apart) > 1 else workers


def measure_scaling(
    client: Any, contenders: Contenders, seconds: float, report: Callable[[str], None]
) -> list[Scaling]:
    """Each node reads samples of its own, so that none is served by what another has just read."""
    nodes, form, workload = _nodes(client), contenders.entrants[READER].form, contenders.workload
    arrays, fields = form.others or form.sample, contenders.samples.fields
    source, files = contenders.as_read(arrays), form.files(arrays) if form.can_be_cold else []
    wanted = min(_MOST_SAMPLES, form.most_cold_samples(2 * workload.sample_bytes))
    generator, points = np.random.default_rng(0), []

    def on_nodes(task: Callable[..., Any], shares: list[list[int]], *arguments: Any) -> list[Any]:
        futures = [
            client.submit(task, source, share, *arguments, workers=[address], pure=False)
            for (address, _), share in zip(nodes, shares)
        ]
        return list(client.gather(futures))

    for count in sorted({min(2**power, len(nodes)) for power in range(len(nodes).bit_length() + 1)}):
        report(f"reading on several nodes: {count}")
        samples, total_s = 0.0, 0.0
        for number in range(1 + _MOST_PASSES):
            available = source.count // fields
            drawn = generator.choice(available, max(count, wanted), replace=max(count, wanted) > available)
            items = fields * drawn[:, None] + np.arange(fields)
            shares = [items[node::count].ravel().tolist() for node in range(count)]
            on_nodes(_make_cold, shares, files)
            pass_s = seconds if number else seconds / 4
            results = on_nodes(_read, shares, contenders.crop, workload.batch_size, pass_s)
            if number:  # the first pays for imports, and shows the readers the latency
                samples += sum(done for done, _ in results) / fields
                total_s += max(took_s for _, took_s in results)
            if total_s >= seconds:
                break
        machines = len({machine for _, machine in nodes[:count]})
        points.append(Scaling(nodes=count, samples_per_s=samples / total_s, machines=machines))
    source.close()
    return points
