"""Training from real servers on loopback."""

import gc
import json
import shutil
import socket
import subprocess
import tempfile
import time

import fsspec
import pytest

import gkd_offline as gkd
from gkd_offline.cache import remote, retrying
from tests.cache.server import FAULTS, serving
from tests.helpers import cli, same_records, same_weights, snapshot, weights

SIGNED = "?expires=9&signature=hunter2%2Fa%2Bb%3D"


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_PAUSE", 0.001)


def test_a_server_that_fails_one_request_in_ten_gives_the_same_weights(tmp_path, cache, distill, encoder, monkeypatch):
    monkeypatch.setattr(remote, "SILENCE", 0.3)
    with serving(cache, FAULTS, every=10) as server:
        run = distill(tmp_path / "run", cache=server.url, workers=2)
    assert set(server.failures) == set(FAULTS)
    assert same_weights(weights(run), weights(encoder))


@pytest.mark.parametrize("fault", [fault for fault in FAULTS if fault != "stall"])
@pytest.mark.parametrize("ranges", [True, False])
def test_verify_calls_no_sound_file_damaged(small, fault, ranges):
    with serving(small, [fault], every=3, ranges=ranges) as server:
        assert gkd.verify_cache(server.url)["ok"]
        same_records(server.url, small)
    assert len(server.failures) > 2


@pytest.fixture(scope="module")
def small(tmp_path_factory, build):
    return build(tmp_path_factory.mktemp("small"), limit=3, format="hdf5", codec="compact")


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (None, "is missing"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "fails its checksum"),
        (lambda data: data[:600], "does not have"),
        (lambda data: data + b"0", "does not have"),
    ],
)
def test_damage_on_the_server_is_still_found(tmp_path, monkeypatch, small, change, message, ranges):
    monkeypatch.setattr(remote, "PIECE", 4000)
    shard = shutil.copytree(small, tmp_path / "cache") / "shards/000001.h5"
    shard.write_bytes(change(shard.read_bytes())) if change else shard.unlink()
    with serving(tmp_path / "cache", ranges=ranges) as server:
        (problem,) = gkd.verify_cache(server.url)["problems"]
    assert problem.startswith(f"shards/000001.h5 {message}")


def test_a_server_that_stays_down_is_not_taken_for_damage(monkeypatch, small):
    monkeypatch.setattr(retrying, "PATIENCE", 0.2)
    monkeypatch.setattr(retrying, "FIRST_PATIENCE", 0.2)
    with serving(small) as server:
        cache = gkd.open_cache(server.url + SIGNED)
        server.faults, server.every = ["503"], 1
        for action in (lambda: cache[0], lambda: gkd.verify_cache(server.url + SIGNED)):
            with pytest.raises(gkd.GkdError, match=r"HTTP 503.*Check the server") as error:
                action()
            assert "hunter2" not in str(error.value)
        server.faults = ["drop"]
        with pytest.raises(gkd.GkdError, match="Check the server"):
            cache[0]
        server.faults = []
        assert cache[0].view == 0


def test_a_server_without_ranges_sends_each_file_once(tmp_path, monkeypatch, small):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with serving(small, ranges=False) as server:
        same_records(server.url, small)
        shards = [path for path in server.requests if "shards" in path]
        assert len(shards) == len(set(shards)) == 4
        gc.collect()
        assert not list(tmp_path.iterdir())
        cache, usage = gkd.open_cache(server.url), shutil.disk_usage(tmp_path)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=usage.free // 3))
        with pytest.raises(gkd.GkdError, match="supports Range"):
            cache[0]


def test_a_query_reaches_the_server_as_typed_and_no_secret_is_printed_or_stored(tmp_path, cache, student):
    with serving(cache, query=SIGNED) as server:
        url = server.url.replace("//", "//reader:hunter2@")
        results = [
            cli("gkd-distill", "--cache", url + SIGNED, "--student", student, "--steps", 1, "--out", tmp_path / "run"),
            cli("gkd-cache", "convert", f"{url}/{SIGNED}", "--out", tmp_path / "copy", "--format", "hdf5"),
            cli("gkd-cache", "info", url + SIGNED, "--json"),
            cli("gkd-cache", "info", f"{url}/absent{SIGNED}"),
            cli("gkd-cache", "info", f"{url}?signature=hunter2-expired"),
            cli("gkd-cache", "info", server.url.replace("//", "//reader:hunter2/b@")),
        ]
    assert [result.exit_code for result in results] == [0, 0, 0, 1, 1, 1]
    for result, message in zip(results[3:], ["is not a cache", "HTTP 403", "Percent-encode"], strict=True):
        assert message in result.stderr
    assert not any("hunter2" in result.output for result in results)
    assert not any(b"hunter2" in data for _, data in snapshot(tmp_path).values())


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [opened.getsockname()[1] for opened in sockets]
    for opened in sockets:
        opened.close()
    return ports


@pytest.fixture
def s3(tmp_path, monkeypatch):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "test", "secretKey": "test"}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    line = [
        "weed",
        "server",
        "-s3",
        f"-dir={tmp_path}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
    ]
    line += [f"-s3.config={tmp_path / 's3.json'}", "-master.volumeSizeLimitMB=16", "-volume.max=20"]
    server = subprocess.Popen(
        [*line, *(f"-{k}={v}" for k, v in ports.items())], cwd=tmp_path, stderr=subprocess.DEVNULL
    )
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if server.poll() is not None or probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0:
                    break
            time.sleep(0.1)
        assert server.poll() is None
        yield fsspec.filesystem("s3")
    finally:
        server.kill()
        server.wait()


def test_training_from_s3_in_loader_workers(tmp_path, s3, cache, distill, encoder):
    s3.mkdir("caches")
    s3.put(str(cache), "caches/tiny", recursive=True)
    assert gkd.verify_cache("s3://caches/tiny")["ok"]
    assert same_weights(weights(distill(tmp_path / "run", cache="s3://caches/tiny", workers=2)), weights(encoder))
    s3.rm("caches/tiny/shards/000001.idx")
    s3.pipe("caches/tiny/shards/000002.idx", b"short")
    assert gkd.verify_cache("s3://caches/tiny")["problems"] == [
        "shards/000001.idx is missing",
        "shards/000002.idx does not have 1680 bytes",
    ]
    with pytest.raises(gkd.GkdError, match=r"shards/000002 .* is damaged"):
        gkd.open_cache("s3://caches/tiny")[12]
    with pytest.raises(gkd.GkdError, match="shards/000001"):
        list(gkd.open_cache("s3://caches/tiny"))
