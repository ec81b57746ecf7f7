import copy
import json
import math
import shutil

import numpy as np
import pytest
import torch

import gkd_offline as gkd
from gkd_offline.methods.segmentation.selection import select_data
from gkd_offline.methods.segmentation.setup import set_up
from gkd_offline.settings.training import SegmentSettings
from tests.helpers import losses, metrics, noise, same_weights, save_image, snapshot, weights
from tests.layouts import SIZE, halves


@pytest.mark.parametrize("head", ["fast", "mask2former-lite"])
def test_training_leaves_a_frozen_encoder_bit_identical(tmp_path, scenes, head):
    """The live encoder, with its batch-norm statistics. What is saved is a copy from before training."""
    settings = SegmentSettings(
        encoder="resnet10t", init="random", data=scenes, head=head, crop=32, steps=2, out=tmp_path
    )
    method, schedule, description = set_up(settings, torch.device("cpu"))
    before = copy.deepcopy(method.segmenter)
    gkd.fit(method, schedule, tmp_path, description)
    assert same_weights(method.segmenter.cpu().encoder.state_dict(), before.encoder.state_dict())
    assert same_weights(weights(tmp_path), before.encoder.model.state_dict())
    assert not same_weights(method.segmenter.head.state_dict(), before.head.state_dict())


def test_the_saved_model_scores_what_validation_saw(tmp_path, segment, dusk):
    """With a CNN and a crop to resize to, any drift of the live encoder or its statistics would show here."""
    for name, options in {
        "vit": {"crop": 44},
        "cnn": {"encoder": "resnet10t", "init": "random"},
        "open": {"unfreeze": True},
    }.items():
        run = segment(tmp_path / name, val=dusk, steps=12, val_every=2, lr=0.1, inference="windows", **options)
        scores = [line["val_miou"] for line in metrics(run) if "val_miou" in line]
        assert len(scores) == 6 + (name == "open")
        assert gkd.evaluate(model=run, data=dusk)["mean_miou"] == max(scores)
        assert gkd.evaluate(model=run / "last", data=dusk)["mean_miou"] == scores[-1]


def test_heads_learn(model, scenes):
    assert gkd.evaluate(model=model(), data=scenes)["domains"]["scenes"]["pixel_accuracy"] > 55
    history = losses(model("mask2former-lite"))
    assert sum(history[-5:]) < 0.85 * sum(history[:5])


def test_each_option_changes_the_model(tmp_path, segment, teacher, cache):
    single, taught = {"unfreeze": True, "teacher": teacher}, {"cache": cache}
    lite = {"head": "mask2former-lite", "ignore_label": 0}
    changes = [
        {},
        {"seed": 1},
        {"image_size": 24},
        {"label_fraction": "1/4"},
        {"val_fraction": 0.5},
        {"init": "random"},
        {"blocks": 1},
        {"corrupt": 1},
        {"patch": 4},
        {"patch": 4, "resize": "bicubic"},
        {"unfreeze": True},
        {"unfreeze": True, "encoder_lr_scale": 1},
        single,
        {**single, "distill_loss": "qsd"},
        {**single, "distill_weight": 9},
        taught,
        {**taught, "records": 2},
        {**taught, "soft_weight": 0},
        {**taught, "distill_weight": 0},
        {**taught, "unfreeze": False},
        lite,
        {**lite, **taught},
        {**lite, "ignored_as_negative": True},
    ]
    runs = [segment(tmp_path / str(number), **{"val_fraction": 0, **change}) for number, change in enumerate(changes)]
    assert len({(run / "head.safetensors").read_bytes() for run in runs}) == len(changes)


def test_a_live_teacher_pulls_the_encoder_towards_its_tokens(tmp_path, segment, teacher):
    options = {"unfreeze": True, "teacher": teacher, "steps": 30, "val_fraction": 0, "encoder_lr_scale": 0.3}
    weak, strong = (segment(tmp_path / str(weight), distill_weight=weight, **options) for weight in (1e-9, 100))
    assert not same_weights(weights(weak), weights(strong))
    assert metrics(strong)[-1]["distill"] / 100 < 0.9 * metrics(weak)[-1]["distill"] / 1e-9


@pytest.mark.parametrize("head", ["linear", "mask2former-lite"])
def test_the_loss_does_not_depend_on_how_a_batch_is_split(tmp_path, segment, cache, head):
    options = {"head": head, "batch_size": 5, "cache": cache, "val_fraction": 0, "precision": "fp32"}
    whole, split = (segment(tmp_path / str(most), micro_batch=most, **options) for most in (5, 2))
    assert losses(split) == pytest.approx(losses(whole), rel=1e-3)


def test_upsampled_masks_change_only_the_scores(tmp_path, segment):
    runs = [
        segment(tmp_path / str(on), head="mask2former-lite", upsample_masks=on, val_fraction=0) for on in (False, True)
    ]
    assert same_weights(*(weights(run, "head.safetensors") for run in runs))
    pixels = torch.from_numpy(noise(size=(32, 32))).permute(2, 0, 1)[None]
    coarse, fine = (gkd.load_model(run).model.cpu()(pixels) for run in runs)
    assert 0 < (coarse - fine).abs().mean() < 0.1 * fine.mean()


@pytest.mark.parametrize("head", ["linear", "mask2former-lite"])
def test_crops_with_nothing_but_ignored_pixels_give_a_finite_loss(tmp_path, segment, head):
    save_image(tmp_path / "data/images/a.png", noise(size=(24, 900)))
    save_image(tmp_path / "data/labels/a.png", mask := np.full((24, 900), 255, np.uint8))
    (tmp_path / "data/classes.txt").write_text("a\nb\nc\n")
    with pytest.raises(gkd.GkdError, match="no labelled pixel"):
        segment(tmp_path / "run", data=tmp_path / "data", head=head)
    mask[0, 0] = 1
    save_image(tmp_path / "data/labels/a.png", mask)
    run = segment(tmp_path / "run", data=tmp_path / "data", head=head)
    assert [math.isfinite(line["loss"]) for line in metrics(run)] == [True] * 3


def test_bad_pairs_stop_training_before_it_starts(tmp_path, segment, scenes):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "labels/00001.png").unlink()
    save_image(data / "labels/00002.png", np.zeros((5, 5), np.uint8))
    with pytest.raises(gkd.GkdError, match=r"2 of 12 .*00001\.jpg has no mask.*00002\.png is 5x5"):
        segment(tmp_path / "run", data=data)
    assert not (tmp_path / "run").exists()
    segment(tmp_path / "run", data=data, skip_bad_pairs=True)
    assert json.loads((tmp_path / "run/model.json").read_text())["classes"][0] == "sky"


def test_splits_are_seeded_nested_and_apart(tmp_path, scenes, dusk):
    def chosen(**options):
        data = select_data(SegmentSettings.parse({"encoder": "e", "out": "o", "data": scenes, **options}))
        parts = data.train, data.val
        return [{pair.image for data in part for pair in data.pairs} for part in parts]

    train, val = chosen()
    assert (len(train), len(val), train & val) == (11, 1, set())
    assert chosen(label_fraction="1/8")[0] < chosen(label_fraction=0.5)[0] < train
    assert chosen(label_fraction=0.5, seed=1)[0] != chosen(label_fraction=0.5)[0]
    assert list(map(len, chosen(data=[scenes, dusk]))) == [14, 2]
    for split, source in (("train", scenes), ("val", dusk), ("test", dusk)):
        shutil.copytree(source, tmp_path / split)
    shutil.copy(scenes / "classes.txt", tmp_path)
    assert [{path.parts[-3] for path in part} for part in chosen(data=tmp_path)] == [{"train"}, {"val"}]


def test_repeating_does_nothing_and_other_data_is_a_conflict(tmp_path, segment, dusk):
    before = snapshot(run := segment(tmp_path / "run"))
    segment(run)
    with pytest.raises(gkd.GkdError, match="content of --data"):
        segment(run, data=dusk)
    assert snapshot(run) == before


def test_what_255_means_in_training_holds_for_every_split(tmp_path, segment):
    for name, mask in {"train/a": halves(0, 1), "train/b": halves(1, 255), "val/a": halves(0, 255)}.items():
        save_image(tmp_path / f"data/images/{name}.png", noise(size=SIZE))
        save_image(tmp_path / f"data/labels/{name}.png", mask)
    (tmp_path / "data/classes.txt").write_text("ground\nthing")
    run = segment(tmp_path / "run", data=tmp_path / "data")
    domain = gkd.evaluate(model=run, data=tmp_path / "data")["domains"]["data"]
    assert (domain["ignore_label"], domain["source"], domain["miou"]) == (
        255,
        True,
        json.loads((run / "run.json").read_text())["result"]["val_miou"],
    )


def test_unlabelled_validation_images_cost_no_run(tmp_path, segment, dusk):
    val = shutil.copytree(dusk, tmp_path / "val")
    for mask in (val / "labels").iterdir():
        save_image(mask, np.full((50, 70), 255, np.uint8))
    assert "val_miou" not in metrics(segment(tmp_path / "run", val=val))[-1]
