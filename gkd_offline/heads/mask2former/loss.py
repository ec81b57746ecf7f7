"""Mask2Former's loss, on points of the matched masks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gkd_offline.devices.runtime import full_precision
from gkd_offline.heads.head import Labels
from gkd_offline.heads.mask2former.matching import CLASS_WEIGHT, DICE_WEIGHT, MASK_WEIGHT, dice, match
from gkd_offline.heads.mask2former.prediction import MaskPrediction
from gkd_offline.heads.mask2former.targets import Targets, sample_points, targets_of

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
    # A GPU takes all images in one go. A CPU is faster with one at a time, which needs no padding.
    size, sums = len(labels.seeds) if labels.pixels.is_cuda else 1, []
    for number, parts in enumerate(zip(*(part.split(size) for part in prediction), strict=True)):
        rows = slice(number * size, (number + 1) * size)
        own = Labels(labels.pixels[rows], labels.present[rows], labels.seeds[rows])
        sums.append(_sums(MaskPrediction(*parts), targets_of(own, ignored_as_negative), points))
    entropy, bce, overlap = sum(sums[1:], sums[0])
    count, weight = tally.clamp(min=1e-6)
    weighted = {
        "class": CLASS_WEIGHT * entropy / weight,
        "bce": MASK_WEIGHT * bce / count,
        "dice": DICE_WEIGHT * overlap / count,
    }
    return {"loss": torch.stack(list(weighted.values())).sum(), **weighted}


def _sums(prediction: MaskPrediction, targets: Targets, points: int) -> Tensor:
    """The cross-entropy, BCE and dice of some images."""
    classes, embeddings, features = prediction
    if not any(targets.counts):
        nothing = 0 * embeddings.float().sum()  # Keeps the graph whole.
        return torch.stack([_entropy(classes, targets, targets.classes[..., None]), nothing, nothing])
    matched, queries = match(prediction, targets, points), embeddings.shape[2]
    chosen = embeddings.transpose(1, 2).take_along_dim(matched.clamp(max=queries - 1)[..., None], 1)
    masks = (chosen.flatten(1, 2) @ features.flatten(2)).view(*matched.shape, *features.shape[2:])
    with full_precision(masks.device):
        terms = _point_losses(masks.float(), targets, points) * (matched < queries).flatten()
    return torch.cat([_entropy(classes, targets, matched)[None], terms.sum(1)])


def _entropy(logits: Tensor, targets: Targets, matched: Tensor) -> Tensor:
    batch, layers, queries, outputs = logits.shape
    # A spare query takes the targets that have none.
    wanted = matched.new_full((batch, queries + 1, layers), outputs - 1)
    wanted = wanted.scatter_(1, matched, targets.classes[..., None].expand_as(matched))[:, :-1]
    entropy = F.cross_entropy(logits.float().transpose(1, 3), wanted, reduction="none")
    return (entropy * torch.where(wanted == outputs - 1, NO_OBJECT_WEIGHT, 1.0)).sum()


def _point_losses(masks: Tensor, targets: Targets, points: int) -> Tensor:
    """The (2, B * T * L) BCE and dice of (B, T, L, h, w) mask logits, mostly at points where those are in doubt."""
    batch, count, layers = masks.shape[:3]
    masks, doubtful = masks.flatten(0, 2)[:, None], int(IMPORTANCE * points)
    with torch.no_grad():
        where = targets.random_points(layers, OVERSAMPLING * points)
        ranked = sample_points(masks, where).abs().topk(doubtful, largest=False, sorted=False).indices
        where = torch.cat([where.take_along_dim(ranked.mT, 1), targets.random_points(layers, points - doubtful)], 1)
        wanted = sample_points(targets.masks.flatten(0, 1)[:, None], where.view(batch * count, -1, 2)).view(-1, points)
        valid = targets.valid_at(where.view(batch, -1, 2)).view(-1, points)
    logits = sample_points(masks, where).squeeze(1)
    bce = F.binary_cross_entropy_with_logits(logits, wanted, valid, reduction="none").sum(1)
    predicted = logits.sigmoid() * valid
    overlap = dice((predicted * wanted).sum(1), predicted.sum(1), (wanted * valid).sum(1))
    return torch.stack([bce / valid.sum(1).clamp(min=1), overlap])
