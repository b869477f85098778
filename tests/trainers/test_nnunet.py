"""What iobench assumes of nnU-Net holds in the real one."""

from types import SimpleNamespace

import numpy as np
import pytest
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
from nnunetv2.training.dataloading.nnunet_dataset import infer_dataset_class, nnUNetDatasetBlosc2
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

import iobench
from iobench.sources.nnunet import loaded_patch

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    "patch",
    [[96, 160, 160], [128, 128, 128], [80, 192, 160], [20, 320, 256], [512, 512], [256, 448], [320, 256]],
)
def test_the_patch_that_is_read_follows_from_the_plans(patch):
    trainer = SimpleNamespace(configuration_manager=SimpleNamespace(patch_size=patch), print_to_log_file=str)
    expected = nnUNetTrainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size(trainer)[2]
    assert loaded_patch(patch)[-len(patch) :] == tuple(expected)


def test_the_stock_loader_takes_a_converted_folder(tmp_path, rng):
    (tmp_path / "cases").mkdir()
    for number in range(3):
        data = rng.normal(size=(1, 20, 24, 28)).astype(np.float32)
        seg, properties = (data > 0).astype(np.int8), {"class_locations": {}}
        nnUNetDatasetBlosc2.save_case(data, seg, properties, str(tmp_path / f"cases/case_{number}"))
    iobench.convert(
        tmp_path / "cases", result := str(tmp_path / "converted"), "blosc2", crop=(8, 8, 8), codec="zstd"
    )
    labels = SimpleNamespace(all_labels=[0, 1], has_ignore_label=False)
    batch = next(nnUNetDataLoader(infer_dataset_class(result)(result), 2, (8, 8, 8), (8, 8, 8), labels))
    assert (batch["target"] == (batch["data"] > 0)).all()
