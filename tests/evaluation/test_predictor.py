"""Inference from Python, and what stands between a model's faults and its masks."""

import copy
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import gkd_offline as gkd
from gkd_offline.heads.segmenter import Segmenter
from tests.helpers import noise


def test_every_form_of_a_picture_gives_the_same_labels(model, dusk):
    predictor, path = gkd.load_model(model(), device=torch.device("cpu")), dusk / "images/00000.jpg"
    array = np.array(Image.open(path))
    tensor, wanted = torch.from_numpy(array).permute(2, 0, 1), predictor(path)
    bgr = np.ascontiguousarray(array[..., ::-1])
    forms = [str(path), Image.open(path), array, bgr[..., ::-1], np.dstack([array, array[..., 0]]), tensor]
    assert len(np.unique(wanted)) > 1
    assert all(np.array_equal(labels, wanted) for labels in predictor(forms))
    assert np.array_equal(predictor(torch.stack([tensor, tensor])), [wanted, wanted])
    assert [own.shape for own in predictor([array, noise(size=(3, 9)), array[..., 0]])] == [(50, 70), (3, 9), (50, 70)]
    assert predictor([]) == []
    for wrong, message in [
        (array / 255, "uint8"),
        (array[..., :2], "shape"),
        (array[:0], "no pixels"),
        (3, "not a int"),
    ]:
        with pytest.raises(gkd.GkdError, match=message):
            predictor(wrong)


def test_whole_images_get_the_models_own_probabilities(model):
    predictor, picture = gkd.load_model(model("fast"), inference="whole", precision="fp32"), noise(size=(37, 50))
    predictor.model.card = predictor.card.model_copy(update={"whole_images": True})
    pixels = torch.from_numpy(picture).permute(2, 0, 1)[None].float()
    np.testing.assert_allclose(predictor.probabilities(picture), F.softmax(predictor.model(pixels)[0], 0), atol=1e-5)


@pytest.mark.parametrize("head", ["linear", "mask2former-lite"])
@pytest.mark.parametrize("options", [{"inference": "windows"}, {"inference": "whole", "flip": True, "scale": [1, 1.5]}])
def test_probabilities_sum_to_one_and_peak_at_the_label(model, dusk, head, options):
    predictor, path = gkd.load_model(model(head), **options), dusk / "images/00000.jpg"
    shares = predictor.probabilities(path)
    assert (shares.shape, shares.dtype) == ((6, 50, 70), np.float32)
    np.testing.assert_allclose(shares.sum(0), 1, atol=1e-5)
    np.testing.assert_allclose(np.take_along_axis(shares, predictor(path)[None], 0)[0], shares.max(0), atol=1e-6)


def test_a_model_that_has_run_can_be_copied_and_keeps_its_own_weights(model):
    predictor = gkd.load_model(model("fast"), precision="bf16")
    labels = predictor(noise())
    assert np.array_equal(copy.deepcopy(predictor)(noise()), labels)
    assert {weight.dtype for weight in predictor.model.parameters()} == {torch.float32}


def changed(run, folder, change):
    shutil.copytree(run, folder, ignore=shutil.ignore_patterns("scores"))
    head = load_file(folder / "head.safetensors")
    save_file({key: change(value) for key, value in head.items()}, folder / "head.safetensors")
    return folder


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_damaged_weights_give_no_masks_scores_or_export(tmp_path, model, dusk, value):
    run = changed(model(), tmp_path / "run", lambda weight: weight.index_fill(0, torch.tensor(1), value))
    for use in (
        lambda: gkd.load_model(run)(noise()),
        lambda: gkd.evaluate(model=run, data=dusk),
        lambda: gkd.predict(model=run, images=dusk, out=tmp_path / "masks"),
        lambda: gkd.export_onnx(model=run, out=tmp_path / "model.onnx"),
    ):
        with pytest.raises(gkd.GkdError, match="damaged"):
            use()
    assert list(tmp_path.iterdir()) == [run]


def test_an_overflow_in_fp16_widens_the_precision(tmp_path, model, dusk):
    run = changed(model(), tmp_path / "run", lambda weight: weight * 2**17)
    found, wanted = (gkd.evaluate(model=own, data=dusk, precision="fp16")["domains"]["dusk"] for own in (run, model()))
    assert wanted["protocol"]["precision"] == "fp16" != found["protocol"]["precision"]
    assert found["miou"] == pytest.approx(wanted["miou"], abs=1)


def test_a_batch_that_does_not_fit_is_halved(monkeypatch, model, dusk):
    line, real = {"model": model(), "data": dusk, "inference": "windows", "batch_size": 16}, Segmenter.coarse_scores
    wanted, room = gkd.evaluate(**line)["mean_miou"], 3

    def cramped(self, pixels, twin):
        if len(pixels) > room:
            raise torch.OutOfMemoryError
        return real(self, pixels, twin)

    monkeypatch.setattr(Segmenter, "coarse_scores", cramped)
    assert gkd.evaluate(**line)["mean_miou"] == pytest.approx(wanted, abs=0.05)
    room = 0
    with pytest.raises(gkd.GkdError, match="--image-size"):
        gkd.evaluate(**line)


def test_a_wide_frame_that_is_resized_to_few_pixels_is_seen_whole(model):
    predictor = gkd.load_model(model("fast"))
    predictor.card = predictor.card.model_copy(update={"whole_images": True, "crop": 112, "image_size": 140})
    assert [predictor.sees_whole((width, 140)) for width in (280, 700, 2000)] == [True, True, False]
    predictor.card = predictor.card.model_copy(update={"image_size": None})
    assert not predictor.sees_whole((700, 140))
