"""`python -m benchmarks.host`: the host's work for a 512 px record, which caps what any GPU can be fed.

The real commands run with DINOv2-B's tokens, and with the device's work taken out: the model and the codec's device
half return what they returned before. All figures are processor time. Launching a GPU's kernels is not among them.

- Serial work is all that the command's own process does, in any thread, but for the kernel's copying to and from
  workers: that is done by one thread for each worker, outside the interpreter lock.
- Parallel work is that copying, and all that the loader workers and the writers do.
"""

import functools
import resource
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import click
import numpy as np
import timm
import torch
from gkd_cli import cache, distill
from gkd_cli.printing import show_table
from PIL import Image
from tqdm import tqdm

from gkd_offline.cache import codecs
from gkd_offline.data.synthetic import write_scenes
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.methods.distillation.method import Distillation

TOKENS, WIDTH, VIEWS, BATCH, STEPS, WORKERS = 1025, 768, 8, 32, 60, 2
CODECS = {"int8": codecs.Int8, "fp16": codecs.Fp16, "compact": codecs.Compact}


class Reading(NamedTuple):
    """Processor seconds so far, at one update of a progress bar."""

    items: float
    main_thread: float
    process: float
    copying: float


class Meter:
    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._copying: list[float] = []
        self._workers = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        update, before = tqdm.update, _workers_seconds()

        def reading(bar: Any, count: float = 1) -> None:
            update(bar, count)
            self.readings.append(Reading(bar.n, time.thread_time(), time.process_time(), sum(self._copying)))

        with ExitStack() as stack:
            stack.enter_context(patch.object(tqdm, "update", reading))
            for name in ("recv_into", "sendall"):
                stack.enter_context(patch.object(socket.socket, name, self._timed(getattr(socket.socket, name))))
            yield
        self._workers = _workers_seconds() - before

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            started = time.thread_time()
            result = call(*arguments, **options)
            if threading.current_thread() is not threading.main_thread():
                self._copying.append(time.thread_time() - started)
            return result

        return timed

    def row(self, label: str, records_an_item: int = 1) -> list[str]:
        """The process's share is from the run's second half, when its buffers are no longer new."""
        middle, last = self.readings[len(self.readings) // 2], self.readings[-1]
        items, main, process, copying = (end - start for start, end in zip(middle, last, strict=True))
        main, process, copying = (1000 * seconds / items / records_an_item for seconds in (main, process, copying))
        serial, workers = process - copying, 1000 * self._workers / last.items / records_an_item
        figures = (main, serial - main, serial, copying, workers)
        return [label, *(f"{figure:.2f}" for figure in figures), f"{1000 / serial:,.0f}"]


def _workers_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@functools.cache
def _tokens(count: int) -> torch.Tensor:
    """Their variance falls off along the axes as a teacher's does, so `compact` stores about 3 bits a value."""
    spectrum = torch.arange(1, WIDTH + 1) ** -0.42
    return torch.randn(count, TOKENS, WIDTH, generator=torch.Generator().manual_seed(0)) * spectrum


def _remembered(method: Callable[..., Any]) -> Callable[..., Any]:
    """A codec's method that does its work once for each size of batch."""
    results: dict[int, Any] = {}

    def remembered(codec: codecs.Codec, tokens: torch.Tensor) -> Any:
        if len(tokens) not in results:
            results[len(tokens)] = method(codec, tokens)
        return results[len(tokens)]

    return remembered


def write_inputs(folder: Path, images: int) -> None:
    """Grain makes the views' JPEGs as large as those of photographs."""
    rng = np.random.default_rng(0)
    for path in sorted(write_scenes(folder / "scenes", images, (1024, 768), seed=0).glob("images/*")):
        pixels = np.asarray(Image.open(path)) + rng.integers(-24, 25, (768, 1024, 1), np.int16)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    model = timm.create_model("vit_base_patch16_224", depth=1, num_classes=0)
    timm.models.save_for_hf(model, folder / "model", safe_serialization=True)


def _run(program: click.Command, options: dict[str, Any], *words: str) -> None:
    with redirect_stdout(sys.stderr):
        program([*words, *(f"--{name}={value}" for name, value in options.items())], standalone_mode=False)


def measure_build(folder: Path, codec: str) -> list[str]:
    meter, kind = Meter(), CODECS[codec]
    options = {"teacher": folder / "model", "images": folder / "scenes/images", "out": folder / codec, "codec": codec}
    with ExitStack() as stack:
        stack.enter_context(patch.object(Teacher, "unchecked", lambda _, pixels, mask: _tokens(len(pixels))))
        stack.enter_context(patch.object(kind, "quantise_unchecked", _remembered(kind.quantise_unchecked)))
        stack.enter_context(meter.running())
        _run(cache.main, {**options, "views": VIEWS, "batch-size": BATCH, "workers": WORKERS}, "build")
    return meter.row(f"build, {codec}")


def measure_distill(folder: Path, codec: str) -> list[str]:
    meter = Meter()
    options = {"cache": folder / codec, "student": folder / "model", "out": folder / f"run-{codec}", "steps": STEPS}
    free = {
        "forward": lambda method, _: {"loss": method.mask_token.sum()},
        "validate": lambda *_: {"held_out_error": 1.0},
        "save": lambda *_: {"first_error": 1.0, "held_out_error": 1.0},
    }
    with patch.multiple(Distillation, **free), meter.running():
        batches = {"batch-size": BATCH, "micro-batch": BATCH, "workers": WORKERS}
        _run(distill.main, {**options, **batches}, "--no-warm-start")
    return meter.row(f"distill, {codec}", BATCH)


@click.command()
@click.option("--images", default=96, help="Each gives 8 records.")
@click.option("--codec", "chosen", multiple=True, default=list(CODECS), type=click.Choice(list(CODECS)))
def main(images: int, chosen: tuple[str, ...]) -> None:
    """Milliseconds of processor time for a record, and the records a second that the serial part allows."""
    rows = [["", "main thread", "other threads", "serial", "parallel: copying", "parallel: workers", "ceiling /s"]]
    with tempfile.TemporaryDirectory() as name, patch.object(torch.cuda, "is_available", lambda: False):
        write_inputs(folder := Path(name), images)
        for codec in chosen:
            rows += [measure_build(folder, codec), measure_distill(folder, codec)]
            shutil.rmtree(folder / codec)
    show_table(rows)


if __name__ == "__main__":
    main()
