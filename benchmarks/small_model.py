"""`python -m benchmarks.small_model DATA NAME=RUN...`: trained models beside the peer, in accuracy and in time."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

import click
import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_model, save_model

import gkd_offline
from benchmarks.peer import make_peer, peer_scores, read_frames, train_peer
from gkd_offline.evaluation.bands import labels_at
from gkd_offline.evaluation.metrics import Confusion

DOMAINS, FRAME, ROUNDS = ("kitti", "day", "dusk"), (720, 360), 15
Segment = Callable[[Image.Image], np.ndarray]


def _peer(data: Path, classes: int, weights: Path, seed: int) -> Segment:
    if not weights.exists():
        save_model(train_peer(data / "train", classes, seed).to(memory_format=torch.contiguous_format), str(weights))
    load_model(model := make_peer(classes, pretrained=False).to(memory_format=torch.contiguous_format), weights)
    model.to(memory_format=torch.channels_last).eval()
    return lambda image: labels_at(peer_scores(model, image), image.size)


def _miou(segment: Segment, folder: Path, classes: list[str]) -> float:
    confusion = Confusion(classes)
    for image, labels in read_frames(folder):
        confusion.add(segment(image), labels)
    return confusion.scores()["miou"]


def _milliseconds(models: dict[str, Segment], frame: Image.Image) -> dict[str, float]:
    """The models take turns, so that a change in the machine's speed touches all alike."""
    torch.set_num_threads(1)
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, segment in models.items():
            segment(frame)
            started = time.perf_counter()
            segment(frame)
            times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(own) for name, own in times.items()}


def _plot(means: dict[str, float], times: dict[str, float], out: Path) -> None:
    figure, axes = plt.subplots(figsize=(7, 3.8), layout="constrained")
    for name, mean in means.items():
        axes.scatter(times[name], mean, color="tab:red" if name == "peer" else "tab:blue")
        axes.annotate(name, (times[name], mean), (6, -3), textcoords="offset points")
    axes.set(xlabel="milliseconds from picture to labels, on one core", ylabel="mIoU on unseen real streets")
    axes.set_xlim(0, 1.3 * max(times.values()))
    axes.grid(alpha=0.3)
    figure.savefig(out, dpi=110)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("runs", nargs=-1, required=True)
@click.option("--seed", default=0, help="The peer's seed.")
@click.option("--out", default="gkd-runs", type=Path, help="Keeps the trained peer and the plot.")
def main(data: Path, runs: tuple[str, ...], seed: int, out: Path) -> None:
    """Train the peer on DATA/train. Score and time it and each NAME=RUN on DATA's kitti, day and dusk."""
    gkd_offline.keep_freed_memory()
    out.mkdir(parents=True, exist_ok=True)
    classes = (data / "classes.txt").read_text().split()
    models = {"peer": _peer(data, len(classes), out / f"peer-{seed}.safetensors", seed)}
    models |= {name: gkd_offline.load_model(run, device="cpu") for name, run in (text.split("=", 1) for text in runs)}
    scores = {name: [_miou(model, data / domain, classes) for domain in DOMAINS] for name, model in models.items()}
    means = {name: statistics.fmean(own) for name, own in scores.items()}
    times = _milliseconds(models, read_frames(data / DOMAINS[0])[0][0].resize(FRAME))
    print(f"| model | ms | {' | '.join(DOMAINS)} | mean |\n" + "|---" * (3 + len(DOMAINS)) + "|")
    for name, own in scores.items():
        print(f"| {name} | {times[name]:.0f} | " + " | ".join(f"{value:.1f}" for value in (*own, means[name])) + " |")
    _plot(means, times, out / "small-model.png")


if __name__ == "__main__":
    main()
