"""The CUDA path. `python -m benchmarks` runs these after its timings."""

import warnings
from functools import partial

import pytest
import torch

import gkd_offline as gkd
from gkd_offline.training.stepping import Stepper
from tests.helpers import losses, metrics, same_records, save_model
from tests.stand_in.device import card

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("codec", ["int8", "compact"])
def test_fp16_follows_fp32(tmp_path, build, distill, codec):
    caches = [
        build(tmp_path / precision, precision=precision, codec=codec, workers=2) for precision in ("fp16", "fp32")
    ]
    same_records(*caches, 0.08 if codec == "compact" else 1e-3)
    half, full = (distill(tmp_path / f"run-{p}", cache=caches[0], precision=p, steps=6) for p in ("fp16", "fp32"))
    assert losses(half)[-1] == pytest.approx(losses(full)[-1], rel=0.1)


def test_muon_in_fp16_follows_fp32(tmp_path, distill):
    half, full = (distill(tmp_path / name, precision=name, steps=4, optimiser="muon") for name in ("fp16", "fp32"))
    assert losses(half) == pytest.approx(losses(full), rel=0.05)


def test_mask2former_in_fp16_follows_fp32(tmp_path, segment, dusk):
    """The second loss depends on the gradients, which pass through the weights' joint cast."""
    half, full = (segment(tmp_path / p, head="mask2former-lite", precision=p, steps=2) for p in ("fp16", "fp32"))
    assert losses(half) == pytest.approx(losses(full), rel=0.05)
    scores = [gkd.evaluate(model=full, data=dusk, precision=p, scale=[1, 1.5])["mean_miou"] for p in ("fp16", "fp32")]
    assert scores[0] == pytest.approx(scores[1], abs=1)


@pytest.mark.real_kernels
@pytest.mark.parametrize("trainer", ["distill", "segment"])
def test_compiled_layers_follow_eager_ones(tmp_path, distill, segment, caplog, trainer):
    train = distill if trainer == "distill" else partial(segment, head="mask2former-lite")
    compiled, eager = (train(tmp_path / str(on), compile=on, precision="fp16") for on in (True, False))
    assert "uncompiled" not in caplog.text
    assert losses(compiled) == pytest.approx(losses(eager), rel=0.05)


@pytest.fixture
def costs(monkeypatch):
    """Each step's waits for the device, and on the stand-in its operations."""
    found, step = [], Stepper.step

    def counting(*arguments):
        card.operations.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = sum("called a synchronizing" in str(warning.message) for warning in caught)
        found.append({"waits": waits, "operations": card.operations.total()})

    monkeypatch.setattr(Stepper, "step", counting)
    return found


def test_a_distillation_step_never_waits_and_none_is_skipped(tmp_path, distill, costs):
    run = distill(tmp_path, precision="fp16", feat_weight=100)
    assert costs[-1]["waits"] == 0
    assert [line["skipped_steps"] for line in metrics(run) if "loss" in line] == [0] * 4


def test_a_mask2former_step_waits_once_and_has_few_operations(tmp_path, segment, costs):
    """The count does not depend on the crop or on the encoder's width."""
    encoder = save_model(tmp_path / "vit", embed_dim=32, num_heads=2, num_classes=0)
    segment(tmp_path / "run", encoder=encoder, head="mask2former", batch_size=4, steps=2, val_fraction=0)
    assert costs[-1]["waits"] == 1
    assert costs[-1]["operations"] <= 2000
