"""A result is complete or absent, whatever happens on the way, and damage to it is found."""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import soundfile
import zarr

import iobench
from iobench.conversion import array_output, job

TARGETS = ["zarr", "zarr2", "hdf5", "npy", "blosc2", "wav", "flac"]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr("iobench.conversion.plan._TASK_BYTES", 1)
    monkeypatch.setattr("iobench.conversion.plan._BLOCK_BYTES_RANGE", (40_000, 40_000))
    monkeypatch.setattr("iobench.system.workers.usable_cpus", lambda: 1)


def interrupt(source, result, *arguments, **options):
    def progress(stage, done, total):
        if stage == "writing" and done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        iobench.convert(source, result, *arguments, progress=progress, **options)


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 0x10
    path.write_bytes(data)


def largest_file(result):
    files = [path for path in (result, *result.rglob("*")) if path.is_file()]
    return max(files, key=lambda path: 0 if "iobench" in path.name else path.stat().st_size)


@pytest.mark.parametrize("target", TARGETS)
def test_resuming_redoes_only_what_is_missing(target, clips, result, monkeypatch):
    written, write = [], array_output.write_blocks

    def counted(task):
        written.extend((block.array.name, str(block.box)) for block in task.blocks)
        return write(task)

    monkeypatch.setattr(array_output, "write_blocks", counted)
    interrupt(clips, result, target)
    before = len(written)
    for path in (result, f"{result}.iobench-partial"):
        with pytest.raises(iobench.Error, match="unfinished"):
            iobench.open(path)
    assert "Resumed unfinished work." in iobench.convert(clips, result, target).notes
    assert 0 < before < len(written) == len(set(written))
    assert iobench.verify(clips, result).items == 12
    assert sorted(os.listdir(result.parent)) == ["clips", "result"]


def test_other_options_do_not_resume(clips, result):
    interrupt(clips, result)
    with pytest.raises(iobench.Error, match="codec changed"):
        iobench.convert(clips, result, codec="zstd")
    assert "zstd" in iobench.convert(clips, result, codec="zstd", restart=True).layout


def test_an_option_that_is_left_out_does_not_resume(clips, result):
    interrupt(clips, result, exclude="id0/00.wav")
    with pytest.raises(iobench.Error, match="exclude changed"):
        iobench.convert(clips, result)


def test_a_changed_source_starts_afresh(clips, result):
    interrupt(clips, result)
    flip(clips / "id0/00.wav", -1)
    assert "source has changed" in iobench.convert(clips, result).notes[0]
    iobench.verify(clips, result)


def test_a_source_that_changes_midway_is_not_published(clips, result):
    def progress(stage, done, total):
        if stage == "finishing":
            flip(clips / "id0/00.wav", -1)

    with pytest.raises(iobench.Error, match="changed during"):
        iobench.convert(clips, result, progress=progress)
    assert not result.exists()


@pytest.mark.parametrize("target", ["zarr", "wav"])
def test_finished_work_that_was_damaged_is_written_again(target, clips, result):
    interrupt(clips, result, target)
    flip(largest_file(result.with_name("result.iobench-partial")), 200)
    with pytest.raises(iobench.Error, match="did not read back"):
        iobench.convert(clips, result, target)
    assert not result.exists()
    iobench.convert(clips, result, target)
    iobench.verify(clips, result)


def test_a_finished_conversion_is_only_checked_even_after_an_upgrade(clips, result, monkeypatch):
    iobench.convert(clips, result)
    monkeypatch.setattr(job, "__version__", "99")
    assert "converted already" in iobench.convert(clips, result).notes[0]
    with pytest.raises(iobench.Error, match="other options"):
        iobench.convert(clips, result, codec="zstd")


def test_two_conversions_cannot_write_one_destination(clips, result):
    def progress(stage, done, total):
        with pytest.raises(iobench.Error, match="another conversion"):
            iobench.convert(clips, result)

    iobench.convert(clips, result, progress=progress)
    iobench.verify(clips, result)


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("clips", "overlaps"),
        ("clips/inside", "overlaps"),
        ("link/inside", "overlaps"),
        (".", "overlaps"),
        ("taken", "already"),
        ("taken/notes", "already"),
        ("out.npy", "named like"),
        ("out.txt", "named like"),
        ("out.iobench-partial", "such names"),
    ],
)
def test_a_wrong_destination_is_refused_untouched(name, cause, dry_run, clips, tmp_path):
    (tmp_path / "link").symlink_to(clips)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(iobench.Error, match=cause):
        iobench.convert(clips, tmp_path / name, "hdf5", dry_run=dry_run)
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("lacking", ["space", "inodes"])
def test_too_little_room_is_said_before_the_start(lacking, dry_run, clips, result, monkeypatch):
    usage = shutil.disk_usage(clips)._replace(free=50_000)
    if lacking == "space":
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    else:
        monkeypatch.setattr("iobench.conversion.destination.free_inodes", lambda folder: 3)
    with pytest.raises(iobench.Error, match=lacking):
        iobench.convert(clips, result, "wav", dry_run=dry_run)
    assert os.listdir(result.parent) == ["clips"]


@pytest.mark.parametrize("target", TARGETS)
def test_corrupt_items_stop_the_job_or_are_listed(target, clips, result, tmp_path, rng):
    soundfile.write(broken := clips / "id1/body.flac", rng.uniform(-1, 1, 60_000), 8000)
    flip(broken, 100_000)
    with pytest.raises(iobench.Error, match=r"(?s)body\.flac.*--skip-bad"):
        iobench.convert(clips, result, target)
    (clips / "id0/header.wav").write_bytes(b"RIFF and no more")
    with pytest.raises(iobench.Error, match=r"(?s)header\.wav.*--skip-bad"):
        iobench.convert(clips, result, target)
    assert not result.exists()
    done = iobench.convert(clips, result, target, skip_bad=True)
    assert list(done.skipped) == ["id0/header.wav", "id1/body.flac"]
    assert len(iobench.open(result)) == done.items == 12
    assert len(iobench.verify(clips, result).notes) == 2
    stored = b"".join(path.read_bytes() for path in (result, *result.rglob("*")) if path.is_file())
    assert bytes(tmp_path) not in stored


@pytest.mark.parametrize("name", ["x.npz", "x.h5", "x.npy", "x.b2nd", "x.nii.gz", "x.zarr/zarr.json"])
@pytest.mark.parametrize("contents", [b"", b"not what its name says"])
def test_a_corrupt_container_is_not_passed_over(name, contents, clips, result):
    (clips / name).parent.mkdir(exist_ok=True)
    (clips / name).write_bytes(contents)
    with pytest.raises(iobench.Error, match=name.partition("/")[0]):
        iobench.convert(clips, result)


@pytest.mark.parametrize("damage", ["flipped", "deleted"])
@pytest.mark.parametrize("target", TARGETS)
def test_verify_finds_damage_with_and_without_the_source(target, damage, clips, result):
    iobench.convert(clips, result, target)
    path = largest_file(result)
    if damage == "flipped":
        flip(path, 20 if target == "zarr2" else path.stat().st_size // 2)  # not in a last chunk's padding
    elif target == "hdf5":
        os.truncate(path, path.stat().st_size - 100)
    else:
        path.unlink()
    for paths in ([result], [clips, result]):
        with pytest.raises(iobench.Error, match="result" if target == "hdf5" else r"id\d/\d\d\."):
            iobench.verify(*paths)


def test_verify_finds_a_flipped_byte_anywhere_in_hdf5(clips, result, rng):
    iobench.convert(clips, result, "hdf5")
    with h5py.File(result, "r+"):  # opening it for writing is no change
        pass
    intact = result.read_bytes()
    zeros = np.flatnonzero(np.frombuffer(intact, "<u8", len(intact) // 8) == 0) * 8  # mostly padding
    for place in [0, -1, *rng.choice(zeros, 20)]:
        iobench.verify(result)
        flip(result, place)
        with pytest.raises(iobench.Error):
            iobench.verify(result)
        result.write_bytes(intact)


@pytest.mark.parametrize(("target", "name"), [("zarr", "iobench/zarr.json"), ("zarr2", "iobench/.zgroup")])
def test_verify_finds_damage_that_only_zarr_would_meet(target, name, clips, result):
    iobench.convert(clips, result, target)
    flip(result / name, 0)
    with pytest.raises(iobench.Error, match="the container: is damaged"):
        iobench.verify(result)


def test_a_header_with_another_dtype_is_found(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(-50_000, 0, dtype=np.int32))
    iobench.convert(tmp_path / "a.npy", result := tmp_path / "b.npy")
    result.write_bytes(result.read_bytes().replace(b"<i4", b"<u4", 1))
    with pytest.raises(iobench.Error, match="converted with int32"):
        iobench.verify(result)


def test_verify_names_each_item_attribute_and_sidecar_that_differs(cases, result):
    with h5py.File(cases / "case_4.h5", "w") as file:
        file["data"], file["seg"] = [1.0], [1]
    iobench.convert(cases, result, "blosc2")
    flip(cases / "case_1.npy", -1)
    flip(cases / "case_2.pkl", 0)
    with h5py.File(cases / "case_4.h5", "r+") as file:
        file["data"].attrs["unit"] = "mm"
    np.save(cases / "extra.npy", [1])
    with pytest.raises(iobench.Error) as raised:
        iobench.verify(cases, result)
    assert set(raised.value.problems) == {"case_1.npy", "file case_2.pkl", "case_4.h5/data", "extra.npy"}


@pytest.mark.parametrize("pack", [False, True])
def test_a_cast_reports_its_cost_and_leaves_masks_and_ids(pack, tmp_path, result):
    (source := tmp_path / "source").mkdir()
    np.save(source / "a.npy", np.float32([0.25, -40_000, 33_000, 7]))
    np.save(source / "a_seg.npy", np.float32([0, 1]))
    np.save(source / "ids.npy", np.int64([2**40]))
    with pytest.raises(iobench.Error, match=r"a\.npy: has values that int16 cannot hold"):
        iobench.convert(source, result, cast="int16", pack=pack, skip_bad=True)
    done = iobench.convert(source, result, cast="int16", pack=pack, clip=True)
    assert (done.largest_error, done.clipped_values) == (40_000 - 32_768, 2)
    reader = iobench.open(result)
    assert [reader.info(item).dtype for item in range(3)] == ["int16", "float32", "int64"]
    assert reader.read(0).tolist() == [0, -32_768, 32_767, 7]
    iobench.verify(source, result)


@pytest.mark.parametrize(("peak", "is_refused"), [(1.2, False), (3000, True), (np.nan, True)])
def test_audio_is_clipped_only_where_it_overshoots(peak, is_refused, tmp_path, result):
    soundfile.write(source := tmp_path / "a.wav", np.float32([0.5, peak]), 8000, "FLOAT")
    with pytest.raises(iobench.Error, match="--clip") if is_refused else contextlib.nullcontext():
        assert iobench.convert(source, result, "flac", cast="int16").clipped_values == 1


def test_a_cast_is_of_the_values_that_scaled_ones_stand_for(tmp_path, result):
    with h5py.File(source := tmp_path / "a.nc", "w") as file:
        file["t"] = np.float32([4, -9999])
        file["t"].attrs["_FillValue"] = np.float32(-9999)  # float16 would make it -10000
    with pytest.raises(iobench.Error, match="--unpack"):
        iobench.convert(source, result, cast="float16")
    iobench.convert(source, result, cast="float16", unpack=True)
    np.testing.assert_array_equal(iobench.open(result).read(0), np.float16([4, np.nan]), strict=True)


@pytest.mark.parametrize(
    "name", ["labelsTr/a", "a_mask", "mask_01", "a-ids", "x/gt_segmentations/a", "a.seg", "Masks/x/a"]
)
def test_a_narrower_integer_leaves_masks_and_ids_unless_they_are_alone(name, tmp_path, result):
    images = ["id0/a.npy", "imagesTr/unmasked.npy", "label_3/seg_01.npy"]
    for key in (*images, f"{name}.npy"):
        (path := tmp_path / "source" / key).parent.mkdir(parents=True, exist_ok=True)
        np.save(path, np.int16([0, 300]))
    notes = iobench.convert(tmp_path / "source", result, cast="uint8", clip=True).notes
    assert notes == [f"Not cast, as masks, ids or complex numbers keep their dtype: {name}.npy."]
    assert iobench.open(result).read(f"{name}.npy").tolist() == [0, 300]
    assert {iobench.open(result).info(key).dtype.name for key in images} == {"uint8"}
    iobench.convert(tmp_path / "source", tmp_path / "alone", cast="uint16", pattern=f"{name}.npy")
    assert iobench.open(tmp_path / "alone").info(0).dtype == np.uint16


@pytest.mark.parametrize(("place", "to"), [(0, "zarr"), (100_000, "zarr"), (0, "tar")])
def test_an_item_that_was_left_out_is_missing_once_it_is_mended(place, to, clips, result, rng):
    soundfile.write(path := clips / "id1/long.flac", rng.uniform(-1, 1, 60_000), 8000)
    intact = path.read_bytes()
    rest = intact[place + 400 :] if place else b""
    path.write_bytes(intact[:place] + bytes(400) + rest)
    assert iobench.convert(clips, result, skip_bad=True, dry_run=True).items == 12
    iobench.convert(clips, result, to, skip_bad=True)
    iobench.verify(clips, result)
    path.write_bytes(intact)
    with pytest.raises(iobench.Error, match=r"long\.flac: is missing"):
        iobench.verify(clips, result)


@pytest.mark.parametrize("name", ["a.mp3", "a.nii.gz", "a.NPZ", "a.tar.gz", "a.parquet"])
def test_a_suffix_that_cannot_be_written_does_not_become_zarr(name, clips, tmp_path):
    with pytest.raises(iobench.Error, match="not that of a target"):
        iobench.convert(clips, tmp_path / name)


def test_dropped_zarr_metadata_and_copied_sidecars_are_said(cases, tmp_path, result):
    zarr.create_array(tmp_path / "a.zarr", shape=(3,), dtype="i2", fill_value=-9, dimension_names=["x"])
    (note,) = iobench.convert(tmp_path / "a.zarr", result, "hdf5").losses
    assert note.startswith("Dimension names and fill values are kept in iobench's index only")
    assert iobench.convert(result, tmp_path / "again").notes == []
    again = zarr.open_array(tmp_path / "again/a")
    assert (again.fill_value, again.metadata.dimension_names) == (-9, ("x",))
    notes = iobench.convert(cases, tmp_path / "blosc2", "blosc2").notes
    assert [note for note in notes if ".pkl" in note] == ["Copied unchanged: 4 .pkl files."]
    (cases / "nnUNetPlans.json").write_text("{}")
    assert "configuration's folder" in iobench.convert(cases, tmp_path / "b", dry_run=True).notes[-1]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs extended precision")
def test_rounding_a_long_integer_is_reported(tmp_path, result):
    np.save(tmp_path / "a.npy", np.int64([2**60 + 1]))
    assert iobench.convert(tmp_path / "a.npy", result, cast="float64").largest_error == 1


@pytest.mark.parametrize("target", ["zarr", "flac"])
def test_resampling_and_mixing_report_their_error_and_verify(target, tmp_path, result, rng):
    soundfile.write(source := tmp_path / "loud.wav", rng.choice([-1, 1.0], (90_000, 2)), 16_000)
    done = iobench.convert(source, result, target, sample_rate=11_025, mono=True, cast="int16")
    assert done.largest_error > 0.5
    assert done.clipped_values > 0
    expected = iobench.Dataset(source, sample_rate=11_025, mono=True)[0].clamp(-1, 1)
    np.testing.assert_allclose(iobench.open(result).read(0), expected, atol=1e-4)
    iobench.verify(source, result)


def test_what_a_target_cannot_hold_is_said_beforehand(cases, clips, result):
    with pytest.raises(iobench.Error, match="not audio"):
        iobench.convert(cases, result, "wav")
    assert ".pkl and 1 more" in " ".join(iobench.convert(cases, result, dry_run=True).notes)
    assert "Sample rates" in " ".join(iobench.convert(clips, result, "npy", dry_run=True).notes)
    soundfile.write(clips / "float.wav", [0.1], 8000, "FLOAT")
    with pytest.raises(iobench.Error, match=r"float\.wav.*--cast"):
        iobench.convert(clips, result, "flac")
    assert sorted(os.listdir(result.parent)) == ["cases", "clips"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_dry_run_foretells_the_result(target, clips, result):
    estimate = iobench.convert(clips, result, target, dry_run=True)
    assert os.listdir(result.parent) == ["clips"]
    done = iobench.convert(clips, result, target)
    assert (estimate.items, estimate.layout) == (done.items, done.layout)
    assert estimate.size_bytes == pytest.approx(done.size_bytes, rel=0.1)
    assert estimate.files == pytest.approx(done.files, abs=2)


@pytest.mark.parametrize("target", ["zarr", "hdf5", "blosc2", "flac"])
def test_a_dry_run_does_not_scale_up_the_time_of_imports(target, clips, result):
    script = """
import sys, iobench
from iobench.conversion.job import Job

def run(job, run=Job.run):
    before = set(sys.modules)
    done = run(job)
    print("imported", *set(sys.modules) - before)
    return done

Job.run = run
iobench.convert(*sys.argv[1:], dry_run=True)
"""
    words = subprocess.check_output([sys.executable, "-c", script, clips, result, target], text=True).split()
    assert words[0] == "imported"
    assert not {"filelock", "numcodecs", "zarr", "h5py", "blosc2", "soundfile"} & set(words)


def test_a_dry_run_counts_the_second_reading_of_arrays_that_are_new(tmp_path, result, monkeypatch):
    np.save(source := tmp_path / "new.npy", np.ones((64, 64), np.float32))
    monkeypatch.setattr("iobench.conversion.estimate._REREADING_SHARE", 1e9)
    assert iobench.convert(source, result, dry_run=True).duration_s > 1e4
    monkeypatch.setattr("iobench.conversion.fingerprint._WRITTEN_BACK_NS", -(10**9))
    monkeypatch.setattr("iobench.conversion.fingerprint.is_in_memory", lambda path: False)
    assert iobench.convert(source, result, dry_run=True).duration_s < 1e4


def test_a_dry_run_shows_values_of_a_headerless_source(tmp_path, result):
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "train.bin")
    notes = iobench.convert(tmp_path / "train.bin", result, dtype="uint16", dry_run=True).notes
    assert "[0 1 2 3 4 5]" in notes[-1]


@pytest.mark.parametrize("target", TARGETS)
def test_any_executor_serves_and_none_of_its_tasks_outlives_an_error(target, clips, result):
    class Recording(ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.append(super().submit(*arguments))
            return futures[-1]

    futures = []
    with Recording(2) as executor:
        interrupt(clips, result, target, executor=executor, jobs=3)
        assert all(future.done() for future in futures)
        iobench.convert(clips, result, target, executor=executor, jobs=3)
    assert iobench.verify(clips, result).items == 12
