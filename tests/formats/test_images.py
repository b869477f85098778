"""Pillow and tifffile are the oracles."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps

import iobench

RNG = np.random.default_rng(0)
COLOURS = RNG.integers(0, 256, (40, 56, 4), np.uint8)
MODES = dict(
    jpg="L RGB CMYK", png="1 L LA P RGB RGBA I;16", webp="RGB RGBA", bmp="RGB", tif="L P RGB RGBA I;16"
)
REGIONS = [None, np.s_[:, 3:33, 17:50], np.s_[-1, 20:], np.s_[..., 5]]


def picture(mode):
    if mode == "I;16":
        return Image.fromarray(COLOURS.view(np.uint16)[..., 0].copy())
    return Image.fromarray(COLOURS if "A" in mode else COLOURS[..., :3]).convert(mode)


def channels_first(image):
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def assert_reads_as(path, expected):
    reader = iobench.open(path)
    for region in REGIONS:
        np.testing.assert_array_equal(reader.read(0, region), expected[region or ...], strict=True)


@pytest.mark.parametrize(
    "name",
    [f"{mode}.{suffix}" for suffix, modes in MODES.items() for mode in modes.split()],
)
def test_an_image_reads_as_pillow_reads_it(name, tmp_path):
    picture(name.partition(".")[0]).save(tmp_path / name)
    with Image.open(tmp_path / name) as image:
        assert_reads_as(tmp_path / name, channels_first(image.convert("RGB") if "CMYK" in name else image))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied(suffix, orientation, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[0x0112] = orientation
    picture("RGB").save(path, exif=exif)
    with Image.open(path) as image:
        assert_reads_as(path, channels_first(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_colour_of_16_bits_keeps_them(channels, tmp_path):
    values = RNG.integers(0, 2**16, (40, 56, channels), np.uint16)
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(values))
    assert_reads_as(tmp_path / "deep.png", values.transpose(2, 0, 1))


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
@pytest.mark.parametrize("layout", [dict(tile=(16, 32)), dict(rowsperstrip=7), dict(byteorder=">")], ids=str)
@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((5, 40, 56), dict(photometric="minisblack"), (0, 1, 2)),
        ((40, 56, 3), dict(photometric="rgb"), (2, 0, 1)),
        ((3, 40, 56), dict(photometric="rgb", planarconfig="separate"), (0, 1, 2)),
        ((40, 56, 7), dict(photometric="minisblack", planarconfig="contig"), (2, 0, 1)),
        ((6, 40, 56, 3), dict(photometric="rgb"), (3, 0, 1, 2)),
        ((2, 35, 40, 56), dict(photometric="minisblack"), (0, 1, 2, 3)),
    ],
)
def test_stacks_tiles_and_strips(shape, options, axes, layout, compression, tmp_path):
    values = RNG.integers(0, 2**16, shape, np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, compression=compression, **options, **layout)
    assert_reads_as(tmp_path / "a.tif", values.transpose(axes))


def test_a_mixed_folder_batches_and_masks_keep_their_indices(tmp_path):
    names = ["CMYK.jpg", "L.jpg", "LA.png", "P.png", "P.tif", "RGB.jpg", "RGBA.png", "1.png"]
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
    for number, name in enumerate(names):
        picture(name.partition(".")[0]).save(tmp_path / f"images/{number}{name}")
        picture("PL"[number % 2]).save(tmp_path / f"masks/{number}{name.partition('.')[0]}.png")
    dataset = iobench.Dataset({name: tmp_path / name for name in ("images", "masks")})
    (batch,) = iobench.Loader(dataset, 8, shuffle=False)
    for number, name in enumerate(names):
        with Image.open(tmp_path / f"images/{number}{name}") as image:
            np.testing.assert_array_equal(batch["images"][number], channels_first(image.convert("RGB")))
        np.testing.assert_array_equal(batch["masks"][number], channels_first(picture("PL"[number % 2])))
    assert batch["images"].dtype == torch.uint8


@pytest.mark.parametrize("above", [[""], ["data/"], ["train/", "val/"]])
def test_class_folders_are_numbered_in_sorted_order(above, tmp_path):
    for path in (tmp_path / f"{top}{name}.png" for top in above for name in ("dog/1", "Cat/x/1", "ant/1")):
        path.parent.mkdir(parents=True)
        picture("L").save(path)
    labels = iobench.open(tmp_path).labels
    assert dict(zip(labels["class"], labels["label"])) == {"Cat": 0, "ant": 1, "dog": 2}
    assert ("split" in labels) == (len(above) > 1)
    assert iobench.Dataset(tmp_path, label="label", pattern="dog/*")[0]["label"] == 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_a_cut_image_is_damaged(suffix, tmp_path):
    picture("RGB").save(path := tmp_path / f"a.{suffix}")
    data = path.read_bytes()
    for size in (0, 20, len(data) // 2):
        path.write_bytes(data[:size])
        with pytest.raises(iobench.DamagedError, match=path.name):
            iobench.open(path).read(0)


@pytest.fixture
def mixed(tmp_path):
    (folder := tmp_path / "mixed").mkdir()
    for number in range(70):
        Image.new("L" if number % 3 else "RGB", (40, 30), number).save(folder / f"{number}.png")
    return folder


def test_grey_among_colour_is_not_converted_to_arrays_that_no_longer_batch(mixed, tmp_path):
    with pytest.raises(iobench.Error, match="use --to tar"):
        iobench.convert(mixed, tmp_path / "a.zarr")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixed", "fields"])
def test_a_run_drops_no_contender(kind, mixed, tmp_path):
    if kind == "fields":
        (tmp_path / kind).mkdir()
        for number in range(70):
            tensors = {"a": torch.zeros(4), "b": torch.randn(5 + number, 8).bfloat16()}
            torch.save(tensors, tmp_path / f"{kind}/{number}.pt")
    result = iobench.run(tmp_path / kind, (16, 16) if kind == "mixed" else None, budget=10)
    assert [contender.dropped for contender in result.contenders if contender.dropped] == []
    assert "iobench" in {trial.contender for trial in result.trials}
