"""Tables written by pyarrow. tests/trainers has those that `datasets` writes."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import iobench

RNG = np.random.default_rng(0)
SOUNDS = [RNG.integers(-9000, 9000, 800 + row, np.int16) for row in range(12)]
pytestmark = pytest.mark.parametrize("kind", ["parquet", "stream.arrow", "file.arrow"])


def encoded(row):
    soundfile.write(stream := io.BytesIO(), SOUNDS[row], 8000, format=["WAV", "FLAC"][row % 2])
    return stream.getvalue()


def write(table, folder, kind, **options):
    path = folder / f"part.{kind}"
    if kind == "parquet":
        pq.write_table(table, path, row_group_size=5)
    else:
        new = pa.ipc.new_stream if "stream" in kind else pa.ipc.new_file
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 5)
    return path


def speech():
    return pa.table(
        {
            "id": [f"{row:02}" if row else "1" for row in range(12)],
            "audio": [{"bytes": encoded(row), "path": f"{row}.wav"} for row in range(12)],
            "speaker": range(12),
            "accent": pa.array(list("abcabcabcabc")).dictionary_encode(),
            "score": [None, *map(float, range(11))],
            "tags": [[row, 1] for row in range(12)],
            "words": [["a"] * row for row in range(12)],
        }
    )


def test_audio_rows_keep_their_order_and_other_columns_are_labels(kind, tmp_path):
    write(speech(), tmp_path, kind)
    reader = iobench.open(tmp_path)
    assert reader.keys == [f"part.{kind}/{row}" for row in range(12)]
    for row, crop in zip(
        rows := [11, 0, 7, 4], reader.read_batch([(row, np.s_[0, 100:700]) for row in rows])
    ):
        np.testing.assert_array_equal(crop * 2**15, SOUNDS[row][100:700])
    labels = {name: column[2:3].tolist()[0] for name, column in reader.labels.items()}
    assert labels == {
        "id": "02",
        "audio.path": "2.wav",
        "speaker": 2,
        "accent": "c",
        "score": 1,
        "tags": [2, 1],
        "words": '["a", "a"]',
    }
    assert np.isnan(reader.labels["score"][0])


@pytest.mark.parametrize("nesting", [pa.list_, pa.large_list])
def test_lists_of_numbers_are_arrays_and_a_ragged_row_is_named(kind, nesting, tmp_path):
    arrays = [RNG.random((row, 3), np.float32) for row in range(1, 9)]
    cells = [*(array.tolist() for array in arrays), [[1], [1, 2], []], None, [[None]], [], [[5]]]
    fixed = pa.array([[row, 0] for row in range(13)], pa.list_(pa.int16(), 2))
    path = write(
        pa.table({"mel": pa.array(cells, nesting(nesting(pa.float32()))), "ids": fixed}), tmp_path, kind
    )
    reader = iobench.open(path)
    for row, array in (*enumerate(arrays), (11, np.empty((0, 0), "f4")), (12, np.full((1, 1), 5, "f4"))):
        np.testing.assert_array_equal(reader.read(row), array, strict=True)
    for row in (8, 9, 10):
        with pytest.raises(iobench.DamagedError, match=f"/{row}: holds lists of different lengths, or nulls"):
            reader.read(row)
    assert iobench.open(path, column="ids").read(7).tolist() == [7, 0]
    with pytest.raises(iobench.Error, match="it has mel, ids"):
        iobench.open(path, column="nope")


def test_two_columns_of_images_pair_as_fields(kind, tmp_path):
    def png(value):
        Image.new("L", (4, 3), value).save(stream := io.BytesIO(), "png")
        return {"bytes": stream.getvalue(), "path": None}

    write(
        pa.table({"image": [png(n) for n in range(7)], "mask": [png(9 + n) for n in range(7)]}),
        tmp_path,
        kind,
    )
    sample = iobench.Dataset({name: iobench.open(tmp_path, column=name) for name in ("image", "mask")})[6]
    assert (sample["image"].shape, sample["image"].max(), sample["mask"].max()) == ((1, 3, 4), 6, 15)


def test_what_a_table_says_and_lacks_is_reported(kind, tmp_path):
    features = {"info": {"features": {"audio": {"sampling_rate": 16000}}}}
    table = pa.table({"audio": [{"bytes": encoded(0), "path": "a"}, {"bytes": None, "path": "b.wav"}]})
    reader = iobench.open(
        write(table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path, kind)
    )
    with pytest.warns(iobench.DataWarning, match="16,000 Hz"):
        reader.read(0)
    with pytest.raises(iobench.DamagedError, match="only a path"):
        reader.read(1)


def test_a_cut_or_compressed_table_is_refused(kind, tmp_path):
    path = write(speech(), tmp_path, kind)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(iobench.DamagedError, match=path.name):
        iobench.open(path)
    if kind != "parquet":
        with pytest.raises(iobench.Error, match="compressed"):
            iobench.open(write(speech(), tmp_path, kind, compression="lz4"))


def test_lengths_pass_over_a_label_of_lists(kind, tmp_path):
    cells = []
    for row in range(12):
        np.save(stream := io.BytesIO(), np.zeros(row + 1))
        cells.append(stream.getvalue())
    write(pa.table({"x": cells, "ids": [[1, 2]] * 12}), tmp_path, kind)
    assert iobench.Dataset(tmp_path).lengths.tolist() == list(range(1, 13))


def test_shards_of_several_splits_say_which_they_are(kind, tmp_path):
    for split in ("test", "train"):
        (tmp_path / split).mkdir()
        write(speech(), tmp_path / split, kind)
    assert iobench.open(tmp_path).labels["split"].tolist() == ["test"] * 12 + ["train"] * 12
    assert "split" not in iobench.open(tmp_path / "train").labels
