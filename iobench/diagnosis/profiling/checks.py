"""Whether a setup would leave the samples as they are, and whether today's gives the right ones."""

import ast
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from iobench.diagnosis.advice import remedies
from iobench.diagnosis.advice.source_edits import CannotEdit, Source
from iobench.diagnosis.profiling.observation import Observation
from iobench.diagnosis.profiling.trainer import Trainer
from iobench.probe.feeds import IDENTITY
from iobench.results.profile import LoaderSetup, Obstacle, Problem

Epochs = list[list[str]]
"""The digest of each batch. Workers take turns."""
_COMPARED_WORKERS, _MOST_SAMPLES, _LEAST_SAMPLES = 2, 12, 3
_COMPARING_SHARE = 0.01


class _Objection(NamedTuple):
    text: str
    code: str = ""
    """What would remove it."""


def identity_of(seen: Observation) -> dict[str, Any]:
    """What finds the feed on each rank. A rank's shard may have a length of its own."""
    identity = {name: seen.reported.get(name) for name in IDENTITY}
    if seen.facts.is_iterable and len(seen.timelines) > 1:
        del identity["samples"]
    return identity


def _workers_agree(epochs: Epochs) -> bool:
    """Whether two workers give the same batches in the same order, though those vary."""
    return all(epoch[0::2] == epoch[1::2] for epoch in epochs) and any(
        len(set(epoch)) > 1 for epoch in epochs
    )


def _epochs_agree(epochs: Epochs) -> bool:
    first, *later = epochs
    return later == [first] and len(set(first)) > 1


def _distinct(epochs: Epochs) -> set[str]:
    return {digest for epoch in epochs for digest in epoch}


def _is_guarded(main: list[Any] | None) -> bool:
    """Whether a process that imports the script would leave its training alone."""
    if main is None:
        return True
    try:
        conditions = [node for node in Source(main[0]).tree.body if isinstance(node, ast.If)]
    except CannotEdit:  # an installed command
        return True
    return any(
        "__name__" in ast.unparse(c.test) and c.lineno <= main[1] <= (c.end_lineno or 0) for c in conditions
    )


class Checks:
    """`inspected` is what the probe found inside the loader, in a fork."""

    def __init__(
        self, trainer: Trainer, seen: Observation, inspected: dict[str, Any], timeout_s: float
    ) -> None:
        self._trainer, self._seen, self._inspected, self._timeout_s = trainer, seen, inspected, timeout_s
        self._facts, self._today = seen.facts, seen.facts.setup
        self._load = functools.cache(self._load_with)

    def _load_with(self, workers: int) -> list[Epochs] | str:
        """Return the digests of the same samples with today's workers and with these, or else what failed."""
        sample_s = self._inspected["warm"]["batch_s"] / self._inspected.get("batch_samples", 1)
        samples = min(
            _MOST_SAMPLES,
            max(_LEAST_SAMPLES, int(_COMPARING_SHARE * self._trainer.budget.seconds / sample_s)),
        )
        counts = dict.fromkeys([min(self._today.workers, _COMPARED_WORKERS), workers])
        setups = [self._today.model_copy(update={"workers": count}).model_dump() for count in counts]
        self._trainer.budget.report("checking the samples")
        answer = self._trainer.ask(
            "compare", self._timeout_s, feed=identity_of(self._seen), setups=setups, samples=samples
        )
        found: list[Epochs] | str = answer.get("digests") or answer["failure"]
        return found

    def _changed(self, when: str) -> str:
        changes = (
            name for feed, name, at in self._seen.process.changes if (feed, at) == (self._seen.feed, when)
        )
        return next(changes, "")

    def restarts_each_step(self) -> bool:
        takes = self._seen.takes
        starts, batches = sum(t.kind == "start" for t in takes), sum(t.gives_batch for t in takes)
        return starts > 2 and batches < 1.2 * starts and not any(take.kind == "end" for take in takes)

    def _shared_state(self, workers: int) -> Iterator[tuple[Problem, str]]:
        """What goes wrong with this many workers, and code that mends it."""
        inspected, is_forked = self._inspected, self._facts.start_method == "fork"
        if inspected["shared_file"] and is_forked and (workers > 1 or not self._today.workers):
            text = (
                f"Workers share one position in {os.path.basename(inspected['shared_file'])}, and so "
                "read each other's bytes. Open the file in each worker."
            )
            yield Problem(kind="shared_file", text=text), remedies.OPEN_IN_WORKER
        if inspected["shared_connection"] and is_forked:
            text = "Workers share a connection that was opened before them. Open it in each worker."
            yield Problem(kind="shared_connection", text=text), remedies.OPEN_IN_WORKER
        if isinstance(digests := self._load(min(workers, _COMPARED_WORKERS)), str):
            return
        epochs = digests[-1]
        repeats = _epochs_agree(epochs) or (workers > 1 and _workers_agree(epochs))
        if self._facts.is_iterable and workers > 1 and (repeats or len(_distinct(epochs)) == 1):
            text = (
                "Each worker gives the whole stream, so every sample is repeated. Shard it among the workers."
            )
            yield Problem(kind="repeated_samples", text=text), remedies.SHARD
        elif repeats and inspected["draws"]:
            name = next(iter(inspected["own_generators"]), "a random generator")
            text = (
                f"Workers start from a copy of {name}, so augmentations are repeated across workers or "
                "epochs. Seed the generator in each worker."
            )
            yield Problem(kind="repeated_augmentations", text=text), remedies.SEED_IN_WORKER
        elif repeats:
            text = (
                "The dataset keeps a state of its own, which each worker copies, so samples are repeated. "
                "Make a sample depend on its index alone."
            )
            yield Problem(kind="repeated_samples", text=text), ""

    def problems(self) -> list[Problem]:
        """Of today's loader."""
        today = self._today
        found = [problem for problem, _ in self._shared_state(today.workers)] if today.workers else []
        if today.workers and today.persistent and (name := self._changed("epoch")):
            text = (
                f"The loop changes {name} between epochs, which persistent workers never see. Turn them off."
            )
            found.append(Problem(kind="stale_workers", text=text))
        if self.restarts_each_step() and not self._facts.is_shuffled and not self._facts.is_iterable:
            text = (
                "The loop makes a new iterator for each step and does not shuffle, so it repeats one batch."
            )
            found.append(Problem(kind="repeated_samples", text=text))
        return found

    def _against_workers(self, setup: LoaderSetup) -> Iterator[_Objection]:
        inspected, facts = self._inspected, self._facts
        if not self._today.workers:
            if facts.start_method != "fork" and not _is_guarded(self._seen.reported["main"]):
                yield _Objection(
                    'Each worker would run the whole script again. Put it under if __name__ == "__main__".'
                )
            if name := self._changed("step"):
                yield _Objection(f"The loop changes {name} during an epoch, which workers would not see.")
        if facts.is_iterable and not inspected["asks_which_worker"]:
            text = "Each worker would give the whole stream. Shard it among the workers."
            yield _Objection(text, remedies.SHARD)
        if setup.workers:
            yield from (_Objection(problem.text, code) for problem, code in self._shared_state(setup.workers))
        if isinstance(digests := self._load(min(setup.workers, _COMPARED_WORKERS)), str):
            yield _Objection(f"The loader fails with that: {digests}.")
            return
        old, new = _distinct(digests[0]), _distinct(digests[-1])
        is_repeatable = len(old) == 1 and not facts.is_iterable and not inspected["draws"]
        if setup.workers and inspected["own_generators"] and len(new) == 1:
            text = f"Workers would start from a copy of {inspected['own_generators'][0]}."
            yield _Objection(f"{text} Seed it in each worker.", remedies.SEED_IN_WORKER)
        elif is_repeatable and new != old:
            yield _Objection("The same indices give other values with that.")

    def _against_thread(self) -> Iterator[_Objection]:
        if self._inspected["reuses_memory"]:
            yield _Objection(
                "Each batch fills the same memory, which the step still reads. Make a new array."
            )
        if self._inspected["reseeds"]:
            yield _Objection("The dataset sets a random state that the step draws from too.")
        if not self._inspected["works_on_a_thread"]:
            yield _Objection("The dataset fails on another thread.")
        if name := self._changed("step"):
            yield _Objection(
                f"The loop changes {name} from step to step, which a prefetched batch would miss."
            )

    def _against(self, setup: LoaderSetup) -> Iterator[_Objection]:
        inspected, today = self._inspected, self._today
        is_further_ahead = setup.workers * setup.prefetch > today.workers * today.prefetch
        if inspected["counter"] and (is_further_ahead or setup.on_thread or setup.cached):
            yield _Objection(
                f"The loader keeps its place in {inspected['counter']}, which would run ahead of training. "
                "If you save that in a checkpoint, count the batches in the loop instead."
            )
        if setup.draft and setup.draft.objection:
            yield _Objection(setup.draft.objection)
        if setup.workers != today.workers:
            yield from self._against_workers(setup)
        changed = self._changed("epoch")
        if setup.persistent and not today.persistent and (changed or inspected["has_set_epoch"]):
            text = f"Persistent workers would miss the change of {changed or 'epoch'} between epochs."
            yield _Objection(f"{text} Keep that in shared memory.", remedies.SHARE_EPOCH)
        if setup.keeps_iterator and not self._facts.is_shuffled:
            yield _Objection("The loader does not shuffle, so a kept iterator would give other samples.")
        if setup.one_thread and not inspected["can_limit_threads"]:
            yield _Objection("That needs threadpoolctl in the script's environment.", remedies.ONE_THREAD)
        if setup.on_thread and not setup.workers:
            yield from self._against_thread()

    def obstacle(self, setup: LoaderSetup) -> Obstacle | None:
        for text, code in self._against(setup):
            return Obstacle(setup=setup, text=text, code=code, is_wrong=True)
        return None
