import graphlib
import subprocess
import sys
import zipfile
from pathlib import Path

import grimp

import iobench

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_only_the_package(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "-nw", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert {name.partition("/")[0] for name in names} == {
        "iobench",
        f"iobench_ml-{iobench.__version__}.dist-info",
    }
    sources = [path for path in (ROOT / "iobench").rglob("*.*") if "__pycache__" not in path.parts]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= set(names)
    assert "iobench/py.typed" in names


def test_opening_and_converting_import_neither_torch_nor_librosa(clips, tmp_path):
    code = f"""if True:
        import sys, iobench
        assert "numpy" not in sys.modules
        iobench.open({str(clips)!r}).read(0)
        iobench.convert({str(clips)!r}, {str(tmp_path / "out.zarr")!r})
        print(sorted({{"torch", "librosa"}} & set(sys.modules)))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_no_module_hides_a_public_name():
    modules = {path.stem for path in (ROOT / "iobench").iterdir()}
    assert not modules & set(iobench.__all__)
    assert all(hasattr(iobench, name) for name in iobench.__all__)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("iobench", cache_dir=None)
    # Accelerate's hook has to know the Loader, which installs it on demand.
    graph.remove_import(importer="iobench.training.loader", imported="iobench.training.accelerated")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    del imports["iobench"]  # it loads the public names on first use
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which lists the circle
