"""`--scheduler`: dask's workers read at once, on ever more nodes, to find where the storage stops scaling."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from iobench.core.crops import Crop
from iobench.core.errors import Error
from iobench.diagnosis.contenders.contenders import Contenders
from iobench.diagnosis.contenders.requests import Footprint, Request, box_of
from iobench.reading.source import Source
from iobench.results import Scaling
from iobench.storage.eviction import evict

_MOST_PASSES = 4


def _make_cold(source: Source, crop: Crop, requests: list[Request]) -> None:
    if not source.fs.is_remote:
        evict(Footprint(source, crop).files(requests))
    source.close()


def _read(
    source: Source, crop: Crop, requests: list[Request], batch_size: int, seconds: float
) -> tuple[int, float]:
    started_s, done = time.perf_counter(), 0
    while done < len(requests) and time.perf_counter() - started_s < seconds:
        batch = requests[done : done + batch_size]
        arrays = source.describe(positions := [request.position for request in batch])
        source.read(
            positions, arrays, [box_of(request, crop, array) for request, array in zip(batch, arrays)]
        )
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
    """Each node reads places of its own, so that none is served by what another has just read."""
    survey, nodes = contenders.survey, _nodes(client)
    cells = contenders.cells(contenders.as_read(survey.arrays.take(np.sort(survey.positions))))
    generator, points = np.random.default_rng(0), []

    def on_nodes(task: Callable[..., Any], shares: list[list[Request]], *arguments: Any) -> list[Any]:
        futures = [
            client.submit(
                task, cells.source, contenders.crop, share, *arguments, workers=[address], pure=False
            )
            for (address, _), share in zip(nodes, shares)
        ]
        return list(client.gather(futures))

    for count in sorted({min(2**power, len(nodes)) for power in range(len(nodes).bit_length() + 1)}):
        report(f"reading on several nodes: {count}")
        samples, total_s = 0.0, 0.0
        for number in range(1 + _MOST_PASSES):
            drawn = cells.draw(len(cells), generator)
            shares = [
                [r for field in cells.by_field(drawn[node::count]) for r in field] for node in range(count)
            ]
            on_nodes(_make_cold, shares)
            results = on_nodes(
                _read, shares, contenders.workload.batch_size, seconds if number else seconds / 4
            )
            if number:  # the first pays for imports, and shows the readers the latency
                samples += sum(done for done, _ in results) / cells.fields
                total_s += max(took_s for _, took_s in results)
            if total_s >= seconds:
                break
        machines = len({machine for _, machine in nodes[:count]})
        points.append(Scaling(nodes=count, samples_per_s=samples / total_s, machines=machines))
    cells.source.close()
    return points
