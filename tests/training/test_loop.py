import logging
import os
import re
import shutil
import signal
import time
from contextlib import nullcontext

import pytest
import torch
from safetensors import SafetensorError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gkd_offline as gkd
from gkd_offline.devices.memory import kept_bytes
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.losses.qsd import MseLoss
from gkd_offline.methods.distillation.lessons import Lessons
from gkd_offline.methods.distillation.method import Distillation
from gkd_offline.methods.segmentation.method import Segmentation
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.checkpoint import read_notes
from gkd_offline.training.gradients import in_turn, side_by_side
from gkd_offline.training.loop import Trainer
from gkd_offline.training.meter import Meter
from gkd_offline.training.optimiser import make_optimiser
from gkd_offline.training.record import read_run
from gkd_offline.training.sampler import Sampler
from gkd_offline.training.schedule import Schedule
from gkd_offline.training.stepping import Stepper
from tests.helpers import losses, metrics, same_records, same_weights, start, two_processes, weights


def wait_for_step(process, run, step):
    log = run / "metrics.jsonl"
    while process.is_alive() and not (log.exists() and f'"step": {step},' in log.read_text()):
        time.sleep(0.002)


@pytest.mark.parametrize("trainer", ["distill", "muon", "segment"])
def test_stopped_and_killed_runs_end_with_the_weights_of_an_unbroken_one(tmp_path, cache, student, scenes, trainer):
    if trainer != "segment":
        line = ["gkd-distill", "--cache", cache, "--student", student, "--micro-batch", 2, "--batch-size", 32]
        line += ["--optimiser", "muon"] * (trainer == "muon")
        file = "encoder/model.safetensors"
    else:
        line = [
            "gkd-segment",
            "train",
            "--encoder",
            student,
            "--data",
            scenes,
            "--head",
            "mask2former-lite",
            "--crop",
            32,
            "--val-every",
            7,
        ]
        file = "head.safetensors"
    line += ["--steps", 39, "--workers", 1]
    broken = tmp_path / "broken"
    for number, step, code, minutes in (
        (signal.SIGINT, 3, 130, 5),
        (signal.SIGTERM, 12, 143, 5),
        (signal.SIGKILL, 22, -9, 0),
    ):
        process = start(*line, "--out", broken, "--checkpoint-minutes", minutes)
        wait_for_step(process, broken, step)
        os.killpg(process.pid, number)
        process.join()
        assert process.exitcode == code
        assert (broken / "checkpoint.safetensors").exists()
    for run in (broken, tmp_path / "unbroken"):
        (process := start(*line, "--out", run)).join()
        assert process.exitcode == 0
    assert same_weights(weights(broken, file), weights(tmp_path / "unbroken", file))
    assert [m.get("loss") for m in metrics(broken)] == [m.get("loss") for m in metrics(tmp_path / "unbroken")]


def test_two_processes_build_and_train_like_one(tmp_path, build_options, build, distill, student, scenes):
    """One cache has a single shard. The run that two processes begin is finished by one."""
    train = {"student": student, "epochs": 2, "batch_size": 3, "held_out": 0, "precision": "fp32"}
    labelled = {"encoder": student, "data": str(scenes), "crop": 32, "steps": 3, "batch_size": 3, "unfreeze": True}
    labelled["precision"], heads = "fp32", ("linear", "mask2former-lite")
    two_processes(
        tmp_path,
        f"""
import os, signal
from gkd_offline.methods import views as targets
os.chdir({str(tmp_path)!r})
gkd.build_cache(**{build_options!r}, codec="compact", error_budget=1e-4, precision="fp32", out="two")
gkd.build_cache(**{ {**build_options, "shard_records": 100}!r}, precision="fp32", out="single")
for head in {heads!r}:
    gkd.train_segmenter(**{labelled!r}, head=head, out=head)
make = targets.BatchMaker.__call__
def noting(self, draws):
    if self.masking:
        open("seen" + os.environ["RANK"], "a").write("".join(f"{{d.position}} {{d.sample}}\\n" for d in draws))
        if any(d.position == 28 for d in draws):
            os.kill(os.getpid(), signal.SIGTERM)
    return make(self, draws)
targets.BatchMaker.__call__ = noting
try:
    gkd.distill(cache="single", **{train!r}, warm_start=False, micro_batch=1, out="run")
except gkd.Interrupted:
    pass
""",
    )
    same_records(tmp_path / "two", build(tmp_path / "one", codec="compact", error_budget=1e-4), 1e-3)
    for head in heads:
        gkd.train_segmenter(**labelled, head=head, out=tmp_path / "alone-segmenter" / head)
        assert losses(tmp_path / head) == pytest.approx(losses(tmp_path / "alone-segmenter" / head), rel=1e-3)
        assert gkd.load_model(tmp_path / head).classes[0] == "sky"
    seen = [
        [tuple(map(int, line.split())) for line in (tmp_path / f"seen{rank}").read_text().splitlines()]
        for rank in (0, 1)
    ]
    assert all(seen)
    assert sorted(sample for position, sample in seen[0] + seen[1] if position < 24) == list(range(24))
    assert (tmp_path / "run/checkpoint.safetensors").exists()
    options = {**train, "cache": tmp_path / "single", "steps": None, "warm_start": False}
    resumed, alone = (distill(tmp_path / name, **options) for name in ("run", "alone"))
    assert losses(resumed) == pytest.approx(losses(alone), rel=1e-3)


def test_two_lanes_give_the_gradients_of_one():
    model, batches, found = torch.nn.Linear(3, 2), torch.randn(5, 4, 3), []
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    for way in (side_by_side, lambda forward, _: nullcontext(in_turn(forward, nullcontext))):
        with way(lambda batch: model(batch).square().sum(), model) as accumulate:
            accumulate(iter(batches), 5)
        found.append([parameter.grad for parameter in model.parameters()])
        model.zero_grad()
    assert torch.get_num_threads() == 2
    torch.set_num_threads(threads)
    torch.testing.assert_close(*found)


def test_a_distillation_in_two_lanes_equals_one_in_one(tmp_path, distill):
    """Each lane has masks of its own, which must not reach the other's pass through the shared student."""
    threads, runs = torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            runs.append(distill(tmp_path / str(count), batch_size=8, steps=6, warm_start=False))
    finally:
        torch.set_num_threads(threads)
    if not torch.cuda.is_available():
        assert [read_run(run)["machine"]["micro_batch"] for run in runs] == [8, 4]
    one, two = ([line["mask"] for line in metrics(run) if "mask" in line] for run in runs)
    assert two == pytest.approx(one, rel=1e-4)
    assert losses(runs[1]) == pytest.approx(losses(runs[0]), rel=1e-4)


def test_a_diverged_run_stops_and_saves_nothing(tmp_path, distill, student):
    from safetensors.torch import save_file

    broken, state = shutil.copytree(student, tmp_path / "student"), weights(student, "model.safetensors")
    save_file({**state, "cls_token": state["cls_token"] * torch.nan}, broken / "model.safetensors")
    with pytest.raises(gkd.GkdError, match="not finite"):
        distill(tmp_path / "run", student=broken, warm_start=False, checkpoint_minutes=0)
    assert not list(tmp_path.glob("run/*.safetensors"))


def test_a_damaged_shard_costs_no_progress(tmp_path, build, distill, monkeypatch):
    cache, options = build(tmp_path / "cache", shard_records=1), {"steps": 12, "batch_size": 2, "warm_start": False}
    unbroken = distill(tmp_path / "unbroken", cache=cache, held_out=0, **options)
    index, begin = cache / f"shards/{Sampler(24, 2, 0).share(8)[0].sample:06d}.idx", Distillation.begin
    monkeypatch.setattr(Distillation, "begin", lambda *arguments: (begin(*arguments), index.unlink())[0])
    with pytest.raises(gkd.GkdError, match="damaged"):
        distill(tmp_path / "run", cache=cache, held_out=0, **options)
    assert read_notes(tmp_path / "run/checkpoint.safetensors")["step"] == 8
    gkd.verify_cache(cache, repair=True, precision="fp32", workers=0)
    assert same_weights(weights(distill(tmp_path / "run", cache=cache, held_out=0, **options)), weights(unbroken))


def test_a_truncated_validation_image_costs_neither_steps_nor_a_validation(tmp_path, segment, dusk, monkeypatch):
    val, begin = shutil.copytree(dusk, tmp_path / "val"), Segmentation.begin
    image, options = val / "images/00001.jpg", {"val": val, "steps": 4, "val_every": 2}
    whole = image.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(gkd.GkdError, match=r"00001\.jpg"):
        patch.setattr(Segmentation, "begin", lambda *given: (image.write_bytes(whole[:-200]), begin(*given))[1])
        segment(tmp_path / "run", **options)
    assert read_notes(tmp_path / "run/checkpoint.safetensors")["step"] == 2
    image.write_bytes(whole)
    resumed, unbroken = (segment(tmp_path / name, **options) for name in ("run", "unbroken"))
    assert [line.get("val_miou") for line in metrics(resumed)] == [line.get("val_miou") for line in metrics(unbroken)]
    assert same_weights(*(weights(run, "last/head.safetensors") for run in (resumed, unbroken)))


def test_a_full_disk_at_the_final_save_costs_no_step(tmp_path, distill, encoder, monkeypatch):
    def full(*arguments, **options):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch, pytest.raises(gkd.GkdError, match=r"disk of .* is full"):
        patch.setattr("gkd_offline.encoders.encoder.save_for_hf", full)
        distill(tmp_path)
    monkeypatch.delattr(Stepper, "step")
    assert same_weights(weights(distill(tmp_path)), weights(encoder))
    assert [line.keys() for line in metrics(tmp_path)] == [line.keys() for line in metrics(encoder)]


def test_a_run_states_its_machine_and_warns_if_it_would_take_days(tmp_path, distill, caplog, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    caplog.set_level(logging.INFO, "gkd_offline")
    machine = read_run(distill(tmp_path / "short", micro_batch=3, workers=1))["machine"]
    assert [machine[key] for key in ("device", "precision", "micro_batch", "workers")] == ["cpu", "fp32", 3, 1]
    assert "Device: cpu. Processes: 1. Precision: fp32. Micro-batch: 3. Loader workers: 1." in caplog.text
    assert "At this pace" not in caplog.text
    monkeypatch.setattr(Trainer, "_agree", lambda *_: (signal.SIGINT, False))
    with pytest.raises(gkd.Interrupted, match="after step 1"):
        distill(tmp_path / "long", steps=10**8)
    assert re.search(r"about \d+ days on this CPU.*--size 224", caplog.text)


def test_trackers_get_the_metrics(tmp_path, distill, monkeypatch):
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}.items():
        monkeypatch.setenv(name, value)
    run = distill(tmp_path / "run", tracker=["tensorboard", "wandb"])
    events = EventAccumulator(str(run / "gkd-offline")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([m["loss"] for m in metrics(run) if "loss" in m])
    assert any(b"held_out_error" in path.read_bytes() for path in run.glob("wandb/offline-run-*/*.wandb"))


def test_schedules_and_weight_decay():
    cosine, polynomial = (Schedule(100, 1, 1e-3, 0, 0.05, decay) for decay in ("cosine", "polynomial"))
    assert [cosine.rate(step) for step in (0, 50, 100)] == pytest.approx([1e-3, 5.05e-4, 1e-5])
    assert polynomial.rate(50) == pytest.approx(1e-3 * 0.5**0.9)
    (model := gkd.Method()).encoder = load_encoder("deit_tiny_patch16_224", pretrained=False)
    decayed = {
        id(p) for group in make_optimiser(model, cosine).param_groups if group["weight_decay"] for p in group["params"]
    }
    names = {name.split(".")[-2] for name, parameter in model.named_parameters() if id(parameter) in decayed}
    assert names == {"model", "proj", "qkv", "fc1", "fc2"}  # "model" holds the positions and the CLS token.


@pytest.mark.parametrize(
    ("name", "inner", "outer"),
    [("deit_tiny_patch16_224", "blocks.0.mlp.fc1", "patch_embed.proj"), ("resnet18", "layer2.0.conv2", "conv1")],
)
def test_muon_takes_even_steps_along_all_axes_of_the_students_inner_layers_only(name, inner, outer):
    lessons = Lessons(ViewSpec(), 64, 1, [0], [], None, {})
    model = Distillation(
        student := load_encoder(name, False), MseLoss(student.width, 64), lessons, DistillSettings(cache="c")
    )
    layers = [
        model.get_submodule(path).weight
        for path in (f"student.model.{inner}", f"student.model.{outer}", "loss.feat.value.linear")
    ]
    generator = torch.Generator().manual_seed(0)
    for weight in layers:
        weight.data.zero_()
        common = torch.randn(weight.shape[1:], generator=generator)  # One direction dominates the gradient.
        weight.grad = common + 0.3 * torch.randn(weight.shape, generator=generator)
    make_optimiser(model, Schedule(9, 1, 1e-3, 0, 0, "cosine", "muon")).step()
    spread = [(axes := torch.linalg.svdvals(weight.data.flatten(1)))[0] / axes.median() for weight in layers]
    assert spread[0] < 2 < 5 < min(spread[1:])


def test_the_memory_probe_counts_activations_and_not_weights():
    model = torch.nn.Sequential(torch.nn.Linear(100, 300), torch.nn.ReLU(), torch.nn.Linear(300, 1))
    assert kept_bytes(model, torch.zeros(7, 100)) == 7 * (100 + 300) * 4


def test_overflowed_micro_batches_are_left_out_of_the_mean_only_when_they_were_skipped():
    meter = Meter()
    for images, loss in ((1, 2.0), (3, 4.0), (2, torch.inf)):
        meter.add(images, {"loss": torch.tensor(loss)})
    assert meter.sums(drop_overflows=True) == {"loss": 14, "images": 4}
    assert meter.sums(drop_overflows=False) == {"loss": torch.inf, "images": 6}
