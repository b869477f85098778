"""A change of a loader's settings, in words and as code for the user's trainer."""

from iobench.results.profile import LoaderFacts, LoaderSetup

_ONE_THREAD = """\
def one_thread(worker):
    import threadpoolctl
    threadpoolctl.threadpool_limits(1)  # with OpenCV, also cv2.setNumThreads(0)
"""
_SHARDING = """\
# in __iter__, before any costly work, split what it loops over (here: files):
worker = torch.utils.data.get_worker_info()
files = files[worker.id :: worker.num_workers] if worker else files
# and where you make the loader:
"""


def _changed(before: LoaderSetup, after: LoaderSetup) -> dict[str, object]:
    changed = {
        "num_workers": after.workers != before.workers and str(after.workers),
        "persistent_workers": after.persistent != before.persistent and str(after.persistent),
        "prefetch_factor": after.prefetch != before.prefetch
        and (str(after.prefetch) if after.workers else "None"),
    }
    return {name: value for name, value in changed.items() if value}


def changes_in_words(before: LoaderSetup, after: LoaderSetup) -> str:
    if after.reads_ahead and not before.reads_ahead:
        return ", ".join(["iobench.Loader", *[after.contender] * (after.contender != before.contender)])
    words = [f"{name}={value}" for name, value in _changed(before, after).items()]
    words += ["one thread in each worker"] * (after.one_thread and not before.one_thread)
    return ", ".join([*words, *[after.contender] * (after.contender != before.contender)])


def code(before: LoaderSetup, after: LoaderSetup, facts: LoaderFacts, needs_sharding: bool) -> str:
    changed, limits_threads = _changed(before, after), after.one_thread and not before.one_thread
    if after.reads_ahead and not before.reads_ahead:
        return (
            "# in place of the DataLoader, with your sampler and collate_fn if any, and no workers:\n"
            f"iobench.Loader(dataset, batch_size={facts.batch_size}, shuffle={facts.is_shuffled})"
        )
    if facts.trainer == "nnunetv2":
        return f"export nnUNet_n_proc_DA={after.workers}"
    if facts.kind == "augmenter":
        return f"# in your augmenter: num_processes={after.workers}"
    opening = _SHARDING * needs_sharding
    if facts.trainer == "transformers":
        listed = "".join(f", dataloader_{name}={value}" for name, value in changed.items())
        threads = "# in the shell: export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1\n" * limits_threads
        return (opening + threads + f"TrainingArguments(...{listed})" * bool(listed)).strip()
    listed = "".join(f", {name}={value}" for name, value in changed.items())
    listed += ", worker_init_fn=one_thread" * limits_threads
    loader = "iobench.Loader" if after.reads_ahead else "DataLoader"
    return f"{opening}{_ONE_THREAD * limits_threads}{loader}(...{listed})"
