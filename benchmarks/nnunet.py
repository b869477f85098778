"""`iobench run` on data that the real nnU-Net has planned and preprocessed, against nnU-Net's own loader.

python -m benchmarks.nnunet [--publish]
"""

import json
import os
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

import nibabel
import numpy as np
import scipy.ndimage
import torch

import iobench
from benchmarks import common, following
from iobench.storage.base import walk_files
from iobench.storage.eviction import evict
from iobench.storage.local import LOCAL

NAME = "Dataset001_Blobs"


def environment(root):
    folders = {f"nnUNet_{name}": str(root / name) for name in ("raw", "preprocessed", "results")}
    return {**os.environ, **folders, "nnUNet_compile": "false"}


def make(root, count, shape):
    raw, rng = root / "raw" / NAME, np.random.default_rng(0)
    for folder in ("imagesTr", "labelsTr"):
        (raw / folder).mkdir(parents=True)
    for number in range(count):
        tissue = scipy.ndimage.zoom(rng.random([side // 8 for side in shape], np.float32), 8, order=1)
        image = (1000 * tissue + rng.normal(50, 10, shape)).astype(np.int16)
        nibabel.Nifti1Image(image, np.eye(4)).to_filename(raw / f"imagesTr/case_{number:03}_0000.nii.gz")
        mask = (tissue > 0.8).astype(np.uint8)
        nibabel.Nifti1Image(mask, np.eye(4)).to_filename(raw / f"labelsTr/case_{number:03}.nii.gz")
    facts = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "blob": 1}}
    (raw / "dataset.json").write_text(json.dumps({**facts, "numTraining": count, "file_ending": ".nii.gz"}))
    command = [
        f"{os.path.dirname(sys.executable)}/nnUNetv2_plan_and_preprocess",
        "-d",
        "1",
        "-c",
        "3d_fullres",
    ]
    subprocess.run(
        [*command, "-np", "1", "-npfp", "1"], env=environment(root), check=True, capture_output=True
    )


def own_loader(folder, patch, *, augments):
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    trainer = SimpleNamespace(configuration_manager=SimpleNamespace(patch_size=patch), print_to_log_file=str)
    rotation, is_flat, read, mirrors = (
        nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)
    )
    transforms = (
        nnUNetTrainer.get_training_transforms(patch, rotation, None, mirrors, is_flat) if augments else None
    )
    labels = SimpleNamespace(all_labels=[0, 1], has_ignore_label=False)
    cases = infer_dataset_class(str(folder))(str(folder))
    return nnUNetDataLoader(cases, 1, read, patch, labels, transforms=transforms)


def cold_s(loader, folder, seed):
    evict(walk_files(LOCAL, str(folder)))
    np.random.seed(seed)
    torch.manual_seed(seed)
    started_s = time.perf_counter()
    next(loader)
    return time.perf_counter() - started_s


def main():
    torch.set_num_threads(1)
    with common.data_folder() as root:
        dataset = (
            common.made(root / "nnunet", lambda path: make(path, 5, (192, 320, 320))) / "preprocessed" / NAME
        )
        patch = json.loads((dataset / "nnUNetPlans.json").read_text())["configurations"]["3d_fullres"][
            "patch_size"
        ]
        print(result := iobench.run(dataset, workers=0, memory="10M"))  # so that nearly every read is cold
        folders = {"blosc2": dataset / "nnUNetPlans_3d_fullres"}
        for contender in (c for c in result.contenders if c.role == "convert"):
            made = folders[contender.name] = root / f"nnunet-{len(folders)}"
            following.run(contender.quote.command.replace(contender.quote.command.split()[3], str(made)))
        rates = {
            name: [
                next(
                    t.samples_per_s
                    for t in result.trials
                    if (t.contender, t.cache, t.workers) == (name, "cold", 0)
                )
            ]
            for name in folders
        }
        for augments in (False, True):
            loaders = {name: own_loader(folder, patch, augments=augments) for name, folder in folders.items()}
            rounds = [[cold_s(loaders[name], folders[name], seed) for name in folders] for seed in range(13)]
            for name, seconds in zip(folders, zip(*rounds[1:])):
                rates[name].append(1 / statistics.mean(seconds))
        rows = [
            (name, *(f"{rate:.1f} ({rate / today:.2f}x)" for rate, today in zip(own, rates["blosc2"])))
            for name, own in rates.items()
        ]
        header = ("Cold samples/s", "In `run`", "In nnU-Net's loader", "With its augmentation")
        advice = (
            "; ".join(f"{step.title}, {step.speedup:.1f}x" for step in result.verdict.steps) or "no change"
        )
        facts = (
            f"The plans lead to reads of {result.workload.crop.replace(',', 'x')}. `run` advised {advice}."
        )
        common.publish(
            "nnunet", f"{common.table(header, rows)}\n\n{facts}\n\n{common.machine(root, 'nnunetv2')}"
        )
        for made in root.glob("nnunet-*"):
            common.remove(made)


if __name__ == "__main__":
    main()
