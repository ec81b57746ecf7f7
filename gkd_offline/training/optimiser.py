"""The optimisers and their schedules."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from timm.optim import Muon
from torch import nn

from gkd_offline.settings.training import OptimiserName, Schedule

COSINE_FLOOR = 1e-5
POLYNOMIAL_POWER = 0.9
MUON_GAIN = 2.5
_NO_DECAY = ("query_embed", "position_embed", "level_embed")


@dataclass(frozen=True)
class Plan:
    """A schedule with nothing left to choose."""

    steps: int
    batch_size: int
    lr: float
    warmup_steps: int
    weight_decay: float
    decay: Literal["cosine", "polynomial"]
    optimiser: OptimiserName = "adamw"

    def rate(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.lr * (step + 1) / (self.warmup_steps + 1)
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        if self.decay == "polynomial":
            return self.lr * (1 - done) ** POLYNOMIAL_POWER
        floor = min(COSINE_FLOOR, self.lr)
        return floor + (self.lr - floor) * (1 + math.cos(math.pi * done)) / 2


def make_plan(wanted: Schedule, steps: int, batch_size: int, lr: float, decay: Literal["cosine", "polynomial"]) -> Plan:
    warmup = min(1000, round(0.03 * steps)) if wanted.warmup_steps is None else wanted.warmup_steps
    return Plan(steps, batch_size, wanted.lr or float(f"{lr:.3g}"), warmup, wanted.weight_decay, decay)


def make_optimiser(model: nn.Module, plan: Plan, lr_scales: Mapping[str, float]) -> torch.optim.Optimizer:
    """`lr_scales` gives the share of the rate for the parameters whose names start with each key."""
    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = (parameter.ndim > 1 or name == "mask_token") and not name.endswith(_NO_DECAY)
            scale = next((scale for prefix, scale in lr_scales.items() if name.startswith(prefix)), 1.0)
            muon = plan.optimiser == "muon" and _is_hidden_matrix(name, parameter)
            groups[decays, scale * MUON_GAIN if muon else scale, muon].append(parameter)
    options = [
        {"params": parameters, "weight_decay": plan.weight_decay * decays, "lr_scale": scale, "use_muon": muon}
        for (decays, scale, muon), parameters in groups.items()
    ]
    if plan.optimiser == "muon":
        return Muon(options, plan.lr, nesterov=True)
    return torch.optim.AdamW(options, plan.lr, fused=True)


def _is_hidden_matrix(name: str, parameter: nn.Parameter) -> bool:
    """Muon orthogonalises the updates of a student's inner layers. Embeddings, heads and thin kernels keep Adam."""
    inner = name.startswith("student.") and "embed" not in name
    return inner and parameter.ndim in (2, 4) and min(parameter.shape[:2]) > 3
