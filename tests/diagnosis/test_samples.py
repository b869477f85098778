"""What `run` takes for a sample, and the code and the quotes that it prints. No trial runs here."""

import itertools
import json
import math
import shlex
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import zarr

import iobench
from iobench import cli
from iobench.core.crops import Crop
from iobench.diagnosis.contenders.conversions import add_conversions
from iobench.diagnosis.contenders.preparation import prepare
from iobench.diagnosis.contenders.workload import Flags
from iobench.reading.reader import source_of
from iobench.results import Contender
from iobench.sources.manifest import SIDECAR


def contenders_of(path, scratch=None, **flags):
    contenders = prepare(source_of(path, {}), Flags(**flags), 60)
    contenders.add_readers()
    if scratch:
        (scratch / "trials").mkdir()
        add_conversions(contenders, str(scratch), str(scratch / "trials"), math.inf, str)
    for name, entrant in contenders.entrants.items():
        (part := entrant.form.warm_part()).prepare()
        exec(Contender.with_workers(entrant.code(2, 4), 0), names := {"data": part})
        assert len(list(names["loader"])) == 2, name
        if not entrant.reads_nothing:
            exec(entrant.check_code(), {"data": part})
    return contenders


def first_batch(contender):
    exec(contender.code.replace("{workers}", "num_workers=0"), names := {})
    return next(iter(names["loader"]))


def converted(contenders, monkeypatch):
    """Run each conversion's command as it is printed, and hold its quote against the result."""
    for contender in (c for c in contenders.records.values() if c.role == "convert"):
        monkeypatch.setattr(sys, "argv", words := [*shlex.split(contender.quote.command), "--jobs", "1"])
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        yield contender, (result := Path(words[3]))
        assert contender.quote.files == (
            sum(p.is_file() for p in result.rglob("*")) if result.is_dir() else 1
        )
        shutil.rmtree(result) if result.is_dir() else result.unlink()
        result.with_name(f"{result.name}.{SIDECAR}").unlink(missing_ok=True)


def test_images_come_with_their_masks_and_without_their_affine(tmp_path, rng, monkeypatch):
    for folder in ("imagesTr", "labelsTr", "imagesTs"):
        (tmp_path / "task" / folder).mkdir(parents=True)
    for number in range(3):
        image = rng.normal(size=(20, 24, 12 + number)).astype(np.float32)
        for folder, values in (
            ("imagesTr", image),
            ("labelsTr", (image > 0).astype("u1")),
            ("imagesTs", image),
        ):
            nibabel.Nifti1Image(values, np.eye(4)).to_filename(
                tmp_path / f"task/{folder}/liver_{number}.nii.gz"
            )
    contenders = contenders_of(tmp_path / "task", tmp_path, crop=Crop((8, 8, 8)))
    assert contenders.workload.epoch_samples == 3
    for contender, _ in itertools.chain(
        [(contenders.records["iobench"], None)], converted(contenders, monkeypatch)
    ):
        images, masks = first_batch(contender).values()
        assert (masks == (images > 0)).all()
        assert any("without the affine" in loss for loss in contender.losses)


def test_variables_are_fields_and_coordinates_are_no_samples(tmp_path, rng, monkeypatch):
    root, values = zarr.create_group(tmp_path / "era5.zarr"), rng.random((40, 6, 7), np.float32)
    for name, size in zip(axes := ["time", "lat", "lon"], values.shape):
        root.create_array(name, data=np.arange(size), dimension_names=[name])
    for name, factor in (("t2m", 1), ("u10", 2)):
        root.create_array(name, data=values * factor, dimension_names=axes)
    contenders = contenders_of(tmp_path / "era5.zarr", tmp_path)
    assert (contenders.workload.crop, contenders.workload.epoch_samples) == ("8,:,:", 40)
    for contender, _ in itertools.chain(
        [(contenders.records["iobench"], None)], converted(contenders, monkeypatch)
    ):
        batch = first_batch(contender)
        assert batch["t2m"].shape[1:] == (8, 6, 7)
        assert (batch["u10"] == 2 * batch["t2m"]).all()


def test_nnunets_plans_give_the_crop_and_only_its_own_format_competes(cases, tmp_path, monkeypatch):
    (dataset := tmp_path / "Dataset001").mkdir()
    iobench.convert(cases, dataset / "nnUNetPlans_3d_fullres", "blosc2", jobs=1)
    planned = {"data_identifier": "nnUNetPlans_3d_fullres", "patch_size": [8, 16, 16], "batch_size": 3}
    (dataset / "nnUNetPlans.json").write_text(json.dumps({"configurations": {"3d_fullres": planned}}))
    assert contenders_of(dataset / "nnUNetPlans_3d_fullres").workload.crop == "17,25,21"
    contenders = contenders_of(dataset, tmp_path, memory_bytes=1)
    assert (contenders.workload.crop, contenders.workload.batch_size) == ("17,25,21", 3)
    suffixes = [
        {path.suffix for path in result.iterdir()} for _, result in converted(contenders, monkeypatch)
    ]
    assert suffixes == [{".b2nd", ".pkl"}] * 2


def test_a_resampled_copy_of_a_list_competes_first(clips, tmp_path, monkeypatch):
    (clips / "list.txt").write_text("".join(f"{path}\n" for path in clips.rglob("*.wav")))
    contenders = contenders_of(clips / "list.txt", tmp_path, sample_rate=4000)
    (first, result), *_ = ((c, iobench.open(r).info(0)) for c, r in converted(contenders, monkeypatch))
    assert (first.name, result.sample_rate) == ("wav, 4,000 Hz", 4000)


def test_a_trial_runs_the_code_that_is_printed(clips):
    contenders = contenders_of(clips, crop=Crop.parse("0.25s"), batch_size=3, mono=True)
    printed = contenders.records["iobench"].code.replace(repr(str(clips)), "data.readers()")
    assert contenders.entrants["iobench"].code(3, None).startswith(f"{printed}\n")


def test_the_printed_code_trains_on_the_training_split(tmp_path):
    for number, split in enumerate(["train", "train", "test"]):
        (tmp_path / split).mkdir(exist_ok=True)
        np.save(tmp_path / split / f"{number}.npy", np.full(3, split == "train"))
    contenders = contenders_of(tmp_path)
    assert first_batch(contenders.records["iobench"]).tolist() == [[True] * 3] * 2
    assert contenders.workload.epoch_samples == 2


def test_inputs_beside_their_targets_have_to_be_chosen(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((9, 4)), y=np.ones(9))
    with pytest.raises(iobench.Error, match="y looks like the target of x; choose the inputs"):
        contenders_of(tmp_path / "a.npz")


def test_a_path_that_looks_like_the_placeholder_stays_as_it_is():
    assert Contender.with_workers("f('{workers}', {workers})", 0) == "f('{workers}', num_workers=0)"


def test_one_huge_item_counts_in_the_size_and_is_not_timed_whole(tmp_path):
    for number in range(40):
        np.save(tmp_path / f"{number}.npy", np.ones((5, 64), "f4"))
    np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", "f4", (400_000, 64))
    contenders = contenders_of(tmp_path)
    assert contenders.dataset_bytes == sum(path.stat().st_size for path in tmp_path.iterdir())
    assert contenders.workload.sample_bytes == 5 * 64 * 4
    assert [caveat.kind for caveat in contenders.caveats] == ["outliers"]
