"""Run on each rank: train with a plain and with a watched loader, and save what each run saw and learnt."""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import iobench

SAMPLES = torch.arange(48.0)[:, None]


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, x):
        self.seen.append(x.flatten().tolist())
        return {"loss": super().forward(x / 48 + torch.rand(())).square().mean()}


class Scaled(DataLoader):
    def __init__(self, factor, *args, **options):
        super().__init__(*args, **options)
        self.scale = factor  # under another name, so only arguments that Lightning recorded can rebuild it

    def __iter__(self):
        return (batch * self.scale for batch in super().__iter__())


def shuffled(**options):
    return DataLoader(SAMPLES, 4, shuffle=True, **options)


def loop(net, optimizer, loader, backward, epochs=2):
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            backward(net(batch)["loss"])
            optimizer.step()


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1)


def lightning_cases():
    import lightning
    from lightning.pytorch.utilities import CombinedLoader

    class Module(lightning.LightningModule):
        def __init__(self, net, make_loader=None):
            super().__init__()
            self.net, self.make_loader = net, make_loader

        def train_dataloader(self):
            return self.make_loader()

        def training_step(self, batch):
            return self.net(batch["a"] if isinstance(batch, dict) else batch)["loss"]

        def predict_step(self, batch):
            return self.net(batch)

        def configure_optimizers(self):
            return sgd(self)

    def trainer(epochs=2):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, **quiet)

    def fabric(net, prepare):
        fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        fabric.launch()
        loop(*fabric.setup(net, sgd(net)), prepare(fabric.setup_dataloaders), fabric.backward)

    workers = dict(num_workers=1, persistent_workers=True)
    return {
        "one epoch": lambda net, watch: trainer(1).fit(Module(net), watch(shuffled())),
        "workers": lambda net, watch: trainer().fit(Module(net), watch(shuffled(**workers))),
        "hook": lambda net, watch: trainer().fit(Module(net, lambda: watch(Scaled(2, SAMPLES, 4)))),
        "dict": lambda net, watch: trainer().fit(Module(net), {"a": watch(shuffled())}),
        "combined": lambda net, watch: trainer().fit(Module(net), watch(CombinedLoader({"a": shuffled()}))),
        "predict": lambda net, watch: trainer().predict(Module(net), watch(DataLoader(SAMPLES, 4))),
        "fabric before": lambda net, watch: fabric(net, lambda setup: setup(watch(shuffled()))),
        "fabric after": lambda net, watch: fabric(net, lambda setup: watch(setup(shuffled()))),
    }


def hugging_face_cases():
    from accelerate import Accelerator, skip_first_batches
    from transformers import Trainer, TrainingArguments

    def accelerate(net, make_loader):
        accelerator = Accelerator(cpu=True)
        loader = make_loader(accelerator.prepare)
        assert len(accelerator._dataloaders) == 1
        loop(*accelerator.prepare(net, sgd(net)), loader, accelerator.backward)

    def trainer(net, watch, checkpoint=None):
        class Watching(Trainer):
            def get_train_dataloader(self):
                return watch(super().get_train_dataloader())

        options = dict(num_train_epochs=2, per_device_train_batch_size=4, save_steps=2, disable_tqdm=True)
        arguments = TrainingArguments("out", use_cpu=True, ddp_backend="gloo", **options)
        Watching(net, arguments, train_dataset=[{"x": x} for x in SAMPLES]).train(checkpoint)

    return {
        "after prepare": lambda net, watch: accelerate(net, lambda prepare: watch(prepare(shuffled()))),
        "before prepare": lambda net, watch: accelerate(net, lambda prepare: prepare(watch(shuffled()))),
        "prepared twice": lambda net, watch: accelerate(net, lambda p: p(watch(p(shuffled())))),
        "after skip": lambda net, watch: accelerate(
            net, lambda p: watch(skip_first_batches(p(shuffled()), 2))
        ),
        "before skip": lambda net, watch: accelerate(
            net, lambda p: skip_first_batches(watch(p(shuffled())), 2)
        ),
        "trainer": trainer,
        "resumed": lambda net, watch: trainer(net, watch, "out/checkpoint-2"),
    }


def outcome(case, is_watched):
    torch.manual_seed(0)
    net, lines, watched = Net(), [], []

    def watch(loader):
        watched.append(iobench.watch(loader, model=net, log=lines.append))
        return watched[-1]

    case(net, watch if is_watched else lambda loader: loader)
    logged = list(lines)
    rank = torch.distributed.get_rank()
    return {
        "training": {"seen": net.seen, "weights": [value.item() for value in net.parameters()]},
        "batches": sum(row.batches for each in watched for row in each.result.ranks if row.rank == rank),
        "lines": logged,
    }


if __name__ == "__main__":
    cases = lightning_cases() if sys.argv[1] == "lightning" else hugging_face_cases()
    outcomes = {name: [outcome(case, False), outcome(case, True)] for name, case in cases.items()}
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
