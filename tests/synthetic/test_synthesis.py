import shutil
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from iobench import Error
from iobench.core.errors import UsageError
from iobench.synthetic import KINDS, synthesize
from iobench.synthetic.recipes import load_recipe

DATASETS = Path(__file__).parents[2] / "datasets"
SMALL = {
    "speech": {"count": 4, "seconds": (0.3, 0.5), "formats": ["wav", "flac", "mp3", "m4a"]},
    "ct": {"count": 2, "shape": (14, 40, 48)},
    "mel": {"count": 3},
    "tokens": {"count": 5000},
}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.*"))}


@pytest.mark.parametrize("kind", KINDS)
def test_the_seed_alone_decides_the_bytes_and_the_summary_counts_them(kind, tmp_path):
    calls = []
    result = synthesize(kind, tmp_path / "a", progress=lambda *call: calls.append(call), **SMALL[kind])
    synthesize(kind, tmp_path / "b", **SMALL[kind])
    synthesize(kind, tmp_path / "c", seed=1, **SMALL[kind])
    first, again, other = (contents(tmp_path / name) for name in "abc")
    assert first == again
    assert len({*first.values(), *other.values()}) == 2 * len(first)
    assert (result.files, result.size_bytes) == (len(first), sum(map(len, first.values())))
    assert calls[-1] == (SMALL[kind]["count"],) * 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_smaller_dataset_is_the_start_of_a_larger_one(kind, tmp_path):
    synthesize(kind, tmp_path / "small", **{**SMALL[kind], "count": 1})
    synthesize(kind, tmp_path / "large", **SMALL[kind])
    large = contents(tmp_path / "large")
    assert all(large[name].startswith(data) for name, data in contents(tmp_path / "small").items())


@pytest.mark.parametrize("kind", KINDS)
def test_a_size_is_met_within_a_tenth(kind, tmp_path):
    settings = {"shape": (16, 64, 64)} if kind == "ct" else {}
    assert synthesize(kind, tmp_path, size="12M", **settings).size_bytes == pytest.approx(12e6, rel=0.1)


def test_speech_is_pcm16_in_speaker_folders(tmp_path):
    result = synthesize("speech", tmp_path, count=3, clips_per_speaker=2)
    assert list(contents(tmp_path)) == ["id0000/00000.wav", "id0000/00001.wav", "id0001/00000.wav"]
    assert result.run_flags == ["--crop", "2s"]
    for info in map(soundfile.info, tmp_path.rglob("*.wav")):
        assert (info.samplerate, info.channels, info.subtype) == (16000, 1, "PCM_16")
        assert 4 <= info.duration <= 12


@pytest.mark.parametrize("sample_rate", [8000, 48000])
def test_formats_take_turns_and_each_decodes(sample_rate, tmp_path):
    formats = ["wav", "flac", "mp3", "m4a", "ogg"]
    synthesize("speech", tmp_path, count=6, formats=formats, seconds=(1, 1), sample_rate=sample_rate)
    paths = sorted(tmp_path.rglob("*.*"))
    assert [path.suffix[1:] for path in paths] == [*formats, "wav"]
    for path in paths:
        with av.open(path) as container:
            seconds = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
        assert seconds == pytest.approx(1, abs=0.15)


def test_a_clip_may_be_longer_than_the_material_it_is_cut_from(tmp_path):
    synthesize("speech", tmp_path, count=1, seconds=(200, 200))
    assert soundfile.info(tmp_path / "id0000/00000.wav").duration == 200


def test_ct_is_whole_hounsfield_units_with_masks_on_the_body(tmp_path):
    result = synthesize("ct", tmp_path, count=1, shape=(20, 100, 140))
    image, mask = np.load(tmp_path / "case_0000.npy"), np.load(tmp_path / "case_0000_seg.npy")
    assert (image.shape, image.dtype, mask.shape, mask.dtype) == ((1, 20, 100, 140), "f4", image.shape, "i1")
    assert (image == image.round()).all()
    assert image[..., 0, 0].mean() == pytest.approx(-1000, abs=15)
    assert np.median(image[mask > 0]) > 0
    assert result.run_flags == ["--crop", "20,100,128", "--pattern", "*[0-9].npy"]
    assert [path.name for path in tmp_path.glob(result.run_flags[-1])] == ["case_0000.npy"]


def test_ct_can_be_z_scored_and_without_masks(tmp_path):
    result = synthesize(
        "ct", tmp_path, count=1, shape=(8, 256, 256), values="zscore", masks=False, dtype="float64"
    )
    image = np.load(tmp_path / "case_0000.npy")
    assert (result.files, image.dtype) == (1, "f8")
    assert (image.mean(), image.std()) == pytest.approx((0, 1), abs=0.25)


def test_a_volume_is_never_whole_in_memory_nor_sparse_on_disk(tmp_path):
    tracemalloc.start()
    try:
        result = synthesize("ct", tmp_path, count=1, shape=(1000, 128, 128), masks=False)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < result.size_bytes / 2
    assert np.load(tmp_path / "case_0000.npy", mmap_mode="r")[0].any(axis=2).all()


def test_mels_pair_with_phoneme_ids(tmp_path):
    synthesize("mel", tmp_path, count=1, frames=(300, 300))
    features = np.load(tmp_path / "norm-feats/utt000000-norm-feats.npy")
    assert (features.shape, features.dtype) == ((300, 80), "f4")
    assert np.load(tmp_path / "ids/utt000000-ids.npy").dtype == "i4"


def test_tokens_follow_zipf(tmp_path):
    result = synthesize("tokens", tmp_path, count=1_100_000)
    counts = np.bincount(np.fromfile(tmp_path / "train.bin", "<u2"))
    assert counts.sum() == 1_100_000
    assert 50_000 < len(counts) <= 50_257
    assert counts[100:1000].sum() == pytest.approx(counts[1000:10000].sum(), rel=0.05)
    assert result.run_flags == ["--dtype", "uint16", "--crop", "1024"]


@pytest.mark.parametrize("path", sorted(DATASETS.glob("*.toml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_loads_and_is_documented(path):
    assert load_recipe(path, None, None, {}).count > 1
    assert path.name in (DATASETS / "README.md").read_text()


def test_arguments_override_a_recipe(tmp_path):
    assert synthesize(DATASETS / "voxceleb.toml", tmp_path, count=2, formats="flac").files == 2
    assert len(list(tmp_path.rglob("*.flac"))) == 2


@pytest.mark.parametrize(
    ("recipe", "arguments", "message"),
    [
        ("video", {}, "no such recipe"),
        ("speech", {"shape": (1, 2, 3)}, "no setting 'shape'; there are formats"),
        ("speech", {"formats": ["wma"]}, "formats=.'wma'."),
        ("speech", {"seconds": (5, 4)}, "lower end first"),
        ("speech", {"sample_rate": 123}, "choose from"),
        ("ct", {"shape": (4, 4)}, "shape="),
        ("ct", {"dtype": "int16", "values": "zscore"}, "need a float dtype"),
        ("mel", {"count": 0}, "count must be"),
        ("mel", {"count": 1, "size": "1M"}, "not both"),
        ("mel", {"size": "much"}, "not a size"),
        ("mel", {"seed": -1}, "seed"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_is_written(recipe, arguments, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        synthesize(recipe, tmp_path / "data", **arguments)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("text", ["kind = ", "count = 3", "kind = ['ct']", "kind = 'ct'\ncount = 'many'"])
def test_a_broken_recipe_is_named(text, tmp_path):
    (tmp_path / "broken.toml").write_text(text)
    with pytest.raises(Error, match=r"broken\.toml"):
        synthesize(tmp_path / "broken.toml", tmp_path / "data")


@pytest.mark.parametrize("destination", [".", "mine.txt", "mine.txt/data"])
def test_existing_files_are_refused_and_kept(destination, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(Error):
        synthesize("tokens", tmp_path / destination, count=10)
    assert contents(tmp_path) == {"mine.txt": b"mine"}


def test_too_little_space_is_refused(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(Error, match="1 MB is free"):
        synthesize("tokens", tmp_path / "new" / "data", size="2M")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("destination", [".", "data"])
def test_an_interrupt_leaves_nothing_behind(destination, tmp_path):
    def interrupt(done, count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        synthesize("mel", tmp_path / destination, progress=interrupt)
    assert list(tmp_path.iterdir()) == []
