import functools
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps

from iobench.probe.drafting import draftable
from tests.training.test_resizing import photo, saved

SIDE = (64, 64)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    return [saved(photo(900, 1200, item, coarse=300), folder / f"{item}.jpg") for item in range(3)]


def random_half(image):
    left, top = (int(torch.randint(side // 2, ())) for side in image.size)
    return image.crop((left, top, left + image.width // 2, top + image.height // 2)).resize(SIDE), 7


def random_window(image):
    left, top = (random.randrange(side - 700) for side in image.size)
    return image.crop((left, top, left + 700, top + 700)).resize(SIDE), 7


def found_for(paths, transform, *, draws=False):
    def load(path):
        image, label = transform(Image.open(path).convert("RGB"))
        return np.asarray(image), label

    return draftable([functools.partial(load, path) for path in paths], draws=draws).get("draftable")


@pytest.mark.parametrize(
    "transform, draws, side",
    [
        (lambda image: (image.resize(SIDE), 7), False, 64),
        (lambda image: (ImageOps.fit(image, SIDE).filter(ImageFilter.BLUR), 7), False, 64),
        (random_half, True, 128),
    ],
)
def test_a_draft_is_offered_where_only_a_pictures_proportions_count(paths, transform, draws, side):
    draft = found_for(paths, transform, draws=draws)
    assert (draft["file"], draft["name"]) == (__file__, "open")
    assert side <= draft["side"] <= 2 * side and 0 < draft["distance"] < 1.5
    assert Image.open(paths[0]).size == (1200, 900)


@pytest.mark.parametrize(
    "transform, draws",
    [
        (lambda image: (image.crop((0, 0, 64, 64)), 7), False),
        (lambda image: (image.crop((100, 100, 800, 800)).resize(SIDE), 7), False),
        (lambda image: (image.resize((image.width // 8, image.height // 8)), 7), False),
        (lambda image: (image.resize((800, 600)), 7), False),
        (lambda image: (image.resize(SIDE), 500 / image.width), False),
        (lambda image: (image.filter(ImageFilter.BoxBlur(3)).resize(SIDE), 7), False),
        (lambda image: (image.resize(SIDE), np.zeros(image.size, bool)), False),
        (random_window, True),
    ],
)
def test_none_is_offered_where_pixels_are_counted(paths, transform, draws):
    assert found_for(paths, transform, draws=draws) is None
