"""The schema-1 files are real results. They must open in every later release, so never regenerate them."""

import json
import shlex
from pathlib import Path

import pytest

from iobench.report.display import Report

HOSTILE = "<b>[red]=1+1 $(x)'$\\frac$|`\x1b[31m.wav"


@pytest.fixture
def stored():
    return lambda name="ct": json.loads((Path(__file__).parent / f"schema-1-{name}.json").read_text())


@pytest.fixture
def ct(stored):
    return Report.model_validate(stored())


@pytest.fixture
def hostile(stored):
    """The CT result, with a hostile name for its folder and for the baseline."""
    result = json.loads(json.dumps(stored()).replace('"numpy"', json.dumps(HOSTILE)))
    path = result["dataset"]["path"] = f"/home/alice/my scans/{HOSTILE}"
    for step in result["verdict"]["steps"]:
        for field in ("command", "code"):
            for suffix in ("", ".zarr"):
                step[field] = step[field].replace(f"'/data/ct{suffix}'", repr(path + suffix))
    step["command"] = shlex.join(["iobench", "convert", path, f"{path}.zarr", "--root", "/mnt/Bob Smith"])
    result["contenders"][4]["dropped"] = f"OSError: {path}/a.npy and '/srv/Carol Jones/b.npy' of alice: gone"
    result["caveats"].append(
        {"kind": "other-disk", "text": "Scratch is /scratch/dave, or C:\\Users\\erin\\x."}
    )
    return Report.model_validate(result)
