"""The product's real commands beside their baselines."""

import json
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.inputs import in_child, prepare
from benchmarks.measure import Measurement, baseline, command

CLASSES = 6
GROUPS = ("build", "reads", "distill", "segment", "start")


def vit_gflop(width: int, tokens: int) -> float:
    """One forward pass of a 12-block ViT."""
    return 12 * (24 * tokens * width**2 + 4 * tokens**2 * width) / 1e9


class Speed:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        models = {"teacher": ("vit_base_patch14_dinov2", {}), "student": ("deit_small_patch16_224", {})}
        device = in_child(prepare, folder, models, {"scenes": (8, (1024, 512))})
        self.gpu = device != "cpu"
        if self.gpu:
            in_child(prepare, folder, {}, {"more": (128, (1024, 512))})
        self.scenes = folder / ("more" if self.gpu else "scenes")
        self.peak = baseline("matrix_peak").rate
        print(f"Device: {device}. Matrix-product peak: {self.peak:.0f} GFLOP/s.\n")
        print("| work | ours /s | baseline /s | ratio | our peak | its peak | start-up | notes |\n" + "|---" * 8 + "|")

    def row(self, work: str, ours: Measurement, theirs: Measurement, note: str = "") -> None:
        start = f"{ours.wall - ours.working:.0f} s" if ours.working else ""
        rates = [f"{m.rate:.3g}" if m.rate < 100 else f"{m.rate:.0f}" for m in (ours, theirs)]
        peaks = [f"{m.peak / 1e9:.1f} GB" for m in (ours, theirs)]
        print(
            "| " + " | ".join([work, *rates, f"{ours.rate / theirs.rate:.2f}x", *peaks, start, note]) + " |", flush=True
        )

    def _build(self, name: str, size: int, patch: int, *options: str) -> Measurement:
        views = 4 if size == 512 else 16
        inputs = ["--teacher", self.folder / "teacher", "--images", self.scenes, "--out", self.folder / name]
        return command("gkd-cache", "build", *inputs, "--size", size, "--patch", patch, "--views", views, *options)

    def _cache(self, size: int, patch: int) -> Path:
        if not (cache := self.folder / f"int8-{size}").exists():
            self._build(cache.name, size, patch)
        return cache

    def _train(
        self, name: str, program: list[str], batch: int, steps: int, *options: object
    ) -> tuple[Measurement, float]:
        """The rate and the share of time spent waiting for data. The first quarter is warm-up."""
        out = self.folder / name
        run = command(*program, "--out", out, "--batch-size", batch, "--steps", steps, *options)
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, *rest = [line for line in lines if "loss" in line and line["step"] >= steps // 4]
        rate = batch * (rest[-1]["step"] - first["step"]) / (rest[-1]["seconds"] - first["seconds"])
        return replace(run, rate=rate), statistics.fmean(line["data_wait"] for line in rest)

    def build(self) -> None:
        bare = baseline("bare_teacher", 512, 16, *((32, 10) if self.gpu else (2, 6)))
        for codec, container in (("int8", "zarr"), ("fp16", "hdf5"), ("compact", "webdataset")):
            ours = self._build(f"{codec}-512", 512, 16, "--codec", codec, "--format", container)
            share = ours.rate * vit_gflop(768, 1025) / self.peak
            self.row(f"build, {codec} in {container}, against a bare forward pass", ours, bare, f"{share:.0%} of peak")

    def reads(self) -> None:
        cache, tars = self._cache(512, 16), self.folder / "tars"
        command("gkd-cache", "convert", cache, "--out", tars, "--format", "webdataset")
        for stock, path in (("zarr", cache), ("webdataset", tars)):
            ours, theirs = (baseline(f"{who}_reads", str(path), 2 if self.gpu else 40) for who in ("our", stock))
            self.row(f"shuffled reads on one core, against {stock}", ours, theirs)

    def distill(self) -> None:
        for size, patch, batch, steps in ((512, 16, 4, 3), (224, 14, 16, 2)):
            batch, steps = (8 * batch, 20) if self.gpu else (batch, steps)
            options = [
                "--cache",
                self._cache(size, patch),
                "--student",
                self.folder / "student",
                *["--compile"] * self.gpu,
            ]
            ours, wait = self._train(f"distill-{size}", ["gkd-distill"], batch, 4 * steps, *options)
            tokens = (size // patch) ** 2
            heads = 2 * (12 * tokens * 384 * 768 + 2 * tokens**2 * (2 * 768 + 3 * 384)) / 1e9
            share = ours.rate * (4.5 * vit_gflop(384, tokens + 1) + heads) / self.peak
            note = f"{share:.0%} of peak; waits {wait:.1%} for data"
            self.row(
                f"distil {size} px, against the official step",
                ours,
                baseline("official_step", size, patch, batch, steps),
                note,
            )
            tuned = baseline("official_step", size, patch, batch, steps, True)
            self.row(f"distil {size} px, against it with our attention", ours, tuned)

    def segment(self) -> None:
        steps = 20 if self.gpu else 2
        options = ["--encoder", self.folder / "student", "--data", self.scenes, "--val-fraction", 0]
        ours, wait = self._train("model", ["gkd-segment", "train"], 4, 3 * steps, *options)
        theirs = baseline("transformers_training", str(self.scenes / "labels"), CLASSES, 4, steps)
        self.row("train Mask2Former, against transformers", ours, theirs, f"waits {wait:.1%} for data")
        theirs, model = (baseline("transformers_inference", CLASSES, 2 * steps), ["--model", self.folder / "model"])
        self.row(
            "eval 1024 x 512, against transformers",
            command("gkd-segment", "eval", *model, "--data", self.scenes),
            theirs,
        )
        ours = command("gkd-segment", "predict", *model, "--images", self.scenes, "--out", self.folder / "masks")
        self.row("predict 1024 x 512, against transformers", ours, theirs)

    def start(self) -> None:
        helps = [[program, "--help"] for program in ("gkd", "gkd-cache", "gkd-distill", "gkd-segment")]
        for name, lines in (
            ("slowest --help", helps),
            ("gkd-cache info", [["gkd-cache", "info", str(self._cache(512, 16))]]),
        ):
            seconds = max(statistics.median(_wall(line) for _ in range(3)) for line in lines)
            print(f"| {name} | | | | | | {seconds:.2f} s | |", flush=True)


def _wall(line: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name(line[0]), *line[1:]], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
