"""`gkd-segment train --init RUN`, and runs that would harm what they began with."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import gkd_offline as gkd
from gkd_offline.data.synthetic import write_scenes
from gkd_offline.encoders.conv import OwnEncoder
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.sensitivity import bearable_rate
from gkd_offline.training.roster import read_parts
from tests.helpers import metrics, real_weights, record, same_weights, shared, weights

HEADS = ["linear", "fast", "mask2former-lite"]


def scores(run):
    pixels = torch.rand(1, 3, 32, 32, generator=torch.Generator().manual_seed(0)) * 255
    model = gkd.load_model(run)
    return dict(zip(model.classes, model.model.cpu()(pixels)[0], strict=True))


@pytest.mark.parametrize("head", HEADS)
def test_it_begins_where_the_model_ended(tmp_path, model, scenes, head):
    result = gkd.train_segmenter(init=model(head), data=scenes, steps=0, out=tmp_path)
    assert same_weights(*(weights(run, "head.safetensors") for run in (tmp_path, model(head))))
    assert result["val_miou"] == record(model(head))["result"]["val_miou"]


@pytest.mark.parametrize("head", HEADS)
def test_known_classes_keep_their_weights_when_others_come_and_the_order_changes(tmp_path, model, scenes, head):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "classes.txt").write_text("\n".join(["bird", *gkd.load_model(model(head)).classes[::-1], "boat"]))
    for mask in (data / "labels").iterdir():
        Image.fromarray(6 - np.array(Image.open(mask))).save(mask)
    gkd.train_segmenter(init=model(head), data=data, steps=0, out=tmp_path / "run")
    before, after = scores(model(head)), scores(tmp_path / "run")
    if head == "mask2former-lite":  # Its classes share a softmax, so its weights are compared.
        old, new = (
            weights(run, "head.safetensors")["query_decoder.classify.weight"] for run in (model(head), tmp_path / "run")
        )
        assert torch.equal(new[[6, 5, 4, 3, 2, 1, 8]], old)
    else:
        torch.testing.assert_close({name: after[name] for name in before}, before)


def test_it_trains_on_and_validates_on_nothing_that_the_model_has_learned(tmp_path, model, scenes, dusk, encoder):
    data = shutil.copytree(scenes, tmp_path / "data")
    for part in ("images", "labels"):
        shutil.copytree(dusk / part, data / part / "dusk")
    gkd.train_segmenter(
        init=model() / "last", encoder=encoder, data=data, steps=5, val_fraction=0.25, out=tmp_path / "run"
    )
    assert not read_parts(tmp_path / "run")[1].keys() & read_parts(model())[0].keys()
    assert not same_weights(*(weights(run / "last", "head.safetensors") for run in (tmp_path / "run", model())))


def test_what_contradicts_the_model_is_refused(tmp_path, model, scenes, teacher, encoder):
    for options, message in [
        ({"head": "fast"}, "--head fast differs from the linear"),
        ({"encoder": teacher}, "brings its own encoder"),
        ({"init": encoder}, "Give a distillation run as --encoder"),
        ({"blocks": 1}, "under a trained head"),
        ({"upsample_masks": True}, "does not apply to LinearHead"),
    ]:
        with pytest.raises(gkd.GkdError, match=message):
            gkd.train_segmenter(**{"init": model(), "data": scenes, "out": tmp_path, **options})


def test_a_dropped_head_is_mentioned(tmp_path, segment, model, caplog):
    segment(tmp_path, encoder=model(), steps=0)
    assert f"--init {model()} keeps its head" in caplog.text


def test_a_wrecked_student_is_no_success_however_often_it_is_repeated(tmp_path, distill, teacher):
    for _ in range(2):
        with pytest.raises(gkd.GkdError, match="ended worse than it began"):
            distill(tmp_path, student=teacher, lr=0.3)
    assert not (tmp_path / "encoder").exists()
    assert (tmp_path / "rejected/encoder").exists()
    assert sum("loss" in line for line in metrics(tmp_path)) == 4


def test_a_wrecked_segmenter_is_no_success(tmp_path, model, scenes):
    with pytest.raises(gkd.GkdError, match="ended worse than it began: its validation mIoU"):
        gkd.train_segmenter(init=model(), data=scenes, unfreeze=True, lr=1, encoder_lr_scale=1, steps=3, out=tmp_path)
    assert not (tmp_path / "model.json").exists()


def test_a_heads_higher_rate_does_not_reach_the_encoder(tmp_path, segment):
    runs = (record(segment(tmp_path / head, head=head, unfreeze=True, steps=0))["settings"] for head in HEADS)
    assert all(run["lr"] * run["encoder_lr_scale"] < 1.05e-4 for run in runs)


def test_a_model_with_smaller_weights_bears_a_smaller_rate(student):
    """Scaling a layer that a norm follows changes nothing but its sensitivity."""
    encoder, pixels = load_encoder(student), torch.rand(2, 3, 32, 32) * 255
    usual = bearable_rate(encoder, pixels)
    for name, weight in encoder.named_parameters():
        if any(part in name for part in ("embed", "cls_token", "attn.proj", "fc2")):
            weight.data /= 20
    assert bearable_rate(encoder, pixels) < usual / 5


@pytest.mark.parametrize(("layer", "sets_the_rate"), [(0, False), (2, True)])
def test_a_few_delicate_weights_do_not_hold_a_whole_cnn_back(layer, sets_the_rate):
    torch.manual_seed(0)
    small, large = torch.nn.Conv2d(3, 8, 3, padding=1, bias=False), torch.nn.Conv2d(8, 64, 16, 16, bias=False)
    model, pixels = torch.nn.Sequential(small, torch.nn.GroupNorm(1, 8), large), torch.rand(2, 3, 64, 64) * 255
    usual = bearable_rate(encoder := OwnEncoder(model, "cnn", pretrained=True), pixels)
    model[layer].weight.data /= 100
    assert bearable_rate(encoder, pixels) == pytest.approx(usual / 100 if sets_the_rate else usual, rel=0.2)


def test_dinov2_bears_a_fraction_of_deits_rate():
    pictures = sorted(shared("data/camvid/train/images").iterdir())[::160]
    pixels = torch.from_numpy(np.stack([Image.open(path).resize((112, 112)) for path in pictures])).permute(0, 3, 1, 2)
    dinov2, deit = (
        bearable_rate(load_encoder(real_weights(n)), pixels) for n in ("dinov2_vits14", "deit_tiny_patch16_224")
    )
    assert 1e-5 < dinov2 < min(7e-5, deit / 3)


def test_an_inherited_ignore_label_never_hides_a_new_class(tmp_path, segment, scenes):
    first, data = segment(tmp_path / "first", ignore_label=6, steps=0), shutil.copytree(scenes, tmp_path / "data")
    (data / "classes.txt").write_text("\n".join([*gkd.load_model(first).classes, "bird"]))
    with pytest.raises(gkd.GkdError, match="now a class"):
        gkd.train_segmenter(init=first, data=data, steps=0, out=tmp_path / "second")


def test_whole_images_are_not_chosen_untried(tmp_path, segment):
    data = write_scenes(tmp_path / "data", 2, (128, 64), seed=0)
    assert (
        record(segment(tmp_path / "run", data=data, head="mask2former-lite", steps=0))["result"]["inference"]
        == "windows"
    )
