"""A model's forward passes, whose scores are always finite and whose batches always fit."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gkd_offline.devices.frozen import ready_twin
from gkd_offline.devices.runtime import DTYPES, autocast, inference_batch, pick_precision, wider_precision
from gkd_offline.devices.shrinking import Shrinking
from gkd_offline.encoders.encoder import Encoder
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.errors import GkdError
from gkd_offline.heads.segmenter import Segmenter
from gkd_offline.settings.base import Precision

log = logging.getLogger(__name__)
_CURE = "Try a smaller --image-size, --inference windows, or --device cpu."


class Passes:
    def __init__(self, model: Segmenter, precision: Precision, batch_size: int | None) -> None:
        self.model, self.device = model, model.encoder.mean.device
        self.precision, self._wanted = pick_precision(precision, self.device), batch_size
        self._batches: dict[torch.Size, Shrinking] = {}
        self._twins: dict[Precision, Encoder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_twins": {}}  # Packed weights cannot be copied or sent to another process.

    def batch(self, shape: torch.Size) -> Shrinking:
        """How many pictures of this (3, H, W) shape go through together."""
        if shape not in self._batches:
            tokens = max(1, 2 * shape[1:].numel() // self.model.card.patch**2)
            self._batches[shape] = Shrinking(self._wanted or inference_batch(self.device, tokens), _CURE)
        return self._batches[shape]

    def __call__(self, pictures: Sequence[Tensor]) -> list[Tensor]:
        """The (K, h, w) coarse scores of each of some pictures of one shape."""
        parts = self.batch(pictures[0].shape).map(lambda rows: self._finite(pictures[rows]), len(pictures))
        return [scores for part in parts for scores in part]

    def _finite(self, pictures: Sequence[Tensor]) -> Tensor:
        while not (scores := self._unchecked(pictures)).sum().isfinite():
            if (wider := wider_precision(self.precision, self.device)) is None:
                raise GkdError("The model's scores are not finite even in fp32. Its weights are damaged.")
            log.warning("The model overflows in %s, so it runs in %s.", self.precision, wider)
            self.precision = wider
        return scores

    def _unchecked(self, pictures: Sequence[Tensor]) -> Tensor:
        with torch.no_grad(), autocast(self.device, self.precision):
            return self.model.coarse_scores(torch.stack(list(pictures)).float(), self._encoder())

    def _encoder(self) -> Encoder:
        if self.precision == "fp32" or not isinstance(self.model.encoder, VitEncoder):
            return self.model.encoder
        if self.precision not in self._twins:
            self._twins = {self.precision: ready_twin(self.model.encoder, DTYPES[self.precision])}
        return self._twins[self.precision]
