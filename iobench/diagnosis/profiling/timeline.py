"""Where one rank's wall clock went.

Waits for a feed that the probe wraps are timed. The rest of the time is shared out by the sampled stacks.
"""

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, get_args

from iobench.diagnosis.profiling.events import Process, Sample, Stack, Take
from iobench.diagnosis.profiling.lines import Lines, is_one_off
from iobench.probe.places import QUEUE_PACKAGES
from iobench.results.profile import Phase

BODY = "body"
FeedKey = int | tuple[int] | str
"""A wrapped feed's number, the place of another source in a tuple, or reads in the loop's `BODY`."""
_STRAY_SHARE = 0.25


class Part(NamedTuple):
    """A sample of the training thread, and the seconds of each step that it stands for."""

    sample: Sample
    seconds: float
    phase: Phase
    feed: FeedKey | None


def step_times(process: Process) -> list[float]:
    """Without a backward pass, each batch of the busiest feed counts as a step."""
    if process.steps:
        return [step.at_s for step in process.steps]
    batches = [take for take in process.takes if take.gives_batch and take.thread == process.thread]
    busiest = Counter(take.feed for take in batches).most_common(1)
    return [take.got_s for take in batches if take.feed == busiest[0][0]]


def _runs(source: dict[str, Any], stack: Stack) -> bool:
    return any([place.file, place.first_line] == source["code"] for place in stack.places)


class Timeline:
    """A gap is the time from one step to the next."""

    def __init__(self, process: Process, lines: Lines, since_s: float, until_s: float) -> None:
        self.process, self._lines, self._all_steps_s = process, lines, step_times(process)
        self.steps_s = [at_s for at_s in self._all_steps_s if since_s <= at_s <= until_s]
        self.gaps = len(self.steps_s) - 1
        self._samples = [s for s in process.samples if s.is_training and self.holds(s.at_s)]
        self._sources = {(n,): source for n, source in enumerate(process.sources) if self._is_feed(source)}
        self.takes = list(self._outermost_takes())
        self.validation_feeds = self._find_validation_feeds()
        self._spans = self._find_validation_spans()
        self.training_takes = [take for take in self.takes if not self.is_validating(take.asked_s)]
        self.epoch_steps = self._count_epoch_steps()
        self._weights = self._weigh_gaps()
        self.waits_s: dict[FeedKey, float] = defaultdict(float)
        self.phases_s: dict[Phase, float] = dict.fromkeys(get_args(Phase), 0)
        """These and `waits_s` are means for one step."""
        self.parts: list[Part] = []
        self._account()

    def holds(self, at_s: float) -> bool:
        return self.steps_s[0] <= at_s < self.steps_s[-1]

    def gap(self, at_s: float) -> int:
        return bisect.bisect_right(self.steps_s, at_s) - 1

    @property
    def wall_s(self) -> float:
        return sum(self.phases_s.values())

    @property
    def first_source(self) -> FeedKey:
        """For a loop that was never seen to wait."""
        return next((source.get("feed", key) for key, source in self._sources.items()), BODY)

    def _is_feed(self, source: dict[str, Any]) -> bool:
        """Beside a loader, a call that merely makes arrays, such as noise, belongs to the step."""
        process = self.process
        loaders = {number for number, facts in process.feeds.items() if facts["kind"] != "function"}
        takes = (
            t for t in process.takes if t.feed in loaders and t.thread == process.thread and t.has_gradients
        )
        if source["uses_loader"] or not any(self.holds(take.asked_s) for take in takes):
            return True
        stacks = {sample.stack for sample in self._samples if _runs(source, sample.stack)}
        return any(
            self._lines.reads(stack) or any(p.package in QUEUE_PACKAGES for p in stack.places)
            for stack in stacks
        )

    def _outermost_takes(self) -> Iterator[Take]:
        process, until_s = self.process, 0.0
        ignored = {s.get("feed") for n, s in enumerate(process.sources) if (n,) not in self._sources}
        for take in sorted(process.takes):
            is_counted = take.thread == process.thread and take.feed not in ignored
            if is_counted and take.asked_s >= until_s and self.holds(take.asked_s):
                until_s = take.got_s
                yield take

    def _find_validation_feeds(self) -> set[int]:
        """Those that give many batches between few steps."""
        batches: dict[int, list[Take]] = defaultdict(list)
        for take in self.takes:
            if take.gives_batch:
                batches[take.feed].append(take)
        gaps = {feed: len({self.gap(take.asked_s) for take in takes}) for feed, takes in batches.items()}
        found = set()
        for feed, takes in batches.items():
            lacks_gradients = 2 * sum(take.has_gradients for take in takes) < len(takes)
            is_stray = gaps[feed] < _STRAY_SHARE * max(gaps.values()) and len(takes) > gaps[feed]
            if is_stray or (lacks_gradients and 2 * gaps[feed] < self.gaps):
                found.add(feed)
        return found

    def _find_validation_spans(self) -> dict[int, tuple[float, float]]:
        marks: dict[int, list[float]] = defaultdict(list)
        modes = [mode for mode in self.process.modes if self.holds(mode[0])]
        for (began_s, was_training), (ended_s, is_training) in itertools.pairwise(modes):
            if not was_training and self.gap(began_s) == self.gap(ended_s):
                marks[self.gap(began_s)] += began_s, ended_s if is_training else began_s
        if 2 * len(marks) > self.gaps:  # a GAN switches its networks at each step
            marks.clear()
        for take in self.takes:
            if take.feed in self.validation_feeds:
                marks[self.gap(take.asked_s)] += take.asked_s, take.got_s
        return {gap: (min(times_s), max(times_s)) for gap, times_s in marks.items()}

    def is_validating(self, at_s: float) -> bool:
        began_s, ended_s = self._spans.get(self.gap(at_s), (0, 0))
        return began_s <= at_s < ended_s

    @property
    def boundaries(self) -> set[int]:
        """The gaps in which an epoch starts."""
        return {self.gap(take.asked_s) for take in self.training_takes if take.kind == "start"}

    def _count_epoch_steps(self) -> float | None:
        if not self.training_takes:
            return None
        feed = statistics.mode(take.feed for take in self.training_takes)
        takes = [t for t in self.process.takes if t.feed == feed and t.asked_s < self.steps_s[-1]]
        starts = [bisect.bisect(self._all_steps_s, take.asked_s) for take in takes if take.kind == "start"]
        if lengths := [later - earlier for earlier, later in itertools.pairwise(starts) if later > earlier]:
            return statistics.median(lengths)
        batches, taken = self.process.feeds[feed].get("batches"), sum(t.gives_batch for t in takes)
        steps = bisect.bisect(self._all_steps_s, self.steps_s[-1])
        return float(batches * steps / taken) if batches and taken else None

    def _weigh_gaps(self) -> list[float]:
        """Weigh the gaps so that epochs' starts have the share that they have in a whole training."""
        ends, count = self.boundaries, self.gaps
        if not ends or not self.epoch_steps or self.epoch_steps < 2 or len(ends) == count:
            return [1 / count] * count
        end_share = 1 / self.epoch_steps
        end_weight, weight = end_share / len(ends), (1 - end_share) / (count - len(ends))
        return [end_weight if gap in ends else weight for gap in range(count)]

    def weight(self, at_s: float) -> float:
        return self._weights[self.gap(at_s)]

    def _source_of(self, sample: Sample) -> FeedKey | None:
        for key, source in self._sources.items():
            if _runs(source, sample.stack):
                feed: FeedKey = source.get("feed", key)
                return feed
        return BODY if self._lines.reads(sample.stack) else None

    def _account(self) -> None:
        whole_s = sum(w * (b - a) for w, (a, b) in zip(self._weights, itertools.pairwise(self.steps_s)))
        validating_s = sum(self._weights[gap] * (b - a) for gap, (a, b) in self._spans.items())
        untimed_s = {False: whole_s - validating_s, True: validating_s}
        for take in self.takes:
            seconds = self.weight(take.asked_s) * take.seconds
            is_validating = self.is_validating(take.asked_s)
            untimed_s[is_validating] -= seconds
            self.waits_s[take.feed] += seconds
            self.phases_s["validation_wait" if is_validating else "wait"] += seconds
        asked_s = [take.asked_s for take in self.takes]
        outside: dict[bool, list[Sample]] = {False: [], True: []}
        for sample in self._samples:
            place = bisect.bisect(asked_s, sample.at_s) - 1
            if place >= 0 and sample.at_s < self.takes[place].got_s:
                seconds = self.weight(sample.at_s) * sample.weight_s
                self.parts.append(Part(sample, seconds, "wait", self.takes[place].feed))
            elif not is_one_off(sample.stack):
                outside[self.is_validating(sample.at_s)].append(sample)
        for is_validating, samples in outside.items():
            self._share_out(max(0, untimed_s[is_validating]), samples, is_validating)

    def _share_out(self, seconds: float, samples: list[Sample], is_validating: bool) -> None:
        """Share the time outside wrapped feeds among the samples that were taken in it."""
        working: Phase = "validation" if is_validating else "step"
        weights = [self.weight(sample.at_s) * sample.weight_s for sample in samples]
        if not (total := sum(weights)):
            self.phases_s[working] += seconds
        for sample, weight in zip(samples, weights):
            phase, feed, part_s = working, self._source_of(sample), seconds * weight / total
            if feed is not None:
                phase = "validation_wait" if is_validating else "wait"
                self.waits_s[feed] += part_s
            elif self._lines.step_line(sample.stack)[1] == "saving":
                phase = "other"
            self.phases_s[phase] += part_s
            self.parts.append(Part(sample, part_s, phase, feed))

    def ordinary_s(self) -> float:
        """The mean of the gaps with neither an epoch's start nor validation."""
        special = self.boundaries | self._spans.keys()
        gaps_s = [b - a for gap, (a, b) in enumerate(itertools.pairwise(self.steps_s)) if gap not in special]
        return statistics.fmean(gaps_s) if gaps_s else self.wall_s

    def has_validation(self) -> bool:
        return bool(self._spans)
