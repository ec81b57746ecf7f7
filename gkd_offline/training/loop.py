"""The training loop."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache, partial

import torch
from accelerate import Accelerator

from gkd_offline.devices.compiling import Compiler, repeated_layers
from gkd_offline.devices.loading import load, to_device
from gkd_offline.devices.runtime import local_device
from gkd_offline.errors import GkdError, Interrupted
from gkd_offline.progress import progress
from gkd_offline.settings.training import Operation
from gkd_offline.training.checkpoint import load_state, save_state
from gkd_offline.training.layout import Layout, choose_layout, warn_of_a_long_run
from gkd_offline.training.logbook import Logbook
from gkd_offline.training.method import Method
from gkd_offline.training.precision import Diverged, MixedPrecision
from gkd_offline.training.run import Run
from gkd_offline.training.sampler import Sampler
from gkd_offline.training.schedule import Schedule
from gkd_offline.training.signals import deferred_signals
from gkd_offline.training.stepping import Stepper

log = logging.getLogger(__name__)
LOG_EVERY = 10
MAX_LOGGED_POINTS = 2000


class Trainer:
    def __init__(
        self, method: Method, schedule: Schedule, operation: Operation, run: Run, accelerator: Accelerator
    ) -> None:
        batch, processes = schedule.batch_size, accelerator.num_processes
        if batch < processes:
            raise GkdError(f"--batch-size {batch} is less than the {processes} processes.")
        self.device = local_device(accelerator)
        self.method, self.schedule, self.operation = method.to(self.device), schedule, operation
        self.run, self.accelerator, self.logbook = run, accelerator, Logbook(run, accelerator)
        self.sampler = Sampler(method.samples, batch, schedule.seed, accelerator.process_index, processes)
        self.precision = MixedPrecision(operation.precision, self.device)
        self.stepper = Stepper(method, schedule, accelerator, self.precision)
        self.step = self._saved_step = 0
        self._validated_step = -1

    @property
    def seconds(self) -> float:
        return self.logbook.seconds

    def train(self) -> None:
        """Train to the end, from the checkpoint if there is one."""
        cards = [self.device] if self.device.type == "cuda" else []
        try:
            with self.logbook.tracking(self.operation.tracker), torch.random.fork_rng(cards):
                self._begin_or_resume()
                with deferred_signals() as signals, self._saving_on_errors():
                    self._validate_if_due()
                    layout = choose_layout(
                        self.method.train(), self.sampler, self.schedule.steps, self.operation, self.precision
                    )
                    with self._rehearsed(layout) as compiler:
                        self._take_steps(layout, compiler, signals)
                    self._validate_if_due()
                    self.method.eval()
                    if self.step:  # So that a failure to write the result costs no training.
                        self.save()
        except torch.OutOfMemoryError:
            raise GkdError("The GPU is out of memory. Repeat the command with a lower --micro-batch.") from None

    def _begin_or_resume(self) -> None:
        if self.run.checkpoint.exists():
            notes = load_state(self.run.checkpoint, self.method, self.stepper.optimiser)
            self.step = self._saved_step = notes["step"]
            self.logbook.seconds = notes["seconds"]
            self._validated_step = notes.get("validated_step", min(self.step, self.schedule.steps - 1))
            self.precision.resume(notes)
            log.info("Resuming %s from step %d.", self.run.folder, self.step)
        if self.accelerator.is_main_process:
            self.run.rewind_metrics(self.step)
        if self.step == 0:
            begin = partial(self.method.begin, self.run.folder)
            self.logbook.write(0, self.precision.measure(self.method.eval(), begin))

    @contextmanager
    def _saving_on_errors(self) -> Iterator[None]:
        """A file could not be read, or a worker died. The steps so far are sound."""
        try:
            yield
        except GkdError as error:
            sound = not isinstance(error, Diverged) and (
                self.precision.name == "fp16" or self.stepper.meter.is_finite()
            )
            if sound and self.step > self._saved_step and self.accelerator.is_main_process:
                self._write_checkpoint()
            raise

    @contextmanager
    def _rehearsed(self, layout: Layout) -> Iterator[Compiler]:
        """Find the loss scale and compile, on the next step's first micro-batch: the shape that training uses."""
        draws = self.sampler.micro_batches(self.step, layout.micro_batch)[0]
        batch = cache(lambda: to_device(self.method.make_batch(draws), self.device))
        has_steps = self.step < self.schedule.steps

        def rehearse() -> bool:
            return self.stepper.rehearse(len(draws), batch())

        if has_steps and self.precision.needs_calibration:
            self.precision.calibrate(lambda: not self._most(not rehearse())[0])
        layers = list(repeated_layers(self.method)) or [self.method]
        with closing(Compiler(layers if has_steps and layout.compiles else [])) as compiler:
            compiler.check(rehearse)
            batch.cache_clear()
            self.logbook.note_machine(layout, self.precision, compiler.count)
            yield compiler

    def _take_steps(self, layout: Layout, compiler: Compiler, signals: list[int]) -> None:
        first, steps, most = self.step, self.schedule.steps, layout.micro_batch
        batches = load(
            self.method.make_batch, self.sampler.stream(range(first, steps), most), layout.workers, self.device
        )
        bar = progress(self.run.record["kind"], steps, "step", first, self.accelerator.is_main_process)
        log_every = max(1, min(LOG_EVERY, steps // 20), steps // MAX_LOGGED_POINTS)
        saved = time.monotonic()
        self.stepper.meter.restart()
        with closing(batches), bar, self.stepper.accumulation(layout.lanes) as accumulate:
            while self.step < steps:
                counts = [len(part) for part in self.sampler.micro_batches(self.step, most)]
                with compiler.active():
                    self.stepper.step(self.step, accumulate, batches, counts)
                self.step += 1
                bar.update()
                unsaved = time.monotonic() - saved
                if self.step == first + 1 and self.device.type == "cpu" and self.accelerator.is_main_process:
                    warn_of_a_long_run(self.run.record["kind"], unsaved * (steps - self.step))
                stop, saves = self._agree(signals, unsaved)
                if self.step % log_every == 0 or stop or saves or self._validation_is_due():
                    bar.set_postfix(loss=f"{self._log_losses():.4g}", refresh=False)
                    self.logbook.note_machine(layout, self.precision, compiler.count)
                if self.step < steps:  # The last validation comes when the loader and the compiler have been closed.
                    self._validate_if_due()
                if stop or saves:
                    self.save()
                    saved = time.monotonic()
                if stop:
                    raise Interrupted(f"Stopped after step {self.step}. Repeat the command to resume.", stop)

    def _agree(self, signals: list[int], unsaved: float) -> tuple[int, bool]:
        """The signal to stop on, if any, and whether to save. All processes get the same answer."""
        is_last = self.step == self.schedule.steps
        if self.accelerator.num_processes > 1 and self.device.type == "cuda" and self.step % LOG_EVERY and not is_last:
            return 0, False  # Asking the others waits for the device.
        # The last validation may be long, so more than a little work is saved before it.
        patience = min(60 * self.operation.checkpoint_minutes, 30 if is_last else math.inf)
        stop, saves = self._most(max(signals, default=0), unsaved >= patience)
        return stop, bool(saves)

    def _most(self, *votes: int) -> list[int]:
        """The largest of each vote among the processes."""
        if self.accelerator.num_processes == 1:
            return list(votes)
        return self.accelerator.gather(torch.tensor([votes], dtype=torch.int64, device=self.device)).amax(0).tolist()

    def _log_losses(self) -> float:
        values = self.logbook.losses(self.step, self.stepper.meter, skips_overflows=self.precision.name == "fp16")
        scaling = self.precision.review(self.step, is_last=self.step == self.schedule.steps)
        self.logbook.write(self.step, {**values, "lr": self.schedule.rate(self.step - 1), **scaling})
        return values.get("loss", math.nan)

    def _validation_is_due(self) -> bool:
        every = self.method.validate_every or max(100, self.schedule.steps // 20)
        planned = self.step == self.schedule.steps or (self.step > 0 and self.step % every == 0)
        return planned and self.step > self._validated_step

    def _validate_if_due(self) -> None:
        if not self._validation_is_due():
            return
        if self.accelerator.is_main_process:
            validate = self.method.end if self.step == self.schedule.steps else self.method.validate
            metrics = self.precision.measure(self.method.eval(), partial(validate, self.step, self.run.folder))
            self.logbook.write(self.step, metrics)
            self.method.train()
        self.accelerator.wait_for_everyone()
        self._validated_step = self.step
        self.stepper.meter.restart()

    def save(self) -> None:
        if self.accelerator.is_main_process:
            self._write_checkpoint()
        self.accelerator.wait_for_everyone()

    def _write_checkpoint(self) -> None:
        self._saved_step = self.step  # First, so that a failed write is not tried again at once.
        notes = {"step": self.step, "seconds": self.seconds, "validated_step": self._validated_step}
        save_state(self.run.checkpoint, self.method, {**notes, **self.precision.notes()}, self.stepper.optimiser)
