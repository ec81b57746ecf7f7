import json
import re
import shutil
import statistics

import pytest

import gkd_offline as gkd
from gkd_offline.recipes.graph import expand
from gkd_offline.recipes.identity import Keys
from gkd_offline.recipes.recipe import read_recipe, shipped_recipes
from tests.helpers import cli, cli_json, noise, save_image, snapshot

GRID = """
description: Café <b>trial</b>
vars: {{data: '{data}'}}
stages:
  cache: {{run: build, teacher: '{teacher}', images: $data, size: 32, patch: 8, views: 1, workers: 0}}
  encoder:
    run: distill
    cache: $cache
    student: '{student}'
    steps: 2
    variants: {{qsd: {{}}, mse: {{loss: mse}}}}
    grid: {{seed: [0, 1]}}
  model: {{run: segment, encoder: $encoder, data: $data, head: linear, crop: 32, steps: 2}}
  scores: {{run: eval, model: $model, data: '{dusk}'}}
"""


@pytest.fixture
def grid(tmp_path, teacher, student, scenes, dusk):
    data = shutil.copytree(scenes, tmp_path / "data")
    (path := tmp_path / "grid.yaml").write_text(
        GRID.format(teacher=teacher, student=student, data=data, dusk=dusk), "utf-8"
    )
    return path


def test_a_grid_shares_its_cache_and_reruns_only_what_changed(tmp_path, grid):
    def ran(*overrides):
        return [
            s["kind"]
            for s in gkd.run_recipe(grid, out=tmp_path / "out", set=overrides)["stages"]
            if s["status"] == "ran"
        ]

    assert ran() == ["build", *["distill"] * 4, *["segment"] * 4, *["eval"] * 4]
    page, stages = (
        (tmp_path / "out/grid.html").read_text("utf-8"),
        json.loads((tmp_path / "out/grid.json").read_text())["stages"],
    )
    scores = [stage["result"]["mean_miou"] for stage in stages if stage["kind"] == "eval" and stage["group"] == "mse"]
    assert f"<th>mse</th><td>2</td><td>{statistics.mean(scores):.1f} <small>± {statistics.stdev(scores):.1f}" in page
    assert "Café &lt;b&gt;" in page
    before = snapshot(tmp_path / "out")
    grid.write_bytes(b"\xef\xbb\xbf" + grid.read_bytes().replace(b"\n", b"  \r\n\r\n"))
    assert ran() == []
    assert snapshot(tmp_path / "out") == before
    shutil.rmtree(tmp_path / "out" / stages[0]["folder"])  # Nothing needs the cache any more.
    assert ran("model.lr=0.02") == [*["segment"] * 4, *["eval"] * 4]
    save_image(tmp_path / "data/images/00000.jpg", noise(size=(48, 64)))
    assert ran("encoder.seed=0")[:3] == ["build", "distill", "distill"]


def test_a_build_keeps_its_shards_when_an_image_is_mended(tmp_path, grid):
    options = {"out": tmp_path / "out", "set": ["cache.shard_records=2", "encoder.seed=0"]}
    whole = (image := tmp_path / "data/images/00011.jpg").read_bytes()
    image.write_bytes(whole[:700])
    with pytest.raises(gkd.GkdError, match="will resume"):
        gkd.run_recipe(grid, **options)
    before = snapshot(next(tmp_path.glob("out/stages/build-*/shards")))
    image.write_bytes(whole)
    gkd.run_recipe(grid, **options)
    (shards,) = tmp_path.glob("out/stages/build-*/shards")
    assert before and before.items() < snapshot(shards).items()


@pytest.mark.parametrize("name", ["grid.html", "grid.json"])
def test_a_file_with_the_recipes_name_is_not_replaced(tmp_path, grid, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(gkd.GkdError, match="already holds something else"):
        gkd.run_recipe(grid, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_dry_run_estimates_and_writes_nothing(tmp_path, grid):
    stages = cli_json("gkd", "run", grid, "--dry-run", "--out", tmp_path / "out", "--set", "distill.steps=9000")[
        "stages"
    ]
    assert [stage["status"] for stage in stages] == ["to run"] * 13
    assert stages[0]["bytes"] > 20_000
    assert stages[1]["seconds"] > 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps: 2\n", "stepz: 2\n", "unknown setting 'stepz'. Did you mean 'steps'"),
        ("stages:", "stagez:", "Did you mean 'stages'"),
        ("cache: $cache", "cache: $cach", "Did you mean 'cache'"),
        ("encoder: $encoder", "encoder: $encoder.qsdd", "Did you mean 'qsd'"),
        ("run: eval", "run: evall", "Did you mean 'eval'"),
        ("steps: 2\n", "steps: 2\n    steps: 3\n", "given twice"),
        ("encoder: $encoder", "encoder: $cache", "a build stage"),
        ("crop: 32", "crop: wide", "stage model: --crop wide"),
        ("cache: $cache", "init: $model", "need each other"),
    ],
)
def test_mistakes_are_told_before_anything_runs(tmp_path, grid, old, new, message):
    grid.write_text(grid.read_text("utf-8").replace(old, new), "utf-8")
    result = cli("gkd", "run", grid, "--out", tmp_path / "out")
    assert (result.exit_code, message in result.stderr, (tmp_path / "out").exists()) == (1, True, False), result.stderr


def data_overrides(name, layouts, **others):
    variables = read_recipe(name).variables
    values = {**{key: layouts / key for key in variables if (layouts / key).exists()}, **others}
    return [f"{key}={value}" for key, value in values.items() if key in variables]


@pytest.mark.parametrize("name", sorted(shipped_recipes().keys() - {"demo"}))
def test_every_shipped_recipe_runs_to_its_report_at_toy_size(home, layouts, teacher, student, scenes, dusk, name):
    own = {"images": dusk, "train": scenes, "test": dusk, "camvid": layouts / "camvid", "photos": layouts / "imagenet"}
    toy = [
        "build.size=32",
        "build.patch=8",
        "build.workers=0",
        "segment.steps=1",
        "segment.crop=32",
        "segment.image_size=24",
        "segment.batch_size=2",
        "eval.image_size=24",
        "segment.head=mask2former-lite",
    ]
    toy += (
        ["build.views=8", "live.size=32", "live.patch=8", "distill.seed=0", "segment.seed=0"]
        if name == "camvid"
        else ["build.views=1"]
    )
    toy += ["blocks=1"] if name == "small-model" else ["distill.epochs=null", "distill.steps=1", "distill.batch_size=2"]
    students = {"student": student, "best_student": student, "cnn": student, "candidates": [str(student)]}
    overrides = data_overrides(name, layouts, teacher=teacher, **students, **own)
    result = gkd.run_recipe(name, out=home / "recipes", set=[*overrides, *toy])
    page = (home / "recipes" / f"{name}.html").read_text("utf-8")
    scored = [domain for stage in result["stages"] for domain in stage["result"].get("domains", {})]
    assert scored
    assert all(f"<th>{domain}</th>" in page for domain in scored)


@pytest.mark.parametrize(
    "name", [f"{source}-{kind}" for source in ("gta5", "acdc", "potsdam") for kind in ("f2l", "f2f")] + ["multi-source"]
)
def test_the_paper_recipes_have_the_papers_settings(tmp_path, layouts, name):
    steps = {
        step.stage: step.settings for step in expand(read_recipe(name, data_overrides(name, layouts)), tmp_path, Keys())
    }
    stages = {
        "source_cache": ("encoder", 512, 16, 300, 128, 1.25e-4),
        "proxy_cache": ("proxy", 224, 14, 100, 512, 5e-4),
    }
    assert ("proxy" in steps) == (not name.endswith("f2f"))
    for key in stages.keys() & steps.keys():
        cache, run = steps[key], steps[stages[key][0]]
        assert (cache.size, cache.patch, cache.views * run.epochs, run.batch_size, run.lr) == stages[key][1:]
        assert (cache.teacher, cache.resize, cache.augment) == ("dinov2_vitb14", "bicubic", "paper")
        assert (run.loss, run.cls_weight, run.feat_weight, run.mask_weight, run.mask_ratio) == ("qsd", 1, 1, 1, 0.5)
        assert (run.warm_start, run.warmup_steps, run.weight_decay, run.photometric, run.mask_target) == (
            False,
            0,
            0.05,
            False,
            "full",
        )
        assert run.student == ("dinov2_vits14" if name.endswith("f2f") else "deit_small_distilled_patch16_224_no_token")
    assert steps["encoder"].init == (str(steps["proxy"].out) if "proxy" in steps else "pretrained")
    head = steps["model"]
    assert (head.head, head.crop, head.patch, head.steps, head.batch_size, head.lr) == (
        "mask2former",
        512,
        16,
        40_000,
        4,
        1e-4,
    )
    assert (bool(head.unfreeze), head.warmup_steps, head.weight_decay, head.val_fraction) == (False, 0, 0.05, 0)


def test_small_model_needs_only_labels_and_spends_more_on_a_gpu(tmp_path, scenes, dusk, monkeypatch):
    def steps(on_gpu, *overrides):
        monkeypatch.setattr("gkd_offline.recipes.recipe._has_gpu", lambda: on_gpu)
        recipe = read_recipe("small-model", (f"train={scenes}", *overrides))
        return {step.stage: step.settings for step in expand(recipe, tmp_path, Keys())}

    least, most = steps(False), steps(True, f"images={dusk}", "accurate_steps=7")
    assert list(least) == ["labelled_cache", "quick", "accurate"]
    assert (len(least["quick"].cache), len(most["quick"].cache)) == (1, 2)
    assert most["quick"].steps > least["quick"].steps
    assert (most["accurate"].steps, most["accurate"].init) == (7, str(most["quick"].out))


def test_the_ablations_share_two_caches(tmp_path, layouts):
    kinds = [
        step.kind for step in expand(read_recipe("ablations", data_overrides("ablations", layouts)), tmp_path, Keys())
    ]
    assert [kinds.count(kind) for kind in ("build", "distill", "segment")] == [2, 12, 10]


def test_the_demo_says_that_it_is_synthetic(tmp_path, teacher, student):
    toy = [
        f"teacher={teacher}",
        f"student={student}",
        "distill.steps=1",
        "segment.steps=1",
        "blocks=1",
        "build.limit=4",
        "eval.image_size=32",
    ]
    result = cli("gkd", "demo", "--out", tmp_path, *(part for text in toy for part in ("--set", text)))
    assert "synthetic" in result.stdout
    assert "synthetic" in (tmp_path / "demo.html").read_text("utf-8")


def test_a_report_of_plain_runs_is_self_contained_and_groups_seeds(tmp_path, segment, dusk):
    (class_map := tmp_path / "map.yaml").write_text("<script>alert(1)</script>: [sky]\ngreen: [grass, tree]")
    runs = [segment(tmp_path / f"run{seed}", seed=seed, class_map=class_map) for seed in (0, 1)]
    for run in runs:
        gkd.evaluate(model=run, data=dusk, class_map=class_map)
    cli_json("gkd", "report", *runs, "--pictures", 2, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script" not in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', page))
    assert "<th>run0</th><td>2</td>" in page
    assert (page.count('alt="teacher"'), page.count('alt="labels"'), page.count("<svg")) == (1, 2, 4)
