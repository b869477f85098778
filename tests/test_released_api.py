"""What a release has offered stays: each name, each argument in its place with its default, and each flag."""

import inspect
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import typer

import iobench
from iobench.cli import app

RELEASED = json.loads(Path(__file__).with_name("released_api.json").read_text())


def parameters_of(function):
    return [
        [p.name, p.kind.name, "a function" if inspect.isfunction(p.default) else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def flags_of(command):
    group = typer.main.get_command(app)
    return {
        " ".join([*p.opts, *p.secondary_opts]): [p.param_type_name, p.required, repr(p.default)]
        for p in (group.commands[command] if command else group).params
    }


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_released_call_means_the_same(name):
    released, now = RELEASED["signatures"][name], parameters_of(pkgutil.resolve_name(name))
    positional = [parameter for parameter in released if parameter[1].startswith("POSITIONAL")]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in released if parameter not in now] == []
    required = [p for p in now if p[2] == repr(inspect.Parameter.empty) and not p[1].startswith("VAR")]
    assert [parameter for parameter in required if parameter not in released] == []


@pytest.mark.parametrize("name", RELEASED["members"])
def test_a_released_class_or_module_keeps_its_members(name):
    owner = pkgutil.resolve_name(name)
    annotated = [inspect.get_annotations(base) for base in getattr(owner, "__mro__", ())]
    assert set(RELEASED["members"][name]) <= set(dir(owner)).union(*annotated)


@pytest.mark.parametrize("name", RELEASED["abstract"])
def test_a_released_plugin_needs_no_further_method(name):
    assert pkgutil.resolve_name(name).__abstractmethods__ <= set(RELEASED["abstract"][name])


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_released_command_keeps_its_flags(command):
    released, now = RELEASED["flags"][command], flags_of(command)
    assert {name: now.get(name) for name in released} == released
    arguments = [[name for name in flags if flags[name][0] == "argument"] for flags in (released, now)]
    assert arguments[0] == arguments[1]
    assert not any(now[name][1] for name in now.keys() - released.keys())


def test_the_source_options_and_the_fields_of_what_is_returned_stay(tmp_path):
    np.arange(12, dtype="u1").tofile(path := tmp_path / "a.bin")
    options = dict(
        pattern="*", root=None, column=None, rows=True, dtype="u1", shape=(5, 2), offset=2, order="F"
    )
    assert iobench.open(path, **options).read(1).tolist() == [3, 8]
    returned = {
        "array": iobench.array(path, **options),
        "convert": iobench.convert(path, tmp_path / "a.zarr", **options),
        "verify": iobench.verify(path, tmp_path / "a.zarr", **options),
    }
    for name, value in returned.items():
        assert set(RELEASED["returned"][name]) <= set(dir(value)), name
    assert issubclass(iobench.TruncatedWarning, iobench.Error)
    assert issubclass(iobench.TruncatedWarning, UserWarning)
