import csv
import getpass
import io
import json
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from iobench import Error
from iobench.report.display import Report


def texts(report):
    return [
        report.to_text(),
        report.to_text(verbose=True),
        report.to_markdown(),
        report.to_csv(),
        report.to_html(),
    ]


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("schema-1-*.json")), ids=lambda p: p.name)
def test_schema_1_files_open_and_only_code_is_wider_than_80_columns(path):
    report = Report.load(path)
    code = "\n".join(f"{step.command}\n{step.code}" for step in report.verdict.steps).splitlines()
    for text in (str(report), report.to_text(verbose=True)):
        assert [line for line in text.splitlines() if len(line) > 80 and line not in code] == []
        assert set(code) <= set(text.splitlines())


def test_a_later_schema_is_refused(stored, tmp_path):
    (tmp_path / "later.json").write_text(json.dumps({**stored(), "schema": 99}))
    with pytest.raises(Error, match="upgrade"):
        Report.load(tmp_path / "later.json")


def test_the_first_screen_answers_the_three_questions(ct):
    screen = "\n".join(repr(ct).splitlines()[:24])
    for part in ("Is loading my problem?", "Why?", "What do I run next?", ct.verdict.steps[-1].command):
        assert part in screen


def test_forecasts_and_assumptions_are_marked(ct, stored):
    assert "Epoch ~60 s ~5 s" in " ".join(str(ct).split())
    assert "Given    crop 96,128,128" in str(ct)
    assert "Assumed  batches of 2" in str(ct)
    speech = " ".join(str(Report.model_validate(stored("speech"))).split())
    assert "busy 16% 80%" in speech
    assert "step 53 ms 2.5 ms" in speech


@pytest.mark.parametrize("fault", ["failed", "dropped"])
def test_failed_trials_and_dropped_contenders_show_no_figure(stored, fault):
    result = stored()
    for trial in result["trials"]:
        if trial["contender"] == "iobench" and trial["cache"] == "cold":
            trial.update(samples_per_s=777_000, low=777_000, high=777_000, disk_bytes_per_sample=777_000)
            trial["cache_check"] = "failed" if fault == "failed" else "verified"
    result["contenders"][1]["dropped"] = "its output differs" if fault == "dropped" else None
    for text in texts(Report.model_validate(result)):
        assert not any(figure in text for figure in ("777,000", "777000.", "777 KB"))
        assert ("failed" if fault == "failed" else "its output differs") in text or text.startswith(
            '"contender"'
        )


def test_unverified_cold_trials_are_labelled(stored):
    result = json.loads(json.dumps(stored()).replace('"verified"', '"unverified"'))
    report = Report.model_validate(result)
    assert "cold?" in str(report)
    assert all("unverified" in text for text in texts(report))


@pytest.mark.parametrize(("bottleneck", "caches"), [("none", ["warm"]), ("unknown", [])])
def test_results_without_steps_or_cold_trials_render(stored, bottleneck, caches):
    result = stored()
    result["verdict"].update(
        bottleneck=bottleneck, steps=[], now=result["verdict"]["now"] if caches else None
    )
    result.update(trials=[trial for trial in result["trials"] if trial["cache"] in caches], curve=[])
    text, *_, page = texts(Report.model_validate(result))
    for shown in (text, page):
        assert "No cold trials" in shown
        assert ("keep the loader as it is" in shown) == (bottleneck == "none")


def test_hostile_names_stay_text(hostile):
    terminal, _, markdown, _, page = every = texts(hostile)
    assert not any("\x1b" in text for text in every)
    assert "<b>[red]=1+1 $(x)'" in terminal
    assert "<b>[red]" not in page
    assert "&lt;b&gt;[red]=1+1 $(x)'$\\frac$" in page[page.index("<svg") : page.index("</svg>")]
    rendered = MarkdownIt().enable("table").render(markdown)
    assert "<td>&lt;b&gt;[red]=1+1 $(x)'$\\frac$|`" in rendered


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_printed_command_passes_hostile_names_unchanged(hostile):
    line = next(line for line in str(hostile).splitlines() if line.startswith("iobench convert"))
    script = f"iobench() {{ printf '%s\\n' \"$@\"; }}; {line}"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == shlex.split(hostile.verdict.steps[-1].command)[1:]


def test_markdown_holds_no_user_host_or_absolute_path(hostile, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "frank")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.example.org")
    verdict = hostile.verdict.model_copy(update={"reason": "frank@gpu7 filled /dev/shm at 5 samples/s"})
    markdown = hostile.model_copy(update={"verdict": verdict}).to_markdown()
    for secret in (
        "alice",
        "scans",
        "Bob",
        "Smith",
        "Carol",
        "Jones",
        "dave",
        "erin",
        "frank",
        "gpu7",
        " /",
        "'/",
    ):
        assert secret not in markdown
    assert "iobench convert DATASET DESTINATION.zarr --root ROOT" in markdown
    assert "5 samples/s" in markdown


def test_csv_has_every_trial_and_no_formula(stored):
    result = json.loads(json.dumps(stored()).replace('"numpy"', '"=1+1"'))
    rows = list(csv.DictReader(io.StringIO(Report.model_validate(result).to_csv())))
    assert [float(row["samples_per_s"]) for row in rows] == [t["samples_per_s"] for t in result["trials"]]
    assert rows[0]["contender"] == "'=1+1"


def test_a_notebook_keeps_its_own_style(ct):
    fragment = ct._repr_html_()
    assert fragment.count("<style") == 1
    assert "<body" not in fragment
    rules = fragment.partition("<style>")[2].partition("</style>")[0].strip().splitlines()
    assert all(
        part.strip().startswith(".iobench") for rule in rules for part in rule.split("{")[0].split(",")
    )


def test_text_needs_no_matplotlib():
    path = Path(__file__).parent / "schema-1-ct.json"
    script = (
        f"import sys; from iobench.report.display import Report; repr(Report.load({str(path)!r})); "
        "assert 'matplotlib' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
