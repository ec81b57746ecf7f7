"""The product's real commands beside their baselines."""

import json
import math
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.inputs import in_child, prepare
from benchmarks.measure import Measurement, baseline, command

CLASSES = 6
GROUPS = ("build", "reads", "distill", "segment", "start")
OFFICIAL = "The baseline is the paper's step written anew on timm: a live teacher and 2 student passes, against our 1.5"
TUNED = "It gets our allocator settings, and in bf16 our attention, so only the cache and the 1.5 passes differ"
SAME_WINDOWS = "Both take three windows, and upsample the mixed class scores. Only ours reads and writes files"


def vit_gflop(width: int, tokens: int) -> float:
    """One forward pass of a 12-block ViT."""
    return 12 * (24 * tokens * width**2 + 4 * tokens**2 * width) / 1e9


@dataclass(frozen=True)
class Load:
    """How much work is timed."""

    images: int
    views: int
    batch: int
    """Of the large views. Distillation of the small ones takes four times as many."""
    steps: int
    """Of a baseline. Our training runs take about three times as many."""
    large: int = 512
    small: int = 224


LOADS = {
    "tiny": Load(4, 1, 2, 1, large=64, small=28),
    "slow CPU": Load(6, 2, 4, 1),
    "CPU": Load(8, 4, 4, 3),
    "GPU": Load(128, 4, 32, 60),
}
SLOW_GFLOPS = 400


class Speed:
    def __init__(self, folder: Path, tiny: bool = False) -> None:
        self.folder, self.scenes = folder, folder / "scenes"
        models = {"teacher": ("vit_base_patch14_dinov2", {}), "student": ("deit_small_patch16_224", {})}
        device = in_child(prepare, folder, models, {})
        self.gpu, self.peak = device != "cpu", baseline("matrix_peak", 256 if tiny else None).rate
        kind = "tiny" if tiny else "GPU" if self.gpu else "slow CPU" if self.peak < SLOW_GFLOPS else "CPU"
        self.load = load = LOADS[kind]
        in_child(prepare, folder, {}, {"scenes": (load.images, (2 * load.large, load.large))})
        print(f"Device: {device}. Matrix-product peak: {self.peak:.0f} GFLOP/s. Load: {kind}.\n")
        print("| work | ours /s | baseline /s | ratio | our peak | its peak | start-up | notes |")
        print("|---" * 8 + "|", flush=True)

    def row(self, work: str, ours: Measurement, theirs: Measurement, note: str = "") -> None:
        start = f"{ours.wall - ours.working:.0f} s" if ours.working else ""
        rates = [f"{m.rate:.3g}" if m.rate < 100 else f"{m.rate:.0f}" for m in (ours, theirs)]
        peaks = [f"{m.peak / 1e9:.1f} GB" for m in (ours, theirs)]
        print(
            "| " + " | ".join([work, *rates, f"{ours.rate / theirs.rate:.2f}x", *peaks, start, note]) + " |", flush=True
        )

    def _build(self, name: str, size: int, patch: int, *options: str) -> Measurement:
        views = self.load.views
        inputs = ["--teacher", self.folder / "teacher", "--images", self.scenes, "--out", self.folder / name]
        return command("gkd-cache", "build", *inputs, "--size", size, "--patch", patch, "--views", views, *options)

    def _cache(self, size: int, patch: int) -> Path:
        if not (cache := self.folder / f"int8-{size}").exists():
            self._build(cache.name, size, patch)
        return cache

    def _train(
        self, name: str, program: list[str], batch: int, steps: int, *options: object
    ) -> tuple[Measurement, str]:
        """The rate of the whole process. A run of one step is its start-up, and is subtracted."""
        line = [*program, "--batch-size", batch, *options, *["--compile"] * self.gpu]
        # A GPU's first run fills the compiler's cache on disk, which both timed runs then find.
        lengths = [1] * self.gpu + [1, steps]
        *_, short, long = (
            command(*line, "--steps", length, "--out", self.folder / f"{name}-{number}")
            for number, length in enumerate(lengths)
        )
        out = (self.folder / f"{name}-{len(lengths) - 1}").rename(self.folder / name)
        lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        first, *rest = [line for line in lines if "loss" in line]
        in_loop = batch * (rest[-1]["step"] - first["step"]) / (rest[-1]["seconds"] - first["seconds"])
        wait = statistics.fmean(line["data_wait"] for line in rest)
        # On a busy machine, start-up may vary by more than the steps take.
        rate = batch * (steps - 1) / (long.wall - short.wall) if long.wall > short.wall else math.nan
        return replace(long, rate=rate), f"{in_loop:.3g} /s by its own log; waits {wait:.1%} for data"

    def build(self) -> None:
        size, load = self.load.large, self.load
        bare = baseline("bare_teacher", size, 16, *((load.batch, 10) if self.gpu else (2, 2 * load.steps)))
        for codec, container in (("int8", "zarr"), ("fp16", "hdf5"), ("compact", "webdataset")):
            ours = self._build(f"{codec}-{size}", size, 16, "--codec", codec, "--format", container)
            share = ours.rate * vit_gflop(768, (size // 16) ** 2 + 1) / self.peak
            self.row(f"build, {codec} in {container}, against a bare forward pass", ours, bare, f"{share:.0%} of peak")

    def reads(self) -> None:
        cache, tars = self._cache(self.load.large, 16), self.folder / "tars"
        command("gkd-cache", "convert", cache, "--out", tars, "--format", "webdataset")
        for stock, path in (("zarr", cache), ("webdataset", tars)):
            ours, theirs = (baseline(f"{who}_reads", str(path), 2 if self.gpu else 40) for who in ("our", stock))
            self.row(f"shuffled reads on one core, against {stock}", ours, theirs)

    def distill(self) -> None:
        load = self.load
        for size, patch, batch in ((load.large, 16, load.batch), (load.small, 14, 4 * load.batch)):
            # The warm start is start-up, and would only add noise to the difference.
            options = ["--cache", self._cache(size, patch), "--student", self.folder / "student", "--no-warm-start"]
            ours, note = self._train(f"distill-{size}", ["gkd-distill"], batch, 2 + 3 * load.steps, *options)
            tokens = (size // patch) ** 2
            heads = 2 * (12 * tokens * 384 * 768 + 2 * tokens**2 * (2 * 768 + 3 * 384)) / 1e9
            share = ours.rate * (4.5 * vit_gflop(384, tokens + 1) + heads) / self.peak
            official = ("official_step", size, patch, batch, load.steps)
            note = f"{OFFICIAL}. Ours: {share:.0%} of peak; {note}"
            self.row(f"distil {size} px, against the official step", ours, baseline(*official), note)
            if not self.gpu and size == load.large:
                self.row(f"distil {size} px, against it with our CPU settings", ours, baseline(*official, True), TUNED)

    def segment(self) -> None:
        size, steps, batch = self.load.large, self.load.steps, min(4, self.load.batch)
        options = ["--encoder", self.folder / "student", "--data", self.scenes, "--crop", size, "--val-fraction", 0]
        ours, note = self._train("model", ["gkd-segment", "train"], batch, 3 * steps, *options)
        theirs = baseline("transformers_training", str(self.scenes / "labels"), CLASSES, size, batch, steps)
        self.row("train Mask2Former, against transformers", ours, theirs, note)
        theirs = baseline("transformers_inference", CLASSES, size, 2 * steps)
        model = ["--model", self.folder / "model", "--inference", "windows"]
        for name, inputs in {"eval": ["--data"], "predict": ["--out", self.folder / "masks", "--images"]}.items():
            ours = command("gkd-segment", name, *model, *inputs, self.scenes)
            self.row(f"{name} {2 * size} x {size}, against transformers", ours, theirs, SAME_WINDOWS)

    def start(self) -> None:
        helps = [[program, "--help"] for program in ("gkd", "gkd-cache", "gkd-distill", "gkd-segment")]
        for name, lines in (
            ("slowest --help", helps),
            ("gkd-cache info", [["gkd-cache", "info", str(self._cache(self.load.small, 14))]]),
        ):
            seconds = max(statistics.median(_wall(line) for _ in range(3)) for line in lines)
            print(f"| {name} | | | | | | {seconds:.2f} s | |", flush=True)


def _wall(line: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name(line[0]), *line[1:]], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
