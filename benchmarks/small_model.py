"""`python -m benchmarks.small_model DATA NAME=RUN...`: trained models beside the peer, in accuracy and in time."""

import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import click
import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.ticker import LogLocator, NullFormatter
from PIL import Image
from safetensors.torch import load_model, save_model

import gkd_offline
from benchmarks.peer import make_peer, peer_scores, read_frames, ready_for_inference, train_peer
from gkd_offline.digests import digest, files_fingerprint
from gkd_offline.evaluation.bands import labels_at
from gkd_offline.evaluation.metrics import Confusion
from gkd_offline.files import write_json
from gkd_offline.heads.card import model_fingerprint

DOMAINS, FRAME, ROUNDS = ("kitti", "day", "dusk"), (720, 360), 50
PEER = "the peer"
Segment = Callable[[Image.Image], np.ndarray]


class Entry(NamedTuple):
    name: str
    segment: Segment
    fingerprint: str


def _peer(data: Path, classes: int, out: Path, seed: int) -> Entry:
    if not (weights := out / f"peer-{seed}.safetensors").exists():
        save_model(train_peer(data / "train", classes, seed).to(memory_format=torch.contiguous_format), str(weights))
    load_model(model := make_peer(classes, pretrained=False).to(memory_format=torch.contiguous_format), weights)
    ready_for_inference(model)
    return Entry(PEER, lambda image: labels_at(peer_scores(model, image), image.size), digest(weights.read_bytes()))


def _ours(text: str) -> Entry:
    name, run = text.split("=", 1)
    return Entry(name, gkd_offline.load_model(run, device="cpu"), model_fingerprint(Path(run)))


def _scores(entry: Entry, data: Path, classes: list[str], out: Path) -> list[float]:
    """The mIoU on each domain, and their mean. They are kept, so that adding a model scores only that one."""
    frames = files_fingerprint(sorted(path for domain in DOMAINS for path in (data / domain).glob("*/*")))
    if not (kept := out / f"scores-{entry.fingerprint}-{frames}.json").exists():
        write_json(kept, [_miou(entry.segment, data / domain, classes) for domain in DOMAINS])
    scores = json.loads(kept.read_text())
    return [*scores, statistics.fmean(scores)]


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
    figure, axes = plt.subplots(figsize=(7.5, 4.2), layout="constrained")
    for line, place in ((axes.axvline, times[PEER]), (axes.axhline, means[PEER])):
        line(place, color="tab:red", linewidth=0.6, linestyle=":")
    for name, mean in means.items():
        axes.scatter(times[name], mean, color="tab:red" if name == PEER else "tab:blue")
        axes.annotate(name, (times[name], mean), (6, -3), textcoords="offset points")
    axes.set(xlabel="milliseconds from picture to labels, on one core", ylabel="mIoU on unseen real streets")
    axes.set(xscale="log", xlim=(0.8 * min(times.values()), 2.2 * max(times.values())))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.savefig(out, dpi=110)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("runs", nargs=-1, required=True)
@click.option("--seed", "seeds", default=[0], multiple=True, help="The peer's seed. Repeat for several.")
@click.option("--out", default="gkd-runs", type=Path, help="Keeps the trained peers, the scores and the plot.")
def main(data: Path, runs: tuple[str, ...], seeds: tuple[int, ...], out: Path) -> None:
    """Train the peer on DATA/train. Score and time it and each NAME=RUN on DATA's kitti, day and dusk.

    Runs of one name are seeds, and share a row.
    """
    gkd_offline.keep_freed_memory()
    out.mkdir(parents=True, exist_ok=True)
    classes = (data / "classes.txt").read_text().split()
    entries = [*(_peer(data, len(classes), out, seed) for seed in seeds), *map(_ours, runs)]
    scores = defaultdict(list)
    for entry in entries:
        scores[entry.name].append(_scores(entry, data, classes, out))
    frame = read_frames(data / DOMAINS[0])[0][0].resize(FRAME)
    times = _milliseconds({entry.name: entry.segment for entry in entries}, frame)
    print(f"| model | ms | {' | '.join(DOMAINS)} | mean | each seed |\n" + "|---" * (4 + len(DOMAINS)) + "|")
    for name, own in scores.items():
        cells = [f"{value:.1f}" for value in np.mean(own, 0)], ", ".join(f"{seed[-1]:.1f}" for seed in own)
        print(f"| {name} | {times[name]:.0f} | {' | '.join(cells[0])} | {cells[1]} |")
    _plot({name: np.mean(own, 0)[-1] for name, own in scores.items()}, times, out / "small-model.png")


if __name__ == "__main__":
    main()
