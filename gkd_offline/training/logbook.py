"""What a run tells of itself: in metrics.jsonl, in its record, to trackers and in the log."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from accelerate import Accelerator

from gkd_offline.devices.runtime import device_name
from gkd_offline.files import write_json
from gkd_offline.training.layout import Layout
from gkd_offline.training.meter import Meter
from gkd_offline.training.method import Metrics
from gkd_offline.training.precision import Diverged, MixedPrecision
from gkd_offline.training.record import RUN
from gkd_offline.training.run import Run

log = logging.getLogger(__name__)
STATEMENT = (
    "Device: %(device)s. Processes: %(processes)d. Precision: %(precision)s. Micro-batch: %(micro_batch)d. "
    "Loader workers: %(workers)d. Compiled layers: %(compiled_layers)d."
)


class Logbook:
    def __init__(self, run: Run, accelerator: Accelerator) -> None:
        self.run, self.accelerator = run, accelerator
        self.seconds = 0.0
        """Spent in steps, over all attempts."""

    @contextmanager
    def tracking(self, trackers: Sequence[str]) -> Iterator[None]:
        if trackers:
            plain = {key: v if isinstance(v, int | float) else str(v) for key, v in self.run.record["settings"].items()}
            options = {"wandb": {"name": self.run.folder.name, "dir": str(self.run.folder)}}
            self.accelerator.init_trackers("gkd-offline", plain, options)
        try:
            yield
        finally:
            for tracker in self.accelerator.trackers:
                tracker.finish()

    def note_machine(self, layout: Layout, precision: MixedPrecision, compiled_layers: int) -> None:
        """Say how the run is carried out, and again whenever that has changed."""
        machine = {
            "device": device_name(precision.device),
            "processes": self.accelerator.num_processes,
            "precision": precision.name,
            "micro_batch": layout.micro_batch,
            "workers": layout.workers,
            "compiled_layers": compiled_layers,
        }
        if machine != self.run.record.get("machine") and self.accelerator.is_main_process:
            log.info(STATEMENT, machine)
            self.run.record["machine"] = machine
            write_json(self.run.folder / RUN, self.run.record)

    def losses(self, step: int, meter: Meter, skips_overflows: bool) -> Metrics:
        """The mean losses of all processes since the meter was restarted, and the speed."""
        sums = meter.sums(drop_overflows=skips_overflows)
        *totals, images = self.accelerator.reduce(torch.stack(list(sums.values())), "sum").tolist()
        means = {name: total / images for name, total in zip(sums, totals, strict=False)} if images else {}
        if not math.isfinite(means.get("loss", 0)):
            raise Diverged(
                f"The loss is not finite at step {step}. Try --precision fp32, "
                "or a lower --lr with a new --out. The last checkpoint is untouched."
            )
        elapsed, waiting = meter.times()
        self.seconds += elapsed
        meter.restart()
        return {**means, "seconds": self.seconds, "images_per_second": images / elapsed, "data_wait": waiting}

    def write(self, step: int, values: Metrics) -> None:
        if values and self.accelerator.is_main_process:
            self.run.log({"step": step, **values})
            self.accelerator.log(values, step=step)
