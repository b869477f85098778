"""iobench.Loader inside real trainers, on two CPU ranks."""

import itertools
import json
import re

import numpy as np
import pytest
import soundfile

import iobench
from tests.trainers.test_watched import HERE, TORCHRUN, python

SEEDED = {
    "lightning": {"plain", "hook", "no sampler", "bucket", "predict", "fabric"},
    "hugging face": {"plain", "bucket", "total", "unprepared", "trainer, prepared", "seeded"},
}
UNSEEDED = {
    "lightning": {"unseeded", "workers", "weighted"},
    "hugging face": {"unseeded", "weighted", "trainer"},
}
RESUMED = {"lightning": 7, "hugging face": 5}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for number in range(23):
        soundfile.write(tmp_path / f"clips/{number:02}.wav", np.linspace(0, 1, 300 + 10 * number), 8000)
    return tmp_path


@pytest.mark.parametrize("family", SEEDED)
def test_each_epoch_is_sharded_once_shuffled_anew_and_resumed(family, folder):
    python(folder, *TORCHRUN.split(), HERE / "loader_cases.py", family)
    ranks = [json.loads((folder / f"seen-{rank}.json").read_text()) for rank in range(2)]
    resumed = ranks[0].keys() - SEEDED[family] - UNSEEDED[family]
    assert len(resumed) == RESUMED[family]
    alone = iobench.Loader(iobench.Dataset(folder / "clips", 8), 23, shuffle=False, seed=0)
    crops = [next(iter(alone))[:, 0, 0].tolist() for _ in range(2)]
    for case in SEEDED[family] | UNSEEDED[family]:
        count, epochs = len(ranks[0][case]), 1 if case == "predict" else 2
        assert count == len(ranks[1][case]) and (count == 4 * epochs or case == "total"), case
        orders = []
        for epoch in range(epochs):
            part = slice(epoch * count // epochs, (epoch + 1) * count // epochs)
            samples = [sample for rank in ranks for batch in rank[case][part] for sample in batch]
            orders.append([item for item, _ in samples])
            assert set(orders[-1]) == set(range(23)) and (len(samples) == 24 or case == "total"), case
            if case in SEEDED[family] - {"bucket", "total"}:
                assert all(crops[epoch][item] == at for item, at in samples), case
        assert epochs == 1 or orders[0] != orders[1], case
    for rank, case in itertools.product(ranks, sorted(resumed)):
        whole, step = re.fullmatch(r"(\w+).* from (\d)", case).groups()
        assert rank[case] == rank[whole][int(step) :], case


def test_lengths_serve_group_by_length(folder):
    from transformers.trainer_pt_utils import LengthGroupedSampler

    order = list(LengthGroupedSampler(2, lengths=iobench.Dataset(folder / "clips").lengths))
    assert order[0] == 22 and sorted(order) == list(range(23))


def test_the_recipe_fine_tunes_wav2vec2(tmp_path):
    manual = (HERE.parents[1] / "docs/train.md").read_text()
    (recipe,) = re.findall(r"^```python\n# fine_tune\.py\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    (tmp_path / "fine_tune.py").write_text(recipe)
    rng, rows = np.random.default_rng(0), ["path,text"]
    for number in range(12):
        soundfile.write(tmp_path / f"{number}.flac", rng.uniform(-1, 1, 8000 + 900 * number), 22050)
        rows.append(f"{number}.flac,{'AB BA'[: 1 + number % 5].strip()}")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    (tmp_path / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
    tiny = """
import transformers as t
sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
sizes |= dict(conv_dim=[8] * 7)
config = t.Wav2Vec2Config(vocab_size=8, mask_time_prob=0, num_conv_pos_embedding_groups=2, **sizes)
t.Wav2Vec2ForCTC(config).save_pretrained("model")
t.Wav2Vec2CTCTokenizer("vocab.json").save_pretrained("model")
"""
    python(tmp_path, "-c", tiny)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", python(tmp_path, "fine_tune.py", "model"))]
    assert len(losses) == 3 and losses[-1] < losses[0]
