"""Hungarian matching of queries to the classes in each image, for all decoder layers at once."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

CLASS_WEIGHT, MASK_WEIGHT, DICE_WEIGHT = 2.0, 5.0, 5.0


def sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples of (B, C, H, W) maps at (B, P, 2) points in the unit square: (B, C, P)."""
    return F.grid_sample(maps, 2 * points[:, :, None] - 1, align_corners=False)[..., 0]


def dice(overlap: Tensor, predicted: Tensor, wanted: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (predicted + wanted + 1)


def matching_cost(probabilities: Tensor, logits: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """The (Q, T) cost of giving each target to each query.

    probabilities (Q, T) of the targets' classes. logits (Q, P), targets (T, P) and the weights valid (P)
    are at the same points.
    """
    weighted = torch.cat([targets * valid, valid[None]]).T
    # BCE(x, y) = softplus(x) - x * y, so every pair's loss comes from one sum and one product.
    bce = ((F.softplus(logits) @ valid)[:, None] - logits @ weighted[:, :-1]) / valid.sum().clamp(min=1)
    sums = logits.sigmoid() @ weighted
    overlap = dice(sums[:, :-1], sums[:, -1:], weighted[:, :-1].sum(0))
    return MASK_WEIGHT * bce + DICE_WEIGHT * overlap - CLASS_WEIGHT * probabilities


def assign(costs: list[Tensor]) -> list[Tensor]:
    """For each image's (L, Q, T) costs, the (2, L, min(Q, T)) matched queries and targets.

    This is the training step's one wait for the device.
    """
    sizes = [cost.shape[-1] for cost in costs]
    joined = torch.cat(costs, -1).nan_to_num(1e6, 1e6, -1e6).cpu()
    matches = [
        np.array([linear_sum_assignment(layer) for layer in cost.numpy()]).swapaxes(0, 1)
        for cost in joined.split(sizes, -1)
    ]
    moved = torch.from_numpy(np.concatenate(matches, -1)).to(costs[0].device, non_blocking=True)
    return list(moved.split([match.shape[-1] for match in matches], -1))
