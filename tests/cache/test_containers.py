"""One conformance suite for every container."""

import io
import json
import os
import pickle
import random
import shutil
import signal
import struct
import time
import zlib

import h5py
import numpy as np
import pytest
import timm
import torch
import webdataset
import zarr
from numcodecs import Zstd
from PIL import Image
from safetensors.numpy import load_file

import gkd_offline as gkd
from tests.helpers import cli, relative_error, same_records, snapshot, start

FORMATS = ["zarr", "webdataset", "hdf5"]
pytestmark = pytest.mark.parametrize("container", FORMATS)


def stock_records(cache, container):
    """Each record's fields, through the container's own library alone."""
    if container == "webdataset":
        for sample in webdataset.WebDataset([str(p) for p in sorted(cache.glob("shards/*.tar"))], shardshuffle=False):
            members = {key: value for key, value in sample.items() if not key.startswith("__")}
            yield {k.split(".")[0]: np.load(io.BytesIO(v)) if k.endswith("npy") else v for k, v in members.items()}
        return
    for path in sorted(cache.glob("shards/*.zarr" if container == "zarr" else "shards/*.h5")):
        group = zarr.open_group(path, mode="r") if container == "zarr" else h5py.File(path)
        for row in range(group["image_view"].shape[0]):
            yield {
                name: group[name][slice(*group[f"{name}_offsets"][row : row + 2])].tobytes()
                if f"{name}_offsets" in group
                else group[name][row]
                for name in ("pixels", "tokens", "scales")
                if name in group
            }


def decode_as_documented(cache, record, count):
    if isinstance(record["tokens"], bytes):
        tables = load_file(cache / "codec.safetensors")
        planes = np.frombuffer(Zstd().decode(record["tokens"]), np.int8).reshape(-1, count).astype(np.float32)
        values, high = np.split(planes, [len(tables["mean"])])
        values[: len(high)] += 256 * high
        return (tables["basis"] @ values * record["scales"]).T + tables["mean"]
    return record["tokens"] * record["scales"][:, None] if "scales" in record else record["tokens"].astype(np.float32)


@pytest.mark.parametrize(("codec", "error"), [("fp16", 1e-6), ("int8", 1e-3), ("compact", 0.018)])
def test_stock_libraries_read_what_a_stock_teacher_computes(tmp_path, build, teacher, container, codec, error):
    cache = build(tmp_path / "cache", format=container, codec=codec)
    live = timm.create_model(f"local-dir:{teacher}", pretrained=True).eval()
    records = list(stock_records(cache, container))
    assert len(records) == 24
    for stock, ours in zip(records, gkd.open_cache(cache), strict=True):
        pixels = torch.from_numpy(np.array(Image.open(io.BytesIO(stock["pixels"])))).permute(2, 0, 1)
        tokens = torch.from_numpy(decode_as_documented(cache, stock, 17))
        assert relative_error(tokens, live.forward_features((pixels[None] / 255 - 0.5) / 0.5)[0].detach()) <= error
        assert torch.equal(ours.pixels, pixels)
        torch.testing.assert_close(torch.cat([ours.cls[None], ours.patches]), tokens, atol=1e-4, rtol=1e-4)


def test_the_index_is_as_documented(tmp_path, build, container):
    cache = build(tmp_path / "cache", format=container)
    row = (cache / "shards/000001.idx").read_bytes()[120:240]
    image, view, start_, stop, offset, size, crc = struct.unpack_from("<IIQQQQI", row)
    assert (image, view) == (3, 0)
    assert struct.unpack("<I", row[-4:])[0] == zlib.crc32(row[:-4])
    name = {"zarr": ".zarr/pixels/c/0", "hdf5": ".h5", "webdataset": ".tar"}[container]
    data = (cache / f"shards/000001{name}").read_bytes()
    assert zlib.crc32(data[start_:stop]) == crc
    assert data[offset : offset + size] == list(stock_records(cache, container))[6]["pixels"]
    assert json.loads((cache / "manifest.json").read_text())["shards"][1]["files"][f"shards/000001{name}"] == [
        len(data),
        zlib.crc32(data),
    ]


def test_large_shards_and_loader_workers(tmp_path, build, container):
    """Columns that span many Zarr chunks, read by forked workers and by a pickled copy."""
    path = build(tmp_path / "cache", format=container, size=256, patch=16, views=3, shard_records=35, pixels="png")
    cache = gkd.open_cache(path)
    batch = next(iter(torch.utils.data.DataLoader(cache, batch_size=36, num_workers=1)))
    assert torch.equal(batch["patches"][35], pickle.loads(pickle.dumps(cache))[-1]["patches"])
    for pixels, stock in zip(batch["pixels"], stock_records(path, container), strict=True):
        assert np.array_equal(pixels.permute(1, 2, 0), Image.open(io.BytesIO(stock["pixels"])))


def flip_a_bit(path, where):
    data = bytearray(path.read_bytes())
    data[int(where * (len(data) - 1))] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "first bit": lambda file, shard: flip_a_bit(file, 0),
    "middle bit": lambda file, shard: flip_a_bit(file, 0.5),
    "last bit": lambda file, shard: flip_a_bit(file, 1),
    "index bit": lambda file, shard: flip_a_bit(shard.with_suffix(".idx"), 0.3),
    "truncated": lambda file, shard: os.truncate(file, file.stat().st_size - 512),
    "deleted": lambda file, shard: shutil.rmtree(shard) if shard.is_dir() else shard.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_repaired(tmp_path, build, container, damage):
    cache = build(tmp_path / "cache", format=container)
    before = snapshot(cache)
    shard = next(path for path in cache.glob("shards/000002.*") if path.suffix != ".idx")
    DAMAGE[damage](shard / "tokens/c/0/0/0" if shard.is_dir() else shard, shard)
    verdict = cli("gkd-cache", "verify", cache)
    assert verdict.exit_code == 1
    assert "000002" in verdict.stderr
    with pytest.raises(gkd.GkdError, match="shards/000002"):
        list(gkd.open_cache(cache))
    assert gkd.verify_cache(cache, repair=True, workers=0, precision="fp32")["repaired"] == ["shards/000002"]
    after = snapshot(cache)
    assert {name: data for name, (_, data) in after.items()} == {name: data for name, (_, data) in before.items()}
    assert all("000002" in name or name == "manifest.json" for name in after if after[name] != before[name])


def test_a_build_killed_at_20_random_moments_resumes_to_the_same_records(tmp_path, build_options, container):
    def launch(out):
        options = {
            **build_options,
            "views": 20,
            "shard_records": 3,
            "format": container,
            "codec": "compact",
            "out": out,
        }
        return start(
            "gkd-cache", "build", *(part for k, v in options.items() for part in (f"--{k.replace('_', '-')}", v))
        )

    def progress():
        return len(list(tmp_path.glob("broken/receipts/*.json")))

    rng = random.Random(0)
    for kill in range(20):
        process, done = launch(tmp_path / "broken"), progress()
        # The first kills land while the cache is being set up, the rest anywhere in the writing of a shard.
        while process.is_alive() and not ((tmp_path / "broken").exists() if kill < 3 else progress() > done):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.1 if kill < 3 else 0.008))
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
    assert not gkd.cache_info(tmp_path / "broken")["complete"]
    for name in ("broken", "unbroken"):
        (process := launch(tmp_path / name)).join()
        assert process.exitcode == 0
    same_records(tmp_path / "broken", tmp_path / "unbroken")
    assert snapshot(tmp_path / "broken").keys() == snapshot(tmp_path / "unbroken").keys()


@pytest.mark.parametrize("codec", ["int8", "compact"])
def test_convert(tmp_path, cache, container, codec):
    info = gkd.convert_cache(cache, out=tmp_path / "new", format=container, codec=codec)
    assert (info["format"], info["codec"], info["complete"]) == (container, codec, True)
    same_records(tmp_path / "new", cache, 0.04 if codec == "compact" else 0)
    assert gkd.verify_cache(tmp_path / "new", live=3)["ok"]
    before = snapshot(tmp_path / "new")
    gkd.convert_cache(cache, out=tmp_path / "new", format=container, codec=codec)
    with pytest.raises(gkd.GkdError, match="codec is"):
        gkd.convert_cache(cache, out=tmp_path / "new", format=container, codec="fp16")
    assert snapshot(tmp_path / "new") == before


@pytest.mark.parametrize("codec", ["int8", "fp16", "compact"])
def test_plan_predicts_the_size_and_writes_nothing(tmp_path, build_options, container, codec):
    options = {
        **build_options,
        "size": 96,
        "views": 8,
        "shard_records": 32,
        "masked_views": 1,
        "format": container,
        "codec": codec,
    }
    plan = gkd.plan_cache(**options, out=tmp_path / "cache")
    assert not list(tmp_path.iterdir())
    assert plan["fits"]
    assert plan["build_seconds"] == pytest.approx(plan["records"] / plan["records_per_second"], abs=0.06)
    assert plan["break_even_epochs"] >= 8
    gkd.build_cache(**options, out=tmp_path / "cache", workers=0)
    assert plan["bytes"] == pytest.approx(sum(len(data) for _, data in snapshot(tmp_path / "cache").values()), rel=0.1)
