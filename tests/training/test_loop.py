import os
import shutil
import signal
import time
from contextlib import nullcontext

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gkd_offline as gkd
from gkd_offline.devices.memory import kept_bytes
from gkd_offline.encoders import compiling
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.losses.qsd import MseLoss
from gkd_offline.methods.distillation.lessons import Lessons
from gkd_offline.methods.distillation.method import Distillation
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.checkpoint import read_notes
from gkd_offline.training.gradients import in_turn, side_by_side
from gkd_offline.training.meter import Meter
from gkd_offline.training.optimiser import make_optimiser
from gkd_offline.training.sampler import Sampler
from gkd_offline.training.schedule import Schedule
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
    two_processes(
        tmp_path,
        f"""
import os, signal
from gkd_offline.methods import views as targets
os.chdir({str(tmp_path)!r})
gkd.build_cache(**{build_options!r}, codec="compact", error_budget=1e-4, precision="fp32", out="two")
gkd.build_cache(**{ {**build_options, "shard_records": 100}!r}, precision="fp32", out="single")
head = dict(head="mask2former-lite", crop=32, steps=3, unfreeze=True)
gkd.train_segmenter(encoder={student!r}, data={str(scenes)!r}, **head, out="model")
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
    assert gkd.load_model(tmp_path / "model").classes[0] == "sky"
    # The first two reads of each process are the memory probe's.
    seen = [
        [tuple(map(int, line.split())) for line in (tmp_path / f"seen{rank}").read_text().splitlines()[2:]]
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


@pytest.mark.parametrize("fault", [None, "raises", "raises later", "differs"])
def test_compiling_is_kept_only_if_it_works(tmp_path, distill, encoder, monkeypatch, fault):
    compile_, calls = torch.compile, []

    def backend(graph, inputs):
        calls.append(graph)
        if fault == "raises" or (fault == "raises later" and len(calls) > 1):
            raise RuntimeError("no compiler")
        return (lambda *arguments: [-output for output in graph(*arguments)]) if fault == "differs" else graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(compiling.torch, "compile", lambda function: compile_(function, backend=backend))
    monkeypatch.setattr(compiling, "TOLERANCE", 1e-9)
    run = distill(tmp_path / "run", compile=True)
    assert len(calls) > (fault == "raises later")
    assert losses(run) == pytest.approx(losses(encoder), rel=1e-4)


def test_overflowed_micro_batches_are_left_out_of_the_mean_only_when_they_were_skipped():
    meter = Meter()
    for images, loss in ((1, 2.0), (3, 4.0), (2, torch.inf)):
        meter.add(images, {"loss": torch.tensor(loss)})
    assert meter.sums(drop_overflows=True) == {"loss": 14, "images": 4}
    assert meter.sums(drop_overflows=False) == {"loss": torch.inf, "images": 6}
