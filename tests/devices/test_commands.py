"""Every command, head and loss on CUDA, in its default precision."""

import math

import numpy as np
import pytest
from PIL import Image

import gkd_offline as gkd
from gkd_offline.devices.warm_up import warm_up
from gkd_offline.losses import loss
from gkd_offline.methods.segmentation import probing
from tests.helpers import cli_json, losses

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    """Fitting a head takes the same path at every step, and would take most of these tests' time."""

    def briefly(module, loss, batches, passes=None):
        warm_up(module, loss, batches[:1], passes=2)

    for home in (probing, loss):
        monkeypatch.setattr(home, "warm_up", briefly)


def is_sound(run):
    return bool(losses(run)) and all(map(math.isfinite, losses(run)))


def test_cache_commands(tmp_path, build, teacher, scenes):
    assert cli_json("gkd-cache", "plan", "--teacher", teacher, "--images", scenes, "--size", 32, "--patch", 8)[
        "records"
    ]
    cache = build(tmp_path / "cache", precision="auto", codec="fp16", views=1)
    cli_json("gkd-cache", "convert", cache, "--out", tmp_path / "compact", "--codec", "compact")
    (cache / "shards/000001.idx").unlink()
    gkd.verify_cache(cache, repair=True, workers=0)
    cli_json("gkd-cache", "verify", cache, "--teacher", teacher)
    assert all(cli_json("gkd-cache", "info", folder)["complete"] for folder in (cache, tmp_path / "compact"))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "mse", "photometric": True, "corrupt": 1},
        {"loss": "cwd", "precision": "bf16"},
        {"mask_target": "masked", "micro_batch": 2, "workers": 1},
    ],
    ids=str,
)
def test_distillation(tmp_path, distill, options):
    assert is_sound(distill(tmp_path, **{"precision": "auto", "steps": 2, **options}))


def test_distillation_from_a_live_teacher_and_an_earlier_run(tmp_path, distill, teacher, scenes, encoder):
    live = {"teacher": teacher, "images": scenes, "size": 32, "patch": 8}
    assert is_sound(distill(tmp_path, **live, init=encoder, precision="auto", steps=2))


@pytest.mark.parametrize("head", ["fast", "linear", "mask2former-lite"])
def test_a_head_learns_from_a_cache_and_trains_on(tmp_path, segment, cache, head):
    first = segment(tmp_path / "first", head=head, cache=cache, corrupt=1, steps=1)
    assert is_sound(first)
    assert is_sound(segment(tmp_path / "second", head=head, encoder=None, init=first, steps=1))


def test_a_cnn_trains_under_a_live_teacher(tmp_path, segment, teacher):
    options = {"encoder": "resnet10t", "init": "random", "unfreeze": True, "teacher": teacher, "distill_loss": "qsd"}
    assert is_sound(segment(tmp_path, **options, steps=1))


def test_a_model_is_scored_used_timed_exported_and_reported(tmp_path, segment, encoder, dusk):
    model = segment(tmp_path / "model")
    assert 0 < cli_json("gkd-segment", "eval", "--model", model, "--data", dusk)["mean_miou"] <= 100
    cli_json("gkd-segment", "predict", "--model", model, "--images", dusk / "images", "--out", tmp_path / "masks")
    written = np.asarray(Image.open(tmp_path / "masks/00000.png"))
    assert (gkd.load_model(model)(dusk / "images/00000.jpg") == written).mean() > 0.99
    probabilities = gkd.load_model(model).probabilities(dusk / "images/00000.jpg")
    assert probabilities.sum(0) == pytest.approx(1, abs=1e-3)
    timed = cli_json("gkd-segment", "bench", "--model", model, "--size", "48x32", "--no-onnx")
    assert timed["models"][0]["milliseconds"] > 0
    cli_json("gkd-segment", "export", "--model", model, "--out", tmp_path / "model.onnx")
    cli_json("gkd", "report", encoder, model, "--out", tmp_path / "report.html")
    assert (tmp_path / "model.onnx").exists()
    assert "<img" in (tmp_path / "report.html").read_text()


def test_a_recipe_is_estimated_and_run(tmp_path, teacher, scenes):
    sizes = dict.fromkeys(("view_size", "quick_size", "quick_crop", "accurate_size", "accurate_crop"), 42)
    lengths = dict.fromkeys(("blocks", "quick_steps", "accurate_steps", "labelled_views"), 1)
    values = {"train": scenes, "teacher": teacher, "student": teacher, "batch": 2, **sizes, **lengths}
    line = ["run", "small-model", "--out", tmp_path, *(f"--set={name}={value}" for name, value in values.items())]
    cli_json("gkd", *line, "--dry-run")
    assert not list(tmp_path.iterdir())
    cli_json("gkd", *line)
    assert [is_sound(path.parent) for path in tmp_path.rglob("run.json")] == [True, True]
