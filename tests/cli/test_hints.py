"""On the command line a hint names a flag."""

import ast
import re
from pathlib import Path

import pytest

import iobench
from iobench.cli.console import with_flags


def test_a_hint_names_the_flag_and_leaves_the_file_name_alone(cli, tmp_path):
    name = "one with column=; root=.csv"
    (tmp_path / name).write_text("mix,clean\na.wav,b.wav\n")
    error = cli("inspect", name).err
    assert name in error
    assert error.endswith("choose one with --column NAME\n")
    with pytest.raises(iobench.Error, match=r"choose one with column=$"):
        iobench.open(tmp_path / name)


def test_every_hint_about_a_source_is_translated():
    argument = re.compile(r" (column|root|pattern|unpack|rows|dtype|shape)=|(its|their) dtype")
    for folder in ("sources", "formats", "survey", "conversion"):
        for path in Path(iobench.__file__).with_name(folder).rglob("*.py"):
            nodes = list(ast.walk(ast.parse(path.read_text())))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            for node in nodes:
                if (
                    isinstance(node, ast.Constant)
                    and node not in docstrings
                    and not str(node.value).startswith(("Not cast", "import "))
                ):
                    assert not argument.search(with_flags(str(node.value))), path
