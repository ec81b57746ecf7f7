"""Mask2Former's loss, on points of the matched masks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.data.classes import IGNORE
from gkd_offline.devices.runtime import full_precision
from gkd_offline.heads.head import Labels
from gkd_offline.heads.mask2former.matching import (
    CLASS_WEIGHT,
    DICE_WEIGHT,
    MASK_WEIGHT,
    assign,
    dice,
    matching_cost,
    sample_points,
)
from gkd_offline.heads.mask2former.prediction import MaskPrediction

NO_OBJECT_WEIGHT = 0.1
OVERSAMPLING, IMPORTANCE = 3, 0.75


def point_count(pixels: int) -> int:
    """The paper's 12,544 points for 512 x 512 pixels, and the same density for others."""
    return round(12544 * pixels / 512**2)


def mask_tally(labels: Labels, queries: int) -> Tensor:
    """The number of masks, and the summed class weights of one decoder output's queries."""
    counts = [len(ids) for ids in labels.present]
    matched = sum(min(count, queries) for count in counts)
    weights = matched + NO_OBJECT_WEIGHT * (len(counts) * queries - matched)
    return torch.tensor([sum(counts), weights]).to(labels.pixels.device, non_blocking=True)


def mask_loss(
    prediction: MaskPrediction, labels: Labels, tally: Tensor, points: int, ignored_as_negative: bool
) -> dict[str, Tensor]:
    """The weighted terms, summed over all decoder outputs."""
    present, device = labels.present, labels.pixels.device
    generators = [torch.Generator(device).manual_seed(seed) for seed in labels.seeds]
    logits = prediction.classes.float()
    batch, layers, queries, outputs = logits.shape
    # One map for each class of an image, and a last one that marks its labelled pixels.
    targets = [
        torch.cat([label == ids[:, None, None], ((label != IGNORE) | ignored_as_negative)[None]]).float()
        for label, ids in zip(labels.pixels, present, strict=True)
    ]
    with torch.no_grad():
        costs = [
            _costs(prediction, image, targets[image], present[image], points, generators[image])
            for image in range(batch)
        ]
    wanted = torch.full((batch, layers, queries), outputs - 1, device=device)
    bce = overlap = 0 * prediction.embeddings.float().sum()  # Keeps the graph whole if nothing is labelled.
    images = zip(prediction.embeddings, prediction.features, assign(costs), strict=True)
    for image, (embeddings, features, (query, target)) in enumerate(images):
        if target.numel():
            wanted[image].scatter_(1, query, present[image][target])
            chosen = embeddings.take_along_dim(query[..., None], 1).take_along_dim(target.argsort()[..., None], 1)
            masks = (chosen @ features.flatten(1)).unflatten(-1, features.shape[1:])
            with full_precision(device):
                terms = _point_losses(masks.float(), targets[image], target.sort().values, points, generators[image])
            bce, overlap = bce + terms[0], overlap + terms[1]
    class_weights = torch.where(wanted == outputs - 1, NO_OBJECT_WEIGHT, 1.0)
    entropy = F.cross_entropy(logits.movedim(-1, 1), wanted, reduction="none")
    count, weight = tally.clamp(min=1e-6)
    weighted = {
        "class": CLASS_WEIGHT * (entropy * class_weights).sum() / weight,
        "bce": MASK_WEIGHT * bce / count,
        "dice": DICE_WEIGHT * overlap / count,
    }
    return {"loss": torch.stack(list(weighted.values())).sum(), **weighted}


def _costs(
    prediction: MaskPrediction, image: int, targets: Tensor, ids: Tensor, points: int, generator: torch.Generator
) -> Tensor:
    """(L, Q, T) matching costs. Sampling the features once gives every layer's masks at those points."""
    probabilities = prediction.classes[image].float().softmax(-1)[..., ids]
    if not len(ids):
        return probabilities
    where = torch.rand(1, points, 2, generator=generator, device=targets.device)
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
    """The values of an (H, W) map at (..., 2) points."""
    axes = zip(points.unbind(-1), plane.shape[::-1], strict=True)
    x, y = ((axis * side).long().clamp_(max=side - 1) for axis, side in axes)
    return plane.take(y * plane.shape[1] + x)


def _point_losses(
    masks: Tensor, targets: Tensor, matched: Tensor, points: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """BCE and dice, summed over (L, M, h, w) mask logits whose targets are numbered in (L, M) `matched`."""
    layers, count = matched.shape
    masks = masks.flatten(0, 1)[:, None]
    with torch.no_grad():
        where = torch.rand(len(masks), OVERSAMPLING * points, 2, generator=generator, device=masks.device)
        doubtful = sample_points(masks, where)[:, 0].abs().topk(int(IMPORTANCE * points), largest=False, sorted=False)
        anywhere = torch.rand(
            len(masks), points - int(IMPORTANCE * points), 2, generator=generator, device=masks.device
        )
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
