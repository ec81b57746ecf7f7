"""A run's length, batch and learning rate."""

import math
from dataclasses import dataclass
from typing import Literal

from gkd_offline.settings.training import OptimiserName, ScheduleSettings

COSINE_FLOOR = 1e-5
POLYNOMIAL_POWER = 0.9
# Adam's first updates all point one way, and do ten times the harm of later ones. Even a tiny run must ramp up.
GENTLE_STEPS = 20
Decay = Literal["cosine", "polynomial"]


@dataclass(frozen=True)
class Schedule:
    """A run's length, batch, learning rate and optimiser, with nothing left to choose."""

    steps: int
    batch_size: int
    lr: float
    warmup_steps: int = 0
    weight_decay: float = 0.05
    decay: Decay = "cosine"
    optimiser: OptimiserName = "adamw"
    seed: int = 0

    def rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.lr * (step + 1) / (self.warmup_steps + 1)
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        if self.decay == "polynomial":
            return self.lr * (1 - done) ** POLYNOMIAL_POWER
        floor = min(COSINE_FLOOR, self.lr)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * done)) / 2


def make_schedule(
    wanted: ScheduleSettings, steps: int, batch_size: int, lr: float, decay: Decay, tunes: bool
) -> Schedule:
    """`lr` is the rate to take if the user gave none. `tunes` says whether trained weights will change."""
    least = GENTLE_STEPS if tunes and wanted.lr is None else 0
    warmup = min(1000, max(least, round(0.03 * steps))) if wanted.warmup_steps is None else wanted.warmup_steps
    rate = wanted.lr or float(f"{lr:.3g}")
    return Schedule(steps, batch_size, rate, warmup, wanted.weight_decay, decay, seed=wanted.seed)
