import shutil
import unicodedata

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import gkd_offline as gkd
from gkd_offline.data.checks import read_pair, usable
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.discovery import sample
from gkd_offline.data.kinds import kinds
from gkd_offline.data.listing import Pair
from gkd_offline.data.unlabelled import find_images, find_pictures
from tests.helpers import noise, save_image, shared, snapshot
from tests.layouts import SIZE, halves


def names(*sources, training=True):
    return [file.name for file in find_images([str(source) for source in sources], training)]


def opened(text, split="train", classes=None, ignore=None):
    return open_datasets(str(text), split, classes, ignore)


@pytest.mark.parametrize("kind", kinds())
def test_every_kind_in_its_own_layout(layouts, kind):
    before, text = snapshot(layouts / kind), f"{kind}:{layouts / kind}"
    train, val = opened(text), opened(text, "val")
    assert len(val) == (4 if kind == "acdc" else 1)
    for data in train + val:
        assert (len(data.pairs), data.unpaired) == (2, [])
        labels = read_pair(data.pairs[0], data.labels)[1]
        assert [data.classes.names[index] for index in labels[0, [0, -1]]] == [
            "building" if kind in ("potsdam", "vaihingen") else "road",
            "car",
        ]
    wanted = sorted(str(pair.image) for data in train for pair in data.pairs)
    for source in (text, str(layouts / kind)):  # A root given as plain images yields its training pictures too.
        assert sorted(file.path for file in find_images([source])) == wanted
    assert gkd.check_data(text)["ok"]
    assert snapshot(layouts / kind) == before


def test_a_folder_of_one_letter_may_have_a_split(layouts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c").symlink_to(layouts / "cityscapes")
    assert opened("cityscapes:c:val")[0].split == "val"


def test_the_papers_test_sizes(layouts, segment, tmp_path):
    sizes = {
        "cityscapes": ((2048, 1024), (1024, 512)),
        "bdd100k": ((1280, 720), (1280, 720)),
        "acdc": ((1920, 1080), (960, 540)),
        "mapillary": ((4000, 3000), (683, 512)),
        "ade20k": ((256, 300), (512, 600)),
        "potsdam": ((6000, 6000), (6000, 6000)),
    }
    assert all(kinds()[kind][0].protocol.seen_size(size) == seen for kind, (size, seen) in sizes.items())
    run = segment(tmp_path / "run", data=f"gta5:{layouts / 'gta5'}", crop=256, patch=64, val_fraction=0)
    domains = gkd.evaluate(model=run, data=[f"{kind}:{layouts / kind}" for kind in ("mapillary", "acdc")])["domains"]
    assert list(domains) == ["mapillary", "acdc/night", "acdc/snow", "acdc/fog", "acdc/rain"]
    assert (
        domains["mapillary"]["protocol"].items() >= {"label_scale": 0.5, "short_side": 512, "long_side": 1024}.items()
    )
    with pytest.raises(gkd.GkdError, match="are expected"):
        gkd.evaluate(model=run, data=f"ade20k:{layouts / 'ade20k'}")


def test_gta5s_known_mismatches_are_named_and_left_out(layouts, tmp_path, caplog):
    root = shutil.copytree(layouts / "gta5", tmp_path / "gta5")
    save_image(root / "labels/00002.png", np.zeros((9, 9), np.uint8))
    assert len(usable(opened(f"gta5:{root}")[0], False).pairs) == 1
    assert "1 of 2" in caplog.text
    assert "00002.png is 9x9" in caplog.text


def test_clutter_is_passed_over_and_every_picture_is_kept(tmp_path):
    kept = ["a.b.c.jpg", "a b é.JPG", "x/same.png", "y/same.png", "face masks/worn.jpg"]
    for name in [*kept, "._a.jpg", ".ipynb_checkpoints/a.jpg", "x/same_mask.png", "../elsewhere/linked.png"]:
        save_image(tmp_path / "in" / name, noise())
    for name in ("Thumbs.db", ".DS_Store", "notes.txt"):
        (tmp_path / "in" / name).write_text("x")
    (tmp_path / "in/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "in/x/loop").symlink_to(tmp_path / "in")
    assert names(tmp_path / "in", tmp_path / "in/x") == sorted([*kept, "link/linked.png"])


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/a.jpg", "labels/a.png"),
        ("images/s/a.jpg", "masks/s/a_mask.png"),
        ("Images/a.jpg", "Labels/a_L.png"),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("images/a.jpg", "masks/a.jpg.png"),
        ("a.jpg", "a_mask.png"),
        ("train/images/a.jpg", "train/labels/a.png"),
        ("images/train/a.jpg", "labels/train/a.png"),
        ("images/é.jpg", unicodedata.normalize("NFD", "labels/é.png")),
    ],
)
def test_own_folders_pair_by_name(tmp_path, image, mask):
    pair = save_image(tmp_path / image, noise(size=SIZE)), save_image(tmp_path / mask, halves(0, 1))
    (tmp_path / "classes.txt").write_text("a\nb")
    assert opened(tmp_path)[0].pairs == [Pair(*pair)]
    assert names(tmp_path) == [image]


def test_rivals_are_never_paired_and_voc_lists_split(tmp_path):
    for name in ("a.jpg", "a.png", "b.jpg", "c.jpg", "c.1.jpg"):
        save_image(tmp_path / "JPEGImages" / name, noise(size=SIZE))
    for name in ("a.png", "b.png", "b_mask.png", "c.png", "c.2.png"):
        save_image(tmp_path / "SegmentationClass" / name, halves(0, 1))
    (tmp_path / "classes.txt").write_text("a\nb")
    pairing = opened(tmp_path)[0]
    assert ([pair.mask.name for pair in pairing.pairs], len(pairing.unpaired)) == (["c.png"], 4)
    (tmp_path / "ImageSets/Segmentation").mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/train.txt").write_text("c\r\n\r\n")
    assert names(tmp_path) == ["JPEGImages/c.jpg"]


def test_the_real_samples(tmp_path):
    root = shared("data/layouts")
    city = opened(f"cityscapes:{root / 'cityscapes'}:val")[0]
    mask = city.pairs[0].mask
    ids, ours = np.asarray(Image.open(mask)), city.labels.read(mask)
    wanted = np.asarray(Image.open(str(mask).replace("labelIds", "labelTrainIds")))
    # The two files were shrunk separately, so a few pixels on class borders contradict each other.
    assert all(set(ours[ids == n]) == {np.bincount(wanted[ids == n]).argmax()} for n in np.unique(ids))
    assert (ours != wanted).sum() == 77
    expected = {
        "cityscapes:": (3, "road"),
        "ade20k:": (2, "wall"),
        "potsdam:": (1, "impervious surface"),
        "vaihingen:": (1, "building"),
        "labelme_voc": (3, "person"),
        "colour_masks": (2, "Road"),
    }
    for name, (pairs, common) in expected.items():
        result = gkd.check_data(name * name.endswith(":") + str(root / name.rstrip(":")))
        assert (result["ok"], result["pairs"]) == (True, pairs), name
        assert result["classes"][common]["pixels"] > 0.03 * sum(count["pixels"] for count in result["classes"].values())
    (tmp_path / "config.json").symlink_to(root / "mapillary_config_v1.1.json")
    for name in ("training/images/a.jpg", "training/labels/a.png"):
        save_image(tmp_path / name, halves(0, 1))
    mapillary = opened(f"mapillary:{tmp_path}")[0]
    ids = [dict(enumerate(city.classes.names)).get(mapillary.labels.values[value]) for value in range(66)]
    assert {ids[n] for n in (7, 8, 10, 13, 14, 23, 24)} == {"road"}
    assert [ids[n] for n in (2, 9, 11, 20, 44, 46, 49, 58, 0, 4)] == [
        *["sidewalk"] * 3,
        "rider",
        "pole",
        *["traffic sign"] * 2,
        "train",
        None,
        None,
    ]
    assert set(ids) == {*city.classes.names, None}
    assert len(names(shared("data/camvid"))) == 305


def test_held_out_images_and_ground_truth_stay_out_of_a_cache(tmp_path):
    for folder in ("images", "ground_truth", "val_images", "val_masks"):
        save_image(tmp_path / folder / "a.png", noise())
    assert names(tmp_path) == ["images/a.png"]


@pytest.mark.parametrize(("folders", "trained"), [(["bus", "car", "train"], 3), (["train", "val", "test"], 1)])
def test_a_train_folder_is_a_split_only_among_splits_and_check_reads_all(tmp_path, folders, trained):
    for folder in folders:
        save_image(tmp_path / f"images/{folder}/a.png", noise(size=SIZE))
        save_image(tmp_path / f"labels/{folder}/a.png", halves(0, 1))
    (tmp_path / "classes.txt").write_text("a\nb")
    assert (len(opened(tmp_path)[0].pairs), gkd.check_data(tmp_path)["pairs"]) == (trained, 3)


CITY_IDS, TRAIN_IDS, AERIAL = halves(7, 26), halves(0, 13), halves((255, 255, 255), (255, 255, 0))


@pytest.mark.parametrize(
    ("data", "image", "masks"),
    [
        ("bdd100k:{}:val", "10k/val/a.jpg", {"labels/val/a_train_id.png": TRAIN_IDS}),
        ("bdd100k:{}:val", "seg/images/val/a.jpg", {"seg/labels/val/a_train_id.png": TRAIN_IDS}),
        ("gta5:{}", "images/1.png", {"labels/1.png": CITY_IDS, "labels/1_labelTrainIds.png": TRAIN_IDS}),
        ("gta5:{}", "images/1.png", {"labels/1_labelTrainIds.png": TRAIN_IDS}),
        ("synthia:{}", "RGB/1.png", {"GT/LABELS/1.png": halves(3, 8), "GT/LABELS/1_labelTrainIds.png": TRAIN_IDS}),
        ("potsdam:{}:train", "RGB/img_dir/train/a.png", {"RGB/ann_dir/train/a.png": halves(1, 5)}),
        ("potsdam:{}:val-irrg", "IRRG/img_dir/val/a.png", {"IRRG/ann_dir/val/a.png": halves(1, 5)}),
        (
            "potsdam:{}:train",
            "2_Ortho_RGB/top_potsdam_2_10_RGB.tif",
            {
                "5_Labels_all/top_potsdam_2_10_label.tif": AERIAL * 0,
                "5_Labels_all_noBoundary/top_potsdam_2_10_label_noBoundary.tif": AERIAL,
                "5_Labels_for_participants_no_Boundary/top_potsdam_2_10_label_noBoundary.tif": AERIAL,
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_downloads_of_public_datasets(tmp_path, data, image, masks):
    save_image(tmp_path / image, noise(size=SIZE))
    for name, values in masks.items():
        save_image(tmp_path / name, values)
    result = gkd.check_data(data.format(tmp_path))
    half = SIZE[0] * SIZE[1] // 2
    assert (result["ok"], result["pairs"], result["classes"]["car"]["pixels"]) == (True, 1, half)
    assert next(iter(result["classes"].values()))["pixels"] == half


def test_potsdams_four_bands_give_rgb_and_irrg(tmp_path):
    bands = np.full((*SIZE, 4), (10, 20, 30, 40), np.uint8)
    for tile in ("2_10", "2_13"):
        save_image(tmp_path / f"5_Labels_all/top_potsdam_{tile}_label.tif", AERIAL)
        tifffile.imwrite(tmp_path / f"top_potsdam_{tile}_RGBIR.tif", bands, photometric="rgb", extrasamples=[1])
    for split, colour in (("train", (10, 20, 30)), ("val-irrg", (40, 10, 20))):
        data = opened(text := f"potsdam:{tmp_path}:{split}")[0]
        assert read_pair(data.pairs[0], data.labels)[0].getpixel((0, 0)) == colour
        assert find_images([text])[0].read().getpixel((0, 0)) == colour


def test_bdds_portrait_images_are_named_and_left_out(layouts, tmp_path):
    root = shutil.copytree(layouts / "bdd100k", tmp_path / "bdd")
    save_image(root / "images/10k/val/80a9e37d-e4548ac1.jpg", noise(size=SIZE[::-1]))
    save_image(root / "labels/sem_seg/masks/val/80a9e37d-e4548ac1.png", TRAIN_IDS)
    data = usable(opened(f"bdd100k:{root}", "val")[0], False)
    assert len(data.pairs) == 2
    assert "80a9e37d" in str(data.account.summary()["passed_over"])
    assert gkd.check_data(f"bdd100k:{root}")["ok"]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "folders",
    [
        ["ski_mask", "bullet_train", "test_tube", "gas mask", "goldfish"],
        ["Ann Arbor", "Boston", "Drone images"],
        ["mask", "label", "train", "bus"],
        ["images", "face masks", "Test drive"],
    ],
    ids=lambda folders: folders[0],
)
def test_a_word_in_a_folders_name_costs_no_picture(tmp_path, folders, training):
    for folder in folders:
        save_image(tmp_path / folder / "0.jpg", noise())
    assert len(names(tmp_path, training=training)) == len(folders)


@pytest.mark.parametrize(
    ("image", "others"),
    [
        ("img/a.jpg", ["masks_machine/a.png", "masks_human/a.png"]),
        ("train/a.jpg", ["train_masks/a.png", "test/b.jpg"]),
        ("photos/a.jpg", ["Road labels/a.png"]),
        ("1_sat.jpg", ["1_mask.png"]),
        ("train2017/a.jpg", ["val2017/a.jpg"]),
        ("train/a.png", ["trainannot/a.png", "testannot/a.png", "test/a.png"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_datasets_root_keeps_masks_and_test_images_out(tmp_path, image, others):
    save_image(tmp_path / image, noise())
    for name in others:
        save_image(tmp_path / name, halves(0, 1))
    found = find_pictures([str(tmp_path)])
    assert [file.name for file in found.files] == [image]
    assert sum(files["count"] for files in found.account.summary()["passed_over"].values()) == len(others)


def test_what_cannot_be_read_is_counted_with_its_cure(tmp_path):
    for name in ("drive.mp4", "phone.HEIC", "notes.txt"):
        (tmp_path / name).write_text("x")
    with pytest.raises(gkd.GkdError, match=r"(?s)holds no images.*ffmpeg.*drive\.mp4.*convert.*phone\.HEIC"):
        names(tmp_path)
    save_image(tmp_path / "a.avif", noise())
    save_image(tmp_path / "a.png", noise())
    (tmp_path / ".predictions.jsonl").write_text('{"a": 1}\n["torn\n[1, 2, 3]\n["a.png", "stamp"]\n')
    summary = find_pictures([str(tmp_path)]).account.summary()
    assert summary["folders"] == {str(tmp_path): 1}
    assert [files["count"] for files in summary["passed_over"].values()] == [1] * 4


@given(st.integers(1, 500), st.integers(1, 50))
def test_samples_are_nested_and_spread(length, count):
    chosen = sample(range(length), count)
    assert chosen == sorted(set(chosen))
    assert len(chosen) == min(length, count)
    assert set(chosen) <= set(sample(range(length), count + 1))
    assert np.diff([*chosen, length]).max() <= 4 * length / len(chosen)


def test_a_labelled_picture_in_an_unknown_format_stops_training(tmp_path, scenes):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "images/00003.jpg").rename(data / "images/00003.heic")
    with pytest.raises(gkd.GkdError, match=r"00003\.heic.*convert"):
        usable(opened(data)[0], False)
