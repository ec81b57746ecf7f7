"""Fitting a light head on a frozen encoder in seconds: each crop is encoded once, and used many times."""

from collections.abc import Callable

import torch
from torch import Tensor

from gkd_offline.devices.loading import to_device
from gkd_offline.devices.warm_up import warm_up
from gkd_offline.encoders.encoder import Features
from gkd_offline.heads.head import Head, Labels
from gkd_offline.methods.segmentation.crops import CropMaker, labels_of
from gkd_offline.training.sampler import Sampler

BATCH, MOST_CROPS, CROPS_AN_IMAGE = 4, 384, 4


def probe(head: Head, encode: Callable[[Tensor], Features], crops: CropMaker, device: torch.device) -> None:
    count = min(MOST_CROPS, CROPS_AN_IMAGE * len(crops.samples))
    sampler, batches = Sampler(len(crops.samples), BATCH, crops.seed + 1), []
    for step in range(count // BATCH):
        batch = to_device(crops(sampler.share(step)), device)
        with torch.no_grad():
            tokens, maps, grid, pixels = encode(batch["pixels"])
        batches.append((Features(tokens.float(), [part.float() for part in maps], grid, pixels), labels_of(batch)))

    def loss(batch: tuple[Features, Labels]) -> Tensor:
        features, labels = batch
        return head.loss(head(features), labels, head.tally(labels))["loss"]

    warm_up(head, loss, batches, passes=5)
