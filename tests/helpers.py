"""Small things that many tests use."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import timm
import torch
from click.testing import CliRunner
from gkd_cli import cache, distill, main, segment
from PIL import Image
from safetensors.torch import load_file

import gkd_offline as gkd
from gkd_offline.training.schedule import Schedule

ROOT = Path(__file__).parents[1]
PROGRAMS = {"gkd": main.main, "gkd-cache": cache.main, "gkd-distill": distill.main, "gkd-segment": segment.main}


def shared(name):
    """Real data beside the checkout. The test is skipped without it."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the real data in ../shared/{name}")
    return path


def real_weights(name):
    """The name, if its weights can be downloaded. In CI, failing to download them fails the test."""
    from gkd_offline.encoders.loading import load_encoder

    try:
        load_encoder(name)
    except gkd.GkdError:
        if os.environ.get("GKD_REQUIRE_WEIGHTS"):
            raise
        pytest.skip(f"needs the pretrained weights of {name}")
    return name


def save_model(folder, architecture="vit_tiny_patch16_224", seed=0, **options):
    torch.manual_seed(seed)
    timm.models.save_for_hf(timm.create_model(architecture, **options), folder, safe_serialization=True)
    return str(folder)


def tiny_vit(folder, width, seed):
    return save_model(
        folder, seed=seed, embed_dim=width, depth=2, num_heads=2, img_size=32, patch_size=8, num_classes=0
    )


def cli(program, *arguments):
    return CliRunner().invoke(PROGRAMS[program], [str(argument) for argument in arguments], catch_exceptions=False)


def cli_json(program, *arguments):
    result = cli(program, *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def save_image(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (array if isinstance(array, Image.Image) else Image.fromarray(np.asarray(array))).save(path, **options)
    return path


def noise(seed=0, size=(24, 32)):
    return np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)


def same_records(first, second, tolerance=0.0):
    first, second = gkd.open_cache(first), gkd.open_cache(second)
    assert len(first) == len(second)
    for a, b in zip(first, second, strict=True):
        assert a.keys() == b.keys()
        assert torch.equal(a.pixels, b.pixels)
        for key in a.keys() & {"cls", "patches", "masked_patches"}:
            assert (a[key] - b[key]).square().sum() <= tolerance * b[key].square().sum()


def weights(run, name="encoder/model.safetensors"):
    return load_file(Path(run) / name)


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [line["loss"] for line in metrics(run) if "loss" in line]


def _run_program(program, arguments):
    os.setsid()
    PROGRAMS[program](arguments)


def start(program, *arguments):
    """Start a command in a process group of its own, forked from a server that has torch loaded already."""
    context = multiprocessing.get_context("forkserver")
    stages = [f"gkd_offline.stages.{name}" for name in ("build", "distill", "segment")]
    context.set_forkserver_preload([*stages, "zarr", "h5py", "webdataset", "torch._dynamo", "tests.helpers"])
    process = context.Process(target=_run_program, args=(program, [str(argument) for argument in arguments]))
    process.start()
    return process


def two_processes(tmp_path, code):
    """Run Python code as a job of two CPU processes, with `gkd` imported."""
    (script := tmp_path / "job.py").write_text(f"import gkd_offline as gkd\n{code}\n")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*launcher, "--nproc-per-node", "2", script], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-4000:]


def relative_error(found, wanted):
    return float((found - wanted).square().sum() / wanted.square().sum())


def shape(width, patch=8):
    """What a head needs to know of an encoder."""
    return SimpleNamespace(width=width, map_widths=[width] * 4, patch=patch)


@contextmanager
def stopping_at(step):
    """Expect a run to be interrupted after that step, as by Ctrl-C."""
    rate = Schedule.rate

    def signalling(schedule, number):
        if number == step - 1 and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))
        return rate(schedule, number)

    sent = []
    with mock.patch.object(Schedule, "rate", signalling), pytest.raises(gkd.Interrupted):
        yield


def examples(page):
    """The (language, code) of each block on a page of the manual."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.S)


def record(run):
    return json.loads((Path(run) / "run.json").read_text())
