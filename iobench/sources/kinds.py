"""Which files of a folder are the data. The rest is known not to be, or the user has to leave it out."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeAlias

from iobench.formats import registry
from iobench.formats.base import IMAGES, Format
from iobench.formats.npy.reader import RawFormat

Found: TypeAlias = tuple[str, Format]

ARRAYS = "audio and arrays"
"""These lie together, as clips do with their features, and `pattern=` tells them apart."""
_SHARD_ITEMS = 1000
_BY_PRODUCT_FOLDER = re.compile(
    r"(?:^|/)(?:lightning_logs|wandb|mlruns|tensorboard|_temporary|__pycache__|checkpoint-\d+)/",
    re.IGNORECASE,
)
_CHECKPOINT_FOLDER = re.compile(r"(?:^|/)(?:checkpoints?|ckpts?)/", re.IGNORECASE)
_TENSOR_NAMES = (
    r"(?:.*[-_.])?(?:model|checkpoint|ckpt|best|last|latest|epoch|optimizer|scheduler|weights)(?![a-z]).*"
)
_TABLE_NAMES = r"(?:.*[-_.])?(?:metadata|meta|manifest|index|labels|annotations)"
_BY_PRODUCT_NAMES = {
    kind: re.compile(rf"(?:{names})(?:\.\w+)+", re.IGNORECASE)
    for kinds, names in {
        (
            IMAGES,
        ): r"(?:cover|folder|front|back|albumart|thumbnail|preview|logo|banner|teaser|favicon)(?![a-z]).*",
        ("torch", "safetensors", RawFormat.name): rf"{_TENSOR_NAMES}|training_args",
        ("parquet", "arrow"): _TABLE_NAMES,
        ("tar", "zip"): r"backup.*|source|code",
    }.items()
    for kind in kinds
}
UNREAD_SUFFIXES = {
    **dict.fromkeys((".heic", ".heif", ".jxl", ".exr", ".dng", ".cr2", ".nef", ".arw", ".svs"), IMAGES),
    **dict.fromkeys((".wma", ".amr", ".shn", ".wv", ".ape", ".ac3", ".gsm", ".spx", ".3gp"), ARRAYS),
    **dict.fromkeys((".mha", ".mhd", ".nrrd", ".mgz", ".mnc"), ARRAYS),
    **dict.fromkeys((".dcm", ".avi", ".mkv", ".mov", ".mpg", ".tfrecord", ".tfrecords", ".ark", ".mdb"), ""),
    **dict.fromkeys(RawFormat.suffixes, ""),
}
"""Data that iobench does not read by its suffix, each with the kind that it would be one of."""


def _names(format: Format) -> set[str]:
    return {format.name, format.kind, *(suffix[1:] for suffix in format.suffixes)}


def parse_kinds(value: str | Iterable[str]) -> str:
    words = value.split(",") if isinstance(value, str) else value
    kinds = sorted({word.strip().lower().lstrip(".") for word in map(str, words)})
    known = {RawFormat.name, "image", *(name for format in registry.formats() for name in _names(format))}
    if not kinds or not known.issuperset(kinds):
        raise ValueError
    return ",".join("images" if kind == "image" else kind for kind in kinds)


def is_among(format: Format, kinds: str) -> bool:
    return not _names(format).isdisjoint(kinds.split(","))


def family(format: Format) -> str:
    return format.kind if format.is_auxiliary else ARRAYS


def by_family(files: Iterable[Found]) -> dict[str, list[Found]]:
    families, names = defaultdict[str, list[Found]](list), dict[int, str]()
    for found in files:
        if (name := names.get(id(found[1]))) is None:
            name = names[id(found[1])] = family(found[1])
        families[name].append(found)
    return dict(families)


def weight(files: list[Found]) -> int:
    """A shard stands for many items. One archive beside loose files is more likely their download."""
    format = files[0][1]
    is_download = format.kind in ("tar", "zip") and len(files) < 3
    return len(files) * (_SHARD_ITEMS if format.is_shard and not is_download else 1)


def is_in_training_output(file: str, kind: str) -> bool:
    """`checkpoint` may also be a class of pictures or a spoken word."""
    return bool(
        _BY_PRODUCT_FOLDER.search(file) or (kind not in (IMAGES, "audio") and _CHECKPOINT_FOLDER.search(file))
    )


def is_by_product(file: str, kind: str) -> bool:
    """Whether its name says that it is no data, as with `cover.jpg` or `model.pt` beside another kind."""
    names = _BY_PRODUCT_NAMES.get(kind)
    return bool(names and names.fullmatch(posixpath.basename(file)))


def is_unpacked_beside(file: str, format: Format, exists: Callable[[str], bool]) -> bool:
    """Whether an archive lies beside the folder, or the plain tar, that has its name."""
    stem = next((file[: -len(suffix)] for suffix in format.suffixes if file.lower().endswith(suffix)), file)
    is_compressed_twin = not file.lower().endswith(".tar") and format.kind == "tar" and exists(f"{stem}.tar")
    return format.kind in ("tar", "zip") and (exists(f"{stem}/") or is_compressed_twin)
