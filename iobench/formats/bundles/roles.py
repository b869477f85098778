"""What a member is, by its name: an item, a label, or not data."""

import json
import re
from collections.abc import Callable
from typing import Any

from iobench.formats.base import Format
from iobench.formats.item_formats import item_formats, suffix_lookup

_NOTES = re.compile(
    r"(?:readme|licen[cs]e|copying|notice|changelog|citation)\b.*"
    r"|(?:meta(?:data)?|(?:dataset_?)?info|index|manifest|classes|config|stats)\.(?:json|txt)",
    re.IGNORECASE,
)
_TEXTS = re.compile(
    r"[^.]*|.*\.(?:md|rst|html?|pdf|docx?|rtf|tex|bib|css|js|py|pyc|ipynb|sh|m|log|cfg|conf|ini|toml|ya?ml|xml"
    r"|[ct]sv|xlsx?|jsonl|scp|lst|list|names|md5|sha\d*|cue|m3u|nfo|url)|thumbs\.db",
    re.IGNORECASE,
)
_COVER = re.compile(r"(?:cover|folder|front|back|albumart[^.]*)\.(?:jpe?g|png)", re.IGNORECASE)
_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?", re.ASCII)
_WEBDATASET_METADATA = re.compile(r"__[^/]*__(?:/|$)")
_by_suffix = suffix_lookup(item_formats)


def _line(content: bytes) -> str:
    return content.decode("utf-8-sig").rstrip("\r\n")


def _number_or_line(content: bytes) -> Any:
    text = _line(content)
    return json.loads(text) if _NUMBER.fullmatch(text) else text


def _integer(content: bytes) -> Any:
    try:
        return int(content)
    except ValueError:  # webdataset gives up here
        return _number_or_line(content)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    # As webdataset decodes them.
    **dict.fromkeys(("cls", "cls2", "id", "index", "inx"), _integer),
    **dict.fromkeys(("text", "transcript", "txt"), bytes.decode),
    **dict.fromkeys(("jsn", "json"), json.loads),
    # Annotations that it leaves as bytes.
    **dict.fromkeys(("class", "label"), _number_or_line),
    **dict.fromkeys(("caption", "lab", "csv", "tsv", "xml", "yaml", "yml"), _line),
    **dict.fromkeys(("phn", "wrd", "textgrid", "rttm", "srt", "vtt"), _line),
}


def _decoder(name: str) -> Callable[[bytes], Any] | None:
    return _DECODERS.get(name.rpartition(".")[2].lower()) if "." in name else None


def is_label(name: str) -> bool:
    return _decoder(name) is not None


def is_class(name: str) -> bool:
    return _decoder(name) is _integer


def label_in(name: str, content: bytes) -> Any:
    decode = _decoder(name)
    assert decode is not None
    return decode(content)


def format_of(name: str) -> Format | None:
    """Return the format of a member that holds items."""
    format = _by_suffix(name)
    is_other_zip = name.lower().endswith(".zip") and not name.lower().endswith(".zarr.zip")
    return None if format is None or format.is_shard or is_other_zip else format


def is_hidden(name: str) -> bool:
    parts = name.split("/")
    return bool(_WEBDATASET_METADATA.match(name)) or any(
        part in ("__MACOSX", "__pycache__") or (part.startswith(".") and part != "..") for part in parts
    )


def is_note(name: str) -> bool:
    """Say whether it is about the whole dataset, even where samples have members with its suffix."""
    return bool(_NOTES.fullmatch(name.rpartition("/")[2]))


def is_text(name: str) -> bool:
    """Say whether it is a document, a list or code."""
    return is_note(name) or is_label(name) or bool(_TEXTS.fullmatch(name.rpartition("/")[2]))


def is_cover(name: str) -> bool:
    return bool(_COVER.fullmatch(name.rpartition("/")[2]))
