"""Which channel of its file each row of a list means. `files` numbers each row's file."""

import re

import numpy as np

from iobench.core.hints import option
from iobench.core.items import Array
from iobench.sources import times
from iobench.sources.dialects import holds_paths
from iobench.sources.tables import Table
from iobench.sources.times import Column

_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_NUMBERED_CHANNEL = re.compile(r"\[?(?:ch|channel|mic)?[ _-]?(\d{1,2})(?:\.0)?\]?")
_CHANNEL_WORDS = {"channel", "channels", "chan", "ch", "side", "track", "mic"}


def varies_within(groups: Array, values: Array) -> bool:
    firsts = np.unique(groups, return_index=True)[1]
    return bool((values != values[firsts][groups]).any())


def refuse_other_channels(table: Table, files: Array) -> None:
    """`mic_channel` may be why a file is listed again, unless it belongs to a `mic_wav`."""
    for name, cells in table.columns.items():
        owner = times.own_words(name)
        if not owner or _CHANNEL_WORDS.isdisjoint(times.words_of(name)[-1:]):
            continue
        owners = (paths for other, paths in table.columns.items() if owner <= times.own_words(other))
        places = np.unique(list(map(str, cells)), return_inverse=True)[1]
        if varies_within(files, places) and not any(map(holds_paths, owners)):
            raise ValueError(
                f"its column {name!r} may be each row's channel; open it with "
                f"{option('segments', f'channel={name}')} if that counts from 0, or else with "
                f"{option('segments', 'channel=none')} for all channels"
            )


def _channel(text: str) -> float:
    if numbered := _NUMBERED_CHANNEL.fullmatch(text):
        return int(numbered[1])
    return -1 if times.is_gap(text) or text == "-1" else _SIDES.get(text, np.nan)


def channels_of(columns: list[Column], files: Array, *, is_chosen: bool) -> tuple[Array, Array] | None:
    """Return each row's channel, or NaN where that is not clear, and how many it takes."""
    picked = []
    for column in columns:
        texts, places = np.unique([str(cell).lower() for cell in column.cells], return_inverse=True)
        channels = np.array([_channel(text) for text in texts])
        counts_from_0 = is_chosen or column.name.endswith("channel_selector") or 0 in channels
        if times.words_of(column.name) == ["channel", "from", "1"]:
            channels = np.where(channels > 0, channels - 1, np.where(channels == 0, np.nan, channels))
        elif np.isnan(channels).any() and not is_chosen and not column.name.endswith("channel_selector"):
            # Any other words are a label, such as a broadcaster, unless they tell a file's rows apart.
            if not varies_within(files, places):
                continue
            channels = np.where(channels == -1, -1, np.nan)
        elif not counts_from_0:
            is_numbered = [bool(_NUMBERED_CHANNEL.fullmatch(text)) for text in texts]
            channels = np.where(is_numbered, np.nan, channels)
        if (channels != -1).any():
            picked.append(channels[places])
    if not picked:
        return None
    rows = np.where(np.ptp(picked, axis=0) == 0, picked[0], np.nan)
    # A file that is listed with two channels must have them. Others may be split into mono already.
    return rows, np.full(len(rows), 1 if varies_within(files, np.nan_to_num(rows)) else np.nan)
