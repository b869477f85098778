import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image

import iobench
from iobench.conversion import VerificationError, tree_output
from tests.training.test_resizing import classes, distance, photo, saved, shorter_side


@pytest.fixture
def tree(tmp_path):
    for item in range(4):
        saved(photo(120, 90 + 40 * item, item), tmp_path / f"tree/{'cat' if item % 2 else 'dog'}/{item}.JPEG")
    (tmp_path / "tree/LICENSE").write_text("free")
    return tmp_path / "tree"


def files_of(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("[!.]*") if path.is_file())


def test_the_tree_keeps_its_names_and_reports_the_distance_that_it_has(tree, tmp_path):
    done = iobench.convert(tree, tmp_path / "small", resize=48)
    assert files_of(tmp_path / "small") == files_of(tree)
    assert (done.items, done.files) == (
        4,
        iobench.convert(tree, tmp_path / "x", resize=48, dry_run=True).files,
    )
    reader = iobench.open(tmp_path / "small")
    assert reader.labels["class"].tolist() == iobench.open(tree).labels["class"].tolist()
    pairs = zip(iobench.Dataset(reader), (shorter_side(Image.open(tree / key), 48) for key in reader.keys))
    assert done.mean_distance == pytest.approx(np.mean([distance(*pair) for pair in pairs]))
    assert "lossy" in done.losses[0] and f"{done.mean_distance:.2f} of 255" in done.losses[1]
    better = iobench.convert(tree, tmp_path / "better", resize=48, quality=98)
    assert better.mean_distance < done.mean_distance and better.size_bytes > done.size_bytes


@pytest.mark.parametrize("name", ["shards", "one.tar"])
def test_shards_hold_the_same_pictures_as_the_tree(tree, tmp_path, name):
    plain = iobench.convert(tree, tmp_path / "small", resize=48)
    iobench.convert(tree, tmp_path / "packed", "tar")
    done = iobench.convert(tmp_path / "packed", tmp_path / name, "tar", resize=48)
    shards, files = iobench.open(tmp_path / name), iobench.open(tmp_path / "small")
    assert list(shards.keys) == list(files.keys) and done.mean_distance == plain.mean_distance
    assert all(np.array_equal(shards.read(key), files.read(key)) for key in files.keys)
    assert iobench.verify(tree, tmp_path / name).items == 4


@pytest.mark.parametrize("to", ["images", "tar"])
def test_a_result_is_checked_against_its_source_and_its_options(tree, tmp_path, to):
    iobench.convert(tree, small := tmp_path / "small", to, resize=48)
    assert not iobench.convert(tree, small, to, resize="48", quality=90).is_new
    with pytest.raises(iobench.Error, match="other options"):
        iobench.convert(tree, small, to, resize=48, quality=80)
    shutil.copy(tree / "cat/1.JPEG", tree / "cat/3.JPEG")
    with pytest.raises(VerificationError) as caught:
        iobench.verify(tree, small)
    assert caught.value.problems == {"cat/3.JPEG": "differs"}


def test_verify_names_changed_missing_and_added_files(tree, tmp_path):
    iobench.convert(tree, small := tmp_path / "small", resize=48)
    shutil.copy(small / "cat/1.JPEG", small / "cat/3.JPEG")
    (small / "dog/0.JPEG").rename(small / "dog/9.JPEG")
    with pytest.raises(VerificationError) as caught:
        iobench.verify(small)
    assert caught.value.problems.keys() == {"cat/3.JPEG", "dog/0.JPEG", "dog/9.JPEG"}


def test_classes_keep_their_numbers_where_a_folder_is_empty_linked_or_all_damaged(tree, tmp_path):
    (tree / "ant").mkdir()
    (tree / "bee").symlink_to("cat")
    (tree / "cow").mkdir()
    (tree / "cow/0.jpg").write_bytes(b"\xff\xd8\xff")
    done = iobench.convert(tree, tmp_path / "small", resize=48, skip_bad=True)
    before, after = (iobench.open(path) for path in (tree, tmp_path / "small"))
    assert (
        dict(zip(after.keys, after.labels["label"])).items()
        < dict(zip(before.keys, before.labels["label"])).items()
    )
    assert {path.name for path in (tmp_path / "small").glob("[!.]*")} == {
        path.name for path in tree.iterdir()
    }
    assert any("bee" in note for note in done.notes)


def test_what_is_excluded_is_not_copied_either(tree, tmp_path):
    (tree / "cat/notes.txt").write_text("private")
    iobench.convert(tree, tmp_path / "small", resize=48, exclude="cat")
    assert files_of(tmp_path / "small") == ["LICENSE", "dog/0.JPEG", "dog/2.JPEG"]


def test_an_interrupted_tree_resumes(tree, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_output, "_TASK_FILES", 1)
    write, written = tree_output.write_files, []

    def interrupted(items, names, *arguments):
        written.extend(names)
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(items, names, *arguments)

    monkeypatch.setattr(tree_output, "write_files", interrupted)
    with pytest.raises(KeyboardInterrupt):
        iobench.convert(tree, tmp_path / "small", resize=48, jobs=1)
    assert not (tmp_path / "small").exists()
    done = iobench.convert(tree, tmp_path / "small", resize=48, jobs=1)
    assert len(written) == 5
    assert done.mean_distance == iobench.convert(tree, tmp_path / "other", resize=48).mean_distance


@pytest.mark.parametrize(
    "name, mode, options",
    [
        *(("a.png", mode, {}) for mode in ("L", "P", "1", "RGB", "I;16")),
        ("a.gif", "P", dict(optimize=False)),
        ("a.tif", "I", {}),
        ("a.bmp", "L", {}),
        ("a.webp", "RGB", dict(lossless=True)),
    ],
)
def test_a_mask_keeps_its_values_whatever_it_is_called(tmp_path, name, mode, options):
    path = saved(classes(120, 170).convert(mode), tmp_path / "in" / name, **options)
    done = iobench.convert(path.parent, tmp_path / "out", resize=50)
    before, after = Image.open(path), Image.open(tmp_path / "out" / name)
    assert (after.mode, after.format, after.getpalette()) == (before.mode, before.format, before.getpalette())
    np.testing.assert_array_equal(after, shorter_side(before, 50, Image.NEAREST))
    assert (
        f"Taken for masks or depth maps, and resized by nearest neighbour: 1 file, such as {name}."
        in done.notes
    )


def test_a_scan_on_black_is_blended_and_a_noisy_mask_is_known_by_its_folder(tmp_path_factory):
    folder, scan = tmp_path_factory.mktemp("a"), np.zeros((200, 200), np.uint8)
    scan[70:130, 70:130] = photo(60, 60, coarse=10).convert("L")
    for name in ("images", "masks"):
        saved(Image.fromarray(scan), folder / f"in/{name}/0.png")
    iobench.convert(folder / "in", folder / "out", resize=70)
    for name, method in (("images", Image.BILINEAR), ("masks", Image.NEAREST)):
        expected = shorter_side(Image.fromarray(scan), 70, method)
        np.testing.assert_array_equal(Image.open(folder / f"out/{name}/0.png"), expected)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_a_turned_photo_looks_the_same_to_those_who_turn_it_and_those_who_do_not(tmp_path, name):
    (exif := Image.Exif())[0x0112] = 6
    path = saved(photo(400, 640, coarse=200), tmp_path / "in" / name, exif=exif)
    iobench.convert(path.parent, tmp_path / "out", resize=40)
    ours, theirs = iobench.Dataset(tmp_path / "out")[0], iobench.Dataset(path, resize=40)[0]
    assert ours.shape == (3, 64, 40) and (ours.float() - theirs).abs().mean() < 4
    before, after = (Image.open(file).convert("RGB") for file in (path, tmp_path / "out" / name))
    assert after.size == shorter_side(before, 40).size


def test_small_pictures_are_copied_and_a_misnamed_one_keeps_its_format(tmp_path):
    small = saved(photo(30, 90), tmp_path / "in/small.jpg")
    saved(photo(90, 90), tmp_path / "in/png.JPEG", format="PNG")
    iobench.convert(tmp_path / "in", tmp_path / "out", resize=40)
    assert (tmp_path / "out/small.jpg").read_bytes() == small.read_bytes()
    with Image.open(tmp_path / "out/png.JPEG") as image:
        assert (image.format, image.size) == ("PNG", (40, 40))


@pytest.mark.parametrize("to", ["images", "tar"])
def test_a_truncated_picture_stops_the_job_or_is_left_out(tree, tmp_path, to):
    (tree / "cat/3.JPEG").write_bytes((tree / "cat/3.JPEG").read_bytes()[:-400])
    with pytest.raises(iobench.Error, match=r"3\.JPEG.*truncated"):
        iobench.convert(tree, tmp_path / "small", to, resize=48)
    done = iobench.convert(tree, tmp_path / "small", to, resize=48, skip_bad=True)
    assert list(done.skipped) == ["cat/3.JPEG"]
    assert iobench.verify(tree, tmp_path / "small").items == 3


@pytest.mark.parametrize(
    "shape, dtype", [((3, 60, 60), "uint8"), ((60, 60, 3), "uint16"), ((60, 60), "float64")]
)
def test_what_pillow_would_cut_down_is_refused(tmp_path, shape, dtype):
    (tmp_path / "in").mkdir()
    photometric = "rgb" if shape[-1] == 3 else "minisblack"
    tifffile.imwrite(tmp_path / "in/a.tif", np.ones(shape, dtype), photometric=photometric)
    with pytest.raises(iobench.Error, match=r"a\.tif: cannot be resized"):
        iobench.convert(tmp_path / "in", tmp_path / "out", resize=20, skip_bad=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "source, name, options, message",
    [
        ("tree", "out.zarr", dict(resize=48), "not into zarr"),
        ("tree", "out", dict(to="images"), "needs resize"),
        ("tree", "out", dict(resize=48, quality=0), "from 1 to 100"),
        ("tree/cat/1.JPEG", "out", dict(resize=48), "no tree to keep"),
        ("arrays", "out", dict(resize=48), "no picture files"),
    ],
)
def test_requests_that_make_no_sense_are_refused(tree, tmp_path, source, name, options, message):
    (tmp_path / "arrays").mkdir()
    np.save(tmp_path / "arrays/a.npy", np.zeros((99, 99)))
    with pytest.raises(ValueError, match=message):
        iobench.convert(tmp_path / source, tmp_path / name, **options)
