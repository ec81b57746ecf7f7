import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.functional.classification import multiclass_confusion_matrix

import gkd_offline as gkd
from gkd_offline.reporting.charts import trade_off_chart
from tests.helpers import noise, save_image


@pytest.fixture
def runs(tmp_path, model, monkeypatch):
    """Two models without scores."""
    monkeypatch.setattr("gkd_offline.reporting.costs.SECONDS", 0.01)
    unscored = shutil.ignore_patterns("scores")
    return [shutil.copytree(model(head), tmp_path / head, ignore=unscored) for head in ("linear", "fast")]


def page_of(runs, **options):
    gkd.report(runs, out=(out := runs[0].parent / "report.html"), **{"pictures": 0, **options})
    return out.read_text("utf-8")


def tables(page, kind):
    """For each table of that class, each row's cells by the row's name and the column's."""
    for table in re.findall(rf'<table class="{kind}">(.*?)</table>', page, re.S):
        rows = (re.findall(r"<t[hd](?: [^>]*)?>(.*?)</t[hd]>", row) for row in table.split("</tr>")[:-1])
        header, *rows = ([re.sub("<.*?>", "", cell) for cell in row] for row in rows)
        yield {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def miou(run, data, **options):
    return f"{gkd.evaluate(model=run, data=data, **options)['mean_miou']:.1f}"


def test_unlike_scores_neither_replace_nor_meet_each_other(tmp_path, runs, dusk):
    namesake = shutil.copytree(dusk, tmp_path / "elsewhere/dusk")
    save_image(namesake / "images/00000.jpg", noise(size=(50, 70)))
    plain, other, small = miou(runs[0], dusk), miou(runs[0], namesake), miou(runs[0], dusk, image_size=24)
    rival = miou(runs[1], dusk)
    assert miou(runs[0], dusk, batch_size=1) == plain
    assert len(list((runs[0] / "scores").iterdir())) == 3
    page = page_of(runs)
    usual, resized = tables(page, "models")
    assert "scored with --image-size 24" in page
    assert {name: row["dusk"] for name, row in resized.items()} == {"linear": small}
    columns = {(usual["linear"][name], usual["fast"][name]) for name in ("dusk", "dusk [2]")}
    assert columns == {(plain, rival), (other, "\N{EN DASH}")}
    assert usual["fast"]["mean"] == "\N{EN DASH}"


def test_unscored_runs_are_named_and_a_source_makes_no_mean(runs, scenes):
    gkd.evaluate(model=runs[0], data=scenes)
    page = page_of(runs)
    assert "<li>fast: not scored yet</li>" in page
    assert list(next(tables(page, "models"))["linear"]) == ["runs", "ms", "parameters", "scenes"]


def test_cost_and_confusion_are_shown(runs, dusk):
    scores = gkd.evaluate(model=runs, data=dusk)["models"][0]["domains"]["dusk"]
    found = np.stack(gkd.load_model(runs[0])(sorted((dusk / "images").iterdir())))
    wanted = np.stack([Image.open(path) for path in sorted((dusk / "labels").iterdir())])
    matrix = multiclass_confusion_matrix(torch.tensor(found), torch.tensor(wanted).long(), 6)
    assert scores["confusion"] == matrix.tolist()
    assert "Mean mIoU against latency" in (page := page_of(runs))
    assert all(float(row["ms"]) > 0 for row in next(tables(page, "models")).values())
    shown = [int(cell or 0) for cell in next(tables(page_of(runs[:1]), "confusion"))["road"].values()]
    assert shown == (100 * matrix[2] / matrix[2].sum()).round().tolist()


def test_the_frontier_leaves_out_a_model_that_is_slower_and_worse():
    chart = trade_off_chart("", {0: (10, 40), 1: (30, 35), 2: (100, 50)})
    assert chart["frontier"] == [chart["points"][0], chart["points"][2]]


def test_slivers_are_pictured(tmp_path, runs):
    for name, shape in {"tall": (5000, 1), "wide": (1, 5000)}.items():
        save_image(tmp_path / f"thin/images/{name}.png", noise(size=shape))
        save_image(tmp_path / f"thin/labels/{name}.png", np.zeros(shape, np.uint8))
    gkd.evaluate(model=runs[0], data=tmp_path / "thin")
    assert page_of(runs[:1], pictures=2).count('alt="linear"') == 2


def test_scores_outlive_their_data_and_their_weights(tmp_path, runs, dusk):
    score = miou(runs[0], shutil.copytree(dusk, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    assert next(tables(page_of(runs, pictures=1), "models"))["linear"]["gone"] == score
    (runs[0] / "head.safetensors").unlink()
    assert "linear was not timed" in page_of(runs, pictures=1)
