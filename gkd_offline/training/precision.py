"""A run's precision. fp16 needs a loss scale, skips the steps that overflow, and gives way if they go on."""

import logging
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from gkd_offline.devices.runtime import autocast, pick_precision, wider_precision
from gkd_offline.errors import GkdError
from gkd_offline.settings.base import Precision
from gkd_offline.training.checkpoint import changing_state
from gkd_offline.training.method import Metrics

log = logging.getLogger(__name__)
TRIED_SCALES = (2.0**16, 2.0**13, 2.0**10, 2.0**7, 2.0**4)
MARGIN = 4
"""Later batches have larger gradients than the one that a scale was tried on."""
LEAST_SCALE, MOST_SKIPS_IN_A_ROW = 1, 4


class Diverged(GkdError):
    """The weights are not worth a checkpoint."""


class MixedPrecision:
    def __init__(self, wanted: Precision, device: torch.device) -> None:
        self.device, self.name = device, pick_precision(wanted, device)
        self._began_in_fp16 = self.needs_calibration = self.name == "fp16"
        self._use_scale(TRIED_SCALES[0])
        self._one, self._skipped = torch.ones((), device=device), torch.zeros((), dtype=torch.int64, device=device)
        self._reviewed_step = self._reviewed_skips = self._skips_in_a_row = 0

    def _use_scale(self, scale: float) -> None:
        self.scaler = torch.GradScaler(self.device.type, scale, enabled=self.name == "fp16")

    def autocast(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.name)

    def scaled(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss)

    def calibrate(self, gradients_are_finite: Callable[[], bool]) -> None:
        """Find a scale by trial. The scaler alone would find it by skipping the first steps."""
        for scale in TRIED_SCALES:
            self._use_scale(scale)
            if gradients_are_finite():
                self._use_scale(scale / MARGIN)
                break
        else:
            self._widen("The first batch overflows")
        self.needs_calibration = False

    def step(self, optimiser: torch.optim.Optimizer) -> None:
        """A skipped step lowers the scale, which is how it is counted without a wait for the device."""
        before = self.scaled(self._one)
        self.scaler.step(optimiser)
        self.scaler.update()
        if self.name == "fp16":
            self._skipped += self.scaled(self._one) < before

    def review(self, step: int, is_last: bool) -> Metrics:
        """Read the scale and the skips, and leave fp16 if it fails. Every process reads the same."""
        if not self._began_in_fp16:
            return {}
        scale, skipped = self.scaler.get_scale(), int(self._skipped)
        if is_last and skipped == step:
            raise Diverged("Every step overflowed in fp16 and was skipped. Repeat the command with --precision bf16.")
        steps, skips = step - self._reviewed_step, skipped - self._reviewed_skips
        self._skips_in_a_row = self._skips_in_a_row + skips if skips == steps else 0
        self._reviewed_step, self._reviewed_skips = step, skipped
        if self.name == "fp16" and (scale < LEAST_SCALE or self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW):
            self._widen(f"{skipped} of {step} steps were skipped, as they overflow")
        return {"loss_scale": scale, "skipped_steps": skipped}

    def _widen(self, cause: str) -> None:
        self.name = wider_precision(self.name, self.device) or self.name
        self._use_scale(1)
        log.warning("%s in fp16, so the run goes on in %s.", cause, self.name)

    def measure(self, model: nn.Module, work: Callable[[], Metrics]) -> Metrics:
        """Run a method's `begin` or `validate`. If fp16 spoils its figures or its weights, run it again wider."""
        if self.name != "fp16":
            with self.autocast():
                return work()
        before = {name: value.to("cpu", copy=True) for name, value in changing_state(model).items()}
        try:
            with self.autocast():
                metrics = work()
            if _is_finite(model) and all(map(math.isfinite, metrics.values())):
                return metrics
        except GkdError:  # Scoring refuses weights that a warm start has spoilt.
            if _is_finite(model):
                raise
        model.load_state_dict({**model.state_dict(), **before})
        with autocast(self.device, wider_precision(self.name, self.device) or self.name):
            return work()

    def notes(self) -> dict[str, Any]:
        """For a checkpoint."""
        widened = self._began_in_fp16 and self.name != "fp16"
        return {"scaler": self.scaler.state_dict(), "skipped_steps": int(self._skipped), "widened": widened}

    def resume(self, notes: dict[str, Any]) -> None:
        self._reviewed_step, self._reviewed_skips = notes["step"], notes.get("skipped_steps", 0)
        self._skipped.fill_(self._reviewed_skips)
        if self.name == "fp16" and notes.get("widened"):
            self._widen("Earlier steps overflowed")
        elif notes["scaler"]:
            self.scaler.load_state_dict(notes["scaler"])
        self.needs_calibration = self.name == "fp16" and not notes["scaler"]


def _is_finite(model: nn.Module) -> bool:
    return bool(torch.stack([value.isfinite().all() for value in changing_state(model).values()]).all())
