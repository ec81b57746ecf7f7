"""Keeping a GPU busy during a build: even passes, smaller ones when memory is short, and writers side by side."""

import os
import signal
import time
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gkd_offline as gkd
from gkd_offline.building import pace
from gkd_offline.building.batches import Job, even_batches
from gkd_offline.building.extraction import Extractor
from gkd_offline.building.passes import Passes
from gkd_offline.cache import containers, pool
from gkd_offline.cache.codecs import Axes, Compact, Fp16, Int8
from gkd_offline.cache.manifest import Slot
from gkd_offline.devices.workers import FORKS
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.settings.cache import CacheSpec
from tests.helpers import same_records

GPU_TEACHER = SimpleNamespace(device=torch.device("cuda"))


@pytest.mark.parametrize(("size", "patch", "shard", "batches"), [(512, 16, 128, [32] * 4), (224, 14, 512, [128] * 4)])
def test_default_batches_are_whole_passes(size, patch, shard, batches):
    extractor = Extractor(GPU_TEACHER, CacheSpec(size=size, patch=patch), [None] * shard)
    groups = extractor.group(Slot(*divmod(position, 8)) for position in range(shard))
    assert [sum(len(job.views) for job in jobs) for jobs in groups] == batches
    assert extractor.teacher_batch == batches[0]


@given(st.integers(1, 12), st.integers(0, 11), st.integers(32, 300))
def test_no_batch_is_a_stub(views, offset, shard):
    images = [position // views for position in range(offset, offset + shard)]
    jobs = [Job(image, (0,) * images.count(image), None) for image in sorted(set(images))]
    batches = even_batches(jobs, 32)
    assert [job for batch in batches for job in batch] == jobs
    assert all(16 - views / 2 <= sum(len(job.views) for job in batch) <= 32 + views for batch in batches)


@pytest.mark.parametrize("codec", [Int8(5, 8), Fp16(5, 8), Compact(5, 8, 0.25, Axes.identity(8))])
def test_a_value_is_read_once_for_a_batch_and_only_when_the_next_is_queued(monkeypatch, codec):
    """Reading a tensor's value is what makes the host wait for a GPU."""
    events, read = [], torch.Tensor.__bool__

    def unchecked(pixels, mask):
        events.append("pass")
        return torch.eye(5, 8).repeat(len(pixels), 1, 1)

    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: events.append("read") or read(tensor))
    passes = Passes(SimpleNamespace(device=torch.device("cpu"), unchecked=unchecked), 2)
    batch = {"slots": [0, 1], "pixels": torch.zeros(2, 3, 8, 8), "masks": torch.zeros(2, 0, 4)}
    assert len(list(passes.quantised(codec, [batch] * 3))) == 3
    assert events == ["pass", "pass", "read", "pass", "read", "read"]


def wrap_teacher(monkeypatch, change):
    """`change(pixels, features)` sees each of the teacher's passes."""
    forward = VitEncoder.forward
    monkeypatch.setattr(VitEncoder, "forward", lambda self, pixels, *rest: change(pixels, forward(self, pixels, *rest)))


def test_out_of_memory_leads_to_a_smaller_batch(tmp_path, monkeypatch, build, cache):
    def small_device(pixels, features):
        if len(pixels) > room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return features

    wrap_teacher(monkeypatch, small_device)
    room = 3
    same_records(build(tmp_path / "cache", masked_views=2, codec="compact", format="hdf5"), cache, 0.04)
    room = 0
    with pytest.raises(gkd.GkdError, match="even at a batch of 1"):
        build(tmp_path / "none")


@pytest.mark.parametrize("codec", ["int8", "fp16", "compact"])
def test_a_pass_that_overflows_is_never_stored(tmp_path, monkeypatch, build, codec):
    def overflowing(pixels, features):
        if len(pixels) == 4 and torch.is_autocast_enabled("cpu"):  # Only the last shard, after others went well.
            features.tokens[-1, 3, 5] = torch.inf
        return features

    wrap_teacher(monkeypatch, overflowing)
    cache = build(tmp_path / "cache", codec=codec, precision="bf16", format="hdf5")
    assert gkd.verify_cache(cache, live=24, precision="fp32")["ok"]
    assert gkd.open_cache(cache)[-1].patches.isfinite().all()


@pytest.mark.skipif(not FORKS, reason="writers are threads here")
def test_shards_are_written_side_by_side_in_other_processes(tmp_path, monkeypatch, build, cache):
    write = containers.Hdf5.write

    def meeting(self, *arguments):
        (tmp_path / f"writer-{os.getpid()}").touch()
        deadline = time.monotonic() + 20
        while len(list(tmp_path.glob("writer-*"))) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        return write(self, *arguments)

    monkeypatch.setattr(containers.Hdf5, "write", meeting)
    same_records(build(tmp_path / "cache", masked_views=2, format="hdf5", workers=2), cache, 1e-4)
    assert not (tmp_path / f"writer-{os.getpid()}").exists()


@pytest.mark.skipif(not FORKS, reason="writers are threads here")
def test_a_killed_writer_is_named_and_the_build_resumes(tmp_path, monkeypatch, build):
    with monkeypatch.context() as patch:
        patch.setattr(containers.Hdf5, "write", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(gkd.GkdError, match="fewer --workers"):
            build(tmp_path / "cache", format="hdf5", workers=1)
    assert gkd.verify_cache(build(tmp_path / "cache", format="hdf5"))["ok"]


@pytest.mark.parametrize(
    ("cores", "spare", "view", "write", "expected"),
    [
        (32, 64e9, 0.006, 0.006, (0.001, "teacher")),
        (32, 64e9, 0.024, 0.006, (0.002, "views")),
        (32, 1e9, 0.006, 0.006, (0.006, "writing")),
        (4, 64e9, 0.006, 0.006, (0.004, "cores")),
    ],
)
def test_plan_takes_the_slowest_of_the_gpu_and_the_host(monkeypatch, cores, spare, view, write, expected):
    monkeypatch.setattr(pace, "usable_cores", lambda: cores)
    monkeypatch.setattr(pace, "write_seconds", lambda *_: write)
    monkeypatch.setattr(pool, "spare_memory", lambda: int(spare))
    extractor = Extractor(GPU_TEACHER, CacheSpec(), [], workers=12)
    survey = SimpleNamespace(
        extractor=extractor, view_seconds=view, teacher_seconds=0.001, codec=lambda _: Int8(1025, 768)
    )
    build, _, limited_by = pace.predicted_pace(survey, CacheSpec())
    assert (round(build, 6), limited_by) == expected


def test_plan_counts_the_teachers_time(tmp_path, build_options, monkeypatch):
    """The clock is a fake, on which the teacher takes a minute a view."""
    clock, unchecked, late = time.perf_counter, Teacher.unchecked, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 60 * sum(late))
    monkeypatch.setattr(Teacher, "unchecked", lambda self, x, *rest: late.append(len(x)) or unchecked(self, x, *rest))
    assert gkd.plan_cache(**build_options, out=tmp_path / "cache")["build_seconds"] == pytest.approx(24 * 60, rel=0.05)
