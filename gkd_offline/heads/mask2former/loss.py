"""The losses of the segmentation heads."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.data.classes import IGNORE
from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import resize_map
from gkd_offline.heads.mask2former.head import MaskPrediction
from gkd_offline.heads.mask2former.matching import (
    CLASS_WEIGHT,
    DICE_WEIGHT,
    MASK_WEIGHT,
    assign,
    dice,
    matching_cost,
    sample_points,
)

NO_OBJECT_WEIGHT = 0.1
OVERSAMPLING, IMPORTANCE = 3, 0.75


def point_count(crop: int) -> int:
    """The paper's 12,544 points at 512 px, and the same density at other crops."""
    return round(12544 * (crop / 512) ** 2)


def linear_loss(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Cross-entropy of (B, K, h, w) logits on (B, H, W) labels. Rare classes weigh more, as in mIoU."""
    step = max(1, labels.shape[-1] // logits.shape[-1] // 4)
    labels = labels[:, step // 2 :: step, step // 2 :: step].long()
    flat = labels.flatten()
    counts = logits.new_zeros(IGNORE + 1, dtype=torch.float32).index_add_(0, flat, torch.ones_like(flat).float())
    counts = counts[: logits.shape[1]]
    weights = (counts + 0.002 * flat.numel()).rsqrt()
    logits = resize_map(logits.float(), labels.shape[-1])
    total = F.cross_entropy(logits, labels, weights, ignore_index=IGNORE, reduction="sum")
    return {"loss": total / (weights * counts).sum().clamp(min=1e-6)}


def mask_loss(
    prediction: MaskPrediction, labels: Tensor, present: list[Tensor], points: int, ignored_as_negative: bool
) -> dict[str, Tensor]:
    """Mask2Former's weighted terms, summed over all decoder outputs.

    labels (B, H, W). `present` lists each image's classes; the loader finds them, which spares a sync here.
    """
    logits = prediction.classes.float()
    batch, layers, queries, outputs = logits.shape
    # One map for each class of an image, and a last one that marks its labelled pixels.
    targets = [
        torch.cat([label == ids[:, None, None], ((label != IGNORE) | ignored_as_negative)[None]]).float()
        for label, ids in zip(labels, present, strict=True)
    ]
    with torch.no_grad():
        costs = [_costs(prediction, image, targets[image], present[image], points) for image in range(batch)]
    wanted = torch.full((batch, layers, queries), outputs - 1, device=labels.device)
    bce = overlap = 0 * prediction.embeddings.float().sum()  # Keeps the graph whole if nothing is labelled.
    images = zip(prediction.embeddings, prediction.features, assign(costs), strict=True)
    for image, (embeddings, features, (query, target)) in enumerate(images):
        if target.numel():
            wanted[image].scatter_(1, query, present[image][target])
            chosen = embeddings.take_along_dim(query[..., None], 1).take_along_dim(target.argsort()[..., None], 1)
            masks = (chosen @ features.flatten(1)).unflatten(-1, features.shape[1:])
            with full_precision(labels.device):
                terms = _point_losses(masks.float(), targets[image], target.sort().values, points)
            bce, overlap = bce + terms[0], overlap + terms[1]
    class_weights = torch.where(wanted == outputs - 1, NO_OBJECT_WEIGHT, 1.0)
    entropy = F.cross_entropy(logits.movedim(-1, 1), wanted, reduction="none")
    count = max(1, sum(len(ids) for ids in present))
    weighted = {
        "class": CLASS_WEIGHT * ((entropy * class_weights).sum((0, 2)) / class_weights.sum((0, 2))).sum(),
        "bce": MASK_WEIGHT * bce / count,
        "dice": DICE_WEIGHT * overlap / count,
    }
    return {"loss": torch.stack(list(weighted.values())).sum(), **weighted}


def _costs(prediction: MaskPrediction, image: int, targets: Tensor, ids: Tensor, points: int) -> Tensor:
    """(L, Q, T) matching costs. Sampling the features once gives every layer's masks at those points."""
    probabilities = prediction.classes[image].float().softmax(-1)[..., ids]
    if not len(ids):
        return probabilities
    where = torch.rand(1, points, 2, device=targets.device)
    features = sample_points(prediction.features[image, None].float(), where)[0].to(prediction.features.dtype)
    sampled, valid = sample_points(targets[None, :-1], where)[0], _nearest(targets[-1], where[0])
    # A GPU takes all layers in one go. A CPU is faster with one at a time, which stays in its cache.
    group = len(probabilities) if targets.is_cuda else 1
    costs = []
    for embeddings, chance in zip(prediction.embeddings[image].split(group), probabilities.split(group), strict=True):
        logits = (embeddings.flatten(0, 1) @ features).float()
        with full_precision(targets.device):
            costs.append(matching_cost(chance.flatten(0, 1), logits, sampled, valid))
    return torch.cat(costs).view_as(probabilities)


def _nearest(plane: Tensor, points: Tensor) -> Tensor:
    """The values of a square (H, H) map at (..., 2) points."""
    x, y = (points * len(plane)).long().clamp_(max=len(plane) - 1).unbind(-1)
    return plane.take(y * len(plane) + x)


def _point_losses(masks: Tensor, targets: Tensor, matched: Tensor, points: int) -> tuple[Tensor, Tensor]:
    """BCE and dice, summed over (L, M, h, w) mask logits whose targets are numbered in (L, M) `matched`."""
    layers, count = matched.shape
    masks = masks.flatten(0, 1)[:, None]
    with torch.no_grad():
        where = torch.rand(len(masks), OVERSAMPLING * points, 2, device=masks.device)
        doubtful = sample_points(masks, where)[:, 0].abs().topk(int(IMPORTANCE * points), largest=False, sorted=False)
        anywhere = torch.rand(len(masks), points - int(IMPORTANCE * points), 2, device=masks.device)
        where = torch.cat([where.take_along_dim(doubtful.indices[..., None], 1), anywhere], 1)
        if count == len(targets) - 1:  # Every layer has every target, in order: sample each map once.
            by_target = where.view(layers, count, points, 2).transpose(0, 1).flatten(1, 2)
            wanted = sample_points(targets[:-1, None], by_target).view(count, layers, points).transpose(0, 1)
        else:
            by_layer = zip(matched, where.split(count), strict=True)
            wanted = torch.stack([sample_points(targets[ids, None], spots) for ids, spots in by_layer])
        wanted = wanted.reshape(-1, points)
        valid = _nearest(targets[-1], where)
    logits = sample_points(masks, where)[:, 0]
    bce = F.binary_cross_entropy_with_logits(logits, wanted, valid, reduction="none").sum(1)
    predicted = logits.sigmoid() * valid
    overlap = dice((predicted * wanted).sum(1), predicted.sum(1), (wanted * valid).sum(1))
    return (bce / valid.sum(1).clamp(min=1)).sum(), overlap.sum()
