"""The training loop."""

import importlib.util
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gkd_offline.devices.loading import default_workers, load, to_device
from gkd_offline.devices.memory import activation_budget, kept_bytes
from gkd_offline.devices.runtime import autocast, local_device, pick_precision, start_accelerator
from gkd_offline.encoders.compiling import compile_blocks
from gkd_offline.encoders.encoder import Encoder
from gkd_offline.errors import GkdError, Interrupted
from gkd_offline.progress import progress
from gkd_offline.settings.training import Operation
from gkd_offline.training.checkpoint import load_state, save_state
from gkd_offline.training.gradients import LANES, Accumulate, in_turn, side_by_side
from gkd_offline.training.meter import Meter
from gkd_offline.training.optimiser import Plan, make_optimiser
from gkd_offline.training.run import Run
from gkd_offline.training.sampler import Draw, Sampler
from gkd_offline.training.signals import deferred_signals

log = logging.getLogger(__name__)
LOG_EVERY = 10
COMPILE_FROM_STEPS = 1000
MAX_LOGGED_POINTS = 2000


@dataclass
class Task:
    """What a trainer brings to the loop."""

    model: nn.Module
    """Maps a batch to named losses, of which "loss" is minimised."""
    encoder: Encoder
    make_batch: Callable[[list[Draw]], dict[str, Any]]
    """Runs in loader workers. A batch has "pixels"."""
    size: int
    seed: int
    validate: Callable[[int], dict[str, float]]
    validate_every: int
    begin: Callable[[], dict[str, float]]
    """Runs before the first step, and not when resuming."""
    lr_scales: Mapping[str, float]
    parallel: bool = False
    """Whether two micro-batches may pass through the model at once: it draws nothing and changes no buffer."""


def training_accelerator(operation: Operation, folder: Path) -> Accelerator:
    for tracker in operation.tracker:
        if importlib.util.find_spec(tracker) is None:
            raise GkdError(f"--tracker {tracker} needs its extra: pip install '.[{tracker}]'.")
    return start_accelerator(log_with=list(operation.tracker) or None, project_dir=str(folder))


class Trainer:
    def __init__(self, task: Task, plan: Plan, operation: Operation, run: Run, accelerator: Accelerator) -> None:
        self.task, self.plan, self.operation, self.run, self.accelerator = (task, plan, operation, run, accelerator)
        self.device = local_device(accelerator)
        self.precision = pick_precision(operation.precision, self.device)
        if plan.batch_size < accelerator.num_processes:
            raise GkdError(f"--batch-size {plan.batch_size} is less than the {accelerator.num_processes} processes.")
        self.sampler = Sampler(
            task.size, plan.batch_size, task.seed, accelerator.process_index, accelerator.num_processes
        )
        self.optimiser = make_optimiser(task.model.to(self.device), plan, task.lr_scales)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.precision == "fp16")
        alone_on_cpu = self.device.type == "cpu" and accelerator.num_processes == 1 and not operation.compile
        divides = torch.get_num_threads() % LANES == 0 and plan.batch_size >= 2 * LANES
        self.lanes = LANES if task.parallel and alone_on_cpu and divides else 1
        self.step, self.seconds = 0, 0.0
        self.meter = Meter()

    def fit(self) -> dict[str, float]:
        """Train to the end, from the checkpoint if there is one. Returns the last validation's metrics."""
        try:
            with self._tracking(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                self._start()
                if self.step < self.plan.steps:
                    self._train()
                return self._validate()
        except torch.OutOfMemoryError:
            raise GkdError("The GPU is out of memory. Repeat the command with a lower --micro-batch.") from None

    def _start(self) -> None:
        if self.run.checkpoint.exists():
            notes = load_state(self.run.checkpoint, self.task.model, self.optimiser)
            self.step, self.seconds = notes["step"], notes["seconds"]
            if notes["scaler"]:
                self.scaler.load_state_dict(notes["scaler"])
            log.info("Resuming %s from step %d.", self.run.folder, self.step)
        if self.accelerator.is_main_process:
            self.run.rewind_metrics(self.step)
        if self.step == 0:
            self.task.model.eval()
            self._log(self.task.begin())

    def _train(self) -> None:
        task, plan = self.task, self.plan
        task.model.train()
        most = self._adapt_to_device()
        workers = default_workers(self.device) if self.operation.workers is None else self.operation.workers
        batches = load(task.make_batch, self.sampler.stream(range(self.step, plan.steps), most), workers, self.device)
        bar = progress(self.run.record["kind"], plan.steps, "step", self.step, self.accelerator.is_main_process)
        log_every = max(1, min(LOG_EVERY, plan.steps // 20), plan.steps // MAX_LOGGED_POINTS)
        saved = time.monotonic()
        self.meter.restart()
        with closing(batches), bar, deferred_signals() as signals, self._accumulation() as accumulate:
            while self.step < plan.steps:
                try:
                    self._step(accumulate, batches, len(self.sampler.micro_batches(self.step, most)))
                except GkdError:  # A file could not be read. The steps so far are sound.
                    if self.step and self.meter.is_finite() and self.accelerator.num_processes == 1:
                        self._save()
                    raise
                bar.update()
                last, unsaved = self.step == plan.steps, time.monotonic() - saved
                # The last step is saved too, unless little would be lost if the final validation failed.
                due = unsaved >= min(60 * self.operation.checkpoint_minutes, 30 if last else math.inf)
                stop, due = self._agree(signals, due)
                validating = self.step % task.validate_every == 0 and not last
                if self.step % log_every == 0 or last or stop or due or validating:
                    bar.set_postfix(loss=f"{self._log_losses():.4g}", refresh=False)
                if validating:
                    self._validate()
                    task.model.train()
                if stop or due:
                    self._save()
                    saved = time.monotonic()
                if stop:
                    raise Interrupted(f"Stopped after step {self.step}. Repeat the command to resume.", stop)

    def _accumulation(self) -> AbstractContextManager[Accumulate]:
        model = self.accelerator.prepare(self.task.model)

        def forward(batch: dict[str, Any]) -> Tensor:
            # Processes average their gradients, so this weights every sample of the batch equally.
            share = len(batch["pixels"]) * self.accelerator.num_processes / self.plan.batch_size
            with autocast(self.device, self.precision):
                losses = model(batch)
            self.meter.add(len(batch["pixels"]), losses)
            return self.scaler.scale(losses["loss"] * share)

        if self.lanes > 1:
            return side_by_side(forward, model)
        return nullcontext(in_turn(forward, lambda: self.accelerator.no_sync(model)))

    def _step(self, accumulate: Accumulate, batches: Iterator[dict[str, Any]], parts: int) -> None:
        """One optimiser step. Nothing here waits for the device."""
        seed = np.random.SeedSequence([self.task.seed, self.step, self.accelerator.process_index])
        generator = (
            torch.cuda.default_generators[self.device.index or 0]
            if self.device.type == "cuda"
            else torch.default_generator
        )
        generator.manual_seed(int(seed.generate_state(1)[0]))
        accumulate(self.meter.timed(batches), parts)
        for group in self.optimiser.param_groups:
            group["lr"] = self.plan.rate(self.step) * group["lr_scale"]
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.step += 1

    def _adapt_to_device(self) -> int:
        """Choose the micro-batch, and compile if that is wanted."""
        task, most = self.task, self.operation.micro_batch
        share = math.ceil(self.plan.batch_size / self.accelerator.num_processes)
        probe = to_device(task.make_batch([Draw(0, position) for position in range(min(2, share))]), self.device)
        if most is None:
            with autocast(self.device, self.precision):
                each = kept_bytes(task.model, probe) / len(probe["pixels"])
            fitting = int(activation_budget(task.model, self.device) / each / self.lanes)
            # Even sizes give every micro-batch of a distillation the same number of masked images.
            most = max(1, min(fitting - fitting % 2, math.ceil(share / self.lanes)))
        worthwhile = self.device.type == "cuda" and self.plan.steps >= COMPILE_FROM_STEPS
        if worthwhile if self.operation.compile is None else self.operation.compile:
            compile_blocks(task.encoder, probe["pixels"], self.precision)
        return most

    def _agree(self, signals: list[int], due: bool) -> tuple[int, bool]:
        """The signal to stop on, if any, and whether to save. All processes get the same answer."""
        stop = max(signals, default=0)
        if self.accelerator.num_processes == 1:
            return stop, due
        if self.step % LOG_EVERY and self.step < self.plan.steps and self.device.type == "cuda":
            return 0, False
        votes = self.accelerator.gather(torch.tensor([[stop, due]], device=self.device)).amax(0).tolist()
        return votes[0], bool(votes[1])

    def _log_losses(self) -> float:
        # The scaler skips the fp16 steps that overflow, so a few of them are no reason to stop.
        sums = self.meter.sums(drop_overflows=self.scaler.is_enabled())
        totals = self.accelerator.reduce(torch.stack(list(sums.values())), "sum")
        means = dict(zip(list(sums)[:-1], (totals[:-1] / totals[-1]).tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise GkdError(
                f"The loss is not finite at step {self.step}. Try --precision bf16 or fp32, "
                "or a lower --lr with a new --out. The last checkpoint is untouched."
            )
        elapsed, waiting = self.meter.times()
        self.seconds += elapsed
        speed = {"seconds": self.seconds, "images_per_second": float(totals[-1]) / elapsed, "data_wait": waiting}
        self._log({**means, "lr": self.plan.rate(self.step - 1), **speed})
        self.meter.restart()
        return means["loss"]

    def _validate(self) -> dict[str, float]:
        metrics = {}
        if self.accelerator.is_main_process:
            self.task.model.eval()
            self._log(metrics := self.task.validate(self.step))
        self.accelerator.wait_for_everyone()
        self.meter.restart()
        return metrics

    def _log(self, values: dict[str, float]) -> None:
        if values and self.accelerator.is_main_process:
            self.run.log({"step": self.step, **values})
            self.accelerator.log(values, step=self.step)

    def _save(self) -> None:
        if self.accelerator.is_main_process:
            notes = {"step": self.step, "seconds": self.seconds, "scaler": self.scaler.state_dict()}
            save_state(self.run.checkpoint, self.task.model, notes, self.optimiser)
        self.accelerator.wait_for_everyone()

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        if self.operation.tracker:
            plain = {key: v if isinstance(v, int | float) else str(v) for key, v in self.run.record["settings"].items()}
            options = {"wandb": {"name": self.run.folder.name, "dir": str(self.run.folder)}}
            self.accelerator.init_trackers("gkd-offline", plain, options)
        try:
            yield
        finally:
            for tracker in self.accelerator.trackers:
                tracker.finish()
