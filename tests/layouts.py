"""Tiny datasets in each public dataset's own layout. In every mask the left half is one class and the right another."""

import json

import imagecodecs
import numpy as np
from PIL import Image

from gkd_offline.data.synthetic import write_scenes
from tests.helpers import noise, save_image

SIZE = (24, 48)


def halves(left, right, dtype=np.uint8):
    return np.repeat(np.array([[left, right]], dtype), SIZE[1] // 2, 1).repeat(SIZE[0], 0)


def palette_mask(values):
    mask = Image.fromarray(values)
    mask.putpalette(noise(size=(16, 16)).tobytes())
    return mask


def write_layouts(root):
    def add(kind, image, mask, values):
        save_image(root / kind / image, noise(len(list(root.rglob("*"))), SIZE))
        if isinstance(values, bytes):
            (root / kind / mask).parent.mkdir(parents=True, exist_ok=True)
            (root / kind / mask).write_bytes(values)
        else:
            save_image(root / kind / mask, values)

    aerial = halves((0, 0, 255), (252, 255, 0))
    for n in (1, 2):
        add("gta5", f"images/0000{n}.png", f"labels/0000{n}.png", palette_mask(halves(7, 26)))
        add(
            "synthia",
            f"RGB/000{n}.png",
            f"GT/LABELS/000{n}.png",
            imagecodecs.png_encode(halves((3, 900, 0), (8, 901, 0), np.uint16)),
        )
        add("urbansyn", f"rgb/rgb_000{n}.png", f"ss/ss_000{n}.png", halves((0, 0, 0), (13, 13, 13)))
        for split, long in (("train", "training"), ("val", "validation")):
            name = f"{split}/ulm/ulm_00000{n}_000019"
            add(
                "cityscapes", f"leftImg8bit/{name}_leftImg8bit.png", f"gtFine/{name}_gtFine_labelIds.png", halves(7, 26)
            )
            save_image(root / f"cityscapes/gtFine/{name}_gtFine_color.png", noise(size=SIZE))
            add("bdd100k", f"images/10k/{split}/a-{n}.jpg", f"labels/sem_seg/masks/{split}/a-{n}.png", halves(0, 13))
            add("mapillary", f"{long}/images/x_{n}.jpg", f"{long}/v1.2/labels/x_{n}.png", palette_mask(halves(1, 2)))
            add("ade20k", f"images/{long}/ADE_{n}.jpg", f"annotations/{long}/ADE_{n}.png", halves(7, 21))
            for condition in ("night", "snow", "fog", "rain"):
                name = f"{condition}/{split}/GP0/GP0_frame_{n}"
                add("acdc", f"rgb_anon/{name}_rgb_anon.png", f"gt/{name}_gt_labelTrainIds.png", halves(0, 13))
        for column, area in ((10, 2 * n - 1), (13, 2 * n)):
            tile = f"top_potsdam_{n + 1}_{column}"
            for folder, bands in (("2_Ortho_RGB", "RGB"), ("3_Ortho_IRRG", "IRRG")):
                add("potsdam", f"{folder}/{tile}_{bands}.tif", f"5_Labels_all/{tile}_label.tif", aerial)
            add(
                "vaihingen",
                f"top/top_mosaic_09cm_area{area}.tif",
                f"gts_for_participants/top_mosaic_09cm_area{area}.tif",
                aerial,
            )
        save_image(root / f"imagenet/n0{n}/picture.JPEG", noise(n, SIZE))
    for seed, split in enumerate(("train", "val", "day", "dusk")):
        write_scenes(root / "camvid" / split, 2, (32, 24), seed)
    names = ["animal--bird", "marking--general", "object--vehicle--car"]
    (root / "mapillary/config_v1.2.json").write_text(json.dumps({"labels": [{"name": name} for name in names]}))
    return root
