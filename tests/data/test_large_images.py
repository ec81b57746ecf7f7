"""Tiles as windows, and caches that were begun before there were any."""

import json
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import gkd_offline as gkd
from gkd_offline.data import tiles, views
from gkd_offline.data.augment import random_crop
from gkd_offline.data.checks import read_pair
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.spool import Spool
from gkd_offline.data.unlabelled import find_pictures
from gkd_offline.data.windows import as_windows, boxes
from tests.helpers import noise, save_image

EXACT = {"augment": "none", "pixels": "png", "views": 1}


@pytest.fixture
def aerial(tmp_path):
    """Two tiles, each of 3 x 2 windows of 32 px."""
    for number in range(2):
        save_image(tmp_path / f"aerial/images/{number}.png", noise(number, (64, 96)))
        save_image(tmp_path / f"aerial/masks/{number}.png", noise(number, (64, 96))[..., 0] % 3)
    keys = 'images: "images/{name}.png"\nmasks: "masks/{name}.png"\nclasses: [a, b, c]\ntiles: true'
    (tmp_path / "aerial/dataset.yaml").write_text(keys)
    return tmp_path / "aerial"


def pictures(cache):
    return [record.pixels.permute(1, 2, 0).numpy() for record in gkd.open_cache(cache)]


def test_potsdam_has_the_official_number_of_windows():
    assert 24 * len(boxes((6000, 6000), 512)) == 3456


@given(st.integers(32, 200), st.integers(1, 200))
def test_windows_cover_a_tile(width, height):
    covered = np.zeros((height, width), bool)
    for left, top, right, bottom in boxes((width, height), 16):
        assert covered[top:bottom, left:right].shape == (min(16, height), 16)
        covered[top:bottom, left:right] = True
    assert covered.all()


@pytest.mark.parametrize(("name", "side", "count"), [("a.png", 2048, 16), ("a.png", 2047, 1), ("a.jpg", 2048, 1)])
def test_a_folder_of_large_scans_is_cut_and_one_of_photographs_is_not(tmp_path, name, side, count):
    save_image(tmp_path / name, Image.new("L", (side, side)))
    assert len(as_windows(find_pictures([str(tmp_path)]), 512, None)) == count


def test_a_cache_holds_windows_at_their_own_scale_and_grows_alike(tmp_path, build, aerial, monkeypatch):
    decoded = []
    monkeypatch.setattr(views, "read_image", lambda path, *_: decoded.append(path) or Image.open(path))
    cache = build(tmp_path / "cache", images=aerial, **EXACT)
    assert len(decoded) <= 4  # Once for the size estimate, and once for the build.
    assert np.array_equal(pictures(cache)[10], noise(1, (64, 96))[32:, 32:64])
    moved = shutil.move(aerial, tmp_path / "moved")
    save_image(moved / "images/2.png", noise(2, (64, 64)))
    assert np.array_equal(pictures(build(cache, images=moved, **EXACT))[12], noise(2, (64, 64))[:32, :32])
    with pytest.raises(gkd.GkdError, match="window is 32 there and 0 here"):
        build(cache, images=moved, window=0, **EXACT)
    before = pictures(cache)
    for lost in ("spares", "shards/000001.zarr"):
        shutil.rmtree(cache / lost)
    (cache / "images-2.jsonl").unlink()
    assert gkd.verify_cache(cache, repair=True, images=moved, workers=0)["ok"]
    assert np.array_equal(pictures(cache), before)


def as_first_released(cache):
    """The image list without the keys that came later."""
    lines = [json.loads(line) for line in (cache / "images.jsonl").read_text().splitlines()]
    data = "".join(json.dumps({k: v for k, v in line.items() if k != "high_byte"}) + "\n" for line in lines).encode()
    manifest = json.loads((cache / "manifest.json").read_text())
    manifest["files"]["images.jsonl"] = [len(data), zlib.crc32(data)]
    (cache / "images.jsonl").write_bytes(data)
    (cache / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(cache / "spares")
    return cache


def test_a_cache_of_whole_tiles_stays_one(tmp_path, build, aerial):
    cache = as_first_released(build(tmp_path / "cache", images=aerial, window=0, limit=1, **EXACT))
    assert len(pictures(build(cache, images=aerial, **EXACT))) == 2


def test_a_cache_of_high_bytes_stays_one(tmp_path, build):
    values = noise(size=(32, 32))[..., 0].astype(np.uint16)
    save_image(tmp_path / "in/a.png", values << 8)
    cache = as_first_released(build(tmp_path / "cache", images=tmp_path / "in", **EXACT))
    save_image(tmp_path / "in/b.png", values << 4)
    assert pictures(build(cache, images=tmp_path / "in", **EXACT))[1].max() == 15
    assert pictures(build(tmp_path / "new", images=tmp_path / "in", **EXACT))[1].max() == 255


def test_crops_of_tiles_decode_each_once_and_equal_those_of_whole_images(aerial, monkeypatch):
    data = open_datasets(str(aerial), "train", None, None)[0]
    samples = tiles.training_samples([data], 32, None)
    assert (len(samples), len(tiles.training_samples([data], 32, 64))) == (12, 2)
    samples[0].read()
    monkeypatch.setattr(tiles, "read_image", None)
    for seed in range(20):
        mapped = random_crop(*samples[1].read(), 32, None, np.random.default_rng(seed))
        whole = random_crop(*read_pair(data.pairs[0], data.labels), 32, None, np.random.default_rng(seed))
        assert np.abs(mapped[0] - whole[0].astype(int)).max() <= 2  # Rounding, in each of two passes.
        assert np.array_equal(mapped[1], whole[1])


def test_spooled_windows_are_the_same_and_leave_nothing_behind(aerial, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    spool = Spool()
    for file in as_windows(find_pictures([str(aerial)]), 32, None)[::5] * 2:
        assert views.read_source(file, spool) == views.read_source(file)
    del spool
    assert not list(tmp_path.glob("gkd-tiles-*"))


def test_both_trainers_learn_from_windows(tmp_path, distill, segment, teacher, aerial, caplog):
    live = {"teacher": teacher, "images": aerial, "size": 32, "patch": 8, "held_out": 0, "batch_size": 2}
    run = distill(tmp_path / "encoder", **live, steps=None, epochs=1)
    assert json.loads((run / "run.json").read_text())["result"]["steps"] == 6
    record = json.loads((whole := distill(tmp_path / "whole", **live, window=0) / "run.json").read_text())
    del record["settings"]["window"]  # As in a run from before there were windows.
    whole.write_text(json.dumps({**record, "chosen": [key for key in record["chosen"] if key != "window"]}))
    distill(whole.parent, **live)
    with caplog.at_level("INFO", "gkd_offline"):
        segment(tmp_path / "model", data=aerial, workers=1)
    assert "Training on 6 images, validating on 1" in caplog.text
