"""Causes that only the user can remove, recognised from what was observed, with their code."""

import os
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from iobench.core.units import format_bytes, format_count
from iobench.diagnosis.advice import patch_helpers
from iobench.results.profile import Cost, ProfileMeasurements, Work

SHARD = """\
# in __iter__, before any costly work:
worker = torch.utils.data.get_worker_info()
files = files[worker.id :: worker.num_workers] if worker else files"""
OPEN_IN_WORKER = """\
# in __getitem__, with self.pid = None in __init__:
if self.pid != os.getpid():
    self.pid, self.file = os.getpid(), open(path, "rb")"""
SEED_IN_WORKER = """\
def seed_worker(_):
    worker = torch.utils.data.get_worker_info()
    worker.dataset.rng = np.random.default_rng(worker.seed)  # your generator

DataLoader(..., worker_init_fn=seed_worker)"""
SHARE_EPOCH = """\
self.epoch = torch.tensor(0).share_memory_()  # in __init__
self.epoch.fill_(epoch)                       # in set_epoch; read it with int(self.epoch)"""
ONE_THREAD = "# or in the shell: export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1"

_SEEK = """\
with soundfile.SoundFile(path) as file:
    file.seek(random.randrange(file.frames - crop_frames + 1))
    crop = file.read(crop_frames, dtype="float32")"""
_MAP = 'crop = np.array(np.load(path, mmap_mode="r")[window])  # or iobench.array(path)[window]'
_LIST_ONCE = """\
# in __init__, and then look each name up:
self.files = {path.stem: path for path in folder.iterdir()}"""
_ONCE = "self.kept = ...  # move this line to __init__, and use self.kept for each sample"
_DRAW_AT_ONCE = """\
# in the sampler, draw an epoch at once, and use array operations in place of loops:
yield from rng.choice(len(weights), size=len(self), p=weights).tolist()"""
_JOIN = """\
# in collate_fn, join each field, and split it again in the loop:
sizes = [len(target["boxes"]) for target in targets]
boxes = torch.cat([target["boxes"] for target in targets])  # later: boxes.split(sizes)"""
_PAD = "batch = torch.nn.utils.rnn.pad_sequence([torch.as_tensor(s) for s in samples], batch_first=True)"
_INTO_DATASET = """\
def __getitem__(self, index):
    return ...  # what the loop's body now does with self.paths[index]

DataLoader(dataset, ..., num_workers={cores})"""
_KERAS_WORKERS = "super().__init__(workers={cores}, use_multiprocessing=True)  # in your Sequence's __init__"
_TF_DATA = "dataset.map(..., num_parallel_calls=tf.data.AUTOTUNE).batch(...).prefetch(tf.data.AUTOTUNE)"
_MONAI = 'monai.data.PersistentDataset(data, transform, cache_dir="cache")  # or CacheDataset, in memory'
_READ_HDF5 = "import hdf5plugin  # pip install hdf5plugin; your h5py code then reads the new file as it is"
_HDF5 = (".h5", ".hdf5")
_AUDIO = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".m4a", ".aiff")
_LEAST_SHARE, _WASTE, _MANY_ARRAYS = 0.25, 4, 32
_DOINGS: dict[Work, str] = {
    "wait": "Read from a faster disk at {}",
    "idle": "Wait less at {}",
    "decode": "Store the data so that {} has less to decode",
    "resample": "Store the data at the rate or size that {} gives",
    "collate": "Collate with whole-array operations at {}",
}


class Remedy(NamedTuple):
    title: str
    costs: list[Cost]
    """The lines whose time it may save. Without any, it may end all waiting."""
    code: str = ""
    detail: str = ""
    shell: str = ""


def where(cost: Cost) -> str:
    return f"{cost.name} ({os.path.basename(cost.file)}:{cost.line})" if cost.file else cost.name


def _doing(measured: ProfileMeasurements, *works: Work) -> list[Cost]:
    """Return the lines that mostly do this work, if together they matter."""
    costs = [cost for cost in measured.costs if 2 * cost.seconds(*works) > cost.seconds()]
    return costs if sum(cost.share for cost in costs) >= _LEAST_SHARE else []


def _for_the_feed(measured: ProfileMeasurements) -> Iterator[Remedy]:
    """A feed that cannot be swapped inside the trainer."""
    facts, cores = measured.loader, measured.machine.cpus
    has_cores = facts.setup.workers < cores
    considered = [
        facts.setup,
        *(trial.setup for trial in measured.trials),
        *(o.setup for o in measured.obstacles),
    ]
    if facts.kind == "keras" and measured.costs:
        yield Remedy("Let Keras load batches in several processes", [], _KERAS_WORKERS.format(cores=cores))
    elif facts.kind == "keras":
        yield Remedy("Let tf.data map in parallel, and prefetch", [], _TF_DATA)
    elif facts.kind == "loop":
        yield Remedy(
            "Move the reading from the loop's body into a Dataset", [], _INTO_DATASET.format(cores=cores)
        )
    elif facts.trainer == "nnunetv2" and has_cores:
        yield Remedy("Augment in more processes", [], f"# in the shell: export nnUNet_n_proc_DA={cores}")
    elif facts.kind in ("queue", "augmenter") and _doing(measured, "wait", "idle"):
        yield Remedy("Fill the queue from more threads, as each mostly waits", [])
    elif facts.kind in ("queue", "augmenter") and has_cores:
        yield Remedy(f"Fill the queue from up to {cores} processes", [])
    elif facts.kind == "function" and not measured.trials and not measured.obstacles:
        code = f"{patch_helpers.ON_THREAD}\n\nfor batch in _on_thread(batches): ..."
        yield Remedy("Load the next batch ahead, while the step runs", [], code)
    elif (
        facts.kind == "DataLoader" and not facts.setup.reads_ahead and not any(s.workers for s in considered)
    ):
        detail = "This was not timed, and may not have been checked for the same samples."
        yield Remedy("Load in workers", [], f"DataLoader(..., num_workers={cores})", detail)
    elif facts.setup.reads_ahead and has_cores:
        yield Remedy("Run your own code in workers", [], f"iobench.Loader(..., num_workers={cores})")


def _for_streams(measured: ProfileMeasurements) -> Iterator[Remedy]:
    workers = measured.loader.setup.workers
    if measured.pipeline and measured.pipeline.decodes_all:
        yield Remedy("Shard the stream before decoding, as each worker decodes it all", measured.costs, SHARD)
    elif measured.idle_workers:
        detail = f"{measured.idle_workers} of the {workers} workers had nothing to do."
        yield Remedy(f"Split the data into at least {workers} shards", measured.costs, "", detail)


def _for_set_up(measured: ProfileMeasurements) -> Iterator[Remedy]:
    if listing := _doing(measured, "list"):
        yield Remedy(f"List the folder once, not for each sample at {where(listing[0])}", listing, _LIST_ONCE)
    parsing = [cost for cost in measured.costs if cost.same_file]
    files = measured.files
    is_whole = parsing and files and files.read_bytes_per_sample > _WASTE * files.used_bytes_per_sample
    if sum(cost.share for cost in parsing) >= _LEAST_SHARE:
        verb = "Read" if is_whole else "Open"
        name = os.path.basename(parsing[0].same_file)
        title = f"{verb} {name} once, not for each sample at {where(parsing[0])}"
        yield Remedy(title, parsing, _ONCE if is_whole else OPEN_IN_WORKER)
    monais = [cost for cost in measured.costs if "monai" in cost.file.split(os.sep)]
    fixed = [cost for cost in monais if not cost.name.startswith("Rand")]  # as MONAI names its transforms
    if sum(cost.share for cost in fixed) >= _LEAST_SHARE:
        yield Remedy("Run the transforms before the first random one only once", fixed, _MONAI)
    for cost in measured.costs:
        if cost.builds and cost.share >= _LEAST_SHARE:
            yield Remedy(f"Make {where(cost)} once, not for each sample", [cost], _ONCE)


def _for_waste(measured: ProfileMeasurements) -> Iterator[Remedy]:
    files, pipeline = measured.files, measured.pipeline
    reading = [cost for cost in _doing(measured, "decode", "wait", "resample") if not cost.same_file]
    if not files or not pipeline or sum(cost.share for cost in reading) < _LEAST_SHARE:
        return
    read_bytes = max(files.read_bytes_per_sample, pipeline.cached_sample_bytes)
    if read_bytes < _WASTE * files.used_bytes_per_sample:
        return
    used = format_bytes(files.used_bytes_per_sample)
    detail = f"A sample takes in {format_bytes(read_bytes)} to deliver {used}."
    suffix = os.path.splitext(files.example)[1].lower()
    reader = max(reading, key=lambda cost: cost.seconds("decode", "wait"))
    if suffix in _AUDIO:
        yield Remedy(f"Read only the crop at {where(reader)}", reading, _SEEK, detail)
    elif suffix == ".npy":
        yield Remedy(f"Read only the crop at {where(reader)}", reading, _MAP, detail)
    elif files.as_source:
        source, *flags = files.as_source
        destination = f"{os.path.splitext(source)[0]}-rechunked{suffix if suffix in _HDF5 else '.zarr'}"
        run = shlex.join(["iobench", "run", *files.as_source])
        shell = shlex.join(["iobench", "convert", source, destination, *flags])
        code = _READ_HDF5 if suffix in _HDF5 else "crop = iobench.array(path)[window]"
        yield Remedy(
            "Store the arrays in chunks that suit the read",
            reading,
            code,
            f"{detail} `{run}` measures the gain first.",
            shell,
        )


def _for_batching(measured: ProfileMeasurements) -> Iterator[Remedy]:
    if sampling := _doing(measured, "sampler"):
        detail = "The sampler runs in the training process, so no worker helps it."
        yield Remedy(f"Make the sampler cheaper at {where(sampling[0])}", sampling, _DRAW_AT_ONCE, detail)
    arrays = measured.pipeline.batch_arrays if measured.pipeline else 0
    if handing := _doing(measured, "hand-over"):
        if arrays >= _MANY_ARRAYS:
            detail = (
                f"A batch crosses from its worker as {format_count(arrays, 'tensor')} or more, one by one."
            )
            yield Remedy("Join a batch's small tensors into a few", measured.costs, _JOIN, detail)
        else:
            yield Remedy("Send smaller batches, such as uint8, and convert them on the device", handing)


def _for_a_line(cost: Cost, is_ragged: bool) -> Remedy:
    work = max(cost.parts_s, key=cost.parts_s.__getitem__)
    title = _DOINGS.get(work, "Make {} cheaper").format(where(cost))
    code = _PAD if work == "collate" and is_ragged else ""
    return Remedy(title, [cost], code, "That is the gain if this line took no time.")


def remedies(measured: ProfileMeasurements) -> list[Remedy]:
    found = [*_for_streams(measured), *_for_set_up(measured), *_for_waste(measured), *_for_batching(measured)]
    is_ragged = not (measured.pipeline and measured.pipeline.sample_shape)
    lines = [cost for cost in measured.costs if 2 * cost.seconds("start", "hand-over") < cost.seconds()]
    if lines and lines[0].share >= _LEAST_SHARE / 2 and not any(lines[0] in remedy.costs for remedy in found):
        found.append(_for_a_line(lines[0], is_ragged))
    return [*_for_the_feed(measured), *found]
