"""The manual's examples run as they stand, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """A block that starts by naming itself a script is a trainer's recipe, which tests/trainers runs."""
    return re.findall(r"^```python\n(?!# \w+\.py\n)(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: str(page.relative_to(ROOT)))
@pytest.mark.slow
def test_the_examples_run_in_order_in_an_empty_folder(page, tmp_path):
    (tmp_path / "examples.py").write_text("\n".join(examples(page)))
    (tmp_path / "empty").mkdir()
    ran = subprocess.run(
        [sys.executable, "../examples.py"], cwd=tmp_path / "empty", capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr


def test_links_lead_to_files_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    listed = set(re.findall(r"\(docs/(\w+\.md)\)", PAGES[0].read_text()))
    assert listed == {page.name for page in (ROOT / "docs").glob("*.md")}
