"""The range of a forecast against the rate of the whole dataset, under real memory pressure.

    python -m benchmarks.forecast [--publish] [--keep FILE]

Takes about a quarter of an hour, 21 GB of disk, and all of the machine's memory but 2 GB.
"""

import contextlib
import itertools
import statistics
import sys

import iobench
from benchmarks import common
from iobench.core.crops import Crop
from iobench.diagnosis.advice.forecast import Forecast, Setup
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.diagnosis.measuring import Measuring
from iobench.diagnosis.scheduling import Budget
from iobench.diagnosis.trials.process import TrialProcess
from iobench.reading.reader import source_of
from iobench.system.ballast import leaving_free
from iobench.system.limits import cache_memory_bytes

FREE_BYTES = 2.3e9
MULTIPLES = (0.5, 1.5, 3, 5)
SAMPLERS = ("shuffle", "replacement")
ROUNDS = 2


def measure(reader, crop, sampler):
    """Return the trials that a run makes for today's loader and iobench's, and then their steady rates."""
    # Given a figure for the memory, a run forecasts where it could have read the whole dataset.
    flags = Flags(Crop.parse(crop), sampler=sampler, memory_bytes=cache_memory_bytes())
    with contextlib.closing(TrialProcess()) as process:
        contenders = prepare(source_of(reader, {}), flags, 60, may_evict=True)
        contenders.add_readers()
        measuring = Measuring(contenders, process, Budget(60), evicts=True)
        contenders.close()
        setups = [Setup(contenders.workload.baseline, 0), Setup("iobench", 0)]
        for round, setup in itertools.product(range(1 + ROUNDS), setups):
            measuring.run(setup, round)
        for setup in setups:
            measuring.settle(setup, contenders.source, contenders.dataset_bytes, 60)
    return measuring.measurements()


def summarise(runs, machine):
    rows, errors, widths, held = [], [], [], []
    for measured in runs:
        forecast, cells = Forecast(measured), []
        for point in measured.curve:
            rate, found = forecast.modelled(Setup(point.contender, 0)), point.samples_per_s
            errors.append(abs(rate.value / found - 1))
            widths.append(rate.high / rate.low)
            held.append(rate.low <= found <= rate.high)
            outside = "" if held[-1] else ", outside"
            cells.append(f"{rate.value:,.0f} ({rate.low:,.0f}-{rate.high:,.0f}) / {found:,.0f}{outside}")
        multiple = measured.dataset.size_bytes / measured.workload.memory_bytes
        kind = "speech" if measured.dataset.sample_rates else "CT"
        rows.append((kind, f"{multiple:.1f}", measured.workload.sampler, *cells))
    header = ("Data", "Size / cache", "Sampler", "Baseline: forecast / measured per s", "iobench's reader")
    return (
        f"{common.table(header, rows)}\n\nThe range holds the measured rate in {sum(held)} of {len(held)} "
        f"cases. Its upper end is a median of {statistics.median(widths):.1f} times its lower. The median "
        f"error is {statistics.median(errors):.0%}, and the worst {max(errors):.0%}.\n\n{machine}"
    )


def main():
    runs = []
    with common.data_folder() as folder:
        datasets = [(common.speech(folder, 40_000), "2s"), (common.volumes(folder, 50), common.PATCH)]
        with leaving_free(FREE_BYTES):
            for (path, crop), multiple, sampler in itertools.product(datasets, MULTIPLES, SAMPLERS):
                keys = iobench.open(path).keys
                listing = folder / "subset.txt"
                listing.write_text("\n".join(keys[: round(len(keys) * multiple / MULTIPLES[-1])]))
                runs.append(measure(iobench.open(listing, root=path), crop, sampler))
                print(summarise(runs[-1:], "").splitlines()[2], file=sys.stderr, flush=True)
                if "--keep" in sys.argv:
                    with open(sys.argv[sys.argv.index("--keep") + 1], "a") as kept:
                        print(runs[-1].model_dump_json(), file=kept)
        common.publish("forecast", summarise(runs, common.machine(folder)))


if __name__ == "__main__":
    main()
