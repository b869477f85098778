import logging
from typing import Annotated

import typer

from iobench.cli import flags
from iobench.cli.console import progress_bar, say, show
from iobench.cli.flags import text


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def command(
    src: flags.Source,
    dst: Annotated[str, typer.Argument(help="Where the result goes. It must not exist.")],
    to: Annotated[
        str | None,
        text(
            "zarr, zarr2, hdf5, npy, blosc2, wav, flac, tar or images. Default: by DST's suffix, or zarr.",
            "FORMAT",
        ),
    ] = None,
    crop: flags.Crop = None,
    cast: Annotated[str | None, text("Store this dtype. Masks and ids keep theirs.", "DTYPE")] = None,
    clip: Annotated[bool, typer.Option("--clip", help="Let --cast clip what its dtype cannot hold.")] = False,
    sample_rate: Annotated[int | None, text("Resample audio.", "HZ")] = None,
    mono: Annotated[bool, typer.Option("--mono", help="Mix audio down to one channel.")] = False,
    resize: Annotated[
        str | None, text("Shrink pictures to this shorter side, in the same tree or in tar. Lossy.", "SIZE")
    ] = None,
    quality: Annotated[int | None, text("The JPEG quality of resized pictures. Default: 90.", "N")] = None,
    chunks: Annotated[str | None, text("The chunk shape. Default: from --crop.", "SIZES")] = None,
    shards: Annotated[str | None, text("The shard shape of zarr.", "SIZES")] = None,
    codec: Annotated[str | None, text("none, lz4 or zstd. Default: by a trial on the data.", "CODEC")] = None,
    pack: Annotated[
        bool | None, typer.Option(help="Pack small items into one array. Default: if there are many.")
    ] = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="List corrupt items and leave them out.")
    ] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Discard unfinished work.")] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only estimate size, files and duration.")
    ] = False,
    pattern: flags.Pattern = None,
    root: flags.Root = None,
    column: flags.Column = None,
    rows: flags.Rows = False,
    dtype: flags.Dtype = None,
    shape: flags.Shape = None,
    offset: flags.Offset = None,
    order: flags.Order = None,
    unpack: flags.Unpack = None,
    kinds: flags.Kinds = None,
    exclude: flags.Exclude = None,
    split: flags.Split = None,
    segments: flags.Segments = None,
    storage_options: flags.StorageOptions = None,
) -> None:
    """Convert a dataset, and read the result back. After an interruption, the same command resumes."""
    arguments = dict(locals())
    from iobench.conversion import convert
    from iobench.core.units import format_bytes, format_count, format_seconds

    # The library logs each note before the work that it concerns starts.
    logger = logging.getLogger("iobench")
    logger.addHandler(_Notes())
    logger.setLevel(logging.INFO)
    with progress_bar() as progress:
        done = convert(executor=arguments.pop("scheduler"), progress=progress, **arguments)
    figures = f"{format_bytes(done.size_bytes)} in {format_count(done.files, 'file')}"
    items, duration = format_count(done.items, "file" if resize else "array"), format_seconds(done.duration_s)
    if dry_run:
        show(f"Would convert {items} to {done.destination} ({done.layout}).")
        show(f"That is about {figures}, and takes about {duration}.", *done.notes)
        return
    show(f"Converted {items} to {done.destination} ({done.layout}).")
    show(f"{figures}, {'written and verified' if done.is_new else 'verified'} in {duration}.")
    if cast or sample_rate or mono:
        show(
            f"The largest error is {done.largest_error:.3g}. Values clipped or NaN: {done.clipped_values:,}."
        )
    for error in done.skipped.values():
        show(f"Left out: {error}")
