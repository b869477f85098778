"""What follows from watching the script as it is: its feed, and the times of its loop."""

import functools
import itertools
import statistics
from collections import Counter
from typing import Any

from iobench.diagnosis.profiling.events import Process, Take
from iobench.diagnosis.profiling.lines import Line, Lines
from iobench.diagnosis.profiling.timeline import BODY, FeedKey, Timeline
from iobench.probe.places import QUEUE_PACKAGES
from iobench.results.profile import Call, Cost, LoaderFacts, LoaderSetup, Loop, Phase, Rank

LOADER_KINDS = ("DataLoader", "dataset", "iterable")
_WINDOWS = 8
_BUSY_CHILDREN, _BUSY_PRODUCER = 0.15, 0.25
"""Of a core."""


def _growth(values: list[tuple[float, float]], since_s: float, until_s: float) -> float:
    """How fast a counter has grown."""
    inside = [value for value in values if since_s <= value[0] <= until_s]
    return (inside[-1][1] - inside[0][1]) / (inside[-1][0] - inside[0][0]) if len(inside) > 1 else 0


class Observation:
    """The timelines of all ranks. The feed and the figures are those of the rank that waits longest."""

    def __init__(
        self, ranks: list[Process], processes: list[Process], since_s: float, until_s: float
    ) -> None:
        self._processes, self._window = processes, (since_s, until_s)
        callers = [process for process in processes if any(event.kind == "run" for event in process.files)]
        children = (_growth([(u.at_s, u.children_cpu_s) for u in p.usage], *self._window) for p in callers)
        files = [event for process in processes for event in process.files]
        spine = set().union(*(process.spine for process in ranks))
        self.lines = Lines(files, spine, children_compute=max(children, default=0) > _BUSY_CHILDREN)
        self.timelines = [Timeline(process, self.lines, since_s, until_s) for process in ranks]
        self.timeline = max(self.timelines, key=lambda timeline: sum(timeline.waits_s.values()))
        self.process = self.timeline.process
        self.feed = self._choose_feed()
        self.reported = self.process.feeds[self.feed] if isinstance(self.feed, int) else {}
        """What the probe says of a feed that it wraps."""
        self.facts = self._describe_feed()

    def _choose_feed(self) -> FeedKey:
        """A loader behind a wrapper or a thread is the feed, as that is where settings can be changed."""
        waits_s, process = self.timeline.waits_s, self.process
        longest = max(waits_s, key=waits_s.__getitem__, default=self.timeline.first_source)
        is_trifling = waits_s.get(longest, 0) < 0.05 * self.timeline.wall_s
        taken = Counter(t.feed for t in process.takes if self.timeline.holds(t.asked_s) and t.gives_batch)
        loaders = [feed for feed, _ in taken.most_common() if process.feeds[feed]["kind"] != "function"]
        training = [feed for feed in loaders if feed not in self.timeline.validation_feeds]
        is_threaded = any(take.thread != process.thread for take in process.takes if take.feed in training)
        is_behind = isinstance(longest, tuple) or (is_threaded and longest not in loaders)
        return training[0] if training and (is_behind or is_trifling) else longest

    @functools.cached_property
    def takes(self) -> list[Take]:
        return [
            take
            for take in self.process.takes
            if take.feed == self.feed and self.timeline.holds(take.asked_s)
        ]

    def _describe_feed(self) -> LoaderFacts:
        if isinstance(self.feed, int):
            is_training = self.feed not in self.timeline.validation_feeds
            facts: dict[str, Any] = {**self.reported, "has_gradients": is_training}
            if facts["kind"] == "augmenter":
                is_nnunet = any(place.package == "nnunetv2" for place in self.process.spine)
                facts["trainer"] = "nnunetv2" if is_nnunet else ""
                facts["setup"] = {"workers": self._count_producers()}
            return LoaderFacts.model_validate(facts)
        if isinstance(self.feed, tuple):
            taken = Call(**self.process.sources[self.feed[0]]["taken"])
            return LoaderFacts(
                kind="queue" if self._has_producers(taken) else "function",
                file=taken.file,
                line=taken.line,
                dataset=taken.name,
                taken=taken,
                setup=LoaderSetup(workers=self._count_producers()),
            )
        parts = (part for part in self.timeline.parts if part.feed == BODY)
        lines = Counter(filter(None, (self.lines.finding(part.sample.stack).line for part in parts)))
        file, line, _ = max(lines, key=lines.__getitem__, default=Line("", 0, ""))
        return LoaderFacts(kind="loop", file=file, line=line)

    def children(self) -> list[Process]:
        """The processes that the ranks have started themselves, which may fill a queue."""
        ranks = {timeline.process.pid for timeline in self.timelines}
        return [
            p for p in self._processes if p.parent in ranks and p.pid not in ranks and p.worker_of is None
        ]

    def _count_producers(self) -> int:
        timeline = self.timeline
        busy_s = (
            sum(s.weight_s for s in child.samples if timeline.holds(s.at_s)) for child in self.children()
        )
        watched_s = timeline.steps_s[-1] - timeline.steps_s[0]
        return sum(seconds > _BUSY_PRODUCER * watched_s for seconds in busy_s) // len(self.timelines)

    def _has_producers(self, taken: Call) -> bool:
        parts = (part for part in self.timeline.parts if part.feed == self.feed)
        waiting = (*QUEUE_PACKAGES, "threading")
        packages = {place.package for part in parts for place in part.sample.stack.places}
        return not packages.isdisjoint(waiting) or taken.module.startswith(waiting)

    @functools.cached_property
    def workers(self) -> list[Process]:
        """Of all ranks."""
        is_loader = self.facts.kind in LOADER_KINDS
        return [process for process in self._processes if is_loader and process.worker_of == self.feed]

    @functools.cached_property
    def batches_per_step(self) -> float:
        batches = sum(self.timeline.weight(take.asked_s) for take in self.takes if take.gives_batch)
        return batches or 1

    def idle_workers(self) -> int:
        """How many of a stream's workers gave next to nothing."""
        fetches = [sum(map(self.timeline.holds, worker.fetches_s)) for worker in self.workers]
        if not self.facts.is_iterable or not fetches or max(fetches) < 4:
            return 0
        idle_share = sum(4 * each <= max(fetches) for each in fetches) / len(fetches)
        return round(idle_share * self.facts.setup.workers)

    @property
    def on_cuda(self) -> bool:
        return any(usage.on_cuda for usage in self.process.usage)

    def phases_s(self, drained: Timeline | None) -> dict[Phase, float]:
        """With `drained`, the part of the waiting in which the device still had work counts as the step."""
        phases_s = dict(self.timeline.phases_s)
        if drained:
            busy_s = drained.phases_s["step"] - phases_s["step"]
            overlap_s = min(phases_s["wait"], max(0, busy_s))
            phases_s["wait"], phases_s["step"] = phases_s["wait"] - overlap_s, phases_s["step"] + overlap_s
        return phases_s

    def _rank(self, timeline: Timeline) -> Rank:
        backward_s = sum(
            timeline.weight(step.began_s) * (step.at_s - step.began_s)
            for step in timeline.process.steps
            if timeline.holds(step.began_s)
        )
        parts = (part for part in timeline.parts if part.phase == "step")
        others_s = sum(
            part.seconds for part in parts if self.lines.step_line(part.sample.stack)[1] == "ranks"
        )
        compute_s = max(0, timeline.phases_s["step"] - backward_s - others_s)
        return Rank(rank=timeline.process.rank, wait_s=timeline.phases_s["wait"], compute_s=compute_s)

    def start_s(self) -> float:
        """The waits at the starts and ends of epochs, for each step."""
        return sum(self.timeline.weight(t.asked_s) * t.seconds for t in self.takes if t.kind != "batch")

    def loop(self, phases_s: dict[Phase, float], costs: list[Cost]) -> Loop:
        timeline, process, facts = self.timeline, self.process, self.facts
        wall_s, steps_s = timeline.wall_s, timeline.steps_s
        delay_share = _growth([(usage.at_s, usage.delay_s) for usage in process.usage], *self._window)
        elsewhere_s = sum(cost.seconds() - cost.seconds("wait", "idle") for cost in costs)
        loads_elsewhere = facts.setup.workers or facts.kind in ("queue", "augmenter")
        contention_s = min(delay_share * phases_s["step"], elsewhere_s) if loads_elsewhere else 0
        cpu_share = _growth([(step.at_s, step.cpu_s) for step in process.steps], *self._window)
        first = next((take for take in process.takes if take.feed == self.feed and take.gives_batch), None)
        stride = max(1, timeline.gaps // _WINDOWS)
        training = {take.feed for take in timeline.training_takes}
        seen = {
            "an epoch's start": bool(timeline.boundaries) or facts.kind not in LOADER_KINDS,
            "validation": timeline.has_validation(),
            "a checkpoint": any(
                event.kind == "write" and timeline.holds(event.at_s) for event in process.files
            ),
        }
        return Loop(
            steps=timeline.gaps,
            ranks=len(self.timelines),
            wall_s=wall_s,
            wait_s=phases_s["wait"],
            step_s=phases_s["step"],
            fed_step_s=phases_s["step"] - contention_s,
            contention_s=contention_s,
            step_cpu_s=min(phases_s["step"], cpu_share * wall_s),
            first_batch_s=first.seconds if first else 0,
            epoch_start_s=self.start_s() * (timeline.epoch_steps or 0),
            epoch_batches=timeline.epoch_steps and timeline.epoch_steps * self.batches_per_step,
            periods_s=[(b - a) / stride for a, b in itertools.pairwise(steps_s[::stride])],
            others_share=(phases_s["validation"] + phases_s["validation_wait"]) / wall_s,
            training_loaders=max(1, len(training)) if process.steps else 0,
            on_cuda=self.on_cuda,
            each_rank=[self._rank(each) for each in self.timelines] if len(self.timelines) > 1 else [],
            unseen=[name for name, is_seen in seen.items() if not is_seen],
            debug_switches=process.debug_switches,
        )

    def burst(self) -> int:
        """How many batches the loop takes at once."""
        counts = Counter(self.timeline.gap(take.asked_s) for take in self.takes if take.gives_batch)
        return round(statistics.median(counts.values())) if counts else 1
