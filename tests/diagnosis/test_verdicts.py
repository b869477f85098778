"""Verdicts from made-up measurements. Nothing here is timed."""

import itertools

import numpy as np
import pytest

from iobench.diagnosis.advice.forecast import hit_share
from iobench.diagnosis.advice.run import conclude
from iobench.results import (
    Contender,
    CostEstimate,
    DatasetFacts,
    Machine,
    Measurements,
    Repeat,
    Result,
    Trial,
    Workload,
)

GB = 10**9
ROLES = {"today": "baseline", "seek": "library", "iobench": "reader", "copy": "copy", "nothing": "ceiling"}


def measured(
    rates, *, size=GB, sizes=(), noise=0.03, seed=0, rounds=10, check="verified", extra=(), **workload
):
    """`rates` maps (contender, workers) to a warm rate, or to warm, cold and perhaps steady rates."""
    rng = np.random.default_rng(seed)
    drift = rng.lognormal(0, 0.3, rounds)  # shared by a round, as a busy machine's is
    drift /= np.exp(np.log(drift).mean())
    trials = []
    for (name, workers), figures in rates.items():
        for cache, rate in zip(("warm", "cold", "steady"), np.atleast_1d(figures)):
            seconds = 100 / (rate * drift * rng.lognormal(0, noise, rounds))
            repeats = [
                Repeat(round=n, samples=100, seconds=s, cpu_s=s, disk_bytes=0)
                for n, s in enumerate(seconds, 1)
            ]
            trials.append(
                Trial(
                    **dict(contender=name, format="f", reader=name, baseline=name == "today", cache=cache),
                    **dict(workers=workers, samples_per_s=rate, low=rate, high=rate, repeats=repeats),
                    **dict(
                        disk_bytes_per_sample=10**6, wanted_bytes_per_sample=10**5, cpu_s_per_sample=1 / rate
                    ),
                    batch_latency_s={},
                    cache_check=check if cache == "cold" else "verified",
                )
            )
    contenders = [
        Contender(
            **dict(name=name, role=ROLES.get(name, "convert"), format="f", reader=name, code="f({workers})"),
            size_bytes=dict(sizes).get(name, size),
            quote=None
            if name in ROLES and name != "copy"
            else CostEstimate(command=f"make {name}", files=9, duration_s=600),
        )
        for name in dict.fromkeys(name for name, _ in rates)
    ]
    defaults = dict(crop="2s", batch_size=10, workers=0, baseline="today", sampler="replacement")
    defaults |= dict(epoch_samples=10_000, memory_bytes=10 * GB, sample_bytes=10**5)
    return Measurements(
        machine=Machine(
            **dict(system="", processor="", cpus=4, cache_memory_bytes=GB, file_system="ext4", versions={}),
            shared_memory_bytes=64 * 2**20,
        ),
        dataset=DatasetFacts(
            **dict(path="/data", items=100, size_bytes=size, formats={}, dtypes=["int16"], sample_rates=[]),
            **dict(typical_shape=[1], sample_items=1, sample_bytes=1),
        ),
        workload=Workload(**defaults | workload),
        contenders=contenders,
        trials=trials,
        **dict(extra),
    )


def actions(verdict):
    return [step.action for step in verdict.steps]


SPEAKERS = {
    ("today", 0): 100,
    ("today", 4): 380,
    ("iobench", 0): 300,
    ("iobench", 4): 1100,
    ("zarr", 4): 5000,
}
PATCHES = {("today", 0): (200, 15), ("iobench", 0): (220, 40), ("zarr", 0): (130, 90)}


def test_fixes_come_cheapest_first_each_with_its_own_gain():
    verdict = conclude(measured(SPEAKERS, batch_size=900)).verdict
    assert (verdict.bottleneck, actions(verdict)) == ("workers", ["workers", "reader", "convert"])
    assert [step.speedup for step in verdict.steps] == pytest.approx([3.8, 1100 / 380, 5000 / 1100], rel=0.05)
    assert verdict.steps[-1].total_speedup == pytest.approx(50, rel=0.1)
    assert verdict.steps[0].command == "f(num_workers=4, persistent_workers=True)"
    assert "too little. In Docker, start with --shm-size=2g" in verdict.steps[0].details[0]
    assert verdict.steps[-1].command == "make zarr"


def test_advice_stops_once_the_accelerator_is_fed():
    verdict = conclude(measured(SPEAKERS, step_time_s=0.03)).verdict
    assert actions(verdict) == ["workers"]
    assert verdict.now.utilisation == pytest.approx(0.03 / 0.13, rel=0.15)
    assert verdict.steps[0].after.utilisation >= 0.9


def test_a_loader_that_outruns_the_model_needs_no_change():
    verdict = conclude(measured(SPEAKERS, step_time_s=5, batch_size=1, gpus=2)).verdict
    assert (verdict.bottleneck, verdict.steps) == ("none", [])
    assert "fits in memory" in verdict.remarks[0]


def test_a_starved_accelerator_is_never_told_to_change_nothing():
    verdict = conclude(measured({("today", 0): 100, ("iobench", 0): 101}, step_time_s=0.01)).verdict
    assert (verdict.bottleneck, verdict.steps) == ("decode", [])


def test_the_regime_decides_whether_a_conversion_pays():
    assert conclude(measured(PATCHES)).verdict.bottleneck == "none"
    result = conclude(measured(PATCHES, size=100 * GB))
    assert (result.verdict.bottleneck, actions(result.verdict)) == ("disk", ["reader", "convert"])
    assert result.verdict.now.samples_per_s == pytest.approx(1 / (0.1 / 200 + 0.9 / 15), rel=0.15)
    assert "outgrows the cache at 10 GB" in result.verdict.remarks[0]
    assert "paid back after" in result.verdict.steps[-1].details[0]
    assert [caveat.kind for caveat in result.caveats] == ["forecast"]


def test_each_candidate_has_its_own_cliff():
    rates = PATCHES | {("zarr", 0): (130, 40)}
    result = conclude(measured(rates, size=30 * GB, sizes={"zarr": 9 * GB}))
    assert result.verdict.steps[-1].after.cached_share == 1
    curve = {point.dataset_bytes: point.samples_per_s for point in result.curve if point.contender == "zarr"}
    assert max(curve) == 300 * GB
    assert curve[30 * GB] > 2.5 * curve[300 * GB]
    assert not any(point.measured for point in result.curve)


@pytest.mark.parametrize("seed", range(20))
def test_an_identical_copy_is_never_advised(seed):
    rates = {("today", 0): (100, 20), ("iobench", 0): (300, 60), ("zarr", 0): (300, 60)}
    assert actions(conclude(measured(rates, size=100 * GB, noise=0.2, seed=seed)).verdict) == ["reader"]


def test_a_conversion_must_beat_the_reader_that_was_too_close_to_advise():
    assert (
        actions(conclude(measured({("today", 0): 100, ("iobench", 0): 122, ("zarr", 0): 145})).verdict) == []
    )


def test_a_faster_disk_is_not_credited_to_the_format():
    rates = {("today", 0): (100, 5), ("iobench", 0): (100, 5), ("copy", 0): (100, 50), ("zarr", 0): (100, 55)}
    assert actions(conclude(measured(rates, size=100 * GB)).verdict) == ["copy"]


def test_the_simpler_of_two_near_equals_wins():
    verdict = conclude(measured({("today", 0): 100, ("seek", 0): 290, ("iobench", 0): 300})).verdict
    assert verdict.steps[0].after.contender == "seek"


@pytest.mark.parametrize(
    "measurements",
    [
        measured(PATCHES, size=100 * GB, check="failed"),
        measured({("today", 0): 200, ("iobench", 0): 900}, size=100 * GB),
        measured({("today", 0): 200}),
    ],
)
def test_what_could_not_be_measured_is_unknown(measurements):
    verdict = conclude(measurements).verdict
    assert (verdict.bottleneck, verdict.steps) == ("unknown", [])


def test_a_gain_is_measured_only_if_both_of_its_rates_are():
    rates = {("today", 0): (200, 15, 7), ("iobench", 0): (220, 40, 21), ("zarr", 0): (130, 90)}
    result = conclude(measured(rates, size=100 * GB))
    reader, conversion = result.verdict.steps
    assert (result.verdict.now.samples_per_s, result.verdict.now.measured) == (7, True)
    assert (reader.basis, reader.speedup, conversion.basis) == ("measured", pytest.approx(3), "forecast")
    assert reader.high < 1.1 * reader.low
    assert conversion.low < conversion.speedup / 1.2 < 1.2 * conversion.speedup < 1.1 * conversion.high
    assert conversion.after.low < conversion.after.samples_per_s < conversion.after.high
    assert "--sizes 100GB" in result.caveats[0].text


def test_a_forecast_is_widest_just_beyond_the_cache():
    def width(size):
        now = conclude(measured(PATCHES, size=size)).verdict.now
        return now.high / now.low

    assert width(13 * GB) > 1.5 * width(100 * GB)


def test_what_was_only_screened_is_never_advised():
    whole = measured(SPEAKERS)
    trials = [t.model_copy(update={"is_screening": t.contender == "zarr"}) for t in whole.trials]
    assert actions(conclude(whole.model_copy(update={"trials": trials})).verdict) == ["workers", "reader"]


def test_a_figure_from_smaller_batches_says_so():
    whole = measured(SPEAKERS)
    trials = [t.model_copy(update={"batch_size": 4 if t.baseline else 10}) for t in whole.trials]
    texts = {caveat.text for caveat in conclude(whole.model_copy(update={"trials": trials})).caveats}
    assert [text.startswith("today was timed in batches of 4") for text in texts] == [True]


def test_the_dataloader_is_named_when_a_contender_nears_its_ceiling():
    for ceiling, is_named in ((6000, True), (9000, False)):
        remarks = conclude(measured(SPEAKERS | {("nothing", 4): ceiling})).verdict.remarks
        assert any("Little more is to be had" in remark for remark in remarks) == is_named


def test_shuffled_whole_items_hit_the_cache_less_than_random_reads():
    assert hit_share(0.5, "shuffle", 1) < hit_share(0.5, "shuffle", 0.1) < hit_share(0.5, "replacement", 1)
    assert hit_share(3, "shuffle", 1) == 1


@pytest.mark.parametrize("cached_share", [0.2, 0.65])
def test_the_hit_rate_of_random_crops_is_that_of_a_simulated_cache(cached_share, rng):
    cache, hits = {}, []
    for item, start in rng.integers((40, 21), size=(6000, 2)).tolist():
        pages = [(item, page) for page in range(start, start + 20)]  # half of an item's 40
        hits += [cache.pop(page, False) for page in pages]
        cache.update(dict.fromkeys(pages, True))
        while len(cache) > cached_share * 1600:
            del cache[next(iter(cache))]
    assert hit_share(cached_share, "replacement", 0.5, 0.5) == pytest.approx(np.mean(hits), abs=0.025)
    assert hit_share(cached_share, "replacement", 1, 0.5) == cached_share


def test_a_result_survives_its_file(tmp_path):
    result = conclude(measured(PATCHES, size=100 * GB))
    result.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json") == result


def test_a_conversion_that_never_pays_back_is_not_advised():
    assert actions(conclude(measured(SPEAKERS, epoch_samples=100)).verdict) == ["workers", "reader"]


def test_a_conversion_without_the_cold_figure_that_it_needs_does_not_mean_change_nothing():
    rates = {("today", 0): (22, 20), ("iobench", 0): (22, 20), ("zarr", 0): 150}
    verdict = conclude(measured(rates, size=100 * GB)).verdict
    assert verdict.bottleneck == "unknown"
    assert "could not be measured cold" in verdict.reason


def test_noisy_trials_from_different_rounds_give_a_verdict_and_rarely_a_false_gain():
    rates = {
        (name, workers): 100 + 20 * workers for name in ("today", "iobench", "zarr") for workers in (0, 2, 4)
    }
    false_gains = 0
    for seed in range(30):
        whole, rng = measured(rates, noise=0.6, seed=seed, step_time_s=0.06), np.random.default_rng(seed)
        trials = [
            trial.model_copy(update={"repeats": [trial.repeats[n] for n in rng.permutation(10)[:7]]})
            for trial in whole.trials
        ]
        verdict = conclude(whole.model_copy(update={"trials": trials})).verdict
        assert verdict.bottleneck != "unknown"
        false_gains += any(step.action != "workers" for step in verdict.steps)
    assert false_gains <= 3


def test_more_shared_memory_than_the_machine_has_is_not_advised():
    details = conclude(measured(SPEAKERS, batch_size=20_000)).verdict.steps[0].details
    assert details[0].endswith("Use smaller batches or fewer workers.")


@pytest.mark.parametrize(
    ("workload", "answer"),
    [
        ({"step_time_s": 5}, "No: a step of 5.1 s would wait 2% of its time for data. Change nothing."),
        (
            {"step_time_s": 0.1},
            "Yes: a step of 200 ms would wait 50% of its time for data. Training can go 2x as fast.",
        ),
        (
            {},
            "That depends on your step: loading a batch takes 100 ms, "
            "so a step of under 900 ms waits over a tenth of its time.",
        ),
        ({"batch_size": 900}, "Yes: loading a batch takes 9 s. Loading can go 50x as fast."),
    ],
)
def test_the_first_line_answers(workload, answer):
    assert conclude(measured(SPEAKERS, **workload)).verdict.headline.startswith(answer)


def test_the_step_time_that_the_first_line_names_is_where_the_answer_turns():
    answers = [conclude(measured(SPEAKERS, step_time_s=s)).verdict.headline[:3] for s in (0.89, 0.91)]
    assert answers == ["Yes", "No:"]


def test_a_batch_of_a_few_milliseconds_is_no_problem():
    verdict = conclude(measured({("today", 0): 4200, ("iobench", 0): 14_700})).verdict
    assert (verdict.bottleneck, verdict.steps) == ("none", [])
    assert verdict.headline.startswith("No, unless a training step takes under 21 ms")
    assert "loading could go 3.5x" in verdict.reason


def test_no_step_takes_away_the_workers_that_another_added():
    rates = {("today", 0): 100, ("today", 4): 300, ("iobench", 0): 2000, ("iobench", 4): 900}
    (step,) = conclude(measured(rates)).verdict.steps
    assert (step.action, step.after.workers, step.speedup) == ("reader", 0, pytest.approx(20))


@pytest.mark.parametrize("seed", range(10))
def test_the_figures_of_a_result_agree_and_its_forecast_never_rises(seed):
    whole = measured(PATCHES, size=40 * GB, noise=0.3, seed=seed)
    # Cold and warm figures come from different rounds, as in a run.
    trials = [
        t.model_copy(update={"repeats": t.repeats[: 4 if t.cache == "cold" else 10]}) for t in whole.trials
    ]
    result = conclude(whole.model_copy(update={"trials": trials}))
    now, last = result.verdict.now, result.verdict.steps[-1]
    assert last.total_speedup == pytest.approx(last.after.samples_per_s / now.samples_per_s)
    for (name, _), (warm, _) in PATCHES.items():
        curve = {
            point.dataset_bytes: point.samples_per_s for point in result.curve if point.contender == name
        }
        assert curve[min(curve)] == warm
        assert all(small >= large for small, large in itertools.pairwise(curve.values()))
        assert name != "today" or curve[40 * GB] == now.samples_per_s


def test_a_huge_gain_needs_neither_three_rounds_nor_cold_figures():
    assert conclude(measured(SPEAKERS, rounds=1)).verdict.steps[-1].total_speedup == pytest.approx(50)
    verdict = conclude(measured({("today", 0): 10, ("iobench", 0): 900}, size=100 * GB)).verdict
    assert actions(verdict) == ["reader"]
    assert "every rate here is the best case" in verdict.reason


def test_a_baseline_that_was_stopped_is_the_finding():
    whole = measured({("today", 0): 0.2, ("iobench", 0): (900, 300)}, size=100 * GB)
    repeats = [Repeat(round=0, samples=1, seconds=5, cpu_s=5, disk_bytes=None)]
    stopped = whole.trials[0].model_copy(update={"repeats": repeats, "is_slow": True, "is_bound": True})
    verdict = conclude(whole.model_copy(update={"trials": [stopped, *whole.trials[1:]]})).verdict
    assert verdict.headline.startswith("Yes: loading a batch takes over 50 s. Loading can go at least")
    assert "was stopped after 5 s" in verdict.reason
    assert [step.is_least for step in verdict.steps] == [True]


def test_a_baseline_that_fails_is_named_with_what_does_read_the_data():
    whole = measured(SPEAKERS)
    failed = whole.contenders[0].model_copy(update={"dropped": "OSError: flaky"})
    verdict = conclude(whole.model_copy(update={"contenders": [failed, *whole.contenders[1:]]})).verdict
    assert "OSError: flaky" in verdict.reason
    assert "1,100 samples/s" in verdict.headline
    assert verdict.code == "f(num_workers=4, persistent_workers=True)"


def test_a_stock_trainer_keeps_its_reader_and_its_workers():
    whole = measured(SPEAKERS | {("zarr", 0): 110})
    dataset = whole.dataset.model_copy(update={"trainer": "nnU-Net"})
    verdict = conclude(whole.model_copy(update={"dataset": dataset})).verdict
    assert verdict.steps == []
    assert any("Only what stock nnU-Net loads" in remark for remark in verdict.remarks)


@pytest.mark.parametrize(
    ("rate", "noise", "rounds", "words"),
    [(150, 0.8, 4, "too noisy to tell"), (900, 0.03, 1, "one round only"), (105, 0.03, 10, None)],
)
def test_too_few_rounds_for_the_noise_are_named(rate, noise, rounds, words):
    result = conclude(measured({("today", 0): 100, ("iobench", 0): rate}, noise=noise, rounds=rounds))
    said = [caveat.text for caveat in result.caveats if caveat.kind == "noisy"]
    assert [words in text for text in said] == [True] * bool(words)
    assert bool(result.verdict.steps) == (rounds == 1)
