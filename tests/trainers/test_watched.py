"""A watched loader inside real trainers, on two CPU ranks."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MANUAL = (HERE.parents[1] / "docs/watch.md").read_text()
RECIPES = dict(re.findall(r"^```python\n# (train_\w+\.py)\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE))
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"

# For each rank: the batches that it trains on, and those that are timed.
BATCHES = {
    "lightning": {
        "one epoch": (6, 6),
        "workers": (12, 12),
        "hook": (12, 12),
        "dict": (12, 12),
        "combined": (12, 12),
        "predict": (6, 6),
        "fabric before": (12, 12),
        "fabric after": (12, 12),
    },
    "hugging face": {
        "after prepare": (12, 12),
        "before prepare": (12, 0),
        "prepared twice": (12, 12),
        "after skip": (8, 8),
        "before skip": (8, 0),
        "trainer": (12, 12),
        "resumed": (10, 6),
    },
}
each_case = pytest.mark.parametrize(
    ("ranks", "case", "trained", "timed"),
    [(family, case, *counts) for family, cases in BATCHES.items() for case, counts in cases.items()],
    indirect=["ranks"],
    scope="module",
)


def python(folder, *arguments):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    # With the clone on the path, transformers would take its datasets/ folder for the package.
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['datasets'] = None")
    env["PYTHONPATH"] = os.pathsep.join([str(folder), str(HERE.parents[1])])
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=env, **pipes) as process:
        try:
            output = process.communicate(timeout=600)[0]
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
    assert process.returncode == 0, output
    return output


def on_two_ranks(folder, *arguments):
    return python(folder, *TORCHRUN.split(), "--local-addr", "127.0.0.1", *arguments)


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """By rank, then by case: the plain run and the watched one."""
    folder = tmp_path_factory.mktemp("ranks")
    on_two_ranks(folder, HERE / "cases.py", request.param)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@each_case
def test_a_watched_loader_trains_as_the_plain_one_and_is_timed_or_says_so(ranks, case, trained, timed):
    for outcomes in ranks:
        plain, watched = outcomes[case]
        assert watched["training"] == plain["training"]
        assert (len(watched["training"]["seen"]), watched["batches"]) == (trained, timed)
        assert any("cannot be timed" in line for line in watched["lines"]) == (timed < trained)
    lines = ranks[0][case][1]["lines"]
    assert any("no loader could gain" in line for line in lines) == bool(timed)


@pytest.mark.parametrize(("trainer", "runs"), [("lightning", 1), ("accelerate", 1), ("transformers", 2)])
def test_the_manuals_recipe_reports_on_both_ranks(trainer, runs, tmp_path):
    (script := tmp_path / f"train_{trainer}.py").write_text(RECIPES[script.name])
    lines = re.findall(r"iobench: .*", on_two_ranks(tmp_path, script))
    assert len(lines) == runs
    assert all(re.search("computes slowest|equally fast", line) for line in lines), lines


@pytest.mark.parametrize("group", ["{'a': loader, 'b': loader}", "[loader, loader]"])
def test_a_watched_group_of_loaders_is_refused_under_lightning(group, tmp_path):
    script = RECIPES["train_lightning.py"].replace(', devices=2, strategy="ddp"', "")
    (tmp_path / "group.py").write_text(script.replace("watch(loader", f"watch({group}"))
    with pytest.raises(AssertionError, match=r"ValueError: .*watch each of them"):
        python(tmp_path, "group.py")


def test_every_recipe_is_run():
    assert set(RECIPES) == {f"train_{name}.py" for name in ("lightning", "accelerate", "transformers")}


def test_a_watched_loader_reaches_the_ranks_that_lightning_spawns(tmp_path):
    head, tail = RECIPES["train_lightning.py"].replace('"ddp"', '"ddp_spawn"').split("model = Model()")
    tail = "model = Model()" + tail + "assert trainer.callback_metrics['batches'] == 20"
    hook = "    def on_train_epoch_end(self): self.log('batches', self.trainer.num_training_batches)\n"
    main = "if __name__ == '__main__':\n" + re.sub("(?m)^", "    ", tail)
    (tmp_path / "spawned.py").write_text(head + hook + main)
    (line,) = re.findall(r"iobench: .*", python(tmp_path, "spawned.py"))
    assert "no loader could gain" in line and "model= did not survive" in line
