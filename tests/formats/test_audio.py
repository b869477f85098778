"""Audio equals what soundfile reads, and a region equals the same slice of the whole."""

import dataclasses

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

import iobench
from iobench.formats.audio.wav import WavAudio

RATES = [8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000]


def signal(channels, frames):
    """Bursts of noise over a tone, which make an encoder vary its bit rate and borrow bits."""
    time = np.arange(frames)
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (channels, frames))
    return (noise * (time % 7000 < 2500) + 0.3 * np.sin(time * 0.07) * (time % 19000 < 15000)).astype("f4")


def encode(path, codec, rate, channels, *, seconds=3, bit_rate=None, codec_options=None, options=None):
    layout = "mono" if channels == 1 else "stereo"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, rate, codec_options, layout=layout)
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(signal(channels, int(seconds * rate)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])


def assert_regions_are_slices(reader, count=12):
    whole = reader.read(0)
    frames = whole.shape[1]
    assert reader.info(0).shape == whole.shape
    starts = [0, max(0, frames - 300), *np.random.default_rng(frames).integers(0, frames, count).tolist()]
    regions = [np.s_[:, start : start + 1500] for start in starts]
    for region, block in zip(regions, reader.read_batch([(0, region) for region in regions])):
        np.testing.assert_allclose(block, whole[region], 0, 1e-4, err_msg=str(region))
    return whole


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@given(
    kind=st.sampled_from([("WAV", "LITTLE"), ("WAV", "BIG"), ("RF64", "FILE"), ("WAVEX", "FILE")]),
    channels=st.integers(1, 5),
    frames=st.integers(1, 300),
    data=st.data(),
)
def test_wav_is_planned_and_equals_soundfile(tmp_path_factory, subtype, kind, channels, frames, data):
    path = tmp_path_factory.mktemp("wav") / "a.wav"
    with soundfile.SoundFile(path, "w", 8000, channels, subtype, kind[1], kind[0]) as sound:
        sound.comment = "x" * data.draw(st.sampled_from([1, 700]))
        sound.write(np.random.default_rng(frames).uniform(-1, 1, (frames, channels)))
    expected = soundfile.read(path, dtype="float32", always_2d=True)[0].T
    reader = iobench.open(path)
    assert isinstance(reader._source.array(0), WavAudio)
    for region in (..., data.draw(st.tuples(st.slices(channels), st.slices(frames)))):
        np.testing.assert_array_equal(reader.read(0, region), expected[region], strict=True)


@pytest.mark.parametrize(
    ("name", "subtype"),
    [
        *(("a.flac", subtype) for subtype in ("PCM_S8", "PCM_16", "PCM_24")),
        *(("a.aiff", subtype) for subtype in ("PCM_S8", "PCM_24", "PCM_32", "DOUBLE", "IMA_ADPCM")),
        *(("a.wav", subtype) for subtype in ("ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM", "GSM610")),
        *[("a.nist", "PCM_16"), ("a.au", "ULAW"), ("a.w64", "FLOAT"), ("a.caf", "ALAC_16")],
        *[("a.ogg", "VORBIS"), ("a.ogg", "OPUS"), ("a.mp3", "MPEG_LAYER_III")],
    ],
)
def test_other_encodings_equal_soundfile(tmp_path, name, subtype):
    soundfile.write(tmp_path / name, signal(1 if subtype == "GSM610" else 2, 30000).T, 16000, subtype)
    whole = assert_regions_are_slices(iobench.open(tmp_path / name))
    expected = soundfile.read(tmp_path / name, len(whole[0]) + 9, dtype="float32", always_2d=True)[0].T
    np.testing.assert_allclose(whole, expected, 0, 1e-6)


@given(
    rate=st.sampled_from(RATES),
    channels=st.integers(1, 2),
    kilobits=st.sampled_from([8, 16, 32, 64, 128, 320]),
    variable=st.booleans(),
    xing=st.booleans(),
)
def test_a_region_of_an_mp3_is_a_slice_of_the_whole(
    tmp_path_factory, rate, channels, kilobits, variable, xing
):
    path = tmp_path_factory.mktemp("mp3") / "a.mp3"
    settings = {"codec_options": {"abr": str(int(variable))}, "options": {"write_xing": str(int(xing))}}
    encode(path, "libmp3lame", rate, channels, seconds=50000 / rate, bit_rate=1000 * kilobits, **settings)
    whole = assert_regions_are_slices(iobench.open(path))
    assert 50000 - 1 <= whole.shape[1] <= 50000 + 3 * 1152


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.m4a", "aac"), ("a.aac", "aac"), ("a.m4a", "alac"), ("a.webm", "libopus"), ("a.opus", "libopus")],
)
@pytest.mark.parametrize("channels", [1, 2])
def test_a_region_of_other_compressed_audio_is_a_slice_of_the_whole(tmp_path, name, codec, channels):
    encode(tmp_path / name, codec, 48000, channels, seconds=1, bit_rate=48000)
    whole = assert_regions_are_slices(iobench.open(tmp_path / name), count=5)
    assert whole.shape[0] == channels
    assert 47000 <= whole.shape[1] <= 51000
    assert whole.std() == pytest.approx(signal(channels, 48000).std(), rel=0.3)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.mp3", "libmp3lame")]
)
def test_truncated_compressed_audio_is_an_error(tmp_path, name, codec):
    path = tmp_path / name
    encode(path, codec, 48000, 1, seconds=1.5, options={"movflags": "faststart"} if codec == "aac" else None)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(iobench.Error, match=f"{name}.*truncated"):
        iobench.open(path).read(0)


@given(
    from_rate=st.sampled_from([*RATES, 96000]),
    to_rate=st.sampled_from([*RATES, 1000, 16001, None]),
    mono=st.booleans(),
    frames=st.sampled_from([1, 37, 20001, 60000]),
)
def test_a_resampled_region_is_a_slice_of_the_resampled_whole(
    tmp_path_factory, from_rate, to_rate, mono, frames
):
    path = tmp_path_factory.mktemp("rates") / "a.wav"
    samples = signal(2, frames)
    soundfile.write(path, samples.T, from_rate, "FLOAT")
    reader = iobench.Reader(dataclasses.replace(iobench.open(path)._source, sample_rate=to_rate, mono=mono))
    whole = assert_regions_are_slices(reader, count=4)
    samples = samples.mean(axis=0, keepdims=True) if mono else samples
    expected = soxr.resample(samples.T, from_rate, to_rate or from_rate).T
    assert reader.info(0).sample_rate == (to_rate or from_rate)
    assert whole.shape[1] - expected.shape[1] in (0, 1)
    np.testing.assert_allclose(whole[:, : expected.shape[1]], expected, 0, 1e-4)


def test_an_mp3_that_lacks_only_its_last_frames_is_an_error(tmp_path):
    soundfile.write(path := tmp_path / "a.mp3", signal(1, 50000).T, 16000)
    path.write_bytes(path.read_bytes()[:-900])
    with pytest.raises(iobench.Error, match="truncated"):
        iobench.open(path).read(0)


@pytest.mark.parametrize(("name", "subtype"), [("a.ogg", "VORBIS"), ("a.ogg", "OPUS"), ("a.mp3", None)])
def test_files_that_were_joined_read_to_their_end(tmp_path, name, subtype):
    parts = []
    for frames in (30000, 20000):
        soundfile.write(path := tmp_path / name, signal(1, frames).T, 48000, subtype)
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    assert 49000 <= assert_regions_are_slices(iobench.open(path), count=3).shape[1] <= 55000


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_a_region_after_a_damaged_ogg_page_is_an_error_and_not_shifted(tmp_path, subtype):
    soundfile.write(path := tmp_path / "a.ogg", signal(1, 200_000).T, 16000, subtype)
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 3)
        file.write(bytes(50))
    with pytest.raises(iobench.Error, match="corrupt"):
        iobench.open(path).read(0, np.s_[:, 120_000:121_000])
