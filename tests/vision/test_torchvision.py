import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import datasets, transforms

import iobench
from iobench.core.resizing import WINDOW_DRAWS
from iobench.diagnosis.advice.patching import unified_diff
from iobench.results.profile import Draft, LoaderFacts
from tests.training.test_resizing import photo, saved

TRAINER = """\
import time
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

steps = transforms.Compose([transforms.RandomResizedCrop(64), transforms.ToTensor()])
dataset = datasets.ImageFolder("photos", steps)
loader = DataLoader(dataset, batch_size=2, shuffle=True, num_workers=2)
model = torch.nn.Linear(3, 1)
while True:
    for pictures, labels in loader:
        model(pictures[:, :, 0, 0]).sum().backward()
        time.sleep(0.002)
"""


@pytest.fixture
def tree(tmp_path):
    for item, sides in enumerate([(375, 500), (333, 211), (90, 401), (640, 641)]):
        saved(
            photo(*sides, item).convert("L" if item == 1 else "RGB"), tmp_path / f"tree/{item % 2}/{item}.jpg"
        )
    return tmp_path / "tree"


@pytest.mark.parametrize("sides", [(375, 500), (40, 600), (600, 40)])
@pytest.mark.parametrize("bounds", [((0.08, 1), (3 / 4, 4 / 3)), ((0.9, 1), (0.5, 1))])
def test_windows_are_distributed_as_those_of_random_resized_crop(sides, bounds):
    torch.manual_seed(0)
    theirs = [transforms.RandomResizedCrop.get_params(torch.empty(sides), *bounds) for _ in range(3000)]
    crop, rng = iobench.ResizedCrop(224, *bounds), np.random.default_rng(0)
    windows = (crop.window(sides, rng.random(WINDOW_DRAWS)) for _ in range(3000))
    ours = [(a.start, b.start, a.stop - a.start, b.stop - b.start) for a, b in windows]
    assert all(stats.ks_2samp(*pair).pvalue > 1e-3 for pair in zip(zip(*ours), zip(*theirs)))


@pytest.mark.parametrize("size, side", [(256, 224), (200, 233), ((350, 330), 63)])
def test_resize_and_centre_crop_give_image_folders_samples(tree, size, side):
    steps = [transforms.Resize(size), transforms.CenterCrop(side), transforms.PILToTensor()]
    ours = iobench.Dataset(tree, iobench.CenterCrop(side), resize=size, label="label")
    for sample, (picture, label) in zip(
        ours, datasets.ImageFolder(tree, transforms.Compose(steps)), strict=True
    ):
        assert (sample["data"].shape, sample["label"]) == (picture.shape, label)
        assert (sample["data"].float() - picture).abs().mean() < 0.5


def test_image_folder_reads_the_smaller_copy_unchanged(tree, tmp_path):
    iobench.convert(tree, tmp_path / "small", resize=80)
    copy, original = (
        datasets.ImageFolder(tmp_path / "small"),
        datasets.ImageFolder(tree, transforms.Resize(80)),
    )
    assert (copy.classes, copy.targets) == (original.classes, original.targets)
    for (ours, _), (theirs, _) in zip(copy, original, strict=True):
        assert np.abs(np.asarray(ours, float) - theirs).mean() < 8


def test_profile_tries_a_draft_in_image_folder_and_patches_it_in(tmp_path):
    first = saved(photo(1500, 2000, coarse=400), tmp_path / "photos/a/0.jpg")
    for item in range(1, 2000):
        first.with_stem(str(item)).hardlink_to(first)
    (tmp_path / "train.py").write_text(TRAINER)
    flags = ["--budget", "20s", "--json", "result.json"]
    subprocess.run([sys.executable, "-m", "iobench", "profile", *flags, "train.py"], cwd=tmp_path, check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    (draft,) = (trial["setup"]["draft"] for trial in result["trials"] if trial["setup"]["draft"])
    assert draft["file"].endswith("folder.py") and draft["distance"] < 1.5

    facts = LoaderFacts.model_validate(result["loader"])
    diff = unified_diff(facts, facts.setup.model_copy(update={"draft": Draft(**draft)}), "", tmp_path)
    subprocess.run(["git", "apply"], input=diff, text=True, cwd=tmp_path, check=True)
    patched = (tmp_path / "train.py").read_text().partition("while True")[0]
    code = f"{patched}print(min(dataset.loader(dataset.samples[0][0]).size))"
    side = int(
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True).stdout
    )
    assert draft["side"] <= side <= 750
