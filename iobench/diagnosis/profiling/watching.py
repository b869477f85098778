"""From a script's waits to its training loader, and to what a real step of that loader's loop takes."""

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

from iobench.core.errors import Error
from iobench.diagnosis.profiling.messages import Feed, Park, Wait
from iobench.diagnosis.profiling.script import Script
from iobench.results.profile import LoaderFacts, Loop

_LEAST_STEPS, _ENOUGH_STEPS = 2, 20
_WINDOWS = 5
_LISTEN_S = 0.25
# Shares of the budget.
_LEAST_WATCH, _MOST_WATCH, _FEEDING, _GIVE_UP = 0.1, 0.25, 0.03, 0.9
_WITHOUT_BACKWARD, _WITHOUT_GRADIENTS = 0.2, 0.5


class Cycle(NamedTuple):
    """A step, and the waiting that follows it until the next batch is there."""

    step_s: float
    step_cpu_s: float
    wait_s: float
    restarts: bool
    is_fed: bool
    others_s: float
    """From the first to the last wait for another loader, such as validation's, within the step."""


def _seconds(wait: Wait) -> float:
    return wait.handed.wall_s - wait.asked.wall_s


def _steps_served(waits: Sequence[Wait]) -> Counter[int]:
    """Count, for each loader, the backward passes that came next after one of its batches."""
    last = max((wait.backwards for wait in waits), default=0)
    return Counter(loader for loader, _ in {(w.loader, w.backwards) for w in waits if w.backwards < last})


def training_loaders(waits: Sequence[Wait]) -> list[int]:
    """Validation comes before one backward pass an epoch, and a training loader before nearly all."""
    served = _steps_served(waits)
    most = max(served.values(), default=0)
    return [loader for loader, count in served.items() if count >= max(_LEAST_STEPS, 0.8 * most)]


def choose(waits: Sequence[Wait], loaders: Sequence[LoaderFacts]) -> int | None:
    """Return the training loader that is waited for longest. With no backward pass, the likeliest one."""
    waited_s, batches = defaultdict[int, float](float), Counter[int]()
    for wait in waits:
        waited_s[wait.loader] += _seconds(wait)
        batches[wait.loader] += wait.kind in ("first", "batch")
    if training := training_loaders(waits):
        return max(training, key=waited_s.__getitem__)
    latest = {wait.loader: place for place, wait in enumerate(waits)}
    returns = Counter(wait.loader for wait in waits if wait.kind == "first")
    return max(
        (loader for loader in batches if batches[loader] > _LEAST_STEPS),
        key=lambda n: (loaders[n].has_gradients, loaders[n].is_shuffled, returns[n] > 1, latest[n]),
        default=None,
    )


def cycles_of(waits: Sequence[Wait], loader: int) -> list[Cycle]:
    alongside = {loader, *training_loaders(waits)}
    others = sorted((w.asked.wall_s, w.handed.wall_s) for w in waits if w.loader not in alongside)
    cycles, batch, between = [], None, []
    for wait in (wait for wait in waits if wait.loader == loader):
        between.append(wait)
        if wait.kind in ("first", "batch"):
            if batch:
                wait_s, cpu_s = (
                    sum(map(_seconds, between)),
                    sum(w.handed.cpu_s - w.asked.cpu_s for w in between),
                )
                low, high = (bisect.bisect(others, (end.handed.wall_s,)) for end in (batch, wait))
                cycles.append(
                    Cycle(
                        max(0, wait.handed.wall_s - batch.handed.wall_s - wait_s),
                        max(0, wait.handed.cpu_s - batch.handed.cpu_s - cpu_s),
                        wait_s,
                        wait.kind == "first",
                        batch.is_fed,
                        others[high - 1][1] - others[low][0] if high > low else 0,
                    )
                )
            batch, between = wait, []
    return cycles


def _before_feeding(cycles: list[Cycle]) -> list[Cycle]:
    """The cycle before the first fed step holds the wait for all of the fed batches."""
    first = next((place for place, cycle in enumerate(cycles) if cycle.is_fed), None)
    return cycles if first is None else cycles[: max(1, first - 1)]


def _settled(cycles: list[Cycle], facts: LoaderFacts) -> tuple[list[Cycle], bool]:
    """Return whole epochs if there are any. The first step is slow, and lets the workers' queues fill."""
    restarts = [place for place, cycle in enumerate(cycles) if cycle.restarts]
    if len(restarts) > 1 and restarts[-1] > 1:
        return cycles[restarts[0] + 1 : restarts[-1] + 1], True
    skipped = min(facts.setup.workers * facts.setup.prefetch + 2, len(cycles) // 2)
    kept = [cycle for cycle in cycles[skipped:] if not cycle.restarts] or cycles[skipped:]
    lanes = max(1, facts.setup.workers)  # workers deliver in bursts
    return kept[len(kept) % lanes :] or kept, False


def _mean_step(cycles: Sequence[Cycle]) -> tuple[float, float]:
    alone = [cycle for cycle in cycles if not cycle.others_s] or cycles
    return statistics.fmean(c.step_s for c in alone), statistics.fmean(c.step_cpu_s for c in alone)


def loop_of(waits: Sequence[Wait], loader: int, facts: LoaderFacts, ranks: int, on_cuda: bool) -> Loop:
    every = cycles_of(waits, loader)
    live = _before_feeding(every)
    cycles, are_epochs = _settled(live, facts)
    own = [wait for wait in waits if wait.loader == loader]
    first_s = sum(map(_seconds, own[: 2 if own[0].kind == "start" else 1]))
    restarts = [place for place, cycle in enumerate(live) if cycle.restarts]
    batches = (restarts[-1] + 1) / len(restarts) if restarts else facts.batches
    wait_s = statistics.fmean(cycle.wait_s for cycle in cycles)
    if restarts:
        start_s = statistics.fmean(live[place].wait_s for place in restarts)
    else:
        start_s = first_s if facts.setup.workers and not facts.setup.persistent else wait_s
    if batches and not are_epochs:
        wait_s += (start_s - wait_s) / batches
    step_s, step_cpu_s = _mean_step(cycles)
    # A fed step that waits for the other ranks to load theirs is no measure.
    fed = [
        b for a, b in itertools.pairwise(every) if b.is_fed and not b.restarts and (a.is_fed or ranks == 1)
    ]
    fed_s, step_cpu_s = _mean_step(fed) if len(fed) >= _LEAST_STEPS else (step_s, step_cpu_s)
    turn = round(batches) if batches and are_epochs else max(1, facts.setup.workers)
    size = min(len(cycles), turn * max(1, len(cycles) // (turn * _WINDOWS)))
    windows = [cycles[first : first + size] for first in range(0, len(cycles) - size + 1, size)]
    return Loop(
        steps=len(live),
        ranks=ranks,
        wait_s=wait_s,
        step_s=step_s,
        fed_step_s=min(fed_s, step_s + wait_s * on_cuda),
        step_cpu_s=step_cpu_s,
        first_batch_s=first_s,
        epoch_start_s=start_s,
        epoch_batches=batches,
        periods_s=[_mean_step(part)[0] + statistics.fmean(c.wait_s for c in part) for part in windows],
        others_share=sum(c.others_s for c in live) / sum(c.step_s + c.wait_s for c in live),
        training_loaders=len(training_loaders(waits)),
        on_cuda=on_cuda,
    )


def _has_seen_enough(script: Script, loader: int, budget_s: float) -> bool:
    waits, facts = script.waits[0], script.loaders[0][loader]
    cycles = cycles_of(waits, loader)
    share = sum(cycle.step_s + cycle.wait_s for cycle in cycles[1:]) / budget_s
    if not training_loaders(waits):
        return share > (_WITHOUT_BACKWARD if facts.has_gradients else _WITHOUT_GRADIENTS)
    restarts = sum(cycle.restarts for cycle in cycles)
    awaits_restart = restarts < 2 and 2 * share * (facts.batches or 1e9) / len(cycles) < _MOST_WATCH
    is_enough = (
        len(cycles) > _ENOUGH_STEPS + facts.setup.workers * facts.setup.prefetch and not awaits_restart
    )
    return len(cycles) > _LEAST_STEPS and share > (_LEAST_WATCH if is_enough else _MOST_WATCH)


def _feed(script: Script, loader: int, budget_s: float) -> None:
    """Time steps that neither wait for the loader nor share the cores with it: the best that a fix can do."""
    waits, facts = script.waits[0], script.loaders[0][loader]
    cycles = cycles_of(waits, loader)
    period_s = statistics.fmean(cycle.step_s + cycle.wait_s for cycle in cycles[1:])
    steps = max(_LEAST_STEPS + 1, round(_FEEDING * budget_s / period_s))
    is_alone = (
        not (facts.setup.workers or facts.setup.reads_ahead or script.on_cuda) and len(script.waits) == 1
    )
    if is_alone or steps * period_s > _MOST_WATCH * budget_s:
        return
    script.tell(Feed(loader, len(cycles) + 2 + int(0.4 / period_s), steps))
    deadline_s = perf_counter() + 3 * (steps + 2) * period_s + 3
    while perf_counter() < deadline_s and script.status is None:
        script.listen(_LISTEN_S)
        if sum(cycle.is_fed for cycle in cycles_of(waits, loader)) >= steps:
            return


def _why_no_loop(script: Script, waited_s: float) -> str:
    batches = sum(wait.kind in ("first", "batch") for wait in script.waits[0])
    if script.backwards > _LEAST_STEPS and not batches:
        return (
            f"the script made {script.backwards:,} backward passes "
            "without a torch DataLoader. Profile what serves its batches as module:object, "
            "or wrap that in iobench.watch"
        )
    if script.status is not None:
        if not script.loaders[0]:
            return "the script ended without iterating a torch DataLoader"
        return f"the script ended after {batches} of its loader's batches, too few to judge it"
    if not script.loaders[0]:
        return (
            f"the script did not iterate a torch DataLoader in {waited_s:.0f} s{script.stuck_at()}. "
            "If it needs longer to start, give a larger --budget"
        )
    return (
        f"the loader gave {batches or 'no'} batch{'es' * (batches != 1)} in {waited_s:.0f} s, and seems to "
        f"hang{script.stuck_at()}. If it is only slow, give a larger --budget"
    )


def _worst(loops: Mapping[int, Loop]) -> Loop:
    """Ranks wait for each other, so the one that waits longest for data sets the pace."""
    return max(loops.values(), key=lambda loop: loop.wait_s)


def watch(script: Script, started_s: float, budget_s: float) -> tuple[int, Loop]:
    """Follow a script until its training loop is known, and park it. Return that loop and its loader."""
    loader, is_enough = None, False
    while not is_enough and script.status is None and perf_counter() - started_s < _GIVE_UP * budget_s:
        script.listen(_LISTEN_S)
        loader = choose(script.waits[0], script.loaders[0])
        is_enough = loader is not None and _has_seen_enough(script, loader, budget_s)
    if loader is not None and is_enough:
        _feed(script, loader, budget_s)
    script.listen(_LISTEN_S)
    if script.status:
        raise Error(f"the script failed with exit code {script.status}")
    loader = loader if is_enough else choose(script.waits[0], script.loaders[0])
    if loader is None:
        raise Error(_why_no_loop(script, perf_counter() - started_s))
    if not is_enough and script.status is None:
        longest_s = max(cycle.step_s + cycle.wait_s for cycle in cycles_of(script.waits[0], loader))
        if (silent_s := perf_counter() - script.waits[0][-1].handed.wall_s) > 3 * longest_s + budget_s / 4:
            raise Error(
                f"the loop has taken no batch for {silent_s:.0f} s, and seems to hang{script.stuck_at()}"
            )
    script.tell(Park())
    script.stop_relaying()
    script.listen(_LISTEN_S)
    ranks = [rank for rank, waits in script.waits.items() if len(cycles_of(waits, loader)) >= _LEAST_STEPS]
    loops = {
        rank: loop_of(script.waits[rank], loader, script.loaders[rank][loader], len(ranks), script.on_cuda)
        for rank in ranks
    }
    return loader, _worst(loops)
