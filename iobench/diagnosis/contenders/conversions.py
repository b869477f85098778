"""The contenders that need scratch space: trial conversions of the sample, and a plain copy."""

import dataclasses
import math
import shlex
import shutil
import time
from collections.abc import Callable, Iterator

from iobench.conversion.chunking import choose_chunks
from iobench.conversion.estimate import ConvertedSample, convert_sample
from iobench.conversion.settings import Settings
from iobench.conversion.tree_output import names_in_tree
from iobench.core.crops import Crop
from iobench.core.errors import Error
from iobench.core.resizing import ResizedCrop, format_size, resized_sides
from iobench.diagnosis.contenders.code import Entrant
from iobench.diagnosis.contenders.contenders import READER, Contenders, best_library, is_coded
from iobench.diagnosis.contenders.scratch import choose_scratch, destination_for, same_disk
from iobench.formats.targets import DEFAULT_TARGET, TREE_TARGET, target_that
from iobench.results import Caveat, CostEstimate
from iobench.sources.file_catalog import FileCatalog
from iobench.sources.splits import ALL
from iobench.storage.base import FileSystem
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL
from iobench.system.limits import is_in_memory, usable_cpus

_LARGER_CHUNKS = 8
_MANY_FILES, _SMALL_FILE_BYTES = 64, 4 * 2**20
_COMPRESSES_BELOW = 0.9
_ROOM_FOR_CROPS, _WORTH_SHRINKING = 256 / 224, 1.3
_FEWER_PIXELS = "A small crop is then enlarged from fewer pixels, which may cost accuracy."
_UNSHARED_WORK = 1 / 3  # an assumption
_MOVED = "This also moves the data to this machine's disk, which is part of the gain."


def _are_small_files(contenders: Contenders) -> bool:
    """Or the cells of a table. Packing them is no use if they are in tars already."""
    catalog, count = contenders.sample.catalog, contenders.survey.arrays.count
    is_small = count >= _MANY_FILES and contenders.dataset_bytes / count <= _SMALL_FILE_BYTES
    if not is_small or contenders.source.options.rows or not isinstance(catalog, FileCatalog):
        return False
    format, _, name = catalog.origin(0)
    if format.name == target_that(keeps_bytes=True).format_name or (name and not format.is_auxiliary):
        return False
    try:
        return catalog.file_of(0) is not None
    except (Error, OSError, ValueError):
        return False


def _for_resizing(contenders: Contenders, tar: list[Settings]) -> Iterator[Settings]:
    """A smaller copy. Decoded pixels would be many times the size of the files."""
    resize, source = contenders.batching.resize, contenders.source.whole_arrays()
    size = round(_ROOM_FOR_CROPS * max(resize.size)) if isinstance(resize, ResizedCrop) else resize
    assert size
    sides = contenders.survey.typical()[0].shape[-2:]
    is_tree = names_in_tree(source) is not None
    packing_may_pay = (
        contenders.is_high_latency or contenders.dataset_bytes > contenders.workload.memory_bytes
    )
    if math.prod(sides) >= _WORTH_SHRINKING * math.prod(resized_sides(sides, size)):
        if is_tree:
            yield Settings(TREE_TARGET.name, resize=size)
        if packing_may_pay or not is_tree:
            yield Settings(target_that(keeps_bytes=True).name, resize=size)
    if packing_may_pay or not is_tree:
        yield from tar


def _candidates(contenders: Contenders) -> Iterator[Settings]:
    """Yield the likeliest first, as the budget may end early. Each sees the trials before it."""
    crop = contenders.crop
    info, array = contenders.survey.typical()
    if contenders.samples.plans:
        # Its augmentation outweighs a cached read in any format, and it loads no other than its own.
        is_cached = contenders.dataset_bytes <= contenders.workload.memory_bytes
        yield from (
            Settings(target_that(is_chunked=True, is_container=False).name, crop, codec=c, pack=False)
            for c in ("lz4", "zstd")
            if not is_cached
        )
        return
    tar = [Settings(target_that(keeps_bytes=True).name)] if _are_small_files(contenders) else []
    if contenders.batching.resize:
        yield from _for_resizing(contenders, tar)
        return
    if contenders.survey.mixes_colours():  # as arrays they would no longer batch
        yield from tar
        return
    plain = Settings(target_that(is_chunked=False, is_audio=bool(info.sample_rate)).name, crop)
    has_plain = not contenders.source.options.rows and not contenders.samples.has_dimensions
    if has_plain and contenders.changes_audio:  # today's own code can read this one
        yield plain
    # Decoded values would be several times as large, and row groups have to go.
    is_tar_first = bool(array.lossy or array.group_rows) and not contenders.changes_audio
    if is_tar_first:
        yield from tar
    yield Settings(DEFAULT_TARGET.name, crop, codec="none")
    yield Settings(DEFAULT_TARGET.name, crop, codec="lz4")
    sizes = [c.size_bytes for c in contenders.records.values() if c.role == "convert"]
    compresses = len(sizes) >= 2 and sizes[-1] < _COMPRESSES_BELOW * sizes[-2]
    codec = "lz4" if compresses else "none"
    if not is_tar_first and not contenders.changes_audio:
        yield from tar
    if has_plain and is_coded(contenders.survey) and not contenders.changes_audio:
        yield plain
    if not contenders.samples.has_dimensions:  # those stay in what xarray opens
        yield Settings(target_that(is_single_file=True).name, crop, codec=codec)
    yield Settings(DEFAULT_TARGET.name, crop, codec="zstd")
    if not info.sample_rate and not contenders.source.options.rows and crop != Crop():
        overhead = _LARGER_CHUNKS * DEFAULT_TARGET.chunk_overhead_bytes
        larger = choose_chunks(info.shape, info.dtype.itemsize, crop.shape_in(info, ""), overhead)
        if info.size_bytes > 8 * math.prod(larger) * info.dtype.itemsize:
            yield Settings(DEFAULT_TARGET.name, crop, chunks=Crop(larger), codec=codec)


def add_conversions(
    contenders: Contenders,
    place: str,
    folder: str,
    deadline_s: float,
    report: Callable[[str], None],
    may_evict: bool = False,
    fs: FileSystem = LOCAL,
) -> None:
    survey, first, last_s = contenders.survey, None, 0.0
    data_file, original = contenders.data_file, contenders.entrants[READER].form
    if not same_disk(folder, data_file):
        text = "Scratch is on other storage than the data, so a conversion there is a copy as well."
        contenders.caveats.append(Caveat(kind="other-disk", text=text))
    if is_in_memory(place) and not is_in_memory(data_file):
        text = "Scratch is in memory, so conversions were measured warm only; give --scratch on a disk."
        contenders.caveats.append(Caveat(kind="no-cold", text=text))
        # The advised destination has to outlive a reboot.
        place = choose_scratch(contenders.source.path, data_file, None) or place
    for number, settings in enumerate(_candidates(contenders)):
        if last_s and time.perf_counter() + last_s / 2 > deadline_s:
            return
        if fs.is_remote and not settings.target.goes_into_buckets:
            continue
        if not fs.is_remote and shutil.disk_usage(folder).free < 4 * contenders.sample_bytes:
            contenders.caveats.append(
                Caveat(kind="no-scratch", text="Scratch space ran out; give --scratch.")
            )
            return
        if contenders.changes_audio:
            settings = dataclasses.replace(settings, changes=contenders.batching.changes)
        target = settings.target
        suffix = (
            target.suffix
            if target.is_container or contenders.whole_survey.arrays.count == 1
            else f"-{target.name}"
        )
        if settings.resize:
            suffix = (
                f"-{format_size(settings.resize).replace(',', 'x')}{'' if target is TREE_TARGET else suffix}"
            )
        destination = destination_for(contenders.source.path, place, suffix, fs)
        report(f"converting a sample to {target.name}")
        # Slow decoding is paid once: later candidates are made from the first.
        is_slow = first and not target.keeps_bytes
        is_slow = is_slow and (contenders.changes_audio or is_coded(survey))
        sample = first.source.whole_arrays() if first and is_slow else contenders.sample
        if may_evict and original.can_be_cold and contenders.dataset_bytes > contenders.workload.memory_bytes:
            contenders.close()
            evict(original.files(contenders.sample))  # as the whole would come from the disk
        try:
            trial = convert_sample(
                contenders.whole_survey,
                sample,
                contenders.sample_bytes,
                settings,
                f"{folder}/{number}",
                destination,
                usable_cpus(),
                fs=fs,
            )
        except Error as error:
            contenders.caveats.append(
                Caveat(kind="dropped", text=f"A trial conversion to {target.name} failed: {error}")
            )
            continue
        last_s = first.sample.duration_s if first else trial.sample.duration_s
        duration_s = trial.whole.duration_s
        if first and is_slow:  # the first one's decoding comes on top, but not its writing
            shorter_s, longer_s = sorted([duration_s, first.whole.duration_s])
            duration_s = longer_s + _UNSHARED_WORK * shorter_s
        first = first or (None if target.keeps_bytes else trial)
        _add_conversion(contenders, trial, settings, duration_s)


def _command(contenders: Contenders, settings: Settings, destination: str) -> str:
    source, changes = contenders.source, settings.changes
    words = ["iobench", "convert", source.path, destination, "--to", settings.to, *source.options.flags()]
    values: dict[str, object] = {}
    if settings.target.is_chunked:
        crop = None if contenders.crop == Crop() else contenders.crop
        values = {"crop": crop, "chunks": settings.chunks, "codec": settings.codec}
    if settings.resize:
        values = {"resize": format_size(settings.resize)}
    for name, value in {**values, "sample-rate": changes.sample_rate}.items():
        if value:
            words += [f"--{name}", str(value)]
    switches = {"--mono": changes.mono, "--skip-bad": contenders.survey.errors}
    return shlex.join([*words, *(switch for switch, is_on in switches.items() if is_on)])


def _add_conversion(
    contenders: Contenders, trial: ConvertedSample, settings: Settings, duration_s: float
) -> None:
    whole, name = trial.whole, trial.whole.layout
    if settings.changes.sample_rate:
        name += f", {settings.changes.sample_rate:,} Hz"
    elif settings.changes.mono:
        name += ", mono"
    if name in contenders.records:
        return
    # The survey may have missed a huge item.
    factor = contenders.dataset_bytes / max(1, contenders.whole_survey.size_on_disk_bytes)
    cost = CostEstimate(
        command=_command(contenders, settings, whole.destination),
        files=whole.files,
        duration_s=duration_s * factor,
        is_counted=contenders.whole_survey.scale == 1,
    )
    form, losses = (
        contenders.form_of(trial.source, trial.sample.size_bytes, whole.files),
        [*trial.sample.losses],
    )
    if settings.resize and isinstance(contenders.batching.resize, ResizedCrop):
        losses.append(_FEWER_PIXELS)
    form.original = contenders.as_read(contenders.sample)
    if contenders.samples.plans:
        entrant = Entrant(form, best_library(trial.source).name)
        code = f"# then put {whole.destination!r} in the place of {contenders.source.path!r}"
    else:
        split = contenders.source.options.split
        split = split if split == ALL or settings.target is TREE_TARGET else None
        options: dict[str, object] = {"rows": form.by_rows or None, "split": split}
        entrant, code = Entrant(form), contenders.code(whole.destination, options)
        losses += contenders.dataset_losses
    if form.is_remote or same_disk(trial.sample.destination, contenders.data_file):
        form.is_high_latency = contenders.is_high_latency or form.is_remote
    elif contenders.is_high_latency:
        losses.append(_MOVED)
    format = contenders.format if settings.target is TREE_TARGET else settings.target.format_name
    facts = {"format": format, "size_bytes": round(whole.size_bytes * factor)}
    contenders.add(name, "convert", entrant, code=code, losses=losses, quote=cost, **facts)
    contenders.conversions[name] = settings
