"""A mutated audio file gives the right values, or says that it cannot. IOBENCH_EXAMPLES scales the run."""

import contextlib
import io
import os
import random
import warnings

import av
import numpy as np
import pytest
import soundfile

import iobench

CASES = 3 * int(os.environ.get("IOBENCH_EXAMPLES", 40))
SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, (24000, 2))
EXTREMES = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\1\0\0\0", b"\0\0\0\1"]


def written(kind, subtype, frames, endian=None):
    soundfile.write(stream := io.BytesIO(), SAMPLES[:frames], 16000, subtype, endian, kind)
    return stream.getvalue()


def by_soundfile(data):
    with soundfile.SoundFile(io.BytesIO(data)) as sound:
        return sound.read(min(sound.frames, 10**6), "float32", always_2d=True).T


def by_pyav(data):
    with av.open(io.BytesIO(data)) as container:
        to_floats = av.AudioResampler("fltp").resample
        return np.hstack(
            [part.to_ndarray() for frame in container.decode(audio=0) for part in to_floats(frame)]
        )


def mutated(data, chance, head_bytes):
    """Return new bytes, and whether any of the old ones were overwritten."""
    at, anywhere = chance.randrange(head_bytes), chance.randrange(1, len(data))
    match chance.randrange(6):
        case 0:
            return data[: chance.choice([at, anywhere, len(data) - 1 - at])], False
        case 1:
            return data + chance.choice([data, data[:anywhere], chance.randbytes(at + 2), bytes(at)]), False
        case 2:
            new = chance.choice(EXTREMES)
        case 3:
            new = chance.randbytes(chance.choice([1, 2, 4]))
        case _:
            new = bytes([data[at] ^ 1 << chance.randrange(8)])
    return data[:at] + new + data[at + len(new) :], True


def silent_reads(path, data, head_bytes):
    """Yield the mutations that were read without a word, each with its values."""
    for case in range(CASES):
        chance = random.Random(case)
        new, overwritten = mutated(data, chance, chance.choice(head_bytes))
        path.write_bytes(new)
        with warnings.catch_warnings(action="error"), contextlib.suppress(iobench.Error):
            reader = iobench.open(path)
            values = reader.read(0)
            assert values.shape == reader.info(0).shape
            yield case, new, overwritten, values


@pytest.mark.parametrize(
    ("kind", "subtype", "endian"),
    [
        *[("WAV", "PCM_16", None), ("WAV", "PCM_24", "BIG"), ("WAV", "PCM_U8", None), ("WAV", "ULAW", None)],
        *[("WAVEX", "FLOAT", None), ("RF64", "PCM_32", None)],
        *((kind, "PCM_16", None) for kind in ("W64", "AIFF", "AU", "CAF", "NIST")),
    ],
)
def test_mutated_headers(tmp_path, capped, kind, subtype, endian):
    data = written(kind, subtype, 3000, endian)
    right = by_soundfile(data)

    def fuzz():
        for case, new, overwritten, values in silent_reads(tmp_path / "a.wav", data, [48, 128]):
            in_samples = new[-2 * right.size :] != data[-2 * right.size :]
            if values.shape == right.shape and (values != right).sum() <= 4 * (overwritten and in_samples):
                continue
            # A header can be changed into another that is just as valid, and so can a sample.
            assert overwritten or (kind == "NIST" and 2 * values.size == right.size), case
            oracles = []
            for decode in (by_soundfile, by_pyav):
                with contextlib.suppress(Exception):
                    oracles.append(decode(new))
            assert any(np.array_equal(values, other, equal_nan=True) for other in oracles), case
            # Both libraries shorten a file in silence, so all its bytes must be accounted for as well.
            assert values.size * 8 % right.size == 0 or len(values) != 2 or values.size > right.size, case

    capped(fuzz)


@pytest.mark.parametrize(("kind", "subtype"), [("FLAC", "PCM_16"), ("OGG", "VORBIS"), ("OGG", "OPUS")])
def test_mutated_files_with_checksums(tmp_path, capped, kind, subtype):
    data = written(kind, subtype, 24000)
    right = by_soundfile(data)

    def fuzz():
        for case, new, _, values in silent_reads(tmp_path / f"a.{kind.lower()}", data, [100, len(data)]):
            is_chain = kind == "OGG" and new.count(b"OggS") > data.count(b"OggS")
            assert values.shape[1] > right.shape[1] if is_chain else np.array_equal(values, right), case

    capped(fuzz)


@pytest.mark.parametrize(
    ("kind", "codec", "xing"), [("mp3", "mp3", 0), ("mp3", "mp3", 1), ("adts", "aac", 0)]
)
def test_mutated_packets(tmp_path, capped, kind, codec, xing):
    options = {"write_xing": str(xing), "id3v2_version": "0"} if kind == "mp3" else {}
    with av.open(stream := io.BytesIO(), "w", kind, options) as container:
        encoder = container.add_stream(codec, 16000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(SAMPLES.T.astype("f4", order="C"), "fltp", "stereo")
        frame.sample_rate, frame.pts = 16000, 0
        container.mux([*encoder.encode(frame), *encoder.encode(None)])
    data = stream.getvalue()
    right = by_pyav(data)

    def fuzz():
        for case, new, overwritten, values in silent_reads(tmp_path / f"a.{codec}", data, [64, len(data)]):
            if overwritten:  # nothing guards the samples, and a damaged first packet is taken for padding
                assert values.shape[0] == 2, case
                assert abs(values.shape[1] - right.shape[1]) <= 4 * 1152, case
                continue
            frames = min(values.shape[1], right.shape[1])
            np.testing.assert_allclose(values[:, :frames], right[:, :frames], 0, 1e-4, err_msg=str(case))
            assert frames == right.shape[1] or (not xing and data[len(new)] == 0xFF), case

    capped(fuzz)
