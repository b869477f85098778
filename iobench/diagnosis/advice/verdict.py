"""The answer to "Is loading my problem?", for `run` and `profile` alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from iobench.core.units import format_number, format_seconds
from iobench.diagnosis.advice.gains import REWRITE
from iobench.results import Fix
from iobench.stalls import WAITING_SHARE

# Assumptions, for want of a step time: few steps would notice such a batch, and few are as long.
_QUICK_BATCH_S, _LONG_STEP_S = 0.005, 5


@dataclass(frozen=True)
class Waiting:
    """How today's loader holds up a step whose length is known."""

    period_s: float
    share: float
    is_assumed: bool = False
    """Whether the step is only a figure that the user gave."""
    is_lower_bound: bool = False
    validation_share: float | None = None
    """Its part of `share`, where the script does much besides its steps."""
    most_gain: float | None = None

    @property
    def is_problem(self) -> bool:
        """Workers may also slow the step itself, by taking its cores."""
        return self.share >= WAITING_SHARE or (self.most_gain or 1) >= REWRITE.value

    def answer(self) -> str:
        share = f"over {self.share:.0%}" if self.is_lower_bound else f"{self.share:.0%}"
        verb = "would wait" if self.is_assumed else "waits"
        subject = (
            f"a step of {format_seconds(self.period_s)}" if self.validation_share is None else "the script"
        )
        text = f"{subject} {verb} {share} of its time for data"
        if self.validation_share:
            text += f", {self.validation_share:.0%} in validation"
        if not self.is_problem:
            return f"No: {text}."
        if self.share < WAITING_SHARE:
            text += ", and the workers slow the rest"
        return f"Yes: {text}."


@dataclass(frozen=True)
class Loading:
    """How fast today's loader is alone, where no step is known."""

    batch_s: float
    overlaps_step: bool
    is_lower_bound: bool = False

    @property
    def least_step_s(self) -> float:
        """The shortest step that this loader keeps up with."""
        busy_s = self.batch_s * (1 - WAITING_SHARE)
        return busy_s if self.overlaps_step else busy_s / WAITING_SHARE

    @property
    def is_problem(self) -> bool | None:
        if self.is_lower_bound or self.least_step_s > _LONG_STEP_S:
            return True
        return False if self.batch_s < _QUICK_BATCH_S else None

    def answer(self) -> str:
        batch, step = format_seconds(self.batch_s), format_seconds(self.least_step_s)
        if self.is_lower_bound:
            return f"Yes: loading a batch takes over {batch}."
        if self.is_problem:
            return f"Yes: loading a batch takes {batch}."
        if self.is_problem is False:
            return f"No, unless a training step takes under {step}."
        return (
            f"That depends on your step: loading a batch takes {batch}, so a step of under {step} waits "
            "over a tenth of its time."
        )


def headline(today: Waiting | Loading, fixes: Sequence[Fix], *, is_fine: bool) -> str:
    """The answer, and what is to be had. `is_fine` says that nothing at all needs a change."""
    if is_fine:
        return f"{today.answer()} Change nothing."
    subject = "Training" if isinstance(today, Waiting) else "Loading"
    promised = [fix for fix in fixes if fix.basis != "at_most"]
    if promised:
        gain = f"{format_number(promised[-1].total_speedup)}x"
        if today.is_lower_bound:
            gain = f"at least {gain}"
        elif any(fix.basis == "forecast" for fix in promised):
            gain = f"about {gain}"
        return f"{today.answer()} {subject} can go {gain} as fast."
    if today.is_problem is False:
        return today.answer()
    if isinstance(today, Waiting) and today.most_gain:
        return f"{today.answer()} Training could go at most {format_number(today.most_gain)}x as fast."
    return f"{today.answer()} Nothing that was tried is clearly faster."
