"""On the command line a hint names a flag."""

import ast
import re
from pathlib import Path

import pytest

import iobench
from iobench.core.hints import option, spelled_as_flags
from iobench.system.workers import Workers


def test_a_hint_names_the_flag_and_leaves_the_file_name_alone(cli, tmp_path):
    name = "one with column=; root=.csv"
    (tmp_path / name).write_text("mix,clean\na.wav,b.wav\n")
    error = cli("inspect", name).err
    assert name in error
    assert error.endswith("choose one with --column NAME\n")
    with pytest.raises(iobench.Error, match=r"choose one with column=$"):
        iobench.open(tmp_path / name)


@pytest.mark.parametrize(
    ("arguments", "in_python", "as_flag"),
    [
        (("sample_rate",), "sample_rate=", "--sample-rate HZ"),
        (("exclude", "*.txt"), "exclude='*.txt'", "--exclude '*.txt'"),
        (("unpack", False), "unpack=False", "--no-unpack"),
    ],
)
def test_an_option_is_spelled_for_its_caller(arguments, in_python, as_flag):
    with spelled_as_flags():
        assert option(*arguments) == as_flag
    assert option(*arguments) == in_python


def test_a_worker_process_spells_as_its_parent_does():
    tasks = [("task", ("pattern",))]
    with Workers(jobs=2) as workers:
        with spelled_as_flags():
            assert dict(workers.run(option, tasks, size_bytes=2**40)) == {"task": "--pattern GLOB"}
        assert dict(workers.run(option, tasks, size_bytes=2**40)) == {"task": "pattern="}


def test_no_hint_about_a_source_spells_its_option_itself():
    names = "pattern|exclude|column|split|segments|kinds|root|unpack|rows|dtype|shape"
    argument = re.compile(rf" ({names})=|(give its|needs its|given their) dtype")
    for folder in ("sources", "formats", "reading", "survey", "conversion"):
        for path in Path(iobench.__file__).with_name(folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if isinstance(node, ast.Constant) and node not in docstrings:
                    text = str(node.value)
                    assert text.startswith("import ") or not argument.search(text), path
