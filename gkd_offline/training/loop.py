"""The training loop."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from gkd_offline.devices.loading import Batch, default_workers, load, to_device
from gkd_offline.devices.memory import activation_budget, kept_bytes
from gkd_offline.devices.runtime import autocast, local_device, pick_precision
from gkd_offline.encoders.compiling import compile_blocks
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.errors import GkdError, Interrupted
from gkd_offline.progress import progress
from gkd_offline.settings.training import Operation
from gkd_offline.training.checkpoint import load_state, save_state
from gkd_offline.training.gradients import LANES, Accumulate, in_turn, side_by_side
from gkd_offline.training.meter import Meter
from gkd_offline.training.method import Method
from gkd_offline.training.optimiser import make_optimiser
from gkd_offline.training.run import Run
from gkd_offline.training.sampler import Draw, Sampler
from gkd_offline.training.schedule import Schedule
from gkd_offline.training.signals import deferred_signals

log = logging.getLogger(__name__)
LOG_EVERY = 10
COMPILE_FROM_STEPS = 1000
MAX_LOGGED_POINTS = 2000


class Diverged(GkdError):
    pass


class Trainer:
    def __init__(
        self, method: Method, schedule: Schedule, operation: Operation, run: Run, accelerator: Accelerator
    ) -> None:
        self.method, self.schedule, self.operation = method, schedule, operation
        self.run, self.accelerator = run, accelerator
        self.device = local_device(accelerator)
        self.precision = pick_precision(operation.precision, self.device)
        if schedule.batch_size < accelerator.num_processes:
            raise GkdError(
                f"--batch-size {schedule.batch_size} is less than the {accelerator.num_processes} processes."
            )
        self.sampler = Sampler(
            method.samples, schedule.batch_size, schedule.seed, accelerator.process_index, accelerator.num_processes
        )
        self.optimiser = make_optimiser(method.to(self.device), schedule)
        self.scaler = torch.GradScaler(self.device.type, enabled=self.precision == "fp16")
        alone_on_cpu = self.device.type == "cpu" and accelerator.num_processes == 1 and not operation.compile
        divides = torch.get_num_threads() % LANES == 0 and schedule.batch_size >= 2 * LANES
        self.lanes = LANES if method.thread_safe and alone_on_cpu and divides else 1
        self.step, self._saved_step, self.seconds = 0, 0, 0.0
        self.meter = Meter()

    def train(self) -> None:
        """Train to the end, from the checkpoint if there is one."""
        try:
            with self._tracking(), torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
                self._start()
                with deferred_signals() as signals, self._saving_on_errors():
                    if self.step < self.schedule.steps:
                        self._train(signals)
                    self._validate()
        except torch.OutOfMemoryError:
            raise GkdError("The GPU is out of memory. Repeat the command with a lower --micro-batch.") from None

    def _start(self) -> None:
        if self.run.checkpoint.exists():
            notes = load_state(self.run.checkpoint, self.method, self.optimiser)
            self.step, self._saved_step, self.seconds = notes["step"], notes["step"], notes["seconds"]
            if notes["scaler"]:
                self.scaler.load_state_dict(notes["scaler"])
            log.info("Resuming %s from step %d.", self.run.folder, self.step)
        if self.accelerator.is_main_process:
            self.run.rewind_metrics(self.step)
        if self.step == 0:
            self.method.eval()
            with autocast(self.device, self.precision):
                self._log(self.method.begin(self.run.folder))

    @contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        """A file could not be read, or a worker died. The steps so far are sound."""
        try:
            yield
        except GkdError as error:
            sound = not isinstance(error, Diverged) and self.meter.is_finite()
            if sound and self.step > self._saved_step and self.accelerator.is_main_process:
                self._write_checkpoint()
            raise

    def _train(self, signals: list[int]) -> None:
        method, schedule = self.method, self.schedule
        method.train()
        most = self._adapt_to_device()
        workers = default_workers(self.device) if self.operation.workers is None else self.operation.workers
        batches = load(
            method.make_batch, self.sampler.stream(range(self.step, schedule.steps), most), workers, self.device
        )
        bar = progress(self.run.record["kind"], schedule.steps, "step", self.step, self.accelerator.is_main_process)
        log_every = max(1, min(LOG_EVERY, schedule.steps // 20), schedule.steps // MAX_LOGGED_POINTS)
        validate_every, saved = method.validate_every or max(100, schedule.steps // 20), time.monotonic()
        self.meter.restart()
        with closing(batches), bar, self._accumulation() as accumulate:
            while self.step < schedule.steps:
                self._step(accumulate, batches, [len(part) for part in self.sampler.micro_batches(self.step, most)])
                bar.update()
                last, unsaved = self.step == schedule.steps, time.monotonic() - saved
                # The last step is saved too, unless little would be lost if the final validation failed.
                due = unsaved >= min(60 * self.operation.checkpoint_minutes, 30 if last else math.inf)
                stop, due = self._agree(signals, due)
                validating = self.step % validate_every == 0 and not last
                if self.step % log_every == 0 or last or stop or due or validating:
                    bar.set_postfix(loss=f"{self._log_losses():.4g}", refresh=False)
                if validating:
                    self._validate()
                    method.train()
                if stop or due:
                    self.save()
                    saved = time.monotonic()
                if stop:
                    raise Interrupted(f"Stopped after step {self.step}. Repeat the command to resume.", stop)

    def _accumulation(self) -> AbstractContextManager[Accumulate]:
        model = self.accelerator.prepare(self.method)

        def forward(part: tuple[int, Batch]) -> Tensor:
            count, batch = part
            # Processes average their gradients, so this weights every sample of the batch equally.
            share = count * self.accelerator.num_processes / self.schedule.batch_size
            with autocast(self.device, self.precision):
                losses = model(batch)
            self.meter.add(count, losses)
            return self.scaler.scale(losses["loss"] * share)

        if self.lanes > 1:
            return side_by_side(forward, model)
        return nullcontext(in_turn(forward, lambda: self.accelerator.no_sync(model)))

    def _step(self, accumulate: Accumulate, batches: Iterator[Batch], counts: list[int]) -> None:
        """One optimiser step. Nothing here waits for the device."""
        seed = np.random.SeedSequence([self.schedule.seed, self.step, self.accelerator.process_index])
        generator = (
            torch.cuda.default_generators[self.device.index or 0]
            if self.device.type == "cuda"
            else torch.default_generator
        )
        generator.manual_seed(int(seed.generate_state(1)[0]))
        accumulate(self._tallied(self.meter.timed(batches), counts), len(counts))
        for group in self.optimiser.param_groups:
            group["lr"] = self.schedule.rate(self.step) * group["lr_scale"]
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.step += 1

    def _tallied(self, batches: Iterator[Batch], counts: list[int]) -> Iterator[tuple[int, Batch]]:
        """A step's micro-batches with their sizes. If the method keeps a tally, all are read before any is used."""
        first = next(batches)
        step: Iterable[Batch] = chain([first], islice(batches, len(counts) - 1))
        if (total := self.method.tally(first)) is not None:
            step = list(step)
            tallies: list[Any] = [total, *map(self.method.tally, step[1:])]
            total = self.accelerator.reduce(torch.stack(tallies).sum(0), "sum")
            for count, batch in zip(counts, step, strict=True):
                batch["tally"] = total * (count / self.schedule.batch_size)
        return zip(counts, step, strict=True)

    def _adapt_to_device(self) -> int:
        """Choose the micro-batch, and compile if that is wanted."""
        method, most = self.method, self.operation.micro_batch
        share = math.ceil(self.schedule.batch_size / self.accelerator.num_processes)
        count = min(2, share)
        probe = to_device(method.make_batch([Draw(0, position) for position in range(count)]), self.device)
        probe["tally"] = method.tally(probe)
        if most is None:
            with autocast(self.device, self.precision):
                each = kept_bytes(method, probe) / count
            fitting = int(activation_budget(method, self.device) / max(1, each) / self.lanes)
            # Even sizes give every micro-batch of a distillation the same number of masked images.
            most = max(1, min(fitting - fitting % 2, math.ceil(share / self.lanes)))
        worthwhile = self.device.type == "cuda" and self.schedule.steps >= COMPILE_FROM_STEPS
        if worthwhile if self.operation.compile is None else self.operation.compile:
            for encoder in (module for module in method.modules() if isinstance(module, VitEncoder)):
                compile_blocks(encoder, probe["pixels"], self.precision)
        return most

    def _agree(self, signals: list[int], due: bool) -> tuple[int, bool]:
        """The signal to stop on, if any, and whether to save. All processes get the same answer."""
        stop = max(signals, default=0)
        if self.accelerator.num_processes == 1:
            return stop, due
        if self.step % LOG_EVERY and self.step < self.schedule.steps and self.device.type == "cuda":
            return 0, False
        votes = self.accelerator.gather(torch.tensor([[stop, due]], device=self.device)).amax(0).tolist()
        return votes[0], bool(votes[1])

    def _log_losses(self) -> float:
        # The scaler skips the fp16 steps that overflow, so a few of them are no reason to stop.
        sums = self.meter.sums(drop_overflows=self.scaler.is_enabled())
        totals = self.accelerator.reduce(torch.stack(list(sums.values())), "sum")
        means = dict(zip(list(sums)[:-1], (totals[:-1] / totals[-1]).tolist(), strict=True))
        if not math.isfinite(means["loss"]):
            raise Diverged(
                f"The loss is not finite at step {self.step}. Try --precision bf16 or fp32, "
                "or a lower --lr with a new --out. The last checkpoint is untouched."
            )
        elapsed, waiting = self.meter.times()
        self.seconds += elapsed
        speed = {"seconds": self.seconds, "images_per_second": float(totals[-1]) / elapsed, "data_wait": waiting}
        self._log({**means, "lr": self.schedule.rate(self.step - 1), **speed})
        self.meter.restart()
        return means["loss"]

    def _validate(self) -> None:
        if self.accelerator.is_main_process:
            self.method.eval()
            with autocast(self.device, self.precision):
                measure = self.method.end if self.step == self.schedule.steps else self.method.validate
                self._log(measure(self.step, self.run.folder))
        self.accelerator.wait_for_everyone()
        self.meter.restart()

    def _log(self, values: dict[str, float]) -> None:
        if values and self.accelerator.is_main_process:
            self.run.log({"step": self.step, **values})
            self.accelerator.log(values, step=self.step)

    def save(self) -> None:
        if self.accelerator.is_main_process:
            self._write_checkpoint()
        self.accelerator.wait_for_everyone()

    def _write_checkpoint(self) -> None:
        self._saved_step = self.step  # First, so that a failed write is not tried again at once.
        notes = {"step": self.step, "seconds": self.seconds, "scaler": self.scaler.state_dict()}
        save_state(self.run.checkpoint, self.method, notes, self.optimiser)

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
