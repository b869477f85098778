"""Whether `iobench profile` finds a planted cause, and whether its steps deliver when they are followed.

python -m benchmarks.planted_causes [--publish] [SCRIPT ...]
"""

import json
import os
import pickle
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import scipy.ndimage
import soundfile
from PIL import Image

from benchmarks import common

SCRIPTS = Path(__file__).parent / "planted"
ROUNDS = 3
# The right bottleneck, and the name of the line that holds the planted function.
EXPECTED = {
    "no_workers": ("workers", "blur"),
    "slow_transform": ("transform", "Rotate"),
    "resampling": ("transform", "resample"),
    "long_files": ("decode", "load"),
    "slow_storage": ("disk", "read"),
    "slow_collate": ("collate", "pad"),
    "short_epochs": ("startup", None),
    "oversubscription": ("workers", "whiten"),
    "jpeg": ("decode", "decode"),
    "iterable": ("transform", "tokenise"),
    "model_on_accelerator": ("none", None),
    "model_on_cpu": ("none", None),
}


def make_data(folder):
    rng = np.random.default_rng(0)
    for name in ("slices", "clips", "recordings", "records", "photographs", "documents"):
        (folder / name).mkdir(parents=True)
    for number in range(64):
        np.save(folder / f"slices/{number}.npy", rng.random((256, 256), np.float32))
        (folder / f"records/{number}.pkl").write_bytes(pickle.dumps(rng.random(4000, np.float32)))
    for number in range(200):
        soundfile.write(folder / f"clips/{number}.wav", rng.normal(0, 0.1, 8 * 44100), 44100)
    for number in range(24):
        soundfile.write(folder / f"recordings/{number}.flac", rng.normal(0, 0.05, 120 * 16000), 16000)
    for number in range(32):
        pixels = scipy.ndimage.zoom(rng.integers(0, 256, (150, 200, 3), np.uint8), (10, 10, 1), order=0)
        Image.fromarray(pixels).save(folder / f"photographs/{number}.jpg", quality=90)
    words = ["".join(rng.choice(list("abcdefghij"), rng.integers(2, 12))) for _ in range(1000)]
    for number in range(8):
        texts = (" ".join(rng.choice(words, 3000)) for _ in range(200))
        (folder / f"documents/{number}.jsonl").write_text(
            "".join(json.dumps({"text": t}) + "\n" for t in texts)
        )


def run(*words, changes=None):
    environment = {**os.environ, "PLANTED_CHANGES": json.dumps(changes or {})}
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True, timeout=600).stdout


def followed(changes, step):
    """Return a script's changes after one more step, done as it is printed."""
    if step["action"] == "code":
        return {**changes, "removed": True}
    if step["action"] == "loader":
        return {**changes, "code": f"import iobench\nloader = {step['command'].splitlines()[-1]}"}
    if step["action"] in ("convert", "copy"):
        run("-m", *shlex.split(step["command"]))
    if step["action"] in ("reader", "convert", "copy"):
        code = step["code"] or step["command"]
        if "loader =" not in code:  # it replaces the dataset of the step before
            code = changes["code"].replace("\nloader =", f"\n{code}\nloader =")
        return {**changes, "code": code}
    options = {
        name: eval(value) for name, value in re.findall(r", (\w+)=(\d+|True|False|None)", step["command"])
    }
    is_limited = changes.get("one_thread") or "one_thread" in step["command"]
    return {**changes, "options": {**changes.get("options", {}), **options}, "one_thread": is_limited}


def measure(name, folder):
    script, (bottleneck, line) = SCRIPTS / f"{name}.py", EXPECTED[name]
    run(
        "-m",
        "iobench",
        "profile",
        "--data",
        folder,
        "--json",
        stored := folder.parent / f"{name}.json",
        script,
    )
    profile = json.loads(stored.read_text())
    verdict, shares = profile["verdict"], "-"
    if line:
        truth = json.loads(run(script, changes={"share": True}))["share"]
        found = sum(cost["share"] for cost in profile["costs"] if line in cost["name"])
        shares = f"{found:.0%} / {truth:.0%}" + ", not first" * (line not in profile["costs"][0]["name"])
    states = [{"timed": True, "epochs": name == "short_epochs"}]
    for step in verdict["steps"]:
        states.append(followed(states[-1], step))
    rounds = [
        [json.loads(run(script, changes=changes))["period_s"] for changes in states]
        for _ in range(ROUNDS * bool(verdict["steps"]))
    ]
    gains = [
        f"{step['action']} {step['speedup']:.2f}x / {statistics.median(r[n] / r[n + 1] for r in rounds):.2f}x"
        for n, step in enumerate(verdict["steps"])
    ]
    for step in verdict["steps"]:
        if step["action"] == "convert":
            common.remove(Path(shlex.split(step["command"])[3]))
    cause = verdict["bottleneck"] + f" (wrong: {bottleneck})" * (verdict["bottleneck"] != bottleneck)
    today = f"{1e3 * (profile['loop']['wait_s'] + profile['loop']['step_s']):.0f}"
    if afterwards_s := [periods_s[0] for periods_s in rounds]:
        today += f" / {1e3 * min(afterwards_s):.0f}-{1e3 * max(afterwards_s):.0f}"
    return name, cause, shares, "; ".join(gains) or "-", today, f"{profile['duration_s']:.0f} s"


def main():
    names = [word for word in sys.argv[1:] if word != "--publish"] or EXPECTED
    with common.data_folder() as root:
        folder = common.made(root / "planted", make_data)
        os.environ["PLANTED_DATA"] = str(folder)
        with common.slow_mount("busy", folder / "records", folder / "busy"):
            rows = list(common.announced(measure(name, folder) for name in names))
        header = ("Script", "Cause named", "Main line, found / true", "Steps, promised / delivered")
        header += ("Unchanged step in ms, profiled / afterwards", "Took")
        common.publish("planted", f"{common.table(header, rows)}\n\n{common.machine(root, 'torch')}")


if __name__ == "__main__":
    main()
