"""The head that turns a teacher's tokens into soft labels.

A classifier that has seen only the labelled images draws its borders through the middle of whatever looks different
elsewhere, such as bare trees after leafy ones. Training on its own sharpened labels of the cache's tokens moves those
borders into the gaps between them.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import Features
from gkd_offline.heads.fast import FastHead
from gkd_offline.methods.segmentation.probing import Encoded, fit_head

FIRST_STEPS, ROUNDS, ROUND_STEPS, TOKENS_A_STEP, RATE = 150, 16, 40, 1024, 4e-3
DECAY = 5e-4
"""Times the tokens' width over the number of classes. Small weights carry over best to other domains."""
BIAS_GAIN = 5
OWN_SHARPNESS, SHARPNESS = 3, 1.2
"""What logits are multiplied by, for the classifier's own labels and for the student's."""
STUDENT_POWER = 0.3
"""Soft labels favour a class by its share to minus this power. A student sees less, and would drop the small things."""
LABELLED_POWER, OWN_POWER = 0.5, 0.3
"""Classes weigh by their share to minus this power. In its own labels, more feeds a rare class, and less starves it."""
LEAST_SHARE = 0.002
MOST_DRIFT = 1.5
"""About the most that a class's share of the cache may grow or shrink, however many rounds there are."""


def fit_labeller(head: FastHead, labelled: Sequence[Encoded], unlabelled: Tensor) -> None:
    """`unlabelled` holds (N, C) tokens of the cache."""
    classes = head.classify.out_features
    tokens = torch.cat([features.tokens[:, 1:].flatten(0, 1) for features, _ in labelled])
    shares = torch.cat([patch_shares(features, labels.pixels, classes) for features, labels in labelled])
    unlabelled = head.normalised(unlabelled.float())
    with torch.no_grad(), full_precision(tokens.device):
        weight, bias = self_trained(head.normalised(tokens), shares, unlabelled)
        found = (OWN_SHARPNESS * F.linear(unlabelled, weight, bias)).softmax(1).mean(0)
        head.classify.load_state_dict({"weight": SHARPNESS * weight, "bias": SHARPNESS * bias})
    # Only the edges are left to learn. The labelled images alone would pull the classes back.
    scoring = nn.ModuleList([head.classify, head.detail]).requires_grad_(False)
    fit_head(head, labelled, passes=3)
    head.classify.bias.sub_(STUDENT_POWER * (found + LEAST_SHARE).log())
    scoring.requires_grad_(True)


def patch_shares(features: Features, labels: Tensor, classes: int) -> Tensor:
    """(B * N, K): how much of each patch is labelled as each class."""
    patch = labels.shape[1] // features.grid[0]
    pixels = F.pixel_unshuffle(labels[:, None], patch).permute(0, 2, 3, 1).flatten(0, 2).long().clamp(max=classes)
    counts = pixels.new_zeros(len(pixels), classes + 1).scatter_add_(1, pixels, torch.ones_like(pixels))
    return counts[:, :classes] / patch**2


def self_trained(tokens: Tensor, shares: Tensor, unlabelled: Tensor) -> tuple[Tensor, Tensor]:
    """The (K, C) weight and the bias of a classifier, from (M, C) tokens with (M, K) shares and (N, C) without."""
    classifier = _Classifier(tokens.mean(0), shares.shape[1])
    known = tokens, _weighted(shares, LABELLED_POWER)
    classifier.learn([known], FIRST_STEPS)
    first = (OWN_SHARPNESS * classifier.logits(unlabelled)).softmax(1).mean(0)
    for _ in range(ROUNDS):
        own = held_near(OWN_SHARPNESS * classifier.logits(unlabelled), first)
        classifier.learn([known, (unlabelled, _weighted(own, OWN_POWER))], ROUND_STEPS)
    return classifier.weight, classifier.offset


def held_near(logits: Tensor, shares: Tensor) -> Tensor:
    """(N, K) probabilities, under the least bias that keeps each class within `MOST_DRIFT` of its share."""
    bias = torch.zeros_like(shares)
    for _ in range(30):
        shortfall = ((shares + 1e-6) / ((logits + bias).softmax(1).mean(0) + 1e-6)).log()
        bias = F.softshrink(bias + shortfall, math.log(MOST_DRIFT))
    return (logits + bias).softmax(1)


def _weighted(shares: Tensor, power: float) -> Tensor:
    weighted = shares * (shares.mean(0) + LEAST_SHARE) ** -power
    return weighted * len(shares) / weighted.sum().clamp(min=1e-6)


class _Classifier:
    """Logistic regression on centred tokens. Its draws are its own, so every process gets the same weights."""

    def __init__(self, centre: Tensor, classes: int) -> None:
        self.centre, self.weight, self.bias = centre, centre.new_zeros(classes, len(centre)), centre.new_zeros(classes)
        decayed = {"params": [self.weight.requires_grad_()], "weight_decay": DECAY * len(centre) / classes}
        self.optimiser = torch.optim.Adam(
            [decayed, {"params": [self.bias.requires_grad_()], "lr": BIAS_GAIN * RATE}], RATE
        )
        self.generator = torch.Generator().manual_seed(0)

    @property
    def offset(self) -> Tensor:
        """The bias for tokens that are not centred."""
        return self.bias - self.weight @ self.centre

    def logits(self, tokens: Tensor) -> Tensor:
        return F.linear(tokens, self.weight, self.offset)

    @torch.enable_grad()
    def learn(self, sources: Sequence[tuple[Tensor, Tensor]], steps: int) -> None:
        """Each source of (N, C) tokens and (N, K) weighted targets counts alike."""
        for _ in range(steps):
            for tokens, targets in sources:
                rows = torch.randint(len(tokens), (TOKENS_A_STEP,), generator=self.generator).to(tokens.device)
                (F.cross_entropy(self.logits(tokens[rows]), targets[rows]) / len(sources)).backward()
            self.optimiser.step()
            self.optimiser.zero_grad()
