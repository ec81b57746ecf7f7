import errno
import json
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from filelock import FileLock
from PIL import Image

import gkd_offline as gkd
from gkd_offline.cache import containers, sizes
from gkd_offline.settings.cache import BuildSettings, named_specs
from tests.helpers import cli_json, noise, relative_error, same_records, save_image, snapshot


@pytest.fixture
def images(tmp_path, scenes):
    return shutil.copytree(scenes / "images", tmp_path / "images")


def test_info_and_repeating_does_nothing(build, cache):
    before = snapshot(cache)
    build(cache, masked_views=2)
    assert snapshot(cache) == before
    info = cli_json("gkd-cache", "info", cache)
    assert (info["records"], info["images"], info["views"], info["complete"]) == (24, 12, 2, True)
    assert info["feature_bytes"] == 24 * 3 * 17 * (48 + 4)
    assert info["bytes"] == sum(len(data) for name, (_, data) in before.items() if name != "manifest.json")


def test_views_do_not_depend_on_workers_batches_or_shards(tmp_path, build, cache):
    same_records(build(tmp_path / "other", masked_views=2, workers=2, batch_size=1, shard_records=7), cache, 1e-4)


@pytest.mark.parametrize("change", [{"seed": 1}, {"augment": "crop"}, {"augment": "none"}, {"pixels": "png"}])
def test_options_that_change_the_views(tmp_path, build, cache, change):
    changed = gkd.open_cache(build(tmp_path / "other", **change))
    assert not all(torch.equal(a.pixels, b.pixels) for a, b in zip(changed, gkd.open_cache(cache), strict=True))


def test_a_lossless_plain_view_is_the_image(tmp_path, build):
    save_image(tmp_path / "in/a.png", noise(size=(32, 32)))
    cache = gkd.open_cache(build(tmp_path / "cache", images=tmp_path / "in", augment="none", pixels="png"))
    assert np.array_equal(cache[0].pixels.permute(1, 2, 0), noise(size=(32, 32)))


def test_masked_views_hold_the_teacher_under_each_mask(cache, teacher):
    record, live = gkd.open_cache(cache)[5], timm.create_model(f"local-dir:{teacher}", pretrained=True).eval()
    assert record.masks.sum(1).tolist() == [8, 8]
    for mask, patches in zip(record.masks, record.masked_patches, strict=True):
        with (
            live.patch_embed.register_forward_hook(lambda _, __, out, mask=mask: out * ~mask[:, None]),
            torch.no_grad(),
        ):
            assert relative_error(patches, live.forward_features(record.pixels[None] / 127.5 - 1)[0, 1:]) < 1e-3


def test_growth_keeps_old_shards_and_equals_a_fresh_build(tmp_path, build):
    grown = build(tmp_path / "grown", limit=7, views=1)
    old = {name: value for name, value in snapshot(grown).items() if name.startswith("shards")}
    past = {gkd.open_cache(grown).fingerprint(): 7}
    past[gkd.open_cache(build(grown, limit=9, views=1)).fingerprint()] = 9
    now = gkd.open_cache(build(grown, views=3))
    assert now.fingerprints() == {**past, now.fingerprint(): 12}
    assert old.items() <= snapshot(grown).items()
    in_order = [source.path for source in now.sources()]
    assert [Path(path).stem[-2:] for path in in_order[:7]] == ["00", "02", "04", "05", "07", "09", "10"]
    same_records(grown, build(tmp_path / "fresh", images=in_order, views=3), 1e-4)
    assert gkd.verify_cache(grown, live=5)["ok"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"size": 48}, "size is 32 there and 48 here"),
        ({"views": 1}, "views is 2 there"),
        ({"codec": "fp16"}, "codec is int8"),
        ({"limit": 3}, "holds images that --images does not"),
        ({"teacher": "student"}, "has other weights"),
    ],
)
def test_conflicts_are_named_and_change_nothing(build, cache, student, change, message):
    before = snapshot(cache)
    with pytest.raises(gkd.GkdError, match=message):
        build(cache, masked_views=2, **{key: student if value == "student" else value for key, value in change.items()})
    assert snapshot(cache) == before


def test_a_changed_image_is_named_and_a_moved_folder_is_not(tmp_path, build, images):
    cache = build(tmp_path / "cache", images=images)
    moved = shutil.copytree(images, tmp_path / "moved", copy_function=shutil.copy)
    shutil.rmtree(images)
    shutil.rmtree(cache / "shards/000001.zarr")
    with pytest.raises(gkd.GkdError, match="verify --repair"):
        build(cache, images=moved)
    assert gkd.verify_cache(cache, repair=True, images=moved)["ok"]
    build(cache, images=moved, views=3)
    save_image(moved / "00004.jpg", noise())
    with pytest.raises(gkd.GkdError, match=r"00004\.jpg changed"):
        build(cache, images=moved, views=4)
    assert len(gkd.open_cache(cache)) == 36


@pytest.mark.parametrize("keep", [0, 700])
def test_an_unreadable_image_stops_the_build_until_it_is_skipped(tmp_path, build, images, keep):
    (images / "00007.jpg").write_bytes((images / "00007.jpg").read_bytes()[:keep])
    with pytest.raises(gkd.GkdError, match=r"00007\.jpg.*--skip-unreadable") as error:
        build(tmp_path / "cache", images=images, workers=1, shard_records=2)
    assert "Traceback" not in str(error.value)
    with pytest.raises(gkd.GkdError, match="not complete"):
        gkd.open_cache(tmp_path / "cache")
    first = snapshot(tmp_path / "cache/shards")
    cache = build(tmp_path / "cache", images=images, skip_unreadable=True, shard_records=2)
    assert first.items() <= snapshot(cache / "shards").items()
    assert json.loads((cache / "manifest.json").read_text())["skipped"] == [7]
    build(cache, images=images, views=3, shard_records=2)
    (images / "00007.jpg").unlink()
    same_records(cache, build(tmp_path / "without", images=images, views=3), 1e-4)
    assert gkd.convert_cache(cache, out=tmp_path / "tars", format="webdataset")["records"] == 33


def test_a_full_disk_during_growth_loses_nothing(tmp_path, build, monkeypatch):
    cache, write = build(tmp_path / "cache", views=1), containers.Zarr.write

    def failing(self, path, *arguments):
        offsets = write(self, path, *arguments)
        if "000004" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return offsets

    with monkeypatch.context() as patch:
        patch.setattr(containers.Zarr, "write", failing)
        with pytest.raises(gkd.GkdError, match="is full"):
            build(cache, views=2)
    assert len(list(gkd.open_cache(cache))) == 12
    same_records(build(cache, views=2), build(tmp_path / "fresh"), 1e-4)


def test_a_build_that_cannot_fit_is_refused_at_the_start(tmp_path, build, monkeypatch):
    monkeypatch.setattr(sizes, "free_space", lambda folder: 1000)
    with pytest.raises(gkd.GkdError, match="1 kB is free"):
        build(tmp_path / "cache")
    assert not snapshot(tmp_path / "cache")


def test_a_disk_budget_picks_codec_and_views(tmp_path, build_options):
    options = {**build_options, "size": 128, "shard_records": None, "workers": 0}
    del options["views"]
    assert gkd.plan_cache(**options, disk_budget="1GB")["codec"] == "int8"
    for _ in range(2):
        info = gkd.build_cache(**options, disk_budget="800kB", out=tmp_path / "cache")
        assert (info["codec"], 1 < info["views"] < 8, 500_000 < info["bytes"] <= 800_000) == ("compact", True, True)
    with pytest.raises(gkd.GkdError, match="too small"):
        gkd.plan_cache(**options, disk_budget="1kB")


def test_a_second_build_and_a_foreign_folder_are_refused(tmp_path, build, images):
    cache = build(tmp_path / "cache", views=1)
    with FileLock(cache / ".lock"), pytest.raises(gkd.GkdError, match="Another command"):
        build(cache, views=2)
    with pytest.raises(gkd.GkdError, match="already holds something else"):
        build(images)


def test_the_live_check_notices_targets_that_do_not_match(tmp_path, build):
    cache = build(tmp_path / "cache", patch=4)
    manifest = json.loads((cache / "manifest.json").read_text())
    manifest["spec"]["resize"] = "bicubic"
    (cache / "manifest.json").write_text(json.dumps(manifest))
    shutil.rmtree(cache / "spares")
    assert gkd.verify_cache(cache)["ok"]
    assert not gkd.verify_cache(cache, live=2)["ok"]


def test_build_memory_does_not_grow_with_the_records(tmp_path, build):
    peaks = []
    for views in (4, 32):
        tracemalloc.start()
        build(tmp_path / str(views), views=views, size=128, shard_records=8, format="hdf5", augment="crop")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_options_override_a_spec(tmp_path):
    required = {"teacher": "t", "images": "i"}
    for name in named_specs():
        assert BuildSettings.parse({**required, "spec": name, "views": 3}).views == 3
    assert BuildSettings.parse({**required, "spec": "masked"}).masked_views > 0
    (spec := tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfsize: 64  \r\n\r\nmasked-views: 1\r\n")
    assert BuildSettings.parse({**required, "spec": spec}).model_dump(include={"size", "masked_views"}) == {
        "size": 64,
        "masked_views": 1,
    }
    spec.write_text("viewz: 2")
    with pytest.raises(gkd.GkdError, match="Did you mean 'views'"):
        BuildSettings.parse({**required, "spec": spec})


def test_tiny_and_thin_images_make_views(tmp_path, build):
    for number, size in enumerate([(1, 1), (3000, 2), (2, 3000)]):
        save_image(tmp_path / f"in/{number}.png", Image.new("RGB", size, "red"))
    assert len(list(gkd.open_cache(build(tmp_path / "cache", images=tmp_path / "in", views=6)))) == 18


def test_verify_takes_a_teacher_that_has_moved(tmp_path, build, teacher):
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    cache = build(tmp_path / "cache", teacher=copy)
    shutil.rmtree(copy)
    with pytest.raises(gkd.GkdError, match="not a known model"):
        gkd.verify_cache(cache, live=1)
    assert gkd.verify_cache(cache, live=1, teacher=teacher)["ok"]
