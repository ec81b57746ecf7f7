"""`python -m benchmarks.picture RUNS FRAME...`: the CamVid page's picture, from the `camvid` recipe's models."""

import json
from pathlib import Path

import click
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps

import gkd_offline
from gkd_offline.data.images import read_image
from gkd_offline.evaluation.pictures import pca_colours
from gkd_offline.evaluation.predictor import Predictor

SIDE, GAP, LINE = 150, 4, 20
MODELS = {
    "teacher": ("seeded_probe", "teacher"),
    "undistilled": ("seeded_probe", "best-undistilled"),
    "distilled": ("seeded_probe", "best"),
    "Mask2Former": ("decoder", "best"),
}


def _models(runs: Path) -> dict[str, Predictor]:
    """The first seed of each."""
    stages = json.loads((runs / "camvid.json").read_bytes())["stages"]
    folders = {(stage["stage"], stage["group"]): stage["folder"] for stage in reversed(stages)}
    return {name: gkd_offline.load_model(runs / folders[key]) for name, key in MODELS.items()}


def _tiles(models: dict[str, Predictor], frame: Path) -> dict[str, Image.Image]:
    """The models' outputs for a frame's central square. The frame itself is not ours to publish."""
    encoders = {name: model.model.encoder for name, model in models.items() if model.card.head == "linear"}
    teacher, card = encoders["teacher"], models["teacher"].card
    square = ImageOps.fit(read_image(frame), (card.padded, card.padded), Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.array(square)).permute(2, 0, 1)[None].to(teacher.mean.device)
    patches = {name: encoder(pixels).tokens[:, 1:] for name, encoder in encoders.items()}
    tiles = {}
    for name, own in patches.items():
        colours = pca_colours(patches["teacher"], own, card.padded // card.patch)[1]
        tiles[f"PCA: {name}"] = colours[0].permute(1, 2, 0).numpy()
    for name, model in models.items():
        caption = f"linear: {name}" if name in encoders else f"{name}: distilled"
        tiles[caption] = np.array(model.class_list.palette(), np.uint8)[model(square)]
    return {name: Image.fromarray(tile).resize((SIDE, SIDE), Image.Resampling.NEAREST) for name, tile in tiles.items()}


@click.command()
@click.argument("runs", type=click.Path(exists=True, path_type=Path))
@click.argument("frames", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--out", default="docs/camvid.png", show_default=True)
def main(runs: Path, frames: tuple[Path, ...], out: str) -> None:
    """Draw a row of features and predictions for each frame. RUNS is the recipe's --out."""
    models = _models(runs)
    rows, across, down = [_tiles(models, frame) for frame in frames], SIDE + GAP, SIDE + LINE
    page = Image.new("RGB", (across * len(rows[0]), down * len(rows) + 2 * LINE + GAP), "white")
    draw = ImageDraw.Draw(page)
    draw.font = ImageFont.load_default(13)
    for column, caption in enumerate(rows[0]):
        draw.text((column * across, 2), caption, "black")
    for row, (frame, tiles) in enumerate(zip(frames, rows, strict=True)):
        draw.text((0, LINE + row * down + SIDE + 1), f"{frame.parent.parent.name}: {frame.stem}", "black")
        for column, tile in enumerate(tiles.values()):
            page.paste(tile, (column * across, LINE + row * down))
    classes, low = models["teacher"].class_list, page.height - LINE
    for number, (name, colour) in enumerate(zip(classes.names, classes.palette(), strict=True)):
        left = number * page.width // len(classes.names)
        draw.rectangle((left, low + 2, left + 12, low + 14), colour)
        draw.text((left + 17, low), name, "black")
    page.save(out, optimize=True)


if __name__ == "__main__":
    main()
