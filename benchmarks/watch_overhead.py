"""What `iobench.watch` adds to a step: python benchmarks/watch_overhead.py"""

from statistics import median
from time import perf_counter

import torch

from iobench import watch

STEPS = 100_000
ROUNDS = 7


def seconds_per_step(loader, model):
    start = perf_counter()
    for _ in range(STEPS // len(loader)):
        for batch in loader:
            if model is not None:
                model(batch)
    return (perf_counter() - start) / STEPS


def overhead_us(epoch_steps, model=None):
    """Pair each watched round with a bare one, so that a drifting machine cancels out."""
    loader = range(epoch_steps)
    return [
        1e6
        * (
            seconds_per_step(watch(loader, model=model, every_s=None), model)
            - seconds_per_step(loader, model)
        )
        for _ in range(ROUNDS)
    ]


def main():
    print("| Loop | Added per step, median (range) |\n|---|---|")
    for name, epoch_steps, model in (
        ("One long epoch", STEPS, None),
        ("Epochs of five steps", 5, None),
        ("One long epoch, with `model=`", STEPS, torch.nn.Identity()),
        ("Epochs of five steps, with `model=`", 5, torch.nn.Identity()),
    ):
        rounds = overhead_us(epoch_steps, model)
        print(f"| {name} | {median(rounds):.1f} us ({min(rounds):.1f} to {max(rounds):.1f}) |")


if __name__ == "__main__":
    main()
