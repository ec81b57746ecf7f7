"""The small files at the top of a cache: from their spares, and in caches that were made before there were any."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import gkd_offline as gkd
from gkd_offline.building import request
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.teacher import Teacher
from tests.helpers import cli, same_records, save_model, snapshot, tiny_vit

SPEC = {"size": 32, "patch": 8, "seed": 3, "codec": "compact", "masked_views": 1}
SMALL_FILES = ["manifest.json", "images-3.jsonl", "codec.safetensors"]


@pytest.fixture(scope="module")
def original(tmp_path_factory, build):
    """It has grown by images and by views."""
    folder = build(tmp_path_factory.mktemp("original"), **SPEC, format="hdf5", limit=7, views=1)
    return build(folder, **SPEC, format="hdf5", views=2)


@pytest.fixture
def copy(tmp_path, original):
    return shutil.copytree(original, tmp_path / "cache")


@pytest.fixture
def without_spares(copy):
    shutil.rmtree(copy / "spares")
    return copy


def contents(folder):
    return {name: data for name, (_, data) in snapshot(folder).items()}


def repair(folder, spec=None, **options):
    if spec is not None:
        (folder.parent / "spec.yaml").write_text(yaml.safe_dump(spec))
        options["spec"] = folder.parent / "spec.yaml"
    return gkd.verify_cache(folder, repair=True, workers=0, precision="fp32", **options)


@pytest.mark.parametrize("lost", [*([name] for name in SMALL_FILES), SMALL_FILES])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:90])])
def test_spares_restore_every_byte(copy, original, lost, damage):
    for name in lost:
        damage(copy / name)
    assert f"verify --repair {copy}" in cli("gkd-cache", "verify", copy).stderr
    assert sorted(repair(copy, teacher="absent")["repaired"]) == sorted(lost)
    assert contents(copy) == contents(original)


def test_a_flipped_bit_that_leaves_the_manifest_valid(copy, original):
    path = copy / "manifest.json"
    path.write_text(path.read_text().replace('"seed":3', '"seed":7'))
    with pytest.raises(gkd.GkdError, match="differs from its spare"):
        gkd.verify_cache(copy)
    assert repair(copy)["ok"]
    assert contents(copy) == contents(original)


def test_a_newer_manifest_is_not_taken_for_a_damaged_one(copy):
    path = copy / "manifest.json"
    path.write_text(path.read_text().replace('"format_version":1', '"format_version":2'))
    before = snapshot(copy)
    with pytest.raises(gkd.GkdError, match="Upgrade"):
        repair(copy)
    assert snapshot(copy) == before


def test_repair_gives_an_older_cache_its_spares(without_spares, original):
    assert repair(without_spares)["repaired"] == []
    assert contents(without_spares) == contents(original)


def test_a_spare_that_the_cache_has_outgrown_is_not_used(tmp_path, build, copy):
    stale = shutil.copytree(copy / "spares", tmp_path / "stale")
    build(copy, **SPEC, format="hdf5", views=3)
    shutil.copytree(stale, copy / "spares", dirs_exist_ok=True)
    assert gkd.verify_cache(copy)["ok"]
    (copy / "manifest.json").unlink()
    with pytest.raises(gkd.GkdError, match="has no spare"):
        repair(copy)
    with pytest.raises(gkd.GkdError, match="verify --repair"):
        build(copy, **SPEC, format="hdf5", views=3)


def test_the_image_list_is_made_again_from_the_right_images_only(without_spares, original, scenes, dusk):
    (without_spares / "images-3.jsonl").unlink()
    for images, message in [((), "Add --images"), ([dusk, scenes], "are not the cache's 12 images")]:
        with pytest.raises(gkd.GkdError, match=message):
            repair(without_spares, images=images)
    assert repair(without_spares, images=scenes)["ok"]
    assert contents(without_spares) == contents(original)


def test_the_codec_tables_are_recovered_and_still_serve_growth(without_spares, original, build):
    (without_spares / "codec.safetensors").unlink()
    (without_spares / "shards/000001.h5").unlink()
    assert repair(without_spares)["repaired"] == ["codec.safetensors", "shards/000001"]
    assert gkd.open_cache(without_spares).fingerprint() != gkd.open_cache(original).fingerprint()
    recovered, before = gkd.open_cache(without_spares)[0].patches, gkd.open_cache(original)[0].patches
    assert (recovered - before).square().sum() < 0.003 * before.square().sum()
    build(without_spares, **SPEC, format="hdf5", views=3)
    assert gkd.verify_cache(without_spares, live=36)["live_error"] < 0.022


def test_the_manifest_is_made_again_from_the_shards(without_spares, original, teacher):
    (without_spares / "manifest.json").unlink()
    before = snapshot(without_spares)
    for wrong, message in [
        ({"seed": 0}, "another view"),
        ({"mask_ratio": 0.25}, "another view"),
        ({"masked_views": 0}, "codec and masked-views"),
        ({"patch": 4}, "do not have the shape"),
    ]:
        with pytest.raises(gkd.GkdError, match=message):
            repair(without_spares, {**SPEC, **wrong}, teacher=teacher)
    with pytest.raises(gkd.GkdError, match="teacher"):
        repair(without_spares, SPEC, teacher=tiny_vit(without_spares.parent / "other", 48, seed=5))
    assert snapshot(without_spares) == before
    (without_spares / "shards/000002.h5").write_bytes(b"")
    assert repair(without_spares, SPEC, teacher=teacher)["repaired"] == ["manifest.json", "shards/000002"]
    found, wanted = (json.loads((folder / "manifest.json").read_text()) for folder in (without_spares, original))
    assert found["shards"][3:] == wanted["shards"][3:]
    assert {**found, "shards": None} == {**wanted, "shards": None}


def test_the_shards_alone_are_enough(without_spares, original, teacher):
    for name in SMALL_FILES:
        (without_spares / name).unlink()
    images = [source.path for source in gkd.open_cache(original).sources()]
    with pytest.raises(gkd.GkdError, match="another view"):
        repair(without_spares, SPEC, teacher=teacher, images=[*images[:-2], images[-1], images[-2]])
    assert repair(without_spares, SPEC, teacher=teacher, images=images)["ok"]
    same_records(without_spares, original, 0.01)


@pytest.mark.parametrize("released", [True, False])
def test_a_rebuilt_manifest_keeps_the_way_its_teacher_was_run(tmp_path, monkeypatch, build, released):
    shape = {"embed_dim": 32, "depth": 1, "num_heads": 2, "img_size": 56, "patch_size": 8}
    teacher = save_model(tmp_path / "teacher", "vit_small_patch14_reg4_dinov2", **shape)
    with monkeypatch.context() as patch:
        if released:
            weights = load_encoder(teacher).fingerprint()
            patch.setattr(request, "Teacher", lambda *arguments: Teacher(*arguments[:4], weights))
        cache = build(tmp_path / "cache", teacher=teacher, limit=2, format="hdf5")
    before = (cache / "manifest.json").read_bytes()
    shutil.rmtree(cache / "spares")
    (cache / "manifest.json").unlink()
    assert repair(cache, {"size": 32, "patch": 8}, teacher=teacher)["ok"]
    assert json.loads((cache / "manifest.json").read_bytes())["teacher"] == json.loads(before)["teacher"]
    assert (b"-r2" in before) != released
