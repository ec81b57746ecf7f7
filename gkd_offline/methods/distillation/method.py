"""A student with its loss."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor, nn

from gkd_offline.data.corruption import student_input
from gkd_offline.devices.loading import Batch, to_device
from gkd_offline.devices.runtime import inference_batch
from gkd_offline.encoders.encoder import ENCODER, Encoder, Masking
from gkd_offline.evaluation.pictures import pca_colours
from gkd_offline.files import write_bytes
from gkd_offline.losses.loss import Loss, Tokens
from gkd_offline.losses.ridge import Ridge
from gkd_offline.methods.distillation.lessons import Lessons
from gkd_offline.methods.views import BatchMaker
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.method import Method, Metrics, Treatment
from gkd_offline.training.record import PICTURES
from gkd_offline.training.sampler import Draw, Sampler, first_draws

SHOWN, PROBED_TOKENS = 4, 8192
# A student is clearly worse once it has lost this share of what it explained of the teacher. A copy of the teacher
# loses a tenth to masks and corruption, and is no worse for it. A wrecked one loses most.
LOST_SHARE, LEAST_RISE = 0.25, 0.1


class Distillation(Method):
    def __init__(self, student: Encoder, loss: Loss, lessons: Lessons, settings: DistillSettings) -> None:
        super().__init__()
        self.student, self.loss = student, loss
        self.mask_token = nn.Parameter(torch.zeros_like(student.mask_token))
        self.lessons, self.samples, self.warm_start = lessons, len(lessons.train), settings.warm_start
        self.thread_safe = loss.thread_safe and not student.learns_statistics
        masked_target, corrupt = settings.mask_target == "masked", settings.corrupt or 0
        self.maker = BatchMaker(lessons.train, lessons.spec, loss.masks, masked_target, settings.photometric, corrupt)
        self._clean = BatchMaker(lessons.train, lessons.spec)
        self._held_out = replace(self._clean, views=lessons.held_out)

    def make_batch(self, draws: list[Draw]) -> Batch:
        return self.maker(draws)

    def tokens(self, batch: Batch) -> Tokens:
        """Only the M masked images take a second student pass. The others reuse their first."""
        pixels, mask, teacher = student_input(batch["pixels"], batch), batch["mask"], self.lessons.targets(batch)
        count, masked = len(pixels), len(mask)
        # The masked copies go last and the masked originals first, so both terms' inputs are plain slices.
        masking = Masking(torch.cat([mask.new_zeros(count, mask.shape[1]), mask]), self.mask_token)
        student = self.student(torch.cat([pixels, pixels[:masked]]), masking).tokens
        if not self.loss.masks:
            return Tokens(student, teacher)
        masked_teacher = teacher[masked:] if len(teacher) > count else teacher.roll(-masked, 0)
        return Tokens(student[:count], teacher[:count], student[masked:], masked_teacher)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.loss(self.tokens(batch))

    def treatment(self, name: str, parameter: nn.Parameter) -> Treatment:
        usual = super().treatment(name, parameter)
        return Treatment(usual.decays or name == "mask_token", hidden=usual.hidden and name.startswith("student."))

    def _stream(self, maker: BatchMaker, draws: list[Draw]) -> Iterator[Tokens]:
        device = self.mask_token.device
        size = 2 * inference_batch(device, 3 * maker.spec.patches)
        for start in range(0, len(draws), size):
            with torch.no_grad():
                tokens = self.tokens(to_device(maker(draws[start : start + size]), device))
            yield tokens

    def _sample(self, count: int) -> list[Draw]:
        return Sampler(self.samples, min(self.samples, count), self.lessons.spec.seed + 1).share(0)

    def _held_out_tokens(self) -> Iterator[Tokens]:
        return self._stream(self._held_out, first_draws(len(self._held_out.views)))

    def _probe_error(self) -> float:
        """The error of a fresh linear fit. Unlike the loss's own layers, it tells of the student alone."""
        ridge, draws = Ridge(), self._sample(max(32, min(128, PROBED_TOKENS // self.lessons.spec.patches)))
        spared = 0 if len(self._held_out.views) else len(draws) // 4
        for tokens in self._stream(self._clean, draws[spared:]):
            ridge.add(tokens.student[:, 1:], tokens.teacher[:, 1:])
        weight, bias = ridge.solve()
        tested = (
            self._held_out_tokens() if len(self._held_out.views) else self._stream(self._clean, draws[: spared or 1])
        )
        return _error((F.linear(ridge.normalised(own.student[:, 1:]), weight, bias), own) for own in tested)

    def begin(self, folder: Path) -> Metrics:
        parts = (self._sample(64)[first::4] for first in range(min(4, self.samples)))
        self.student.settle(self._clean(draws)["pixels"].to(self.mask_token.device) for draws in parts)
        if self.warm_start:
            count = max(64, min(256, 2**16 // self.lessons.spec.patches))
            self.loss.warm_start(self._stream(self.maker, self._sample(count)))
        return self.end(0, folder)

    def validate(self, step: int, folder: Path) -> Metrics:
        return self._held_out_error(self._probe_error)

    def end(self, step: int, folder: Path) -> Metrics:
        probed = self._probe_error()
        return {**self._held_out_error(lambda: probed), "probe_error": probed}

    @torch.no_grad()
    def _held_out_error(self, probe: Callable[[], float]) -> Metrics:
        """The relative squared error of the teacher's patches, as the loss predicts them, or else as `probe` does."""
        if not len(self._held_out.views):
            return {}
        predictions = ((self.loss.predict(tokens), tokens) for tokens in self._held_out_tokens())
        first = next(predictions)
        return {"held_out_error": probe() if first[0] is None else _error(chain([first], predictions))}

    def setback(self, history: list[Metrics]) -> str | None:
        first, last = (_series(history, "probe_error")[index] for index in (0, -1))
        if last <= first + max(LOST_SHARE * (1 - first), LEAST_RISE * max(1, first)):
            return None
        return f"the error of a linear fit to the teacher's tokens went from {first:.2f} to {last:.2f}"

    def save(self, folder: Path, history: list[Metrics]) -> dict[str, Any]:
        self._save_pictures(folder)
        self.student.cpu().save(folder / ENCODER)
        errors = _series(history, "held_out_error")
        return {"first_error": errors[0], "held_out_error": errors[-1]} if errors else {}

    @torch.no_grad()
    def _save_pictures(self, folder: Path) -> None:
        """A few views with both models' principal components, so that a report needs neither cache nor teacher."""
        shown, spec = self._held_out if len(self._held_out.views) else self._clean, self.lessons.spec
        batch = to_device(shown(first_draws(min(SHOWN, len(shown.views)))), self.mask_token.device)
        tokens = self.tokens(batch)
        colours = pca_colours(tokens.teacher[:, 1:], tokens.student[:, 1:], spec.size // spec.patch)
        pictures = {"pixels": batch["pixels"], "teacher": colours[0], "student": colours[1]}
        write_bytes(folder / PICTURES, save({name: value.cpu().contiguous() for name, value in pictures.items()}))


def _error(predictions: Iterable[tuple[Any, Tokens]]) -> float:
    error = energy = 0.0
    for patches, tokens in predictions:
        error += float((patches - tokens.teacher[:, 1:]).square().sum())
        energy += float(tokens.teacher[:, 1:].square().sum())
    return error / energy


def _series(history: list[Metrics], key: str) -> list[float]:
    return [line[key] for line in history if key in line]
