import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from gkd_offline.cache.manifest import Slot
from gkd_offline.devices import host, loading, threads
from gkd_offline.devices.loading import default_workers, load, read_ahead
from gkd_offline.devices.workers import FORKS
from gkd_offline.errors import GkdError, Interrupted
from gkd_offline.methods import views
from gkd_offline.training import signals
from tests.helpers import same_records, same_weights, weights

CPU = torch.device("cpu")
forks = pytest.mark.skipif(not FORKS, reason="needs forked workers")


@pytest.fixture(params=["none", pytest.param("forks", marks=forks), "threads"])
def workers(request, monkeypatch):
    monkeypatch.setattr("gkd_offline.devices.workers.FORKS", request.param == "forks")
    return 0 if request.param == "none" else 3


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(threads, "STALLED_SECONDS", 0.05)
    monkeypatch.setattr(threads, "CLOSING_SECONDS", 0.05)


def varied(key):
    time.sleep(0.002 * (key % 3))
    pixels = torch.randint(256, (2, 300, 200, 3), generator=torch.Generator().manual_seed(key), dtype=torch.uint8)
    odd = [torch.zeros(0, 4, dtype=torch.int16), torch.tensor(key), torch.ones(3).bfloat16(), torch.eye(2).bool()]
    return {"pixels": pixels.permute(0, 3, 1, 2), "odd": (odd, torch.arange(9.0)[1::3]), "slot": Slot(key, 1)}


def assert_same_batches(found, device):
    for key, batch in zip(range(7), found, strict=True):
        torch.testing.assert_close(batch, varied(key), rtol=0, atol=0, check_device=False)
        assert (batch["pixels"].stride(), batch["slot"].image) == (varied(key)["pixels"].stride(), key)
        assert {tensor.device.type for tensor in (batch["pixels"], *batch["odd"][0])} == {device}


def test_batches_arrive_in_order_with_their_layout(workers):
    assert_same_batches(list(load(varied, range(7), workers, CPU)), "cpu")


@pytest.mark.gpu
def test_batches_reach_the_gpu(workers):
    assert_same_batches(list(load(varied, range(7), workers, torch.device("cuda"))), "cuda")


@pytest.mark.parametrize("kind", [GkdError, ZeroDivisionError])
def test_an_error_comes_in_its_turn(workers, kind):
    def make(key):
        if key == 4:
            raise kind("the fifth")
        return key

    found = []
    with pytest.raises(Exception, match="the fifth") as caught:
        found.extend(load(make, range(9), workers, CPU))
    assert (found, isinstance(caught.value, GkdError)) == ([0, 1, 2, 3], kind is GkdError)


def test_keys_that_fail_lose_no_earlier_result():
    found = []
    with pytest.raises(ZeroDivisionError):
        found.extend(read_ahead(abs, (6 // key for key in (3, 2, 1, 0)), CPU))
    assert found == [2, 3, 6]


@forks
def test_a_batch_that_cannot_be_sent_is_an_error():
    with pytest.raises(RuntimeError, match="pickle"):
        list(load(lambda _: threading.Lock(), range(2), 1, CPU))


@forks
def test_workers_need_no_shared_memory():
    import resource

    def make(key):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # A piece of shared memory is a file.
        return varied(key)

    assert_same_batches(list(load(make, range(7), 2, CPU)), "cpu")


def test_threads_build_the_cache_that_forks_build(tmp_path, build, cache, monkeypatch):
    """As on macOS and Windows, where no process may be started: it would run a script without a guard again."""
    for module in ("devices.workers", "cache.pool"):
        monkeypatch.setattr(f"gkd_offline.{module}.FORKS", False)
    monkeypatch.delattr(os, "fork", raising=False)
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    same_records(build(tmp_path / "threads", masked_views=2, workers=4, batch_size=1), cache, 1e-4)


@forks
def test_a_killed_worker_ends_training_with_a_checkpoint(tmp_path, distill, encoder, monkeypatch):
    make, parent = views.BatchMaker.__call__, os.getpid()

    def dying(self, draws):
        if os.getpid() != parent and draws[0].position >= 8:
            os.kill(os.getpid(), signal.SIGKILL)
        return make(self, draws)

    with monkeypatch.context() as patch, pytest.raises(GkdError, match="worker was killed"):
        patch.setattr(views.BatchMaker, "__call__", dying)
        distill(tmp_path, workers=1)
    assert (tmp_path / "checkpoint.safetensors").exists()
    assert same_weights(weights(distill(tmp_path)), weights(encoder))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_stalled_read(workers, impatient, number):
    never, before = threading.Event(), set(psutil.Process().children())
    batches = load(lambda key: key and never.wait(30), range(9), workers, CPU)
    with pytest.raises(Interrupted, match="waiting for data") as caught, signals.deferred_signals():
        next(batches)
        signal.raise_signal(number)
        next(batches)
    never.set()
    assert (caught.value.signal_number, set(psutil.Process().children())) == (number, before)
    assert list(load(time.sleep, [0.15], workers, CPU)) == [None]  # The next run may wait again.


def test_one_signal_waits_for_the_step_and_a_later_one_does_not(monkeypatch):
    with pytest.raises(Interrupted, match="at once"), signals.deferred_signals() as received:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert (list(load(time.sleep, [0.15], 0, CPU)), received) == ([None], [signal.SIGTERM])
        monkeypatch.setattr(signals, "ECHO_SECONDS", 0.1)
        signal.raise_signal(signal.SIGINT)


def stall_workers(pids):
    list(load(lambda key: key and (pids.put(os.getpid()), time.sleep(30)), range(9), 2, CPU))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@forks
def test_stalled_workers_end_with_a_killed_parent():
    context = multiprocessing.get_context("fork")
    (parent := context.Process(target=stall_workers, args=(pids := context.Queue(),))).start()
    stalled = [pids.get(timeout=20) for _ in range(2)]
    parent.kill()
    deadline = time.monotonic() + 10
    while not all(map(has_ended, stalled)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    parent.join()


@pytest.mark.parametrize(("spare", "ahead"), [(1 << 30, 8), (24 << 20, 3), (0, 1)])
def test_batches_made_ahead_fit_in_memory(monkeypatch, spare, ahead):
    monkeypatch.setattr(loading, "spare_memory", lambda: spare)
    keys = iter(range(100))
    with closing(load(lambda _: torch.zeros(1 << 20, dtype=torch.uint8), keys, 4, CPU)) as batches:
        next(batches)
        assert next(keys) == 1 + ahead


CGROUPS = {
    "0::/job/step": {"job/memory.max": "{}", "job/step/memory.max": "max", "job/cpu.max": "550000 100000"},
    "4:memory:/hidden\n1:cpu,cpuacct:/": {
        "memory/memory.limit_in_bytes": "{}",
        "cpu,cpuacct/cpu.cfs_quota_us": "550000",
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
    },
}


@pytest.mark.parametrize("membership", CGROUPS, ids=["version 2", "version 1"])
@pytest.mark.parametrize(("gigabytes", "processes", "expected"), [(64, 1, 5), (64, 2, 2), (1.75, 1, 3), (0, 1, 0)])
def test_workers_fit_a_containers_limits(tmp_path, monkeypatch, membership, gigabytes, processes, expected):
    limit = int(gigabytes * 2**30) + psutil.Process().memory_info().rss
    for name, text in {"membership": membership, **CGROUPS[membership]}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(limit) + "\n")
    roomy = psutil.virtual_memory()._replace(available=1 << 40)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: roomy)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert default_workers(torch.device("cuda")) == expected
