"""A stand-in dataset that the real nnU-Net has planned and preprocessed."""

import json
import os
import subprocess
import sys

import nibabel
import numpy as np
import scipy.ndimage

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
    return root / "preprocessed" / NAME
