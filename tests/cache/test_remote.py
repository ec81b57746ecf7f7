"""Training from real servers on loopback."""

import functools
import http.server
import json
import shutil
import socket
import subprocess
import threading
import time

import fsspec
import pytest

import gkd_offline as gkd
from tests.helpers import same_records, same_weights, weights


def test_http_without_ranges_and_no_password_is_stored(tmp_path, cache, distill, encoder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=cache.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://reader:hunter2@127.0.0.1:{server.server_port}/{cache.name}"
        same_records(url, cache)
        run = distill(tmp_path / "run", cache=url)
        with pytest.raises(gkd.GkdError, match="not a cache") as error:
            gkd.open_cache(url + "-absent")
        server.shutdown()
    assert same_weights(weights(run), weights(encoder))
    assert "hunter2" not in (run / "run.json").read_text() + str(error.value)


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
    with pytest.raises(gkd.GkdError, match="shards/000001"):
        list(gkd.open_cache("s3://caches/tiny"))
