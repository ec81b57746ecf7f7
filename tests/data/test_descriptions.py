"""Descriptions, the ones that folders are offered, COCO JSON and class maps."""

import json
import re
import shutil

import numpy as np
import pytest
from pycocotools import mask as rle
from pycocotools.coco import COCO

import gkd_offline as gkd
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.unlabelled import find_images
from tests.helpers import cli, noise, save_image
from tests.layouts import SIZE, halves

HALF = SIZE[0] * SIZE[1] // 2
PLAIN = 'images: "images/{name}.jpg"\nmasks: "masks/{name}.png"\n'


def write(root, files):
    for name, content in files.items():
        if isinstance(content, str):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(content)
        else:
            save_image(root / name, noise(size=SIZE) if content is None else content)
    return root


def halves_of(data, **options):
    """How many half masks each class has."""
    result = gkd.check_data(data, **options)
    assert result["ok"], result["problems"]
    return {name: count["pixels"] / HALF for name, count in result["classes"].items()}


def test_a_description_pairs_merges_and_splits(tmp_path):
    description = """
        root: idd
        images: "leftImg8bit/{split}/{name}_image.jpg"
        masks: "gtFine/{split}/{name}_label.png"
        classes: {drivable: [0], near: [1, 2-4], no: 5}
        ignore: [255]
    """
    files = {"idd.yaml": description, "idd/gtFine/train/0/1_inst_label.png.bak": ""}
    for name, mask in {"train/0/1": halves(0, 4), "train/1/1": halves(1, 255), "valid/0/1": halves(5, 5)}.items():
        files |= {f"idd/leftImg8bit/{name}_image.jpg": None, f"idd/gtFine/{name}_label.png": mask}
    file = write(tmp_path, files) / "idd.yaml"
    assert halves_of(file) == {"drivable": 1, "near": 2, "no": 2}
    assert halves_of(f"{file}:val") == {"drivable": 0, "near": 0, "no": 2}
    assert [len(find_images([str(file)], training)) for training in (True, False)] == [2, 3]


@pytest.mark.parametrize(
    ("keys", "mask"),
    [
        ('classes: {a: [[1, 2, 3]], b: ["#ff0010", [9, 9, 9]]}', halves((1, 2, 3), (255, 0, 16))),
        ("classes: {a: 1000, b: 3000}", halves(1000, 3000, np.uint16)),
        ("classes: {a: 0, b: [1, 255]}", halves(0, 255)),
        ("classes: [a, b]\nchannel: alpha", halves((0, 0, 0, 0), (0, 0, 0, 255))),
        ("classes: [a, b]\nchannel: green", halves((7, 0, 3), (8, 1, 3))),
        ("classes: [a, b]\nthreshold: 128", halves(100, 200)),
    ],
    ids=lambda value: "",
)
def test_any_values_or_colours(tmp_path, keys, mask):
    write(tmp_path, {"dataset.yaml": PLAIN + keys, "images/a.jpg": None, "masks/a.png": mask})
    assert halves_of(tmp_path) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("classes: {a: [0, 1], b: [1]}", "1 is listed twice"),
        ("classes:\n  a: #ff0000\n  b: 1", "is no value"),
        ("classes: {a: 0, b: one}", "'one' is not a number"),
        ("clases: [a, b]", "Did you mean 'classes'"),
        ("classes: [a, b]\nlists: {train: [z]}", "lists z"),
        ("classes: [a, b]\nroot: nowhere", "Correct `root`"),
        ('exclude: "{stem}.png"', "{stem} is not one of"),
    ],
)
def test_mistakes_in_a_description_are_named(tmp_path, keys, message):
    write(tmp_path, {"dataset.yaml": PLAIN + keys, "images/a.jpg": None, "masks/a.png": halves(0, 1)})
    with pytest.raises(gkd.GkdError, match=re.escape(message)):
        gkd.check_data(tmp_path)


@pytest.mark.parametrize(
    "lists",
    [
        {
            "dataset.yaml": PLAIN + 'lists: "{split}.txt"',
            "train.txt": "0\n1.jpg\n",
            "val.txt": "images/2.jpg masks/2.png",
        },
        {"dataset.yaml": PLAIN + "lists: {train: [0, 1], val: v.txt}", "v.txt": "2"},
        {"ImageSets/Segmentation/Train.txt": "0\n1", "ImageSets/Segmentation/Validation.txt": "2"},
        {"splits/train.txt": "0\n1", "splits/val.txt": "2"},
    ],
    ids=["files", "inline", "CVAT", "beside"],
)
def test_split_lists(tmp_path, lists):
    for number in range(4):
        write(tmp_path, {f"images/{number}.jpg": None, f"masks/{number}.png": halves(0, 1)})
    result = gkd.check_data(write(tmp_path, {"classes.txt": "a\nb", **lists}))
    assert (result["ok"], result["splits"], result["pairs"]) == (True, ["train", "val"], 3)
    assert str(tmp_path / "images/3.jpg") in str(result["passed_over"])
    assert [file.name for file in find_images([str(tmp_path)])] == ["images/0.jpg", "images/1.jpg"]


@pytest.mark.parametrize(
    "names",
    [
        ["1_sat.jpg", "1_mask.png"],
        ["train/a.jpg", "train_masks/a.png"],
        ["images/a.jpg", "annotations/trimaps/a.png"],
        ["images/1_training.png", "1st_manual/1_manual1.gif", "mask/1_training_mask.gif"],
        ["left/train/0/1_image.jpg", "gt/train/0/1_label.png", "left/val/0/2_image.jpg", "gt/val/0/2_label.png"],
    ],
    ids=lambda names: names[1],
)
def test_an_unknown_layout_is_refused_with_a_description_that_works(tmp_path, names):
    write(tmp_path, {"classes.txt": "a\nb", **dict.fromkeys(names, halves(0, 255))})
    with pytest.raises(gkd.GkdError, match=r"dataset\.yaml") as error:
        gkd.check_data(tmp_path)
    write(tmp_path, {"dataset.yaml": str(error.value).split("\n\n")[1]})
    assert gkd.check_data(tmp_path)["ok"]
    assert open_datasets(str(tmp_path), "train", None, None)[0].pairs[0].files == tuple(tmp_path / n for n in names[:2])


def test_a_roboflow_export_has_its_classes_in_each_split(tmp_path):
    for split in ("train", "valid"):
        files = {
            "_classes.csv": "Pixel Value, Class\n0, a\n1, b",
            "x.rf.0f.jpg": None,
            "x.rf.0f_mask.png": halves(0, 1),
        }
        write(tmp_path / split, files)
    assert halves_of(tmp_path) == {"a": 2, "b": 2}


@pytest.fixture
def coco(tmp_path):
    crowd = rle.encode(np.asfortranarray(halves(0, 1)))
    shapes = [
        (7, [[30, 2, 40, 3, 35, 12]]),
        (3, {**crowd, "counts": crowd["counts"].decode()}),
        (7, [[1, 1, 9, 1, 9, 9]]),
    ]
    document = {
        "images": [{"id": n, "file_name": f"data/{n}.jpg", "width": SIZE[1], "height": SIZE[0]} for n in (1, 2)],
        "categories": [{"id": 7, "name": "dog"}, {"id": 3, "name": "grass"}],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": c, "segmentation": s} for n, (c, s) in enumerate(shapes)
        ],
    }
    return write(tmp_path, {"images/1.jpg": None, "images/2.jpg": None, "annotations.json": json.dumps(document)})


def test_coco_masks_are_pycocotools_own(coco):
    stock, wanted = COCO(coco / "annotations.json"), np.zeros(SIZE, np.uint8)
    for number, label in ((1, 1), (0, 2), (2, 2)):
        wanted[stock.annToMask(stock.anns[number]) > 0] = label
    data = open_datasets(str(coco), "train", None, None)[0]
    assert data.classes.names == ("background", "grass", "dog")
    assert np.array_equal([data.labels.read(pair.mask) for pair in data.pairs], [wanted, wanted * 0])
    merged = 'images: "images/{name}.jpg"\nmasks: annotations.json\nclasses: {ground: [0, grass], animal: [7]}'
    assert halves_of(write(coco, {"dataset.yaml": merged}))["animal"] == (wanted == 2).sum() / HALF


def test_coco_boxes_are_no_masks(coco):
    document = json.loads((coco / "annotations.json").read_text())
    document["annotations"][0]["segmentation"] = []
    with pytest.raises(gkd.GkdError, match="no segmentation"):
        gkd.check_data(write(coco, {"annotations.json": json.dumps(document)}))


def test_a_class_map_merges_and_leaves_out(tmp_path, scenes):
    plain = halves_of(scenes)
    write(tmp_path, {"map.yaml": "green: [Grass, tree, shrub]\nsky: [heaven]"})
    mapped = halves_of(scenes, class_map=tmp_path / "map.yaml")
    assert mapped == pytest.approx({"green": plain["grass"] + plain["tree"], "sky": plain["sky"]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [road]\nb: [road, sky]", "under two classes"),
        ("a: [raod]\nb: [sky]", "lists 'raod' but not the class 'road'"),
        ("a: road, tree\nb: [sky]", "but not the class 'road'"),
        ("a: [x]\nb: [y]", "lists none"),
        ("a: [road]\nb:", "needs a list"),
    ],
)
def test_mistakes_in_a_class_map_are_named(tmp_path, text, message):
    with pytest.raises(gkd.GkdError, match=message):
        read_class_map(write(tmp_path, {"map.yaml": text}) / "map.yaml").indices(["sky", "road", "tree"])


def test_classes_may_not_contradict_the_folders_own(tmp_path):
    files = {"classes.txt": "road\nsky\ncar", "images/a.jpg": None, "masks/a.png": halves(0, 1)}
    write(tmp_path, {**files, "other.txt": "sky\nroad\ncar", "coloured.txt": "1 1 9 road\n2 2 9 sky\n3 3 9 car"})
    with pytest.raises(gkd.GkdError, match=r"makes 0 'road' and not 'sky'.*--class-map"):
        gkd.check_data(tmp_path, classes=tmp_path / "other.txt")
    assert halves_of(tmp_path, classes=tmp_path / "coloured.txt")["road"] == 1


def test_check_groups_its_findings_and_fails_without_labels(tmp_path, scenes):
    data = shutil.copytree(scenes, tmp_path / "data")
    for mask in (data / "labels").iterdir():
        save_image(mask, np.full((48, 64), 77, np.uint8))
    result = cli("gkd", "check", data)
    assert (result.exit_code, result.stdout.count("holds the value 77")) == (1, 3)
    assert "77 in 12 mask(s)" in result.stdout
    assert "no labelled pixel" in gkd.check_data(data, ignore_label=77)["problems"]["no_labels"][0]
