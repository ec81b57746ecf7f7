"""Every command on an input and on ten times that. Tiny models leave only the product's own overheads."""

from pathlib import Path
from typing import Any

from benchmarks.inputs import in_child, prepare
from benchmarks.measure import command

IMAGES = 100


def _lines(folder: Path, scale: int) -> dict[str, list[Any]]:
    scenes, out, tiny = folder / f"scenes-{scale}", folder / f"out-{scale}", folder / "tiny"
    cache, run, model = out / "cache", out / "run", out / "model"
    build = ["--teacher", tiny, "--images", scenes, "--size", 128, "--views", 4, "--shard-records", 128, "--out", cache]
    out.mkdir()
    grid = ", ".join(str(size) for size in range(32, 32 + 3 * scale))
    small = folder / "few"
    (recipe := out / "grid.yaml").write_text(
        f"stages: {{scores: {{run: eval, model: '{model}', data: '{small}', grid: {{image_size: [{grid}]}}}}}}"
    )
    head = ["--head", "linear", "--crop", 128, "--steps", 20 * scale]
    return {
        "gkd-cache plan": build,
        "gkd-cache build": build,
        "gkd-cache info": [cache],
        "gkd-cache verify": [cache],
        "gkd-cache convert": [cache, "--out", out / "small", "--codec", "compact", "--format", "hdf5"],
        "gkd-distill": ["--cache", cache, "--student", tiny, "--epochs", 1, "--batch-size", 16, "--out", run],
        "gkd check": [scenes],
        "gkd-segment train": ["--encoder", run, "--data", scenes, *head, "--out", model],
        "gkd-segment eval": ["--model", model, "--data", scenes],
        "gkd-segment predict": ["--model", model, "--images", scenes, "--overlay", "--out", out / "masks"],
        "gkd-segment export": ["--model", model, "--out", out / "model.onnx"],
        "gkd report": [model, "--pictures", 3 * scale, "--out", out / "report.html"],
        "gkd run": [recipe, "--out", out / "runs"],
    }


def scaling(folder: Path) -> None:
    tiny = "vit_tiny_patch16_224", {"depth": 1, "num_classes": 0}
    counts = {"scenes-1": IMAGES, "scenes-10": 10 * IMAGES, "few": 4}
    in_child(prepare, folder, {"tiny": tiny}, {name: (count, (320, 240)) for name, count in counts.items()})
    usual, large = _lines(folder, 1), _lines(folder, 10)
    print(f"| command | {IMAGES} images | {10 * IMAGES} images |\n|---|---|---|")
    for name in usual:
        runs = (command(*name.split(), *lines[name]) for lines in (usual, large))
        print(
            f"| `{name}` | " + " | ".join(f"{run.wall:.1f} s, {run.peak / 1e9:.2f} GB" for run in runs) + " |",
            flush=True,
        )
