import json
import shutil

import pytest
import timm
import torch

import gkd_offline as gkd
from gkd_offline.methods.distillation.setup import choose_schedule
from gkd_offline.settings.training import DistillSettings
from tests.helpers import losses, metrics, same_weights, snapshot, weights


def distance(first, second):
    return max(float((first[key] - second[key]).abs().max()) for key in first)


def test_needs_neither_the_images_nor_the_teacher_and_learns(tmp_path, build, distill, teacher, scenes):
    copies = [shutil.copytree(source, tmp_path / name) for name, source in (("teacher", teacher), ("images", scenes))]
    cache = build(tmp_path / "cache", teacher=copies[0], images=copies[1], views=8)
    for copy in copies:
        shutil.rmtree(copy)
    run = distill(tmp_path / "run", cache=cache, steps=100, batch_size=8, lr=3e-3)
    assert sum(losses(run)[-3:]) < 0.8 * sum(losses(run)[:3])
    assert "held_out_error" in metrics(run)[-1]


def test_the_warm_start_lowers_the_first_error_and_leaves_the_student_alone(tmp_path, distill, student):
    warm, cold = (distill(tmp_path / str(on), steps=0, warm_start=on) for on in (True, False))
    assert metrics(warm)[0]["held_out_error"] < 0.5 * metrics(cold)[0]["held_out_error"]
    assert same_weights(weights(warm), weights(student, "model.safetensors"))


@pytest.mark.parametrize("mask_target", ["full", "masked"])
def test_a_live_teacher_gives_the_batches_of_its_cache(
    tmp_path, build, distill, teacher, scenes, mask_target, monkeypatch
):
    from gkd_offline.data import views
    from gkd_offline.methods import views as targets

    for module in (views, targets):  # Stored masks and fresh ones are drawn differently.
        monkeypatch.setattr(module, "random_mask", lambda rng, patches, ratio: torch.arange(patches).numpy() % 2 == 0)
    cache = build(tmp_path / "cache", codec="fp16", masked_views=1)
    cached = distill(tmp_path / "cached", cache=cache, mask_target=mask_target)
    live = distill(
        tmp_path / "live", teacher=teacher, images=scenes, size=32, patch=8, views=2, mask_target=mask_target
    )
    assert losses(live) == pytest.approx(losses(cached), rel=1e-3)


def test_accumulation_and_workers_do_not_change_the_result(tmp_path, distill, encoder):
    assert losses(distill(tmp_path / "split", micro_batch=1)) == pytest.approx(losses(encoder), rel=1e-4)
    assert same_weights(weights(distill(tmp_path / "workers", workers=2)), weights(encoder))


@pytest.mark.parametrize(
    "change",
    [
        {"loss": "mse"},
        {"loss": "cwd"},
        {"corrupt": 0},
        {"optimiser": "muon"},
        {"cls_weight": 0},
        {"feat_weight": 0},
        {"mask_weight": 0},
        {"mask_ratio": 0.25},
        {"mask_target": "masked"},
        {"photometric": True},
        {"views": 1},
        {"seed": 1},
        {"init": "random"},
        {"lr": 1e-3},
        {"warmup_steps": 2},
        {"weight_decay": 1},
        {"held_out": 5},
        {"precision": "bf16"},
    ],
    ids=str,
)
def test_each_option_changes_the_student(tmp_path, distill, encoder, change):
    assert distance(weights(distill(tmp_path / "run", **change)), weights(encoder)) > 1e-6


def test_several_caches_of_any_codec_train_like_one(tmp_path, build, distill, scenes):
    files = sorted((scenes / "images").iterdir())
    first = build(tmp_path / "a", images=files[:5], codec="compact", error_budget=1e-4)
    second = build(tmp_path / "b", images=files[5:], format="hdf5")
    joined = distill(tmp_path / "joined", cache=[first, second])
    assert losses(joined) == pytest.approx(losses(distill(tmp_path / "one", cache=build(tmp_path / "c"))), rel=0.02)
    with pytest.raises(gkd.GkdError, match="differ in size"):
        distill(tmp_path / "no", cache=[first, build(tmp_path / "d", size=48)])
    with pytest.raises(gkd.GkdError, match="--masked-views"):
        distill(tmp_path / "no", cache=first, mask_target="masked")


def test_init_chains_runs_across_sizes_and_leaves_the_first_alone(tmp_path, build, distill, encoder):
    before = snapshot(encoder)
    assert same_weights(weights(distill(tmp_path / "same", init=encoder, student=None, steps=0)), weights(encoder))
    second = distill(
        tmp_path / "second", cache=build(tmp_path / "cache", size=48, patch=12), init=encoder, student=None
    )
    stock = timm.create_model(f"local-dir:{second / 'encoder'}", pretrained=True)
    assert stock.forward_features(torch.zeros(1, 3, 48, 48)).shape == (1, 17, 32)
    with pytest.raises(gkd.GkdError, match="other settings"):
        distill(encoder, init=encoder)
    with pytest.raises(gkd.GkdError, match="not the --student resnet18"):
        distill(tmp_path / "no", init=encoder, student="resnet18")
    assert snapshot(encoder) == before


def test_repeating_does_nothing_and_a_conflict_is_named(distill, encoder):
    before = snapshot(encoder)
    distill(encoder, workers=1)
    with pytest.raises(gkd.GkdError, match="steps is 4 there and 5 here"):
        distill(encoder, steps=5)
    assert snapshot(encoder) == before
    assert json.loads((encoder / "run.json").read_text())["settings"]["lr"] == 1.5e-4


def test_default_rates_meet_the_short_trial_and_the_paper():
    assert choose_schedule(DistillSettings(cache="c", steps=600), 305, 1220).lr == 3e-4
    paper = choose_schedule(DistillSettings(cache="c", epochs=30), 24_966, 249_660)
    assert (paper.batch_size, paper.steps, paper.lr) == (128, 58_515, pytest.approx(1.25e-4, rel=0.02))
