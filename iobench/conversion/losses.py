"""The metadata and other files that a result will not hold, for a user who may delete the original."""

import contextlib
import json
from collections.abc import Iterator

import numpy as np

from iobench.conversion.plan import Plan
from iobench.core.units import format_count
from iobench.formats.base import HIDDEN, Container, open_in
from iobench.reading.source import Source
from iobench.sources.catalog import Skipped
from iobench.sources.conventions import PICKLE, PICKLE_SUFFIX, conversion_remarks
from iobench.sources.manifest import BACKGROUND, DIMENSIONS, GROUP, PICTURE

_CONTAINERS_SEEN = 256
_NAMED = 3


def remarks(plan: Plan, copied: int) -> list[str]:
    """`copied` counts the sidecar files."""
    return [*_early_ends(plan), *other_files(plan.survey.arrays, copied), *_uncast_arrays(plan)]


def _early_ends(plan: Plan) -> Iterator[str]:
    if truncated := plan.survey.truncated:
        yield f"Converted only up to an early end ({format_count(len(truncated), 'file')}): {truncated[0]}"


def lost_metadata(plan: Plan) -> Iterator[str]:
    target, survey = plan.settings.target, plan.survey
    keeps_groups = bool(plan.groups)  # first: reading the groups adds to `survey.lost_metadata`
    if lost := survey.lost_metadata:
        yield f"Metadata other than plain attributes is not carried over: {', '.join(lost[:8])}."
    described = {text: json.loads(text or "{}") for text in set(survey.attrs)}
    has_attrs = np.array([bool(described[text].keys() - {PICTURE}) for text in survey.attrs])
    if has_attrs.any() and (not target.is_chunked or (plan.starts[has_attrs] >= 0).any()):
        yield "Attributes and affines are kept in iobench's index only; other programs will not see them."
    elif not target.holds_datasets and any(map(plan.has_attribute, (DIMENSIONS, BACKGROUND))):
        yield (
            "Dimension names and fill values are kept in iobench's index "
            "only; other programs will not see them."
        )
    if any(attrs[PICTURE][2] for attrs in described.values() if PICTURE in attrs):
        yield "Palettes are kept in iobench's index only; other programs will see their indices."
    if not target.is_audio and survey.facts["sample_rate"].any():
        yield "Sample rates are kept in iobench's index only; other programs will not see them."
    if not keeps_groups and _has_group_attrs(survey.arrays):
        yield "The attributes of groups are not carried over; those of arrays are."


def other_files(source: Source, copied: int) -> Iterator[str]:
    unsaid = (HIDDEN, PICKLE) if copied else (HIDDEN,)
    counts = {reason: count for reason, count in source.skipped.counts.items() if reason not in unsaid}
    yield from (f"Not converted: {line}" for line in Skipped(counts, source.skipped.examples).lines())
    if copied:
        yield f"Copied unchanged: {format_count(copied, f'{PICKLE_SUFFIX} file')}."
    yield from conversion_remarks(source.fs, source.path)


def _uncast_arrays(plan: Plan) -> Iterator[str]:
    cast = plan.settings.changes.cast
    left = np.flatnonzero(plan.survey.facts["dtype"] != np.dtype(cast).str.encode()).tolist() if cast else []
    if left:
        names = ", ".join(map(plan.source_keys.at, left[:_NAMED]))
        more = f" and {len(left) - _NAMED:,} more" if len(left) > _NAMED else ""
        yield f"Not cast, as masks, ids or complex numbers keep their dtype: {names}{more}."


def _has_group_attrs(source: Source) -> bool:
    origins = map(source.catalog.origin, range(0, source.count, -(-source.count // _CONTAINERS_SEEN)))
    for path, format in {origin.path: origin.format for origin in origins if origin.name}.items():
        with contextlib.suppress(Exception):  # the survey has reported it already
            opened = open_in(format, source.fs, path)
            if isinstance(opened, Container) and opened.attrs().keys() - {GROUP}:
                return True
    return False
