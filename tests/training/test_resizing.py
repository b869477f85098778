import io
import math
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps
from scipy import stats

import iobench
from iobench import CenterCrop, Dataset, Loader, ResizedCrop
from iobench.core.resizing import WINDOW_DRAWS
from iobench.formats.images import jpeg

METHODS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC, "nearest": Image.NEAREST}


def photo(height, width, seed=0, coarse=40, grain=16):
    rng = np.random.default_rng(seed)
    smooth = rng.integers(0, 256 - grain, (height // coarse + 2, width // coarse + 2, 3), np.uint8)
    smooth = np.asarray(Image.fromarray(smooth).resize((width, height)))
    return Image.fromarray(np.minimum(smooth, 255 - grain) + rng.integers(0, grain, smooth.shape, np.uint8))


def classes(height, width, seed=0):
    blocks = np.random.default_rng(seed).choice(np.uint8([0, 7, 200]), (9, 11))
    return Image.fromarray(blocks).resize((width, height), Image.NEAREST)


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def planes(image):
    values = np.asarray(image)
    return values[None] if values.ndim == 2 else values.transpose(2, 0, 1)


def distance(tensor, image):
    assert tuple(tensor.shape) == planes(image).shape
    return np.abs(tensor.numpy().astype(float) - planes(image)).mean()


def shorter_side(image, side, method=Image.BILINEAR):
    short = min(image.size)
    return image.resize([int(side * length / short) for length in image.size], method)


def window_of(crop, image, seed, row=0):
    fractions = np.random.default_rng((seed, row)).random(1 + WINDOW_DRAWS)
    rows, columns = crop.window((image.height, image.width), fractions)
    return columns.start, rows.start, columns.stop, rows.stop


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    "options", [dict(subsampling=0), dict(subsampling=1, progressive=True), dict(restart_marker_rows=1)]
)
@pytest.mark.parametrize("sides, size, most", [((131, 203), (96, 80), 0.5), ((803, 1101), (40, 56), 1.5)])
def test_a_resized_crop_of_a_jpeg_is_pillows(tmp_path, orientation, options, sides, size, most):
    (exif := Image.Exif())[0x0112] = orientation
    path = saved(photo(*sides, coarse=sides[0] // 4), tmp_path / "a.jpg", exif=exif, quality=90, **options)
    upright, crop = ImageOps.exif_transpose(Image.open(path)), ResizedCrop(size)
    for seed in range(4):
        expected = upright.crop(window_of(crop, upright, seed)).resize(size[::-1], Image.BILINEAR)
        assert distance(Dataset(path, crop, seed=seed)[0], expected) < most


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_leaving_out_the_rows_below_a_window_changes_no_pixel(progressive, subsampling):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (70, 50, 3), np.uint8))
    noise.save(file := io.BytesIO(), "JPEG", progressive=progressive, subsampling=subsampling)
    whole = planes(Image.open(file))
    for rows in range(1, 71):
        box = slice(0, rows), slice(0, 50)
        top = jpeg.resized(file.getvalue(), whole.shape, box, box, (rows, 50), "bilinear")
        np.testing.assert_array_equal(top, whole[:, :rows])


@pytest.mark.parametrize("coarse, grain, scales", [(400, 4, [8]), (6, 4, None), (400, 250, None)])
def test_fine_detail_is_decoded_at_a_finer_scale(tmp_path, monkeypatch, coarse, grain, scales):
    path = saved(photo(800, 1200, coarse=coarse, grain=grain), tmp_path / "a.jpg", quality=95)
    load, used = jpeg._load, []
    monkeypatch.setattr(jpeg, "_load", lambda data, scale: used.append(scale) or load(data, scale))
    assert distance(Dataset(path, resize=96)[0], shorter_side(Image.open(path), 96)) < 1.5
    assert scales in (None, used)


@pytest.mark.parametrize("interpolation", METHODS)
@pytest.mark.parametrize("side", [23, 90, 200])
@pytest.mark.parametrize(
    "name, mode", [("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.png", "RGB"), ("a.png", "RGBA"), ("a.tif", "F")]
)
def test_resizing_and_then_cropping_is_pillows(tmp_path, name, mode, side, interpolation):
    image = photo(90, 131).convert(mode)
    if mode == "RGBA":
        image.putalpha(photo(90, 131, seed=1).convert("L"))
    path = saved(image, tmp_path / name)
    image = Image.open(path).convert("RGB" if mode == "CMYK" else mode)
    expected = shorter_side(image, side, METHODS[interpolation])
    most = 1.5 if (mode, side) == ("L", 23) else 0.5
    assert distance(Dataset(path, resize=side, interpolation=interpolation)[0], expected) < most
    for size in (side - 3, 9):
        left, top = (round((length - size) / 2) for length in expected.size)
        sample = Dataset(path, CenterCrop(size), resize=side, interpolation=interpolation)[0]
        assert distance(sample, expected.crop((left, top, left + size, top + size))) < most


def test_a_centre_crop_pads_both_ends_and_leaves_torchs_generator_alone(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(1, 15).reshape(2, 7))
    dataset, before = Dataset(tmp_path, CenterCrop((5, 2))), torch.get_rng_state()
    assert dataset[0].tolist() == [[0, 0], [3, 4], [10, 11], [0, 0], [0, 0]]
    assert torch.equal(before, torch.get_rng_state())


def reference_window(rng, height, width):
    """torchvision's documented procedure, with its defaults."""
    for _ in range(10):
        area = height * width * rng.uniform(0.08, 1)
        ratio = math.exp(rng.uniform(math.log(3 / 4), math.log(4 / 3)))
        rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
        if rows <= height and columns <= width:
            return rng.integers(height - rows + 1), rng.integers(width - columns + 1), rows, columns
    columns = round(height * 4 / 3)
    return 0, (width - columns) // 2, height, columns


@pytest.mark.parametrize("height, width", [(75, 100), (20, 200)])
def test_windows_are_distributed_as_torchvisions(tmp_path, height, width):
    np.save(tmp_path / "a.npy", np.indices((height, width)))
    loader = Loader(Dataset(tmp_path, ResizedCrop((height, 2 * height)), length=2000), 500, seed=0)
    places = torch.cat(list(loader)).flatten(2).numpy()
    first, last = places.min(2), places.max(2)
    rng = np.random.default_rng(0)
    expected = np.array([reference_window(rng, height, width) for _ in range(2000)])
    for ours, theirs in zip(np.hstack([first, last - first + 1]).T, expected.T):
        assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


@pytest.mark.parametrize("names", [("image", "mask"), ("b", "a")])
@pytest.mark.parametrize("mask_first", [False, True])
@pytest.mark.parametrize(
    "picture, mask", [("RGB.jpg", "L"), ("L.png", "P"), ("L.png", "L"), ("L.png", "RGB")]
)
def test_a_mask_gets_the_same_window_by_nearest_neighbour(tmp_path, names, mask_first, picture, mask):
    mode, suffix = picture.split(".")
    image = Image.open(saved(photo(90, 131).convert(mode), tmp_path / f"one/0.{suffix}"))
    labels = Image.open(saved(classes(90, 131).convert(mask), tmp_path / "two/0.png"))
    fields = list(zip(names, (tmp_path / "one", tmp_path / "two")))[:: -1 if mask_first else 1]
    for seed in range(3):
        sample = Dataset(dict(fields), crop := ResizedCrop(64), seed=seed, interpolation="bicubic")[0]
        window = window_of(crop, image, seed)
        assert distance(sample[names[0]], image.crop(window).resize((64, 64), Image.BICUBIC)) < 0.5
        assert distance(sample[names[1]], labels.crop(window).resize((64, 64), Image.NEAREST)) == 0


def test_a_partner_at_another_resolution_covers_the_same_part(tmp_path):
    for name, step in (("fine", 1), ("coarse", 4)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", (np.indices((200 // step, 300 // step)) + 0.5) * step)
    fields = {name: tmp_path / name for name in ("fine", "coarse")}
    dataset = Dataset(fields, ResizedCrop(16), length=20, interpolation=dict.fromkeys(fields, "bilinear"))
    batch = dataset[list(range(20))]
    assert (batch["fine"] - batch["coarse"])[..., 1:-1, 1:-1].abs().max() < 0.5
    np.save(tmp_path / "coarse/0.npy", np.zeros((2, 50, 50)))
    with pytest.raises(iobench.Error, match="cannot be cropped at the same place"):
        Dataset(fields, ResizedCrop(16))[0]


def depth(valid):
    rng = np.random.default_rng(0)
    metres = np.asarray(photo(90, 131).convert("L"), np.uint16) * 100 + 9000
    return Image.fromarray(metres * (rng.random((90, 131)) < valid).astype(np.uint16))


ALONE = [
    *(("x/0.png", classes(90, 131).convert(mode), True) for mode in ("P", "1", "L", "RGB", "I;16")),
    ("x/0.png", depth(0.2), True),
    ("x/0.png", depth(0.98), True),
    ("x/0.png", depth(1), False),
    ("train_masks/0.png", photo(90, 131).convert("L"), True),
    ("masks/0.jpg", classes(90, 131).convert("RGB"), True),
    ("masks/0.jpg", photo(90, 131), False),
    ("x/0.jpg", classes(90, 131).convert("RGB"), False),
    ("segmentation/cityscapes/leftImg8bit/0.png", photo(90, 131), False),
    ("Kvasir-SEG/0.png", photo(90, 131).convert("L"), False),
]


@pytest.mark.parametrize("name, image, is_mask", ALONE)
def test_the_reader_and_the_converter_agree_on_what_is_a_mask(tmp_path, name, image, is_mask):
    path = saved(image, tmp_path / name)
    expected = shorter_side(Image.open(path), 50, Image.NEAREST if is_mask else Image.BILINEAR)
    assert distance(Dataset(path.parent, resize=50)[0], expected) <= (0 if is_mask else 0.5)
    notes = iobench.convert(path.parent, tmp_path / "out", resize=50).notes
    assert any("Taken for masks" in note for note in notes) == is_mask


def test_drawings_with_labels_are_pictures(tmp_path):
    path = saved(classes(90, 131), tmp_path / "0.png")
    assert distance(Dataset(path, resize=50, label=[3])[0]["data"], shorter_side(Image.open(path), 50)) < 0.1


@pytest.mark.parametrize("other, name", [(depth(1), "0.png"), (classes(90, 131).convert("RGB"), "0.jpg")])
def test_the_picture_is_blended_though_its_partner_comes_first(tmp_path, other, name):
    paths = {"a": saved(other, tmp_path / "a" / name), "b": saved(photo(90, 131), tmp_path / "b/0.png")}
    sample = Dataset({field: path.parent for field, path in paths.items()}, resize=50)[0]
    assert distance(sample["a"], shorter_side(Image.open(paths["a"]), 50, Image.NEAREST)) == 0
    assert distance(sample["b"], shorter_side(Image.open(paths["b"]), 50)) < 0.1


def test_folders_shards_and_parquet_give_the_same_batches(tmp_path):
    for item in range(6):
        image = photo(100 + 70 * item, 333, item).convert("L" if item == 3 else "RGB")
        saved(image, tmp_path / f"tree/{item}.{'png' if item == 4 else 'jpg'}")
    files = sorted((tmp_path / "tree").iterdir())
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        for file in files:
            archive.add(file, f"{file.stem}.jpg")
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(pa.table({"image": cells}), tmp_path / "all.parquet")
    datasets = [Dataset(tmp_path / name, ResizedCrop(48)) for name in ("tree", "all.tar", "all.parquet")]
    loaders = [Loader(dataset, 3, seed=1) for dataset in datasets]
    loaders.append(Loader(pickle.loads(pickle.dumps(datasets[0])), 3, seed=1, num_workers=1))
    first, *others = (torch.cat(list(loader)) for loader in loaders)
    assert (first.shape, first.dtype, first.is_contiguous()) == ((6, 3, 48, 48), torch.uint8, True)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("size", [20, 300])
def test_a_truncated_jpeg_is_an_error_wherever_the_window_lies(tmp_path, size):
    path = saved(photo(400, 400), tmp_path / "a.jpg")
    whole = path.read_bytes()
    expected = Dataset(path, resize=size)[0]
    path.write_bytes(whole + b"a motion photo's film")
    assert torch.equal(Dataset(path, resize=size)[0], expected)
    path.write_bytes(whole[: len(whole) * 9 // 10])
    for seed in range(6):
        with pytest.raises(iobench.DamagedError, match=r"a\.jpg.*truncated"):
            Dataset(path, ResizedCrop(size, scale=(0.1, 0.2)), seed=seed)[0]


@pytest.mark.parametrize(
    "shape, options, message",
    [
        ((30, 40, 3), dict(resize=8), "channels last"),
        ((30,), dict(resize=8), "is no picture"),
        ((30, 40), dict(resize=0), "is not a size"),
        ((30, 40), dict(resize=0.5), "is not a size"),
        ((30, 40), dict(resize=8, crop=ResizedCrop(4)), "leave out resize"),
        ((30, 40), dict(resize=8, crop=4), "give 4,4 for a square"),
        ((30, 40), dict(interpolation="nearest"), "needs resize"),
        ((30, 40), dict(resize=8, interpolation="area"), "'bilinear', 'bicubic' or 'nearest'"),
        ((1, 40), dict(resize=60_000), "would be resized to"),
    ],
)
def test_what_cannot_be_resized_is_refused(tmp_path, shape, options, message):
    np.save(tmp_path / "a.npy", np.zeros(shape, np.uint8))
    with pytest.raises(iobench.Error, match=message):
        Dataset(tmp_path, **options)[0]


@pytest.mark.parametrize("options", [dict(scale=(1, 0.5)), dict(ratio=(0, 1)), dict(scale=0.5)])
def test_bounds_in_the_wrong_order_are_refused(options):
    with pytest.raises(ValueError, match="a lower and an upper bound"):
        ResizedCrop(224, **options)
