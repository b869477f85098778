import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import typer

import iobench
from iobench.cli import app, convert, run, synth, verify
from iobench.diagnosis import run as study
from iobench.report.display import Report
from iobench.survey import checking as inspection
from iobench.synthetic import synthesize


@pytest.mark.parametrize("command", ["run", "inspect"])
@pytest.mark.parametrize(
    ("path", "cause"), [("missing", "no such"), ("empty", "empty"), ("notes.xyz", "format")]
)
def test_a_source_that_cannot_be_used_is_one_message(cli, tmp_path, command, path, cause):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.xyz").write_bytes(bytes(range(256)))
    done = cli(command, path)
    (message,) = (line for line in done.err.splitlines() if line.startswith("iobench: "))
    assert (done.status, done.out) == (1, "")
    assert message.startswith(f"iobench: {tmp_path / path}: ")
    assert cause in message.partition(f"{path}: ")[2].lower()


def test_a_crop_with_too_many_axes_is_one_message(cli, cases):
    done = cli("run", cases, "--crop", "2,2,2,2,2")
    assert done.status == 1
    assert "axes" in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    "words",
    [
        "run",
        "run . --budget soon",
        "run . --json a --csv a",
        "report ct.json --html ct.json",
        "compare a b --fail-below 80",
        "synth nonsense data",
    ],
)
def test_wrong_usage_exits_with_2(cli, result, words):
    assert cli(*words.split()).status == 2


def test_outputs_are_checked_first_and_left_as_they_were(cli, tmp_path):
    (tmp_path / "old.json").write_text("precious")
    done = cli("run", "missing", "--json", "old.json", "--html", "new.html", "--csv", "nowhere/a.csv")
    assert done.status == 1
    assert "nowhere/a.csv: cannot be written" in done.err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("old.json", "precious")]


@pytest.mark.parametrize("words", ["ct.json --markdown", "--markdown ct.json", "ct.json --markdown -v"])
def test_markdown_without_a_file_is_printed_alone(cli, result, words):
    assert cli("report", *words.split()).out == Report.load(result).to_markdown()


def test_report_writes_its_page_but_not_over_a_foreign_one(cli, result):
    page = result.with_suffix(".html")
    assert "Is loading my problem?" in cli("report", result).out
    assert "<svg" in page.read_text("utf-8")
    page.write_text("mine")
    assert "--html" in cli("report", result).err
    assert page.read_text() == "mine"


def test_compare_guards_a_job(cli, result):
    slower = json.loads(result.read_text())
    for repeat in slower["trials"][0]["repeats"]:
        repeat["seconds"] *= 3
    Path("slower.json").write_text(json.dumps(slower))
    assert cli("compare", result, "slower.json").status == 0
    assert cli("compare", result, "slower.json", "--fail-below", "0.8").status == 1
    assert cli("compare", "slower.json", result, "--fail-below", "0.8").status == 0


def test_inspect_summarises_and_says_what_is_estimated(cli, clips, monkeypatch):
    (clips / "README.md").write_text("words")
    out = cli("inspect", clips).out
    for part in ("wav (12)", "1x4000 to 1x12800", "8,000 Hz", "README.md"):
        assert part in out
    assert "estimated" not in out
    monkeypatch.setattr("iobench.cli.inspect._MOST_ITEMS", 4)
    assert "estimated from 4 random" in cli("inspect", clips).out


@pytest.fixture
def features(tmp_path):
    import torch

    (folder := tmp_path / "features").mkdir()
    for n in range(3):
        torch.save({"mel": torch.ones(8, 10 + n), "units": torch.arange(5), "speaker": n}, folder / f"{n}.pt")
    return folder


def test_inspect_describes_each_field_of_a_sample(cli, features):
    out = cli("inspect", features).out
    for part in ("3, each of 2 items", "mel: 8x10 to 8x12, typically 8x11, float32", "units: 5, int64"):
        assert part in out
    assert "Labels     speaker\n" in out


def test_a_crop_that_suits_one_field_alone_says_how_to_choose_it(cli, features):
    done = cli("run", features, "--crop", "8,4")
    assert done.status == 1 and "--pattern" in done.err


def test_check_lists_each_broken_file_and_escapes_its_name(cli, clips, rng):
    assert cli("inspect", clips, "--check").status == 0
    (clips / "\x1b[31m\n.wav").write_bytes(b"RIFF")
    for name in ("cut.wav", "cut.ogg", "cut.flac"):
        soundfile.write(clips / name, rng.uniform(-0.5, 0.5, 80_000), 8000)
        os.truncate(clips / name, (clips / name).stat().st_size * 2 // 3)
    done = cli("inspect", clips, "--check")
    broken = [line for line in done.out.splitlines() if line.startswith("Broken")]
    assert done.status == 1
    assert [re.search(r"clips/(.*?):", line)[1] for line in broken] == [
        "\\x1b[31m\\n.wav",
        "cut.flac",
        "cut.ogg",
        "cut.wav",
    ]
    assert "4 of 16" in done.err


def test_check_reads_a_large_array_in_tiles_to_its_last_chunk(cli, tmp_path, rng, monkeypatch):
    import zarr

    monkeypatch.setattr(inspection, "_TILE_BYTES", 1024)
    zarr.create_array("a.zarr", data=rng.normal(size=(20, 30)), chunks=(8, 8))
    Path("a.zarr/c/2/3").write_bytes(b"damaged")
    done = cli("inspect", "a.zarr", "--check", "--jobs", "1")
    assert "8x8" in done.out
    assert (done.status, done.out.count("Broken")) == (1, 1)


def test_verify_passes_a_conversion_and_names_what_differs(cli, clips):
    assert cli("convert", clips, "result", "--to", "flac", "--jobs", "1").status == 0
    assert cli("verify", clips, "result").out == "result matches the source: 12 arrays.\n"
    soundfile.write(clips / "id0/00.wav", np.zeros(4000), 8000)
    assert cli("verify", "result").out == "result matches its stored checksums: 12 arrays.\n"
    done = cli("verify", clips, "result")
    assert (done.status, done.out) == (1, "")
    assert "id0/00.wav: differs" in done.err
    Path("result/id1/05.flac").write_bytes(Path("result/id1/06.flac").read_bytes())
    done = cli("verify", "result")
    assert (done.status, "id1/05.flac" in done.err) == (1, True)


def test_synth_prints_a_run_line_that_runs_and_writes_every_output(cli):
    line = cli("synth", "speech", "my $clips", "--count", "3").out.splitlines()[-1]
    flags = ["--budget=3s", "--scratch=.", "--json=r.json", "--markdown=r.md", "--csv=r.csv", "--verbose"]
    done = cli(*shlex.split(line)[1:], *flags)
    report = Report.load("r.json")
    assert (report.dataset.items, done.out) == (3, report.to_text(verbose=True) + "\n")
    assert (Path("r.md").read_text(), Path("r.csv").read_text()) == (report.to_markdown(), report.to_csv())


def test_demo_removes_its_data_and_says_so(cli, result, monkeypatch):
    paths = []
    monkeypatch.setattr("iobench.cli.demo._CLIPS", 3)
    monkeypatch.setattr(study, "run", lambda path, *_, **__: paths.append(path) or Report.load(result))
    assert "temporary" in cli("demo", "--budget", "5s").err
    assert not Path(paths[0]).parent.exists()


def test_ctrl_c_is_one_message(cli, monkeypatch):
    def interrupt(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(study, "run", interrupt)
    done = cli("run", "data")
    assert (done.status, done.err.lstrip()) == (130, "iobench: interrupted\n")  # older typers end the line


@pytest.mark.parametrize("flag", ["--markdown", "--csv=trials.csv"])
def test_a_closed_pipe_ends_quietly(result, flag):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "iobench", "report", result, flag]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, cwd=result.parent)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        ("--help", {"numpy", "torch"}),
        ("inspect a.npy --check", {"torch", "librosa"}),
        ("convert a.npy a.zarr", {"torch", "librosa"}),
        ("report ct.json", {"torch", "librosa"}),
    ],
)
def test_commands_import_only_what_they_need(tmp_path, result, words, unwanted):
    np.save(tmp_path / "a.npy", np.arange(9))
    command = [sys.executable, "-X", "importtime", "-m", "iobench", *words.split()]
    log = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path).stderr
    imported = set(re.findall(r"\| +(\w+)", log))
    assert "typer" in imported
    assert not imported & unwanted


@pytest.mark.parametrize(
    ("module", "function"),
    [(run, iobench.run), (convert, iobench.convert), (verify, iobench.verify), (synth, synthesize)],
)
def test_the_command_and_the_library_have_the_same_defaults(module, function):
    flags = inspect.signature(module.command).parameters
    for name, parameter in inspect.signature(function).parameters.items():
        if name != "progress" and parameter.kind is not parameter.VAR_KEYWORD:
            assert flags[{"executor": "scheduler"}.get(name, name)].default == parameter.default, name


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs/reference.md").read_text("utf-8")
    for name, command in typer.main.get_command(app).commands.items():
        assert f"iobench {name}" in manual
        for flag in (option.opts[0] for option in command.params if option.opts[0].startswith("--")):
            assert re.search(rf"{flag}\b", manual), f"{name} {flag}"


@pytest.mark.parametrize("step", [1, 2])
def test_a_widened_dtype_is_named_by_inspect_and_as_a_conversions_loss(cli, step):
    import torch

    torch.save(torch.ones(8, 8, dtype=torch.bfloat16)[:, ::step], "a.pt")
    assert "a Dataset gives bfloat16" in cli("inspect", "a.pt").out
    done = cli("convert", "a.pt", "a.zarr", "--dry-run")
    assert "bfloat16" in done.out + done.err
    torch.save(torch.ones(8, 8), "b.pt")
    assert "bfloat16" not in cli("inspect", "b.pt").out
