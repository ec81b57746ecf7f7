"""What a release stored must open, whole, in every later one. Add a folder for a new format; never edit an old one.

Each folder has a cache in every container, a distillation that was interrupted after 2 of its 4 steps, and a
model, with the values that the release itself read from them.
"""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gkd_offline as gkd
from gkd_offline.digests import digest_of
from gkd_offline.heads import HEADS
from tests.helpers import losses, shape

STORED = Path(__file__).parent / "stored/format-1"
EXPECTED = load_file(STORED / "expected.safetensors")


@pytest.mark.parametrize("name", ["zarr-int8", "hdf5-fp16", "webdataset-compact"])
def test_caches(name):
    assert gkd.verify_cache(STORED / name)["ok"]
    records = list(gkd.open_cache(STORED / name))
    for key in ("pixels", "cls", "patches", "masks", "masked_patches"):
        torch.testing.assert_close(torch.stack([record[key] for record in records]), EXPECTED[f"{name}.{key}"])


def test_a_checkpoint_resumes(tmp_path):
    run = shutil.copytree(STORED / "interrupted", tmp_path / "run")
    gkd.distill(cache=STORED / "zarr-int8", student=STORED / "model", steps=4, batch_size=2, precision="fp32", out=run)
    assert losses(run) == pytest.approx(EXPECTED["losses"].tolist(), rel=1e-3)


def test_a_segmentation_checkpoint_resumes(tmp_path):
    """format-1-labels has a run that trains its encoder, stopped after 2 of 4 steps, and the head that it ends with."""
    stored = shutil.copytree(STORED.with_name("format-1-labels"), tmp_path / "stored")
    for file in stored.glob("data/**/*.*"):
        os.utime(file, ns=(0, 0))  # A run knows its files by their times too, which git does not keep.
    options = {"head": "linear", "unfreeze": True, "crop": 32, "steps": 4, "batch_size": 2, "precision": "fp32"}
    gkd.train_segmenter(encoder=STORED / "model", data=stored / "data", out=stored / "interrupted", **options)
    found, wanted = (load_file(stored / f"{name}.safetensors") for name in ("interrupted/last/head", "expected"))
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)


def test_a_model():
    scores = gkd.load_model(STORED / "model").model.cpu()(EXPECTED["zarr-int8.pixels"])
    torch.testing.assert_close(scores, EXPECTED["scores"], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("head", "layout"), [("mask2former", "49f8291e08f4fde7"), ("mask2former-lite", "d0fd49db0d0caf0f")]
)
def test_mask2former_keeps_the_names_and_shapes_of_its_weights(head, layout):
    """These heads are too large to keep here."""
    state = HEADS[head](shape(16), 3).state_dict()
    assert digest_of(sorted((name, tuple(value.shape)) for name, value in state.items())) == layout
