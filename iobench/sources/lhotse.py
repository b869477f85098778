"""lhotse's cuts and recordings, as flat rows. What is not a plain segment of one file is refused."""

from typing import Any

import numpy as np

from iobench.core.items import Array
from iobench.sources.segments import LimitKind, segments_of

_SEGMENT = "\0segment"
_SAVE = "write its audio to files with CutSet.save_audios, and open the cuts that this returns"


def _has_sources(recording: Any) -> bool:
    sources = recording.get("sources") if isinstance(recording, dict) else None
    return isinstance(sources, list) and any(isinstance(s, dict) and "source" in s for s in sources)


def is_manifest(entry: dict[str, Any]) -> bool:
    is_cut = entry.get("type") in ("Cut", "MonoCut", "MultiCut", "MixedCut", "PaddingCut")
    return is_cut or _has_sources(entry) or _has_sources(entry.get("recording"))


def flatten(entry: dict[str, Any]) -> dict[str, Any]:
    try:
        return _row(entry)
    except ValueError as error:
        raise ValueError(f"its entry {entry.get('id')!r} {error}") from None
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"its entry {entry.get('id')!r} is not as lhotse writes it ({error!r})") from None


def _row(entry: dict[str, Any]) -> dict[str, Any]:
    if entry.get("type") in ("MixedCut", "PaddingCut"):
        raise ValueError(f"is a {entry['type']}, which iobench does not compute; {_SAVE}")
    is_cut = "sources" not in entry
    recording = entry.get("recording") if is_cut else entry
    if not recording:
        raise ValueError("has no recording, and iobench does not read lhotse's features")
    if recording.get("transforms"):
        raise ValueError(f"has transforms, which iobench does not apply; {_SAVE}")
    sources = recording["sources"]
    wanted = entry.get("channel" if is_cut else "channel_ids")
    if wanted is None:
        wanted = [channel for source in sources for channel in source["channels"]]
    wanted = wanted if isinstance(wanted, list) else [wanted]
    source = next((source for source in sources if wanted[0] in source["channels"]), None)
    first = source["channels"].index(wanted[0]) if source else 0
    if source is None or source["channels"][first : first + len(wanted)] != wanted:
        raise ValueError(f"has the channels {wanted}, which are not neighbours in one file; {_SAVE}")
    if source["type"] != "file":
        raise ValueError(
            f"has a source of the type {source['type']!r}, and iobench reads only files; {_SAVE}"
        )
    row = {"path": source["source"], "id": entry.get("id"), "duration": entry.get("duration")}
    for name in ("text", "speaker"):
        values = [str(part[name]) for part in entry.get("supervisions") or () if part.get(name) is not None]
        if values:
            row[name] = " ".join(values if name == "text" else dict.fromkeys(values))
    times = (entry["start"], entry["duration"]) if is_cut else (0, -1)
    if not all(isinstance(time, int | float) for time in times):
        raise TypeError("its times are not numbers")
    return {**row, _SEGMENT: (*times, first, len(wanted))}


def take_segments(columns: dict[str, list[Any]]) -> Array:
    starts, durations, *channels = np.array(columns.pop(_SEGMENT), float).T
    return segments_of(starts, durations, LimitKind.DURATION, *channels)
