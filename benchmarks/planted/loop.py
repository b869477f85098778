"""The training loop of the planted scripts, and the means to change one as a profile has advised."""

import functools
import itertools
import json
import os
import time
from pathlib import Path

import threadpoolctl
import torch

DATA = Path(os.environ["PLANTED_DATA"])
CHANGES = json.loads(os.environ.get("PLANTED_CHANGES", "{}"))
SETTLING_S, TIMED_S = 2, 5
spent_s = 0.0


def planted(function):
    """Mark the planted cause. A profiled script gets the function back as it is."""

    @functools.wraps(function, updated=())
    def timed(*arguments, **options):
        global spent_s
        started_s = time.perf_counter()
        result = function(*arguments, **options)
        spent_s += time.perf_counter() - started_s
        return result

    results = []

    def removed(*arguments, **options):
        if not results:
            results.append(function(*arguments, **options))
        return results[0]

    return timed if CHANGES.get("share") else removed if CHANGES.get("removed") else function


def one_thread(worker):
    threadpoolctl.threadpool_limits(1)


def sleeping(seconds):
    """A step on an accelerator, which leaves the cores alone."""
    weight = torch.zeros(1, requires_grad=True)

    def step(batch):
        weight.sum().backward()
        time.sleep(seconds)

    return step


def train(dataset, step, the_rest=None, **options):
    options.update(CHANGES.get("options", {}))
    if CHANGES.get("one_thread"):
        options["worker_init_fn"] = one_thread
    if CHANGES.get("share"):
        options.update(num_workers=0, persistent_workers=False)
        step = sleeping(0)
        torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(dataset, **options)
    if code := CHANGES.get("code"):
        exec(code, names := {"dataset": dataset, "the_rest": the_rest})
        loader = names["loader"]
    marks, first_s = [], None
    for _ in itertools.count():
        for number, batch in enumerate(loader):
            now_s = time.perf_counter()
            first_s = first_s or now_s
            # Whole epochs where they are short.
            is_boundary = not number or not CHANGES.get("epochs")
            if CHANGES and now_s - first_s > SETTLING_S and (marks or is_boundary):
                marks.append((now_s, spent_s))
                if is_boundary and (seconds := now_s - marks[0][0]) > TIMED_S:
                    share = (spent_s - marks[0][1]) / seconds
                    print(json.dumps({"period_s": seconds / (len(marks) - 1), "share": share}))
                    return
            step(batch)
