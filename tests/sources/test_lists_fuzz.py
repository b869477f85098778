"""Seeded lists, whole and damaged: each ends in the right values or in an `iobench.Error`."""

import gzip
import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile

import iobench

CASES = int(os.environ.get("IOBENCH_EXAMPLES", 40))
RATE, FRAMES = 2000, 8000
JUNK = [*'\n\r\t ,;|"{}[]:#-.0\\\0é', "NaN", "null", "1e999", "9" * 400, "[" * 3000, ".wav", "true", "{}"]


def lines(rows):
    return "".join(f"{row}\n" for row in rows)


def table(header, row, separator=","):
    return lambda rows: {"list.csv": lines([header, *(row(*r) for r in rows)]).replace(",", separator)}


def cut(number, file, first, last):
    recording = {"sources": [{"type": "file", "channels": [0], "source": file}]}
    times = {"start": first / RATE, "duration": (last - first) / RATE}
    return json.dumps({"id": f"u{number}", **times, "channel": 0, "recording": recording, "type": "MonoCut"})


LAYOUTS = {
    "seconds": table("path,onset,offset", lambda n, f, a, b: f"{f},{a / RATE},{b / RATE}", ";"),
    "milliseconds": table("start_ms,end_ms,file", lambda n, f, a, b: f"{a / 2},{b / 2},{f}", "\t"),
    "speechbrain": table("ID,wav,start,stop", lambda n, f, a, b: f"u{n},{f},{a},{b}"),
    "fairseq": table("id,audio,n_frames", lambda n, f, a, b: f"u{n},{f}:{a}:{b - a},{b - a}", "\t"),
    "by id": lambda rows: {
        "list.json": json.dumps(
            {f"u{n}": {"wav": {"file": f, "start": a, "stop": b}} for n, f, a, b in rows}, indent=1
        )
    },
    "nemo": lambda rows: {
        "list.json": lines(
            json.dumps({"audio_filepath": f, "offset": a / RATE, "duration": (b - a) / RATE})
            for _, f, a, b in rows
        )
    },
    "lhotse": lambda rows: {"cuts.jsonl.gz": lines(cut(*row) for row in rows)},
    "kaldi": lambda rows: {
        "wav.scp": "r0 0.wav\nr1 1.wav\n",
        "segments": lines(f"u{n} r{f[0]} {a / RATE} {b / RATE}" for n, f, a, b in rows),
    },
}


def damaged(text, generator):
    for _ in range(generator.randint(1, 3)):
        place = generator.randrange(len(text) + 1)
        text = text[:place] + generator.choice(["", *JUNK]) + text[place + generator.choice([0, 1, 4, 999]) :]
    return text


def read_all(files):
    """Return each item as a range of samples, or `None` where it is refused."""
    for name, text in files.items():
        Path(name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    reader, found = iobench.open(next(iter(files))), []
    for position, key in enumerate(reader.keys):
        try:
            values = np.rint(reader.read(position)[0] * 2**15).astype(int).tolist()
        except iobench.Error:
            found.append(None)
            continue
        found.append(range(values[0], values[-1] + 1) if values else range(0))
        assert values == list(found[-1])
        assert np.array_equal(reader.read(key), reader.read(position))
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_gives_its_segments_or_an_error(layout, tmp_path, monkeypatch, capped):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        soundfile.write(f"{number}.wav", np.arange(FRAMES, dtype=np.int16) + number * FRAMES, RATE)

    def fuzz():
        for seed in range(CASES):
            generator, rows = random.Random(seed), []
            for number in range(generator.randint(1, 6)):
                first = generator.choice([0, 500, generator.randrange(FRAMES - 100)])
                rows.append(
                    (number, f"{generator.randrange(2)}.wav", first, generator.randint(first + 100, FRAMES))
                )
            right = [range(int(f[0]) * FRAMES + a, int(f[0]) * FRAMES + b) for _, f, a, b in rows]
            files = LAYOUTS[layout](rows)
            assert read_all(files) == right, files
            # Damage may spell another valid list, but below the header it changes only the rows it touches.
            name = generator.choice(list(files))
            header = files[name].partition("\n")[0]
            files[name] = damaged(files[name], generator)
            try:
                found = read_all(files)
            except iobench.Error:
                continue
            wrong = [item for item in found if item is not None and item not in right]
            assert len(wrong) <= 3 or not files[name].startswith(f"{header}\n"), files

    capped(fuzz)
