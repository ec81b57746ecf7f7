"""What counts as the same run."""

import json
import os
import shutil

import pytest

import gkd_offline as gkd
from gkd_offline.data.synthetic import write_scenes
from gkd_offline.methods.distillation import setup
from gkd_offline.training.identity import seedless_identity
from gkd_offline.training.record import read_run
from gkd_offline.training.roster import read_parts
from tests.helpers import record, same_weights, stopping_at, weights


@pytest.mark.parametrize("growth", ["views", "images", "both"])
def test_a_run_goes_on_with_its_own_records_after_its_cache_has_grown(tmp_path, build, distill, scenes, dusk, growth):
    cache, options = build(tmp_path / "cache"), {"steps": None, "epochs": 1}
    unbroken = distill(tmp_path / "unbroken", cache=cache, **options)
    with stopping_at(2):
        distill(tmp_path / "run", cache=cache, **options)
    build(cache, views=2 + (growth != "images"), images=[scenes, dusk][: 1 + (growth != "views")])
    assert same_weights(weights(distill(tmp_path / "run", cache=cache, **options)), weights(unbroken))
    assert record(distill(tmp_path / "new", cache=cache, **options))["result"]["steps"] > 6
    with pytest.raises(gkd.GkdError, match="content of --cache"):
        distill(tmp_path / "run", cache=build(tmp_path / "other", images=dusk), **options)


def test_new_defaults_and_new_settings_strand_no_run(tmp_path, distill, encoder, monkeypatch):
    with stopping_at(2):
        distill(run := tmp_path / "run")
    stored = record(run)
    del stored["settings"]["photometric"]
    (run / "run.json").write_text(json.dumps(stored))
    monkeypatch.setattr(setup, "SHORT_RUN_RATE", 1e-5)
    monkeypatch.setattr(setup, "DEFAULT_CORRUPTION", 0)
    assert same_weights(weights(distill(run)), weights(encoder))
    assert not same_weights(weights(distill(tmp_path / "new")), weights(encoder))


def test_dropping_an_option_is_a_conflict_and_naming_an_automatic_value_is_not(tmp_path, distill):
    run = distill(tmp_path / "run", loss="mse")
    with pytest.raises(gkd.GkdError, match="loss is mse there and qsd here"):
        distill(run)
    distill(run, loss="mse", lr=record(run)["settings"]["lr"], precision="bf16")


@pytest.fixture
def failed(tmp_path, segment):
    """The options of a run that stopped at a truncated training image, and that image."""
    data = write_scenes(tmp_path / "data", 30, (40, 32), seed=3)
    options = {"data": data, "steps": 20, "val_fraction": 0.3}
    with stopping_at(1):
        segment(tmp_path / "run", **options)
    image = data / list(read_parts(tmp_path / "run")[0])[3]
    image.write_bytes(image.read_bytes()[:700])
    with pytest.raises(gkd.GkdError, match=image.name):
        segment(tmp_path / "run", **options)
    return options, image


@pytest.mark.parametrize("cure", ["delete", "mend"])
def test_curing_a_corrupt_pair_leaves_the_others_in_their_roles(tmp_path, segment, failed, cure, monkeypatch):
    from gkd_offline.methods.segmentation.method import Segmentation

    (options, image), seen = failed, []
    train, val = map(set, read_parts(tmp_path / "run"))
    if cure == "delete":
        image.unlink()
        (options["data"] / f"labels/{image.stem}.png").unlink()
        train.remove(f"images/{image.name}")
    else:
        shutil.copy(next(path for path in image.parent.iterdir() if path != image), image)
    with stopping_at(19):
        segment(tmp_path / "run", **options)
    monkeypatch.setattr(Segmentation, "tidy", lambda method, _: seen.append(method))
    segment(segment(tmp_path / "run", **options), **options)
    (method,) = seen
    assert {os.path.relpath(pair.image, options["data"]) for pair, *_ in method.crops.samples} == train
    assert {os.path.relpath(pair.image, options["data"]) for pair in method.val[0].pairs} == val


def test_a_failed_run_refuses_another_dataset_in_the_same_place(tmp_path, segment, failed):
    shutil.rmtree(tmp_path / "data")
    write_scenes(tmp_path / "data", 30, (40, 32), seed=4)
    with pytest.raises(gkd.GkdError, match="content of --data"):
        segment(tmp_path / "run", **failed[0])


def test_a_live_teachers_run_keeps_its_hold_out_when_an_image_goes(tmp_path, distill, teacher, scenes):
    images = shutil.copytree(scenes / "images", tmp_path / "images")
    options = {"teacher": teacher, "images": images, "size": 32, "patch": 8, "held_out": 4}
    with stopping_at(2):
        distill(tmp_path / "run", **options)
    before = read_parts(tmp_path / "run")
    (images / next(iter(before[0]))).unlink()
    assert record(distill(tmp_path / "run", **options))["result"]["steps"] == 4
    assert read_parts(tmp_path / "run") == before


def test_only_runs_that_differ_in_their_seeds_alone_are_alike(tmp_path, segment, dusk):
    groups = [{}, {"init": "random"}, {"label_fraction": 0.5}, {"data": dusk}]
    runs = [
        [segment(tmp_path / f"{n}-{seed}", steps=0, seed=seed, **own) for seed in (0, 1)]
        for n, own in enumerate(groups)
    ]
    for earlier in (None, "the run of their encoder"):
        found = [{repr(seedless_identity(read_run(run), earlier)) for run in pair} for pair in runs]
        assert list(map(len, found)) == [1] * 4
        assert len(set.union(*found)) == 4


def test_the_report_keeps_a_random_start_apart(tmp_path, segment, dusk):
    runs = [segment(tmp_path / init, init=init) for init in ("pretrained", "random")]
    for run in runs:
        gkd.evaluate(model=run, data=dusk)
    gkd.report(runs, out=tmp_path / "report.html", pictures=0)
    assert all(f"<th>{run.name}</th><td>1</td>" in (tmp_path / "report.html").read_text("utf-8") for run in runs)


def test_ways_of_beginning_from_one_run_are_unlike(tmp_path, model, scenes):
    starts = [{"init": model()}, {"init": model() / "last"}, {"encoder": model() / "last"}, {"encoder": model()}]
    options = {"data": scenes, "head": "linear", "crop": 32, "steps": 0, "warmup_steps": 0}
    for number, start in enumerate(starts):
        gkd.train_segmenter(**start, **options, out=tmp_path / str(number))
    assert len({repr(seedless_identity(read_run(tmp_path / str(number)), "it")) for number in range(4)}) == 4


def test_a_resumed_run_validates_as_an_unbroken_one_and_may_skip_a_pair_that_broke(tmp_path, segment, scenes):
    data = shutil.copytree(scenes, tmp_path / "data")
    patterns = "images: 'images/{name}.jpg'\nmasks: 'labels/{name}.png'\n"
    (data / "dataset.yaml").write_text(patterns + "short_side: 64\ntrain_side: 24")
    for name in ("resumed", "skipping"):
        with stopping_at(1):
            segment(tmp_path / name, data=data)
    resumed, unbroken = (record(segment(tmp_path / name, data=data))["result"] for name in ("resumed", "unbroken"))
    assert resumed["val_miou"] == unbroken["val_miou"]
    (data / "labels/00003.png").unlink()
    assert record(segment(tmp_path / "skipping", data=data, skip_bad_pairs=True))["result"]["steps"] == 3
