"""What a head offers. The defaults suit one that gives a map of class logits."""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.data.classes import IGNORE
from gkd_offline.encoders.encoder import Features, resize_map


class EncoderShape(Protocol):
    width: int
    map_widths: list[int]
    patch: int


class Labels(NamedTuple):
    pixels: Tensor
    """(B, H, W) uint8 classes, with 255 where there is none."""
    present: list[Tensor]
    """Each image's classes. The loader finds them, which spares a wait for the device."""
    seeds: list[int]
    """For all that a loss draws at random about each image."""


class Head(nn.Module):
    """Built as `Class(encoder, classes)`, from an `EncoderShape` and a count of classes. Only `forward` is needed."""

    reads_maps = False
    """Whether it needs `Features.maps`."""
    light = True
    """A light head is fitted alone before an encoder trains, and is validated on whole images."""
    lr_gain = 1.0
    """Its learning rate, as a multiple of Mask2Former's."""
    undecayed: tuple[str, ...] = ()
    """How the names end of the weights that get no decay, beside norms and biases."""
    label_step = 1
    """The default loss reads every so-manyth row and column of the labels."""

    def forward(self, features: Features) -> Any:
        """By default (B, K, h, w) logits, at any resolution."""
        raise NotImplementedError

    def scores(self, output: Any) -> Tensor:
        """(B, K, h, w) in fp32. They are resized and averaged over windows, and the largest wins."""
        return output.float()

    def probabilities(self, scores: Tensor) -> Tensor:
        return scores.softmax(1)

    def comparable(self, scores: Tensor) -> Tensor:
        """Scores that may be averaged over scales, which logits may not."""
        return self.probabilities(scores)

    def tally(self, labels: Labels) -> Tensor:
        """Counts that the loss divides by, which add up over images. By default the pixels of each value."""
        values = self._read(labels).flatten()
        return values.new_zeros(IGNORE + 1, dtype=torch.float32).index_add_(0, values, torch.ones_like(values).float())

    def loss(self, output: Any, labels: Labels, tally: Tensor) -> dict[str, Tensor]:
        """Named means, of which "loss" is minimised. By default cross-entropy in which rare classes weigh more.

        `tally` is that of the step's whole batch, scaled to these images' share of it. Dividing by it, and not by
        their own counts, makes the loss the same however the batch is split.
        """
        wanted, logits = self._read(labels), self.scores(output)
        counts = tally[: logits.shape[1]]
        weights = (counts + 0.002 * tally.sum()).rsqrt()
        logits = resize_map(logits, wanted.shape[1:])
        total = F.cross_entropy(logits, wanted, weights, ignore_index=IGNORE, reduction="sum")
        return {"loss": total / (weights * counts).sum().clamp(min=1e-6)}

    def _read(self, labels: Labels) -> Tensor:
        step = self.label_step
        return labels.pixels[:, step // 2 :: step, step // 2 :: step].long()
