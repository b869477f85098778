"""A profile's reasoning and its outputs, on made-up measurements."""

import json
from pathlib import Path

import pytest

from iobench import Error
from iobench.diagnosis.advice.profile import conclude
from iobench.diagnosis.machine import machine_facts
from iobench.report.comparison import compare
from iobench.report.display import ProfileReport, Report, load
from iobench.results.profile import (
    Call,
    Cost,
    Files,
    LoaderFacts,
    LoaderSetup,
    LoaderTrial,
    Loop,
    Obstacle,
    Pipeline,
    Problem,
    ProfileMeasurements,
    Rank,
    StepCost,
)

MACHINE = machine_facts(".").model_copy(update={"cpus": 4, "cache_memory_bytes": 10**9})
NONE, TWO, FOUR = LoaderSetup(workers=0), LoaderSetup(workers=2), LoaderSetup(workers=4)


def facts(setup=NONE, **changes):
    known = dict(
        kind="DataLoader", file="/home/ada/train.py", line=9, trainer="", dataset="Clips", setup=setup
    )
    known |= dict(is_iterable=False, is_shuffled=True, samples=8000, batches=1000, batch_size=8)
    return LoaderFacts(**{**known, "start_method": "fork", "pins": False, "has_gradients": True, **changes})


def files(**changes):
    known = dict(folder="/data", suffixes=[".jpg"], opened_per_sample=1, held_open=0, dataset_bytes=10**6)
    known |= dict(read_bytes_per_sample=9, used_bytes_per_sample=9, is_lower_bound=False)
    return Files(**{**known, **changes})


def measured(wait_s, step_s, parts_s, periods_s=(), trainer="", loop=(), pipeline=(), line=(), **more):
    """The first of the setups in `periods_s` is today's, and the others are the finalists."""
    setups, period_s = list(periods_s) or [NONE], wait_s + step_s
    times = dict(wait_s=wait_s, step_s=step_s, fed_step_s=step_s, wall_s=period_s, epoch_start_s=0)
    times |= dict(steps=50, ranks=1, step_cpu_s=0, epoch_batches=10, others_share=0, training_loaders=1)
    times |= dict(
        first_batch_s=0, periods_s=[period_s * factor for factor in (0.99, 1, 1.01, 1)], on_cuda=False
    )
    seen = dict(batch_samples=8, batch_bytes=8, sample_shape=None, helper_threads=0, shared_file=None)
    costs = [
        Cost(
            **dict(file="/home/ada/data.py", line=number, name=f"<{work}>", parts_s={work: seconds}),
            **dict(share=seconds / sum(parts_s.values()), waiting=work == "wait", **dict(line)),
        )
        for number, (work, seconds) in enumerate(parts_s.items(), 30)
    ]
    phases = dict(step=step_s / period_s, wait=wait_s / period_s, validation=0, validation_wait=0, other=0)
    return ProfileReport.of(
        conclude(
            ProfileMeasurements(
                **{"subject": "train.py", "machine": MACHINE, "phases": phases, **more},
                loader=facts(setups[0], trainer=trainer),
                loop=Loop(**{**times, **dict(loop)}),
                costs=sorted(costs, key=lambda cost: -cost.share),
                pipeline=Pipeline(**{**seen, **dict(pipeline)}),
                trials=[LoaderTrial(setup=s, periods_s=dict(enumerate(periods_s[s]))) for s in periods_s],
                finalists=setups[1:],
            )
        )
    )


def test_a_loop_that_hardly_waits_is_told_to_change_nothing():
    result = measured(0.005, 0.1, {"decode": 0.005})
    assert (result.verdict.bottleneck, result.verdict.steps) == ("none", [])
    assert "data.py" not in result.to_text()


@pytest.mark.parametrize(
    ("work", "bottleneck"),
    [("decode", "decode"), ("resample", "transform"), ("collate", "collate"), ("wait", "disk")],
)
def test_the_largest_kind_of_work_is_the_cause_where_no_setting_helps(work, bottleneck):
    result = measured(0.19, 0.01, {"transform": 0.1, work: 0.3}, {TWO: [0.2] * 3})
    (step,) = result.verdict.steps
    assert (result.verdict.bottleneck, step.action) == (bottleneck, "code")
    assert "data.py:31" in step.title
    assert (step.basis, step.total_speedup) == ("at_most", pytest.approx(1 / (1 - 0.75 - 0.05)))
    assert "at most 5x" in " ".join(result.to_text().split())


def test_the_cores_that_would_feed_the_step_are_named():
    assert "on 40 cores" in measured(0.19, 0.01, {"decode": 0.4}, {TWO: [0.2] * 3}).verdict.remarks[-1]


def test_a_gain_is_taken_from_the_rounds_after_the_one_that_chose_it():
    result = measured(0.1, 0.1, {"decode": 0.1}, {NONE: [0.2] * 4, TWO: [0.01, 0.125, 0.125, 0.125]})
    assert (result.verdict.bottleneck, result.verdict.steps[0].speedup) == ("workers", pytest.approx(1.6))
    assert (result.verdict.steps[0].basis, result.advised) == ("measured", TWO)


def test_a_gain_within_the_noise_is_not_advised():
    result = measured(0.1, 0.1, {"decode": 0.4}, {TWO: [0.2] * 4, FOUR: [0.1, 0.12, 0.21, 0.17]})
    assert [step.action for step in result.verdict.steps] == ["code"]
    assert (result.verdict.no_gain, result.advised) == (["num_workers=4"], None)


@pytest.mark.parametrize(("slowest_s", "is_said"), [(0.3, False), (0.9, True)])
def test_a_loader_whose_speed_swings_is_pointed_out(slowest_s, is_said):
    result = measured(0.1, 0.1, {"decode": 0.1}, {NONE: [0.2, 0.2, slowest_s], TWO: [0.1] * 3})
    assert any("far from its figure" in remark for remark in result.verdict.remarks) == is_said


def test_workers_that_restart_are_the_cause():
    periods_s = {TWO: [0.12] * 3, LoaderSetup(workers=2, persistent=True): [0.02] * 3}
    assert measured(0.1, 0.02, {"decode": 0.01}, periods_s).verdict.bottleneck == "startup"


@pytest.mark.parametrize(
    ("trainer", "code"),
    [("", "(..., num_workers=2)"), ("transformers", "dataloader_num_workers=2"), ("nnunetv2", "n_proc_DA=2")],
)
def test_the_code_suits_the_trainer(trainer, code):
    result = measured(0.1, 0.1, {"decode": 0.1}, {NONE: [0.2] * 3, TWO: [0.1] * 3}, trainer)
    assert code in "{title} {command}".format(**dict(result.verdict.steps[0]))


def test_a_setup_that_would_change_the_samples_is_only_a_bound_with_what_to_change_first():
    obstacle = Obstacle(setup=TWO, text="Shard it.", code="files = files[...]", is_wrong=True)
    result = measured(0.1, 0.1, {"decode": 0.1}, obstacles=[obstacle])
    step = result.verdict.steps[0]
    assert (step.basis, step.total_speedup, step.details, result.advised) == (
        "at_most",
        2,
        ["Shard it."],
        None,
    )
    assert step.command.splitlines() == ["files = files[...]", "DataLoader(..., num_workers=2)"]


def test_wrong_samples_come_before_all_else():
    result = measured(0, 0.1, {}, problems=[Problem(kind="repeated_samples", text="All come twice.")])
    assert result.to_text().startswith("Mend this first: All come twice.")
    assert all("All come twice." in text for text in (result.to_markdown(), result.to_html()))
    assert "Change nothing" not in result.verdict.headline


WASTE = dict(read_bytes_per_sample=10**6, used_bytes_per_sample=10**4)


@pytest.mark.parametrize(
    ("work", "seen", "advice"),
    [
        ("decode", dict(files=files(example="/data/a.flac", **WASTE)), "file.seek("),
        ("decode", dict(files=files(example="/data/a.npy", **WASTE)), 'mmap_mode="r"'),
        (
            "decode",
            dict(files=files(example="/data/a.h5", as_source=["/data/a.h5", "--rows"], **WASTE)),
            "iobench convert /data/a.h5 /data/a-rechunked.h5 --rows",
        ),
        ("decode", dict(files=files(**WASTE), line=dict(same_file="/data/all.json")), "Read all.json once"),
        ("transform", dict(line=dict(builds=True)), "once, not for each sample"),
        ("list", {}, "List the folder once"),
        ("decode", dict(pipeline=dict(decodes_all=True)), "Shard the stream before decoding"),
        ("decode", dict(idle_workers=1), "at least 2 shards"),
        ("sampler", {}, "Make the sampler cheaper"),
        ("hand-over", dict(pipeline=dict(batch_arrays=99)), "small tensors"),
    ],
)
def test_a_known_cause_gets_its_own_remedy(work, seen, advice):
    (step,) = measured(0.1, 0.02, {work: 0.2}, {TWO: [0.12] * 3}, **seen).verdict.steps
    assert advice in f"{step.title} {step.command}"
    assert (step.basis, step.total_speedup) == ("at_most", pytest.approx(6))


def test_a_cache_does_not_hide_the_seek_that_needs_none():
    cached = LoaderSetup(
        workers=2, cached=Call(file="/home/ada/data.py", line=30, module="librosa", name="load")
    )
    periods_s, seen = {TWO: [0.12] * 3, cached: [0.02] * 3}, files(example="/data/a.flac", **WASTE)
    steps = measured(0.1, 0.02, {"decode": 0.2}, periods_s, files=seen).verdict.steps
    assert [(step.action, step.basis) for step in steps] == [("cache", "measured"), ("code", "at_most")]


def test_the_steps_own_lines_are_named_where_loading_is_no_problem():
    costs = [
        StepCost(file="/home/ada/train.py", line=line, name=name, share=share, kind=kind)
        for line, name, share, kind in [(7, "f1_score", 0.6, "host"), (5, "model", 0.4, "model")]
    ]
    result = measured(0, 0.1, {}, step_costs=costs)
    assert ["f1_score (train.py:7)" in step.title for step in result.verdict.steps] == [True]
    assert (result.verdict.bottleneck, "train.py:5 model" in result.to_text()) == ("none", True)


def test_waiting_in_validation_is_a_problem_too():
    phases = dict(step=0.25, wait=0, validation=0.05, validation_wait=0.7, other=0)
    assert measured(0, 0.1, {"decode": 0.3}, phases=phases).verdict.headline.startswith(
        "Yes: the script waits 70% of its time for data, 70% in validation."
    )


@pytest.mark.parametrize(("compute_s", "is_said"), [(0.052, False), (0.09, True)])
def test_a_slow_rank_is_named(compute_s, is_said):
    ranks = [Rank(rank=0, wait_s=0, compute_s=0.05), Rank(rank=1, wait_s=0, compute_s=compute_s)]
    text = measured(0, 0.1, {}, loop=dict(each_rank=ranks, ranks=2)).to_text()
    assert ("Rank 1 is slower" in text) == is_said


@pytest.mark.parametrize(("dataset_bytes", "bottleneck"), [(10**8, "none"), (10**11, "disk")])
def test_a_quick_first_minute_does_not_hide_the_cliff(dataset_bytes, bottleneck):
    seen = files(warm_batch_s=0.005, cold_batch_s=0.5, dataset_bytes=dataset_bytes)
    verdict = measured(0.005, 0.1, {}, files=seen).verdict
    assert verdict.bottleneck == bottleneck
    assert [step.basis for step in verdict.steps] == (["forecast"] if bottleneck == "disk" else [])


def test_a_stored_profile_opens_in_every_output(tmp_path):
    result = measured(0.1, 0.1, {"decode": 0.1}, {NONE: [0.2] * 3, TWO: [0.1] * 3})
    result.save(path := tmp_path / "p.json")
    stored, loaded = json.loads(path.read_text()), load(path)
    assert (stored["schema"], stored["wait_share"], loaded) == (1, 0.5, result)
    assert {"file", "line", "name", "share", "waiting"} <= set(stored["costs"][0])
    assert {"action", "title", "speedup", "low", "high", "command"} <= set(stored["verdict"]["steps"][0])
    assert max(map(len, loaded.to_text(verbose=True).splitlines())) <= 80
    assert "&lt;decode&gt;" in loaded.to_html()
    assert "data.py:30" in loaded.to_markdown()
    assert "ada" not in loaded.to_markdown()
    assert loaded.to_csv().splitlines()[1].startswith('"/home/ada/data.py",30,"<decode>",1.0')
    with pytest.raises(Error, match="result of iobench profile"):
        Report.load(path)


def test_two_profiles_are_compared_by_their_loops():
    comparison = compare(measured(0.1, 0.1, {"decode": 0.1}), measured(0.3, 0.1, {"decode": 0.3}))
    assert comparison.failures(0.8)
    assert "50% -> 75%" in comparison.text()


def test_a_profile_that_the_last_release_stored_opens_whole():
    def is_part(stored, loaded):
        if isinstance(stored, dict):
            return all(is_part(value, loaded[name]) for name, value in stored.items())
        if isinstance(stored, list):
            return len(stored) == len(loaded) and all(map(is_part, stored, loaded))
        return stored == loaded

    result = load(path := Path(__file__).with_name("released_profile.json"))
    assert is_part(json.loads(path.read_text()), json.loads(result.to_json()))
    assert [(step.action, step.basis) for step in result.verdict.steps][-1] == ("code", "at_most")
    assert all(result.verdict.steps[0].title[:9] in text for text in (result.to_text(), result.to_html()))
    assert compare(result, measured(0.1, 0.1, {"decode": 0.1})).text()


def test_profiles_of_different_loaders_are_compared_with_a_warning():
    before = measured(0.2, 0.1, {"decode": 0.2})
    after = before.model_copy(update={"loader": facts(batch_size=16)})
    assert compare(before, after).warnings == ["the loaders differ: batch_size 8 -> 16"]


def test_first_workers_are_bounded_by_their_number():
    result = measured(0.1, 0.001, {"decode": 0.1}, obstacles=[Obstacle(setup=TWO, text="Not tried.")])
    assert [fix.total_speedup for fix in result.verdict.steps if fix.action == "workers"] == [3]
