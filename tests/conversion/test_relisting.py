"""A list that is converted to a file for each item comes with a copy that names those files."""

import warnings

import numpy as np
import pytest
import soundfile

import iobench

NEMO = '{{"audio_filepath": "clips/{}", "offset": {}, "duration": 0.25, "text": "\\u00e9"}}\n'.format
LISTS = {
    "a.txt": (
        "# a\nann clips/a.wav\nbob {src}/clips/b.wav\n",
        "# a\nann clips/a.flac\nbob {dst}/clips/b.flac\n",
    ),
    "a.csv": (
        '\ufeffpath;text\r\nclips/a.wav;"x;y"\r\nclips/bad.wav;z\r\nclips/b.wav;007\r\n',
        '\ufeffpath;text\r\nclips/a.flac;"x;y"\r\nclips/b.flac;007\r\n',
    ),
    "voice.tsv": ("path\tage\na.wav\t1\nb.wav\t\n", "path\tage\na.flac\t1\nb.flac\t\n"),
    "fairseq.tsv": ("{src}/clips\na.wav\t8000\nb.wav\t8000\n", "{dst}\na.flac\t8000\nb.flac\t8000\n"),
    "wav.scp": ("u clips/a.wav\nv clips/b.wav\n", "u {dst}/clips/a.flac\nv {dst}/clips/b.flac\n"),
    "a.json": ('["clips/a.wav", "clips/b.wav"]', '["clips/a.flac", "clips/b.flac"]'),
    "a.jsonl": (NEMO("a.wav", 0) + NEMO("a.wav", 0.5), NEMO("a.flac", 0.0) + NEMO("a.wav@0.5.flac", 0.0)),
    "cut.csv": (
        "wav,start_s,end_s,who\nclips/a.wav,0,0.5,x\nclips/b.wav,0.5,1,y\n",
        "path,who\nclips/a.flac,x\nclips/b.wav@0.5.flac,y\n",
    ),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data/clips").mkdir(parents=True)
    for seed, name in enumerate("ab"):
        samples = np.random.default_rng(seed).integers(-99, 99, 8000, np.int16)
        soundfile.write(tmp_path / f"data/clips/{name}.wav", samples, 8000)
    (tmp_path / "data/clips/bad.wav").write_text("no audio")
    return tmp_path / "data"


def check(source, result, expected):
    with warnings.catch_warnings(action="error"):
        notes = iobench.convert(source, result, "flac", skip_bad=True, jobs=1).notes
        assert str(result / source.name) in notes[-1]
        assert (result / source.name).read_bytes().decode() == expected.replace("{dst}", str(result))
        listed, converted = iobench.open(result / source.name), iobench.open(result)
        assert all(np.array_equal(listed.read(item), converted.read(item)) for item in range(2))
        iobench.verify(source, result, jobs=1)
        iobench.convert(source, result, "flac", skip_bad=True, jobs=1)


@pytest.mark.parametrize("name", LISTS)
def test_the_copy_differs_in_its_paths_alone(name, folder, result):
    (folder / name).write_bytes(LISTS[name][0].replace("{src}", str(folder)).encode())
    check(folder / name, result, LISTS[name][1])


def test_kaldis_utterances_become_recordings(folder, result):
    (folder / "wav.scp").write_text("r clips/a.wav\n")
    (folder / "segments").write_text("u r 0 0.5\nv r 0.5 1\n")
    check(folder / "wav.scp", result, "u {dst}/clips/a.flac\nv {dst}/clips/a.wav@0.5.flac\n")
