"""Hungarian matching of queries to the classes in each image, for all images and decoder layers at once."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.devices.runtime import full_precision
from gkd_offline.heads.mask2former.prediction import MaskPrediction
from gkd_offline.heads.mask2former.targets import Targets, sample_points

CLASS_WEIGHT, MASK_WEIGHT, DICE_WEIGHT = 2.0, 5.0, 5.0


def dice(overlap: Tensor, predicted: Tensor, wanted: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (predicted + wanted + 1)


@torch.no_grad()
def match(prediction: MaskPrediction, targets: Targets, points: int) -> Tensor:
    """The (B, T, L) query of each target in each layer. It is Q for padding, and for a target that got none."""
    classes, embeddings, features = prediction
    where = torch.stack([torch.rand(points, 2, generator=own, device=features.device) for own in targets.generators])
    where = 2 * where - 1
    # Sampling the features once gives every layer's masks at those points.
    features = sample_points(features.float(), where).to(features.dtype)
    wanted, valid = sample_points(targets.masks, where), targets.valid_at(where)
    # A GPU takes all layers in one go. A CPU is faster with one at a time, which stays in its cache.
    together = embeddings.split(embeddings.shape[1] if embeddings.is_cuda else 1, 1)
    costs = torch.cat([_mask_costs(part.flatten(1, 2) @ features, wanted, valid) for part in together], 1)
    chances = classes.float().softmax(-1).take_along_dim(targets.classes[:, None, None], -1)
    return _assign(costs.view_as(chances) - CLASS_WEIGHT * chances, targets.counts)


def _mask_costs(logits: Tensor, wanted: Tensor, valid: Tensor) -> Tensor:
    """(B, Q, T), from logits (B, Q, P), targets (B, T, P) and the weights valid (B, 1, P) at the same points."""
    with full_precision(logits.device):
        logits, weighted = logits.float(), torch.cat([wanted * valid, valid], 1).mT
        areas = weighted.sum(1, keepdim=True)
        # BCE(x, y) = softplus(x) - x * y, so every pair's loss comes from two products.
        bce = (F.softplus(logits) @ valid.mT - logits @ weighted[..., :-1]) / areas[..., -1:].clamp(min=1)
        sums = logits.sigmoid() @ weighted
        return MASK_WEIGHT * bce + DICE_WEIGHT * dice(sums[..., :-1], sums[..., -1:], areas[..., :-1])


def _assign(costs: Tensor, counts: Sequence[int]) -> Tensor:
    """From (B, L, Q, T) costs. This is the training step's one wait for the device."""
    from scipy.optimize import linear_sum_assignment  # Only training needs it.

    table = costs.nan_to_num(1e6, 1e6, -1e6).cpu().numpy()
    batch, layers, queries, most = table.shape
    matched = np.full((batch, most, layers), queries)
    for image, layer in np.ndindex(batch, layers):
        query, target = linear_sum_assignment(table[image, layer, :, : counts[image]])
        matched[image, target, layer] = query
    return torch.from_numpy(matched).to(costs.device, non_blocking=True)
