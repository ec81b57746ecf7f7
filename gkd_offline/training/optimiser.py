"""The optimisers."""

from collections import defaultdict

import torch
from timm.optim import Muon

from gkd_offline.training.method import Method
from gkd_offline.training.schedule import Schedule

MUON_GAIN = 2.5


def make_optimiser(method: Method, schedule: Schedule) -> torch.optim.Optimizer:
    """Each group's "lr_scale" is its share of the schedule's rate."""
    groups = defaultdict(list)
    for name, parameter in method.named_parameters():
        if parameter.requires_grad:
            decays, scale, hidden = method.treatment(name, parameter)
            muon = hidden and schedule.optimiser == "muon"
            groups[decays, scale * MUON_GAIN if muon else scale, muon].append(parameter)
    options = [
        {"params": parameters, "weight_decay": schedule.weight_decay * decays, "lr_scale": scale, "use_muon": muon}
        for (decays, scale, muon), parameters in groups.items()
    ]
    if schedule.optimiser == "muon":
        return Muon(options, schedule.lr, nesterov=True)
    return torch.optim.AdamW(options, schedule.lr, fused=True)
