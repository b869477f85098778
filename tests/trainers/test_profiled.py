"""`iobench profile` on real trainers, and on scripts that take long to go wrong."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

DATA = """
import time, torch

class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        time.sleep(0.004)
        return {"x": torch.ones(4), "labels": torch.ones(1)}

class Validation(Slow):
    def __len__(self):
        return 16

class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}
"""
LIGHTNING = """
import lightning, sys, torch
from torch.utils.data import DataLoader
from data import *

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model(4, 1)
    def training_step(self, batch):
        return self.model(**batch)["loss"]
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

trainer = lightning.Trainer(accelerator="cpu", devices=int(sys.argv[1]), max_epochs=99, logger=False)
trainer.fit(Module(), DataLoader(Slow(), 8, shuffle=True), DataLoader(Validation(), 4))
"""
HUGGING_FACE = """
import transformers
from data import *

arguments = transformers.TrainingArguments("out", num_train_epochs=99, use_cpu=True, report_to=[])
transformers.Trainer(Model(4, 1), arguments, train_dataset=Slow()).train()
"""
RANKS = """
import torch
from data import *

torch.distributed.init_process_group("gloo")
model, dataset = torch.nn.parallel.DistributedDataParallel(Model(4, 1)), Slow()
loader = torch.utils.data.DataLoader(dataset, 8, sampler=torch.utils.data.DistributedSampler(dataset))
while True:
    for batch in loader:
        model(**batch)["loss"].backward()
"""
SPAWN = """
import torch
from data import *

def pairs(samples):
    return torch.utils.data.default_collate(samples)

if __name__ == "__main__":
    model, batches = Model(4, 1), [range(first, first + 8) for first in range(0, 3992, 8)] * 50
    options = dict(batch_sampler=batches, collate_fn=pairs, num_workers=1, multiprocessing_context="spawn")
    while True:
        for batch in torch.utils.data.DataLoader(Slow(), **options):
            model(**batch)["loss"].backward()
"""
TORCHRUN = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
# Both cure a dataset that sleeps, and either may win.
WORKERS_OR_THREADS = r"\(\.\.\., num_workers=\d|iobench\.Loader\(dataset, batch_size=8,"


def profile(folder, script, words):
    (folder / "data.py").write_text(DATA)
    (folder / "train.py").write_text(script)
    # With the clone on the path, transformers would take its datasets/ folder for the package.
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['datasets'] = None")
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[2])])
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    command = [sys.executable, "-m", "iobench", "profile", *words.split()]
    ran = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    return ran


@pytest.mark.parametrize(
    ("script", "words", "ranks", "code"),
    [
        (LIGHTNING, "train.py 1", 1, WORKERS_OR_THREADS),
        (LIGHTNING, "train.py 2", 2, WORKERS_OR_THREADS),
        (HUGGING_FACE, "-m train", 1, r"dataloader_num_workers=\d"),
        (RANKS, f"{TORCHRUN} train.py", 2, WORKERS_OR_THREADS),
        # Spawned workers may start too slowly to be tried, which leaves the line itself.
        (SPAWN, "train.py", 1, r"num_workers=\d|Stop waiting at data\.py:8"),
    ],
    ids=["lightning", "lightning on two ranks", "hugging face", "torchrun", "spawn"],
)
def test_the_training_loader_is_found_and_diagnosed(tmp_path, script, words, ranks, code):
    budget = "75s" if script is LIGHTNING and ranks > 1 else "45s"  # there the ranks import in turn
    ran = profile(tmp_path, script, f"--budget {budget} --json - {words}")
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert (result["loader"]["dataset"], result["loop"]["ranks"]) == ("Slow", ranks)
    assert (Path(result["costs"][0]["file"]).name, result["costs"][0]["line"]) == ("data.py", 8)
    assert result["verdict"]["bottleneck"] == "disk"
    assert re.search(code, "{title} {command}".format(**result["verdict"]["steps"][0]))


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("import torch", "train.py", "ended without iterating a torch DataLoader"),
        ("import torch, time\ntime.sleep(999)", "train.py", "did not iterate a torch DataLoader in 1"),
        (
            SPAWN.replace("return torch", "time.sleep(999) or torch").replace("spawn", "fork"),
            "train.py",
            "train.py:6 in pairs",
        ),
        (DATA.replace("0.004", "999"), "train:Slow", "it was at train.py:8"),
    ],
    ids=["ends", "never loads", "a worker hangs", "an object hangs"],
)
def test_a_script_with_no_batches_gets_a_message_within_the_budget(tmp_path, script, words, message):
    started_s = time.monotonic()
    ran = profile(tmp_path, script, f"--budget 12s {words}")
    assert (ran.returncode, message in ran.stderr) == (1, True), ran.stderr
    assert time.monotonic() - started_s < 60  # far from the script's own 999 s
