"""One optimiser step."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from gkd_offline.devices.loading import Batch
from gkd_offline.devices.memory import unchanged_buffers
from gkd_offline.training.gradients import Accumulate, in_turn, side_by_side
from gkd_offline.training.meter import Meter
from gkd_offline.training.method import Method
from gkd_offline.training.optimiser import make_optimiser
from gkd_offline.training.precision import MixedPrecision
from gkd_offline.training.schedule import Schedule

Part = tuple[int, Batch]
"""A micro-batch, after its size."""


class Stepper:
    def __init__(self, method: Method, schedule: Schedule, accelerator: Accelerator, precision: MixedPrecision) -> None:
        self.method, self.schedule, self.accelerator, self.precision = method, schedule, accelerator, precision
        self.optimiser, self.meter = make_optimiser(method, schedule), Meter()

    def accumulation(self, lanes: int) -> AbstractContextManager[Accumulate]:
        model = self.accelerator.prepare(self.method)

        def forward(part: Part) -> Tensor:
            scaled, losses = self._forward(model, *part)
            self.meter.add(part[0], losses)
            return scaled

        if lanes > 1:
            return side_by_side(forward, model)
        return nullcontext(in_turn(forward, lambda: self.accelerator.no_sync(model)))

    def _forward(self, model: nn.Module, count: int, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        # Processes average their gradients, so this weights every sample of the batch equally.
        share = count * self.accelerator.num_processes / self.schedule.batch_size
        with self.precision.autocast():
            losses = model(batch)
        return self.precision.scaled(losses["loss"] * share), losses

    def step(self, number: int, accumulate: Accumulate, batches: Iterator[Batch], counts: list[int]) -> None:
        """Take a micro-batch of each of the sizes `counts`. Nothing here waits for the device."""
        self._seed(number)
        accumulate(self._tallied(self.meter.timed(batches), counts), len(counts))
        for group in self.optimiser.param_groups:
            group["lr"] = self.schedule.rate(number) * group["lr_scale"]
        self.precision.step(self.optimiser)
        self.optimiser.zero_grad()

    def rehearse(self, count: int, batch: Batch) -> bool:
        """A forward and backward pass that leaves no trace. Returns whether the gradients were finite."""
        try:
            with unchanged_buffers(self.method):
                self._forward(self.method, count, {**batch, "tally": self.method.tally(batch)})[0].backward()
            gradients = [parameter.grad for parameter in self.method.parameters() if parameter.grad is not None]
            return bool(nn.utils.get_total_norm(gradients, torch.inf).isfinite())
        finally:
            self.optimiser.zero_grad()

    def _seed(self, number: int) -> None:
        device = self.precision.device
        seed = np.random.SeedSequence([self.schedule.seed, number, self.accelerator.process_index])
        generator = (
            torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(int(seed.generate_state(1)[0]))

    def _tallied(self, batches: Iterator[Batch], counts: list[int]) -> Iterator[Part]:
        """If the method keeps a tally, all of a step's micro-batches are read before any is used."""
        first = next(batches)
        step: Iterable[Batch] = chain([first], islice(batches, len(counts) - 1))
        if (total := self.method.tally(first)) is not None:
            step = list(step)
            tallies: list[Any] = [total, *map(self.method.tally, step[1:])]
            total = self.accelerator.reduce(torch.stack(tallies).sum(0), "sum")
            for count, batch in zip(counts, step, strict=True):
                batch["tally"] = total * (count / self.schedule.batch_size)
        return zip(counts, step, strict=True)
