"""Batches of labelled crops."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gkd_offline.data.augment import colour_jitter, random_crop
from gkd_offline.data.classes import IGNORE
from gkd_offline.data.corruption import draw_corruption, stack_corruptions
from gkd_offline.data.tiles import Sample
from gkd_offline.devices.loading import Batch
from gkd_offline.heads.head import Labels
from gkd_offline.training.sampler import Draw


@dataclass(frozen=True)
class CropMaker:
    samples: Sequence[Sample]
    crop: int
    short_side: int | None
    seed: int
    corrupt: float = 0
    zoom: float = 1
    """Enlarges the images and the crop alike, which gives the same fields of view in more detail."""

    def __call__(self, draws: list[Draw]) -> Batch:
        pixels, labels, colours, seeds, corruptions = [], [], [], [], []
        for draw in draws:
            rng, (image, mask) = draw.generator(self.seed), self.samples[draw.sample].read()
            short_side = round(self.zoom * (self.short_side or min(image.size)))
            crop, target = random_crop(image, mask, round(self.zoom * self.crop), short_side, rng)
            pixels.append(crop)
            labels.append(target)
            colours.append(colour_jitter(rng))
            seeds.append(int(rng.integers(2**62)))
            if self.corrupt:
                corruptions.append(draw_corruption(rng, self.corrupt))
        return {
            "pixels": torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2),
            "labels": torch.from_numpy(np.stack(labels)),
            "present": [torch.from_numpy(np.flatnonzero(np.bincount(target.ravel())[:IGNORE])) for target in labels],
            "seeds": seeds,
            "colour": torch.from_numpy(np.stack(colours)),
            **({"corruption": stack_corruptions(corruptions)} if corruptions else {}),
        }


def labels_of(batch: Batch) -> Labels:
    return Labels(batch["labels"], batch["present"], batch["seeds"])
