"""The data layer as training, evaluation, prediction and recipes use it."""

import json
import shutil

import numpy as np
import pytest
import yaml
from PIL import Image

import gkd_offline as gkd
from tests.helpers import noise, save_image


def test_a_model_is_scored_on_other_classes_through_a_map(tmp_path, model, dusk):
    data = shutil.copytree(dusk, tmp_path / "other")
    (data / "classes.txt").write_text("heaven\nlawn\nstreet\nhouse\nwood\nauto")
    (class_map := tmp_path / "map.yaml").write_text("green: [grass, tree, lawn, wood]\nway: [road, street]")
    with pytest.raises(gkd.GkdError, match="--class-map"):
        gkd.evaluate(model=model(), data=data)
    with pytest.raises(gkd.GkdError, match="contradicts"):
        gkd.evaluate(model=model(), data=data, classes=dusk / "classes.txt")
    scores = gkd.evaluate(model=model(), data=data, class_map=class_map)["domains"]["other"]
    truth = np.array([Image.open(path) for path in sorted((data / "labels").iterdir())])
    predicted = np.array(list(map(gkd.load_model(model()), sorted((data / "images").iterdir()))))
    for name, members in {"green": (1, 4), "way": (2,)}.items():
        found, wanted = np.isin(predicted, members) & np.isin(truth, (1, 2, 4)), np.isin(truth, members)
        assert scores["iou"][name] == pytest.approx(100 * (found & wanted).sum() / (found | wanted).sum(), abs=0.5)


def test_a_limit_samples_across_the_folder_and_is_accounted_for(tmp_path, model, scenes):
    domain = gkd.evaluate(model=model(), data=scenes, limit=3)["domains"]["scenes"]
    assert (domain["images"], domain["passed_over"]["images beyond --limit"]["count"]) == (3, 9)
    assert domain["folders"] == {str(scenes / "images"): 12, str(scenes / "labels"): 12}
    result = gkd.predict(model=model(), images=scenes, out=tmp_path, limit=3)
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["00000", "00005", "00010"]
    assert result["passed_over"]["masks"]["count"] == 12
    assert gkd.predict(model=model(), images=scenes, out=tmp_path)["written"] == 9


def test_a_source_domain_is_known_wherever_it_moves(tmp_path, segment, scenes, dusk):
    home = tmp_path / "home"
    shutil.copytree(scenes, home / "train")
    shutil.copytree(dusk, home / "val")
    run = segment(tmp_path / "run", data=home)
    moved = shutil.copytree(home, tmp_path / "moved", copy_function=shutil.copy)
    (moved / "train/images/00003.jpg").unlink()
    shutil.rmtree(home)
    shutil.copytree(dusk, home)

    def sources():
        return [domain["source"] for domain in gkd.evaluate(model=run, data=[moved, home])["domains"].values()]

    assert sources() == [True, False]
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps({**record, "sources": [str(home / "images")]}))  # As 0.1.0 wrote it.
    assert sources() == [False, True]


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_recipes_test_data_is_checked_before_it_trains(tmp_path, student, scenes, dusk, dry_run):
    data = shutil.copytree(dusk, tmp_path / "test")
    save_image(data / "images/00002.jpg", noise(size=(70, 50)))
    stages = {
        "model": {"run": "segment", "encoder": student, "data": str(scenes)},
        "scores": {"run": "eval", "model": "$model", "data": str(data)},
    }
    (recipe := tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"stages": stages}))
    with pytest.raises(gkd.GkdError, match=r"Stage scores.*00002\.png is 70x50"):
        gkd.run_recipe(recipe, out=tmp_path / "out", dry_run=dry_run)
    assert not (tmp_path / "out").exists()
