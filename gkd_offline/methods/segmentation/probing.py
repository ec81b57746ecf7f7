"""Fitting a light head on a frozen encoder in seconds: each crop is encoded once, and used many times."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gkd_offline.devices.loading import to_device
from gkd_offline.devices.warm_up import warm_up
from gkd_offline.encoders.encoder import Features
from gkd_offline.heads.head import Head, Labels
from gkd_offline.methods.segmentation.crops import CropMaker, labels_of
from gkd_offline.training.sampler import Sampler

BATCH, MOST_CROPS, CROPS_AN_IMAGE = 4, 256, 4
Encoded = tuple[Features, Labels]
Term = Callable[[], Tensor]


@torch.no_grad()
def encoded_crops(encode: Callable[[Tensor], Features], crops: CropMaker, device: torch.device) -> list[Encoded]:
    count = min(MOST_CROPS, CROPS_AN_IMAGE * len(crops.samples))
    sampler, batches = Sampler(len(crops.samples), BATCH, crops.seed + 1), []
    for step in range(count // BATCH):
        batch = to_device(crops(sampler.share(step)), device)
        batches.append((encode(batch["pixels"]).in_fp32(), labels_of(batch)))
    return batches


def fit_head(head: Head, batches: Sequence[Encoded], passes: int = 5, extra: Sequence[Term] = ()) -> None:
    """The `extra` terms take turns in joining the labels' loss."""

    def loss(number: int) -> Tensor:
        features, labels = batches[number]
        labelled = head.loss(head(features), labels, head.tally(labels))["loss"]
        return labelled + extra[number % len(extra)]() if extra else labelled

    warm_up(head, loss, range(len(batches)), passes)
