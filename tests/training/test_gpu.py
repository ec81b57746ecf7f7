"""The CUDA path. `python -m benchmarks` runs these after its timings."""

import warnings

import pytest
import torch

import gkd_offline as gkd
from gkd_offline.training import loop
from tests.helpers import losses, same_records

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
    half, full = (segment(tmp_path / p, head="mask2former", precision=p) for p in ("fp16", "fp32"))
    assert losses(half)[0] == pytest.approx(losses(full)[0], rel=0.05)
    scores = [gkd.evaluate(model=full, data=dusk, precision=p, scale=[1, 1.5])["mean_miou"] for p in ("fp16", "fp32")]
    assert scores[0] == pytest.approx(scores[1], abs=1)


@pytest.mark.real_kernels
def test_compiled_blocks_follow_eager_ones(tmp_path, distill, caplog):
    compiled, eager = (distill(tmp_path / str(on), compile=on, precision="fp16") for on in (True, False))
    assert "uncompiled" not in caplog.text
    assert losses(compiled) == pytest.approx(losses(eager), rel=0.02)


def test_resume_keeps_the_loss_scale_and_overflowing_steps_are_skipped(tmp_path, distill, monkeypatch):
    options, step = (
        {"precision": "fp16", "steps": 30, "feat_weight": 1e3, "checkpoint_minutes": 0},
        loop.Trainer._step,
    )
    scales = []

    def dying(self, *arguments):
        scales.append(self.scaler.get_scale())
        if len(scales) == 16:
            raise KeyboardInterrupt
        step(self, *arguments)

    unbroken = distill(tmp_path / "unbroken", **options)
    monkeypatch.setattr(loop.Trainer, "_step", dying)
    with pytest.raises(KeyboardInterrupt):
        distill(tmp_path / "broken", **options)
    assert losses(distill(tmp_path / "broken", **options)) == pytest.approx(losses(unbroken), rel=0.02)
    assert scales[16] == scales[15] < scales[0]


@pytest.mark.parametrize(("trainer", "allowed"), [("distill", 0), ("segment", 1)])
def test_host_syncs_in_a_step(tmp_path, distill, segment, monkeypatch, trainer, allowed):
    counts, step = [], loop.Trainer._step

    def counting(self, *arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            step(self, *arguments)
            torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))

    monkeypatch.setattr(loop.Trainer, "_step", counting)
    distill(tmp_path, precision="fp16") if trainer == "distill" else segment(tmp_path, head="mask2former-lite")
    assert counts[-1] <= allowed
