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


def in_a_library(code):
    """Such code is judged only by what it does."""
    return eval(compile(f"lambda image: {code}", "/site-packages/library.py", "eval"), globals())


def anywhere(image, width, height):
    left, top = random.randrange(image.width - width), int(torch.randint(image.height - height, ()))
    return image.crop((left, top, left + width, top + height)).resize(SIDE), 7


anywhere.__code__ = anywhere.__code__.replace(co_filename="/site-packages/library.py")


def centre(image):
    return 900 / image.width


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
        (in_a_library("anywhere(image, image.width // 2, image.height // 2)"), True, 128),
    ],
)
def test_a_draft_is_offered_where_only_a_pictures_proportions_count(paths, transform, draws, side):
    draft = found_for(paths, transform, draws=draws)
    assert (draft["file"], draft["name"]) == (__file__, "open") and not draft["objection"]
    assert side <= draft["side"] <= 2 * side and 0 < draft["distance"] < 1.5
    assert Image.open(paths[0]).size == (1200, 900)


@pytest.mark.parametrize(
    "transform, draws",
    [
        (in_a_library("(image.crop((100, 100, 800, 800)).resize(SIDE), 7)"), False),
        (in_a_library("(image.resize((image.width // 8, image.height // 8)), 7)"), False),
        (in_a_library("(image.resize(SIDE), 500 / image.width)"), False),
        (in_a_library("(image.filter(ImageFilter.BoxBlur(3)).resize(SIDE), 7)"), False),
        (in_a_library("(image.resize(SIDE), np.zeros(image.size, bool))"), False),
        (in_a_library("anywhere(image, 700, 700)"), True),
        (lambda image: ((image if SIDE else image.crop((9, 9, 99, 99))).resize(SIDE), 7), False),
        (lambda image: (image.resize(SIDE), 7 if SIDE else centre(image)), False),
    ],
)
def test_it_is_objected_to_where_any_sample_may_count_pixels(paths, transform, draws):
    assert "in pixels" in found_for(paths, transform, draws=draws)["objection"]


@pytest.mark.parametrize(
    "transform", [lambda image: (image.crop((0, 0, 64, 64)), 7), lambda image: (image.resize((800, 600)), 7)]
)
def test_none_is_offered_where_pictures_are_hardly_shrunk(paths, transform):
    assert found_for(paths, transform) is None
