"""Generated, labelled street scenes for the demo and the benchmark."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from gkd_offline.files import atomic

CLASSES = {
    "sky": (110, 170, 235),
    "grass": (120, 190, 90),
    "road": (110, 100, 120),
    "building": (190, 130, 100),
    "tree": (30, 110, 50),
    "car": (220, 40, 60),
}


def make_scene(rng: np.random.Generator, size: tuple[int, int], dusk: bool) -> tuple[Image.Image, Image.Image]:
    """A picture and its labels. At dusk the light is dim and warm, and the camera is noisy and soft."""
    width, height = size
    picture, labels = Image.new("RGB", size), Image.new("L", size)
    paint, mark = ImageDraw.Draw(picture), ImageDraw.Draw(labels)

    def draw(shape: str, corners: list[tuple[float, float]], name: str, colour: Any = None) -> None:
        points = [(x * width, y * height) for x, y in corners]
        colour = rng.normal(CLASSES[name], 22) if colour is None else colour
        getattr(paint, shape)(points, fill=tuple(int(value) for value in np.clip(colour, 0, 255)))
        getattr(mark, shape)(points, fill=list(CLASSES).index(name))

    horizon, centre = rng.uniform(0.4, 0.6), rng.uniform(0.3, 0.7)
    draw("rectangle", [(0, 0), (1, horizon)], "sky")
    draw("rectangle", [(0, horizon), (1, 1)], "grass")
    draw("polygon", [(centre - 0.05, horizon), (centre + 0.05, horizon), (centre + 0.5, 1), (centre - 0.5, 1)], "road")
    for y in np.arange(horizon + 0.05, 1, 0.12):
        draw("rectangle", [(centre - 0.005, y), (centre + 0.005, y + 0.05)], "road", (235, 235, 235))
    for x, span, top in rng.uniform((-0.1, 0.15, 0.05), (0.9, 0.3, 0.25), (rng.integers(1, 4), 3)):
        draw("rectangle", [(x, top), (x + span, horizon)], "building", rng.uniform(90, 210) + rng.normal(0, 20, 3))
        for left in np.arange(x + 0.02, x + span - 0.03, 0.05):
            for y in np.arange(top + 0.03, horizon - 0.05, 0.08):
                draw("rectangle", [(left, y), (left + 0.025, y + 0.04)], "building", (40, 50, 70))
    for x, y in rng.uniform((0, horizon), (1, horizon + 0.15), (rng.integers(1, 3), 2)):
        draw("rectangle", [(x - 0.012, y - 0.15), (x + 0.012, y)], "tree", (90, 60, 30))
        for a, b in rng.normal((x, y - 0.22), 0.04, (14, 2)):
            draw("ellipse", [(a - 0.04, b - 0.05), (a + 0.04, b + 0.05)], "tree")
    for x, y in rng.uniform((centre - 0.3, 0.72), (centre + 0.2, 0.92), (rng.integers(1, 3), 2)):
        colour = rng.uniform(20, 240, 3)
        draw("rectangle", [(x - 0.12, y - 0.07), (x + 0.12, y)], "car", colour)
        draw(
            "polygon",
            [(x - 0.08, y - 0.07), (x - 0.05, y - 0.14), (x + 0.05, y - 0.14), (x + 0.08, y - 0.07)],
            "car",
            colour,
        )
        draw("rectangle", [(x - 0.045, y - 0.125), (x + 0.045, y - 0.08)], "car", (190, 220, 240))
        for wheel in (x - 0.07, x + 0.07):
            draw("ellipse", [(wheel - 0.025, y - 0.03), (wheel + 0.025, y + 0.035)], "car", (20, 20, 20))
    pixels = np.asarray(picture.filter(ImageFilter.GaussianBlur(1.0 if dusk else 0.4))).astype(np.float32)
    pixels = pixels * ((0.62, 0.42, 0.4) if dusk else 1) + rng.normal(0, 7 if dusk else 4, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), labels


def write_scenes(folder: Path, count: int, size: tuple[int, int], seed: int, dusk: bool = False) -> Path:
    """Write a labelled folder of scenes, unless it is there already."""
    if not folder.exists():
        with atomic(folder) as temporary:
            for part in ("images", "labels"):
                (temporary / part).mkdir(parents=True)
            lines = (f"{red} {green} {blue} {name}\n" for name, (red, green, blue) in CLASSES.items())
            (temporary / "classes.txt").write_text("".join(lines))
            for number in range(count):
                picture, labels = make_scene(np.random.default_rng([seed, number]), size, dusk)
                picture.save(temporary / "images" / f"{number:05d}.jpg", quality=92)
                labels.save(temporary / "labels" / f"{number:05d}.png")
    return folder
