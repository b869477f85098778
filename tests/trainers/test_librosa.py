"""`iobench run` against the real librosa, which compiles for a while on its first call."""

import json
import subprocess
import sys


def test_the_command_measures_librosa_and_reads_everything_until_steady(clips, tmp_path):
    flags = ["--crop=0.25s", "--baseline=librosa", "--budget=3s", "--steady", "--batch-size=4", "--workers=0"]
    command = [sys.executable, "-m", "iobench", "run", clips, *flags, "--scratch", tmp_path, "--json=r.json"]
    out = subprocess.check_output(command, cwd=tmp_path, text=True)
    result = json.loads((tmp_path / "r.json").read_text())
    assert out.startswith("Is loading my problem?")
    assert {trial["reader"] for trial in result["trials"] if trial["baseline"]} == {"librosa"}
    assert "librosa" in {point["contender"] for point in result["curve"] if point["cache"] == "steady"}
