"""export and bench. Each export takes seconds, so each test covers several things."""

import json
import logging
import shutil
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import gkd_offline as gkd
from gkd_offline.exporting.frames import FrameResize
from gkd_offline.exporting.int8 import quantise_linear_layers
from tests.helpers import ROOT, cli, cli_json, noise, relative_error, save_model, weights

SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@given(SIZES, SIZES)
def test_frames_are_resized_exactly_as_pillow_does(size, seen):
    picture = noise(size=size[::-1])
    resized = FrameResize(size, seen)(torch.from_numpy(picture).permute(2, 0, 1)[None])[0].permute(1, 2, 0)
    across = Image.fromarray(picture).resize((seen[0], size[1]), Image.Resampling.BILINEAR)
    assert np.array_equal(resized, across.resize(seen, Image.Resampling.BILINEAR))


@pytest.fixture
def agreement(dusk):
    """Of a file in stock onnxruntime with a model in torch, on real frames if there are any."""
    paths = sorted(ROOT.parent.glob("shared/data/camvid/day/images/*.jpg"))[::20] or sorted((dusk / "images").iterdir())

    def agreement(file, predictor, batches=(1, 2, 3)):
        session = onnxruntime.InferenceSession(file)
        frames = np.stack([Image.open(path).resize(session.get_inputs()[0].shape[:1:-1]) for path in paths[:3]])
        found = [session.run(None, {"pixels": frames[:count].transpose(0, 3, 1, 2)})[0] for count in batches]
        labels = [own.argmax(1) if own.ndim == 4 else own for own in found]
        return min(np.mean(own == predictor(frames[: len(own)])) for own in labels)

    return agreement


@pytest.mark.parametrize(
    ("head", "size", "seeing"),
    [
        ("linear", "75x29", {"inference": "windows"}),
        ("fast", "90x50", {"inference": "whole", "image_size": 32}),
        ("mask2former-lite", "90x50", {"inference": "windows", "image_size": 40}),
    ],
)
def test_whole_frames_agree_with_predict_in_any_batch(tmp_path, model, dusk, agreement, head, size, seeing):
    result = gkd.export_onnx(model=model(head), out=tmp_path / "model.onnx", size=size, images=dusk, **seeing)
    assert (result["checked_on"], result["real_pictures"]) == (4, True)
    assert agreement(tmp_path / "model.onnx", gkd.load_model(model(head), precision="fp32", **seeing)) >= 0.999
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert (scores.name, scores.shape[1:]) == ("scores", [6, *map(int, size.split("x")[::-1])])
    assert "Scan" not in operations(tmp_path / "model.onnx")


def operations(file):
    return [node.op_type for node in onnx.load(file).graph.node]


def test_without_a_size_it_takes_one_window_and_leaves_the_host_as_it_was(tmp_path, segment, agreement):
    def host():
        levels = [logging.getLogger(name).level for name in ("", "torch.onnx", "onnxscript")]
        return levels, list(logging.getLogger().handlers), list(warnings.filters)

    run, file = segment(tmp_path / "run", crop=44, steps=2), tmp_path / "onnx/model.onnx"
    before = host()
    assert gkd.export_onnx(model=run, out=file)["agreement"] >= 0.999
    predictor = gkd.load_model(run, precision="fp32")
    assert host() == before
    assert list(file.parent.iterdir()) == [file]
    assert str(ROOT).encode() not in file.read_bytes()
    session = onnxruntime.InferenceSession(file)
    assert session.get_inputs()[0].shape == [1, 3, 44, 44]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == predictor.classes
    assert agreement(file, predictor, batches=[1]) >= 0.999


class Counting(gkd.Head):
    """`len` fixes the batch's size in a trace."""

    def __init__(self, encoder, classes):
        super().__init__()
        self.classify = nn.Linear(encoder.width, classes)

    def forward(self, features):
        return self.classify(features.tokens[:, 1:]).mT.reshape(len(features.tokens), -1, *features.grid)


def test_a_users_head_gives_labels_in_fp16_and_in_any_batch(tmp_path, segment, agreement):
    run, file = segment(tmp_path / "run", head=Counting, inference="whole"), tmp_path / "model.onnx"
    result = gkd.export_onnx(model=run, out=file, size=(45, 35), labels=True, fp16=True, code=Counting)
    assert agreement(file, gkd.load_model(run, precision="fp32", code=Counting)) >= 0.99
    assert result["bytes"] < 0.9 * sum(weight.nbytes for weight in weights(run).values())


def test_fp16_is_refused_if_it_would_overflow(tmp_path, model):
    run = shutil.copytree(model(), tmp_path / "run")
    state = weights(run)
    save_file({**state, "blocks.0.mlp.fc2.bias": torch.eye(32)[0] * 1e5}, run / "encoder/model.safetensors")
    with pytest.raises(gkd.GkdError, match="Leave out --fp16"):
        gkd.export_onnx(model=run, out=tmp_path / "model.onnx", fp16=True)
    assert not (tmp_path / "model.onnx").exists()


def test_int8_survives_outlying_channels():
    torch.manual_seed(0)
    sizes = torch.ones(64).index_fill(0, torch.tensor([3, 40]), 200)
    model, inputs = nn.Sequential(nn.Linear(64, 32)).requires_grad_(False), torch.randn(2, 500, 64) * sizes
    model[0].weight /= sizes
    wanted = model(inputs[1])
    quantise_linear_layers(model, lambda: model(inputs[0]))
    assert relative_error(model(inputs[1]), wanted) < 0.005  # One range for all channels would give 0.5 or more.
    assert 2 * 255 * int(model[0].levels.abs().max()) < 2**15


def test_int8_is_calibrated_on_the_training_images_and_can_be_timed(tmp_path, model, agreement):
    file = tmp_path / "model.onnx"
    result = cli_json("gkd-segment", "export", "--model", model(), "--out", file, "--size", "64x48", "--int8")
    assert (result["precision"], result["real_pictures"], result["checked_on"]) == ("int8", True, 3)
    assert agreement(file, gkd.load_model(model(), precision="fp32")) >= 0.97
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    options.add_free_dimension_override_by_name("batch", 1)  # Fixed shapes invite other fusions.
    onnxruntime.InferenceSession(file, options)
    assert operations(tmp_path / "fused.onnx").count("MatMulIntegerToFloat") == 8

    line = ["gkd-segment", "bench", "--model", model(), "--model", file, "--no-onnx", "--size"]
    run, exported = cli_json(*line, "64x48")["models"]
    stored = [*weights(model()).values(), *weights(model(), "head.safetensors").values()]
    assert run["parameters"] == exported["parameters"] == sum(weight.numel() for weight in stored)
    assert (run["model"], run["bytes"], exported["bytes"]) == (str(model()), 4 * run["parameters"], result["bytes"])
    assert "takes frames of 64x48" in cli(*line, "48x64").stderr


def test_a_cnn_is_quantised_too(tmp_path, segment):
    run = segment(tmp_path / "run", encoder=save_model(tmp_path / "cnn", "test_resnet"), inference="whole", steps=20)
    assert gkd.export_onnx(model=run, out=tmp_path / "model.onnx", size="64x32", int8=True)["agreement"] > 0.9
    assert "QuantizeLinear" in operations(tmp_path / "model.onnx")


def test_bench_says_what_fits_before_any_training(monkeypatch, student, model):
    monkeypatch.setattr("gkd_offline.stages.bench.SECONDS", 0.02)
    grid = {"encoder": student, "head": ["linear", "fast"], "blocks": [1, 2], "image_size": 32, "class_count": 6}
    threads, rows = torch.get_num_threads(), gkd.bench(**grid, size="64x48", budget=60_000, threads=3)["models"]
    assert torch.get_num_threads() == threads
    assert [(row["blocks"], row["head"]) for row in rows] == [(2, "linear"), (2, "fast"), (1, "linear"), (1, "fast")]
    assert all(row["fits"] and row["milliseconds"] > 0 for row in rows)
    (trained,) = gkd.bench(model=model(), size="64x48")["models"]
    assert rows[2]["parameters"] < rows[0]["parameters"] == trained["parameters"]
    assert trained["onnx_milliseconds"] > 0
    text = cli("gkd-segment", "bench", "--encoder", student, "--image-size", 32, "--size", "64x48", "--budget", 1e-6)
    assert "None fits" in text.stdout


def test_an_untrained_model_is_timed_in_onnxruntime_only_when_asked(student):
    line = ["gkd-segment", "bench", "--encoder", student, "--head", "linear", "--image-size", 32, "--size", "64x48"]
    (plain,), (asked,) = cli_json(*line)["models"], cli_json(*line, "--onnx")["models"]
    assert "onnx_milliseconds" not in plain
    assert asked["onnx_milliseconds"] > 0
