import logging
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

from iobench.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run the command in this process, in the test's own folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(logging.getLogger("iobench"), "handlers", [])

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["iobench", *map(str, words)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as leaving:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=leaving.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def result(tmp_path):
    return Path(shutil.copy(Path(__file__).parents[1] / "report/schema-1-ct.json", tmp_path / "ct.json"))
