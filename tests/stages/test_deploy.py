"""eval, predict and check."""

import json
import shutil
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.classification import multiclass_jaccard_index

import gkd_offline as gkd
from tests.helpers import cli, cli_json, noise, save_image, shared, snapshot


@pytest.mark.parametrize(
    "options", [{}, {"scale": [0.75, 1.5], "flip": True}, {"image_size": 32, "stride": 8}], ids=str
)
def test_miou_from_predicted_files_equals_eval(tmp_path, model, dusk, options):
    scores = gkd.evaluate(model=model(), data=dusk, **options)["domains"]["dusk"]
    gkd.predict(model=model(), images=dusk, out=tmp_path, **options)
    masks = sorted((dusk / "labels").iterdir())
    found, wanted = (
        torch.tensor(np.stack([Image.open(folder / m.name) for m in masks])) for folder in (tmp_path, dusk / "labels")
    )
    assert scores["miou"] == pytest.approx(100 * float(multiclass_jaccard_index(found, wanted, 6)), abs=1e-4)
    assert scores["protocol"]["flip"] == options.get("flip", False)
    assert scores["conditions"] == options


def test_eval_names_domains_and_leaves_the_source_out_of_the_mean(tmp_path, model, scenes, dusk):
    line = ["eval", "--model", model(), "--data", scenes, "--data", f"evening={dusk}"]
    result = cli_json("gkd-segment", *line, "--out", tmp_path / "scores.json")
    assert result["mean_miou"] == result["domains"]["evening"]["miou"] != result["domains"]["scenes"]["miou"]
    assert json.loads((tmp_path / "scores.json").read_text()) == result
    assert "scenes (source)" in cli("gkd-segment", *line).stdout


def test_an_ignored_class_is_not_scored_even_if_it_is_predicted(model, dusk):
    assert gkd.evaluate(model=model(), data=dusk)["domains"]["dusk"]["iou"]["road"] > 0
    assert gkd.evaluate(model=model(), data=dusk, ignore_label=2)["domains"]["dusk"]["iou"]["road"] is None


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (33, 65)])
def test_any_size_comes_back_at_its_own_size(model, size):
    segmenter = gkd.load_model(model("mask2former-lite"))
    labels = segmenter(Image.fromarray(noise(size=size)).convert("L"))
    assert labels.shape == size
    assert labels.max() < len(segmenter.classes)


def test_no_output_replaces_another_or_an_input(tmp_path, model):
    for number, name in enumerate(["a.jpg", "a.png", "a.jpg.png", "x/b.c é.jpg", "y/b.c é.jpg"]):
        save_image(tmp_path / "in" / name, noise(size=(20 + number, 20)))
    inputs = snapshot(tmp_path / "in")
    assert gkd.predict(model=model(), images=tmp_path / "in", out=tmp_path / "out", overlay=True)["written"] == 5
    for pattern in ("*.png", "*.overlay.jpg"):
        assert sorted(Image.open(path).height for path in (tmp_path / "out").rglob(pattern)) == [20, 21, 22, 23, 24]
    assert gkd.predict(model=model(), images=tmp_path / "in", out=tmp_path / "out")["written"] == 0
    with pytest.raises(gkd.GkdError, match="--overwrite"):
        gkd.predict(model=model(), images=tmp_path / "in", out=tmp_path / "out", flip=True)
    assert (
        gkd.predict(model=model(), images=tmp_path / "in", out=tmp_path / "out", flip=True, overwrite=True)["written"]
        == 5
    )
    with pytest.raises(gkd.GkdError, match="replace the input"):
        gkd.predict(model=model(), images=tmp_path / "in/a.png", out=tmp_path / "in", overwrite=True)
    assert snapshot(tmp_path / "in") == inputs
    for _ in range(2):  # Outputs inside the input folder are not taken for inputs the next time.
        assert gkd.predict(model=model(), images=tmp_path / "in", out=tmp_path / "in/out")["images"] == 5


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path, model):
    data = bytearray(save_image(tmp_path / "huge.png", noise()).read_bytes())
    data[16:24] = struct.pack(">II", 13_000, 13_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(gkd.GkdError, match=r"huge\.png is over the limit of 150 megapixels"):
        gkd.predict(model=model(), images=tmp_path / "huge.png", out=tmp_path / "out")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_6000_pixel_tile_with_19_classes_fits_in_4_gb(tmp_path, segment, scenes):
    (tmp_path / "classes.txt").write_text("\n".join(f"class{number}" for number in range(19)))
    data = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("classes.txt"))
    run = segment(tmp_path / "run", data=data, crop=512, patch=32, steps=1, val_fraction=0)
    Image.open(scenes / "images/00000.jpg").resize((6000, 6000), Image.Resampling.NEAREST).save(tmp_path / "tile.tif")
    code = f"""
import re, gkd_offline as gkd
gkd.predict(model={str(run)!r}, images={str(tmp_path / "tile.tif")!r}, out={str(tmp_path / "out")!r})
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) * 1024 < 4e9
    assert Image.open(tmp_path / "out/tile.png").size == (6000, 6000)


def test_check_lists_every_problem_at_once(tmp_path, scenes):
    assert cli_json("gkd", "check", scenes)["classes"]["sky"]["pixels"] == sum(
        (np.asarray(Image.open(path)) == 0).sum() for path in (scenes / "labels").iterdir()
    )
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "images/00000.jpg").write_bytes(b"")
    (data / "labels/00001.png").rename(data / "labels/lonely.png")
    save_image(data / "labels/00002.png", np.zeros((5, 5), np.uint8))
    save_image(data / "labels/00003.png", np.full((48, 64), 77, np.uint8))
    result = cli("gkd", "check", data)
    assert result.exit_code == 1
    for text in (
        "00000.jpg is empty",
        "00001.jpg has no mask",
        "lonely.png has no image",
        "is 5x5",
        "value 77",
        "5 problems",
    ):
        assert text in result.stdout


def test_labelme_goes_from_folder_to_onnx(tmp_path, student):
    data = shared("data/layouts/labelme_voc")
    cli_json(
        "gkd-segment",
        "train",
        "--encoder",
        student,
        "--data",
        data,
        "--head",
        "linear",
        "--crop",
        64,
        "--steps",
        2,
        "--out",
        tmp_path / "run",
    )
    assert (
        cli_json("gkd-segment", "export", "--model", tmp_path / "run", "--out", tmp_path / "voc.onnx")["agreement"]
        >= 0.999
    )


def test_outputs_never_replace_other_files(tmp_path, model, dusk):
    lines = {
        "a.json": ["gkd-segment", "eval", "--model", model(), "--data", dusk],
        "a.html": ["gkd", "report", model()],
        "a.onnx": ["gkd-segment", "export", "--model", model()],
    }
    for name, line in lines.items():
        (tmp_path / name).write_text("mine")
        assert (cli(*line, "--out", tmp_path / name).exit_code, (tmp_path / name).read_text()) == (1, "mine")
    assert cli_json(*lines["a.onnx"], "--out", tmp_path / "a.onnx", "--overwrite")["bytes"] > 1000


def test_the_batch_size_groups_windows(model):
    segmenter, sizes = gkd.load_model(model(), batch_size=4, inference="windows"), []
    segmenter.model.encoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    segmenter(Image.fromarray(noise(size=(48, 64))))
    assert sizes == [4, 2]


def test_eval_scores_and_names_each_model(tmp_path, model, dusk):
    runs = [str(model()), str(model("fast"))]
    line = ["gkd-segment", "eval", "--model", runs[0], "--model", runs[1], "--data", dusk, "--out", tmp_path / "a.json"]
    assert cli_json(*line)["models"] == [gkd.evaluate(model=run, data=dusk) for run in runs]
    assert all(run in cli(*line).stdout.split("dusk  mean")[1] for run in runs)


def test_models_are_compared_on_domains_that_none_was_trained_on(tmp_path, model, segment, scenes, dusk):
    models = "--model", model(), "--model", segment(tmp_path / "run", data=dusk)
    text = cli("gkd-segment", "eval", *models, "--data", scenes, "--data", dusk).stdout
    header, *rows = text.splitlines()[-4:-1]
    assert header.count("(source)") == 2
    assert [row.split()[-1] for row in rows] == ["-", "-"]


def test_eval_replaces_only_scores_that_are_as_it_wrote_them(tmp_path, model, dusk):
    result = gkd.evaluate(model=model(), data=dusk, out=(out := tmp_path / "scores.json"))
    gkd.evaluate(model=model(), data=dusk, out=out, flip=True)
    for text in ('print(scores["mean_miou"])', '{"mean_miou": 3}', json.dumps({**result, "note": "best"}, indent=1)):
        out.write_text(text)
        with pytest.raises(gkd.GkdError, match="already holds something else"):
            gkd.evaluate(model=model(), data=dusk, out=out)
        assert out.read_text() == text


def test_the_protocol_says_how_the_images_were_really_seen(tmp_path, segment, dusk):
    run, data = segment(tmp_path / "run", inference="whole"), shutil.copytree(dusk, tmp_path / "data")

    def seen(**options):
        protocol = gkd.evaluate(model=run, data=data, **options)["domains"]["data"]["protocol"]
        return protocol["inference"], protocol["window"], protocol["stride"]

    assert seen() == ("whole", None, None)
    assert seen(image_size=100) == ("windows", 32, 21)  # Too large to be seen whole.
    for path in data.glob("*/00000.*"):
        Image.open(path).resize((140, 100), Image.Resampling.NEAREST).save(path)
    assert seen() == ("mixed", 32, 21)


def test_a_corrected_mask_outlives_a_later_overlay(tmp_path, model, dusk):
    gkd.predict(model=model(), images=dusk, out=tmp_path)
    mask, colours = Image.open(tmp_path / "00000.png"), gkd.load_model(model()).class_list.palette()
    assert np.array_equal(mask.convert("RGB"), np.array(colours)[np.asarray(mask)])
    save_image(tmp_path / "00000.png", np.full((50, 70), 4, np.uint8))
    gkd.predict(model=model(), images=dusk, out=tmp_path, overlay=True)
    assert (np.asarray(Image.open(tmp_path / "00000.png")) == 4).all()
    wanted = 0.45 * np.asarray(Image.open(dusk / "images/00000.jpg")) + 0.55 * np.array(colours[4])
    assert abs(np.asarray(Image.open(tmp_path / "00000.overlay.jpg")) - wanted).mean() < 3


def test_masks_never_join_a_datasets_images(tmp_path, model, scenes, dusk):
    data = shutil.copytree(scenes, tmp_path / "data")
    before = snapshot(data)
    for images in (data, data / "images", dusk):
        with pytest.raises(gkd.GkdError, match="masks must not join"):
            gkd.predict(model=model(), images=images, out=data / "images", overwrite=True)
    for out in (data, data / "new"):
        with pytest.raises(gkd.GkdError, match=r"replace the input|would repeat its pictures"):
            gkd.predict(model=model(), images=data, out=out, confidence=0.5, overwrite=True)
    assert snapshot(data) == before
    with pytest.raises(gkd.GkdError, match="masks must not join"):
        gkd.predict(model=model(), images=dusk, out=(data / "images").rename(data / "imgs"))


@pytest.mark.parametrize("step", ["gkd_offline.evaluation.outputs.append_json_line", "pathlib.Path.replace"])
def test_a_kill_or_a_torn_journal_never_passes_an_old_mask_for_new(tmp_path, monkeypatch, model, dusk, step):
    def killed(*_):
        raise KeyboardInterrupt

    image = dusk / "images/00000.jpg"
    gkd.predict(model=model(), images=image, out=tmp_path, image_size=16)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(step, killed)
        gkd.predict(model=model(), images=image, out=tmp_path, overwrite=True)
    with (tmp_path / ".predictions.jsonl").open("a") as journal:
        journal.write('["00001.pn')
    assert [gkd.predict(model=model(), images=image, out=tmp_path)["written"] for _ in range(2)] == [1, 0]
    assert np.array_equal(Image.open(tmp_path / "00000.png"), gkd.load_model(model())(image))


def test_confident_pixels_make_a_dataset_to_train_on(tmp_path, model, segment, scenes, dusk):
    sure = gkd.load_model(model()).probabilities(dusk / "images/00001.jpg")
    least = float(sure.max(0).mean())
    line = {"model": model(), "images": dusk, "out": tmp_path / "data", "confidence": least, "overlay": True}
    assert 0.05 < gkd.predict(**line)["labelled"] < 0.95
    assert gkd.predict(**line)["written"] == 0
    wanted = np.where(sure.max(0) >= least, sure.argmax(0), 255)
    assert np.array_equal(Image.open(tmp_path / "data/labels/00001.png"), wanted)
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert gkd.check_data(moved)["ok"]
    scores = gkd.evaluate(model=model(), data=moved)["domains"]["moved"]
    assert (scores["images"], scores["miou"]) == (4, 100)
    assert gkd.load_model(segment(tmp_path / "run", data=[scenes, moved])).classes == list(scores["iou"])
