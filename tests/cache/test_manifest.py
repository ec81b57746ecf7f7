import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gkd_offline as gkd
from gkd_offline.cache.index import Extent, is_sound_row, pack_row, unpack_row
from gkd_offline.cache.inventory import find_blocks
from gkd_offline.cache.manifest import Manifest, Slot, TeacherInfo
from gkd_offline.settings.cache import CacheSpec


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 7))
def test_every_slot_has_one_place_however_the_cache_grew(growth, shard_records):
    teacher = TeacherInfo(name="t", fingerprint="f", width=4)
    manifest, places = (Manifest(spec=CacheSpec(views=1, shard_records=shard_records), teacher=teacher, images=1), {})
    for images, views in growth:
        manifest = manifest.grown(manifest.images + images, manifest.spec.views + views).model_copy(
            update={"complete": True}
        )
        now = {
            slot: (shard, row)
            for shard in range(manifest.shard_count)
            for row, slot in enumerate(manifest.slots(shard))
        }
        assert set(now) == {(i, v) for i in range(manifest.images) for v in range(manifest.spec.views)}
        assert all(manifest.locate(slot) == place for slot, place in now.items())
        assert places.items() <= now.items()
        places = now


@given(st.lists(st.builds(Extent, *[st.integers(0, 2**32 - 1)] * 5), min_size=1, max_size=5), st.data())
def test_index_rows_round_trip_and_notice_any_flipped_bit(extents, data):
    row = bytearray(pack_row(Slot(3, 1), extents))
    assert is_sound_row(row)
    assert unpack_row(row) == ((3, 1), extents)
    row[data.draw(st.integers(0, len(row) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert not is_sound_row(row)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m["shards"][0]["files"].update({"../outside.tar": [1, 1]}), "not a file of shard 0"),
        (lambda m: m["shards"][0]["files"].update({"shards/000000.zarr/../../../x": [1, 1]}), "not a file of shard 0"),
        (lambda m: m["shards"][0]["files"].update({"pipe:echo hello": [1, 1]}), "not a file of shard 0"),
        (lambda m: m["files"].update({"/outside/images.jsonl": [1, 1]}), "not a file of the cache"),
        (lambda m: m["teacher"].update(width=10**9), "16384"),
        (lambda m: m["spec"].update(size=10**6), "4096"),
        (lambda m: m.update(images=10**7), "do not add up"),
        (lambda m: m.update(format_version=2), "Upgrade"),
        (lambda m: m.clear(), "damaged"),
    ],
)
def test_unsound_manifests_are_refused(tmp_path, cache, edit, message):
    manifest = json.loads((cache / "manifest.json").read_text())
    edit(manifest)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    for function in (gkd.open_cache, gkd.cache_info, gkd.verify_cache):
        with pytest.raises(gkd.GkdError, match=message):
            function(tmp_path)


def test_a_pipe_url_is_refused():
    with pytest.raises(gkd.GkdError, match="pipe"):
        gkd.open_cache("pipe:echo hello")


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs /proc")
def test_an_imagenet_sized_cache_opens_small_and_keeps_no_file_open(tmp_path, build):
    small = build(tmp_path / "small", views=4, shard_records=512, limit=1)
    manifest = json.loads((small / "manifest.json").read_text())
    files = manifest["shards"][0]["files"]
    shards = [
        {
            "records": 512,
            "feature_bytes": 1,
            "files": {name.replace("000000", f"{n:06d}"): v for name, v in files.items()},
        }
        for n in range(10_000)
    ]
    block = {"first_image": 0, "images": 1_280_000, "first_view": 0, "views": 4}
    large = shutil.copytree(small, tmp_path / "large")
    (large / "manifest.json").write_text(
        json.dumps({**manifest, "images": 1_280_000, "blocks": [block], "shards": shards})
    )
    code = f"""
import os, time, psutil
from gkd_offline import open_cache
process = psutil.Process()
memory, files, started = process.memory_info().rss, process.num_fds(), time.perf_counter()
cache = open_cache({str(large)!r})
print(f"opened in {{time.perf_counter() - started:.2f}} s and {{(process.memory_info().rss - memory) / 1e6:.0f}} MB")
assert len(cache) == 5_120_000 and cache.slot(-1) == (1_279_999, 3) and cache[3].view == 3
assert process.memory_info().rss - memory < 500e6 and process.num_fds() == files
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 7))
def test_the_blocks_can_be_read_off_the_slots(growth, shard_records):
    teacher = TeacherInfo(name="t", fingerprint="f", width=4)
    manifest = Manifest(spec=CacheSpec(views=1, shard_records=shard_records), teacher=teacher, images=1)
    for images, views in growth:
        manifest = manifest.grown(manifest.images + images, manifest.spec.views + views)
        manifest = manifest.model_copy(update={"complete": True})
    slots = [manifest.slots(shard) for shard in range(manifest.shard_count)]
    spec = manifest.spec.model_copy(update={"shard_records": max(map(len, slots))})
    found = manifest.model_copy(update={"spec": spec, "blocks": find_blocks(list(map(np.array, slots)))})
    assert [found.slots(shard) for shard in range(found.shard_count)] == slots
