from iobench.report.comparison import compare
from iobench.results import Result


def slowed(result, factor, rounds=None):
    for trial in result["trials"]:
        trial["repeats"] = trial["repeats"][:rounds]
        if trial["contender"] == "iobench":
            trial["samples_per_s"] /= factor
            for repeat in trial["repeats"]:
                repeat["seconds"] *= factor
    return Result.model_validate(result)


def test_a_change_within_the_noise_passes(ct, stored):
    comparison = compare(ct, slowed(stored(), 1.03))
    assert "No speed changed beyond the noise" in comparison.text()
    assert comparison.failures(1) == comparison.warnings == []


def test_a_slowdown_fails_only_below_the_limit(ct, stored):
    comparison = compare(ct, slowed(stored(), 2))
    assert {d.after.name.split(",")[0] for d in comparison.differences if d.is_change} == {"iobench"}
    assert "0.50x" in comparison.text()
    assert comparison.failures(0.8)
    assert not comparison.failures(0.4)


def test_a_guard_that_can_judge_nothing_fails(ct, stored):
    assert "nothing can be judged" in compare(ct, slowed(stored(), 1, rounds=2)).failures(0.8)[0]


def test_a_contender_that_stopped_running_fails(ct, stored):
    result = stored()
    result["contenders"][1]["dropped"] = "it crashed"
    assert compare(ct, Result.model_validate(result)).failures(0.8) == ["iobench no longer runs"]


def test_unlike_workloads_and_machines_are_warned_of(ct, stored):
    result = stored()
    result["workload"]["batch_size"] = 4
    result["machine"].update(cpus=8, cache_memory_bytes=ct.machine.cache_memory_bytes + 10**6)
    assert compare(ct, Result.model_validate(result)).warnings == [
        "the workloads differ: batch_size 2 -> 4",
        "the machines differ: cpus 2 -> 8",
    ]
