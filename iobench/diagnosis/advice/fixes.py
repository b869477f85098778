"""The fixes that were measured in the user's loop."""

from typing import Any, NamedTuple

from iobench.core.units import format_bytes, format_number
from iobench.diagnosis.advice.gains import SETTING, Gain, paired_gain
from iobench.diagnosis.advice.patching import spell
from iobench.results.profile import Call, LoaderSetup, ProfileFix, ProfileMeasurements

_ACTIONS = {
    "keeps_iterator": "iterator",
    "whole_batches": "batches",
    "cached": "cache",
    "draft": "draft",
    "workers": "workers",
    "one_thread": "threads",
    "persistent": "persistent",
    "on_thread": "ahead",
    "prefetch": "prefetch",
    "pins": "pin",
}
"""A fix that changes several fields goes by the first."""


class Advised(NamedTuple):
    fix: ProfileFix
    setup: LoaderSetup


def _changed(before: LoaderSetup, after: LoaderSetup) -> list[str]:
    implied = () if after.workers else ("persistent", "prefetch", "one_thread")
    return [
        name for name in _ACTIONS if getattr(before, name) != getattr(after, name) and name not in implied
    ]


def _public_name(call: Call) -> str:
    package = call.module.partition(".")[0]
    return call.name if package == "__main__" else f"{package}.{call.name}"


def in_words(before: LoaderSetup, after: LoaderSetup) -> str:
    words = {
        "keeps_iterator": "one iterator for all steps",
        "whole_batches": "one lookup for the whole batch",
        "cached": f"iobench.cached for {_public_name(after.cached)}" if after.cached else "no cache",
        "draft": "Pillow's draft() (it changes pixels slightly)" if after.draft else "no draft()",
        "workers": f"num_workers={after.workers}",
        "one_thread": "one thread in each worker",
        "persistent": f"persistent_workers={after.persistent}",
        "on_thread": "a thread that loads ahead",
        "prefetch": f"prefetch_factor={after.prefetch}",
        "pins": f"pin_memory={after.pins}",
    }
    return ", ".join(words[name] for name in _changed(before, after))


def spelt(measured: ProfileMeasurements, before: LoaderSetup, after: LoaderSetup) -> dict[str, Any]:
    """Return a fix's action, title and code."""
    spelling = spell(measured.loader, before, after, measured.cache_folder)
    knob = f" ({spelling.shell})" if spelling.shell else ""
    where = "" if measured.loader.has_gradients else " for validation"
    return {
        "action": _ACTIONS[_changed(before, after)[0]],
        "title": f"Use {in_words(before, after)}{where}{knob}",
        "command": spelling.code,
    }


def _sure_gain(measured: ProfileMeasurements, before: LoaderSetup, after: LoaderSetup) -> Gain | None:
    gain = paired_gain(measured.periods_s(before), measured.periods_s(after))
    return gain if SETTING.is_met_by(gain) else None


def _details(measured: ProfileMeasurements, before: LoaderSetup, after: LoaderSetup) -> list[str]:
    details = []
    if after.persistent and not before.persistent:
        details.append("Persistent workers do not see what you change in the dataset between epochs.")
    if after.on_thread and not before.on_thread and not after.workers:
        details.append(
            "If the loading and the step both draw random numbers, a seeded run no longer repeats."
        )
    if after.cached and not before.cached and (cost := measured.cache_cost):
        factor = f"{format_number(cost.first_epoch)}x " if cost.first_epoch >= SETTING.value else ""
        details.append(
            f"That is from the second epoch on. The first takes about {factor}as long as today's, "
            f"and writes about {format_bytes(cost.size_bytes)}."
        )
    if after.draft and not before.draft:
        details.append(
            "It decodes JPEGs at a reduced scale, which moves the resized pixels by "
            f"{after.draft.distance:.1f} of 255 on average. An edit reaches every loader that runs that line."
        )
    return details


def measured_fixes(measured: ProfileMeasurements) -> list[Advised]:
    """Each builds on the one before."""
    today = measured.loader.setup
    fixes: list[Advised] = []
    for setup in measured.finalists:
        before = fixes[-1].setup if fixes else today
        gain, total = _sure_gain(measured, before, setup), _sure_gain(measured, today, setup)
        if gain and total:
            fix = ProfileFix(
                **spelt(measured, before, setup),
                basis="measured",
                speedup=gain.value,
                low=gain.low,
                high=gain.high,
                total_speedup=total.value,
                details=_details(measured, before, setup),
            )
            fixes.append(Advised(fix, setup))
    return fixes


def without_gain(measured: ProfileMeasurements, fixes: list[Advised]) -> list[str]:
    """Name what else was tried, by how it differs from the nearest advised setup."""
    advised = [measured.loader.setup, *(fix.setup for fix in fixes)]
    others = (trial.setup for trial in measured.trials if trial.setup not in advised)
    words = (min((in_words(base, setup) for base in advised), key=len) for setup in others)
    return list(dict.fromkeys(filter(None, words)))
