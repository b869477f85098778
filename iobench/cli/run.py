from typing import Annotated

import typer

from iobench.cli import flags
from iobench.cli.console import progress_bar
from iobench.cli.flags import text
from iobench.cli.outputs import Outputs


def command(
    path: flags.Source,
    crop: flags.Crop = None,
    sample_rate: Annotated[int | None, text("The rate that you resample audio to.", "HZ")] = None,
    mono: Annotated[bool, typer.Option("--mono", help="You mix audio down to one channel.")] = False,
    resize: Annotated[
        str | None, text("You take random resized crops of this size. With --crop, you resize first.", "SIZE")
    ] = None,
    batch_size: Annotated[int | None, text("Samples in a batch, for each GPU.", "N")] = None,
    workers: Annotated[
        int | None, text("The DataLoader workers that you run today, over all GPUs.", "N")
    ] = None,
    baseline: Annotated[
        str | None, text("What you load with today: a library such as librosa, or module:function.", "READER")
    ] = None,
    step_time: Annotated[
        str | None, text("How long a training step takes once it has its batch.", "TIME")
    ] = None,
    gpus: Annotated[int, text("GPUs that train on this machine.", "N")] = 1,
    sampler: Annotated[str | None, text("How samples are drawn.", "shuffle|replacement")] = None,
    epoch_samples: Annotated[int | None, text("Samples in an epoch.", "N")] = None,
    memory: Annotated[
        str | None, text("Memory that is free for caching, such as 64G. Default: here.", "SIZE")
    ] = None,
    budget: flags.Budget = "60s",
    scratch: Annotated[str | None, text("Where trial conversions go (up to 2.5 GB).", "DIR|URL")] = None,
    evict: Annotated[
        bool, typer.Option(help="Evict the sampled files from the cache for cold trials.")
    ] = True,
    steady: Annotated[
        bool, typer.Option("--steady", help="Also read the whole dataset until throughput settles.")
    ] = False,
    sizes: Annotated[
        str | None, text("Also measure at these sizes, on subsets or on copies, such as 1G,4G,16G.", "SIZES")
    ] = None,
    scheduler: Annotated[
        str | None, text("Also read from 1, 2, 4... nodes of this dask scheduler at once.", "ADDRESS")
    ] = None,
    verbose: flags.Verbose = False,
    json: flags.Json = None,
    html: flags.Html = None,
    markdown: flags.Markdown = None,
    csv: flags.Csv = None,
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
    """Measure how a dataset loads, and get the cheapest fix."""
    arguments = dict(locals())
    outputs = Outputs.take(arguments, path)
    from iobench.diagnosis.run import run

    with progress_bar() as progress:
        result = run(progress=progress, **arguments)
    outputs.write(result)
