"""Checkpoints: one safetensors file, replaced atomically. The random state follows from the step."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from gkd_offline.errors import GkdError
from gkd_offline.files import atomic, parse_versioned

FORMAT_VERSION = 1


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """Everything that training can change: all but the frozen parameters."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: value for name, value in model.state_dict().items() if name not in frozen}


def save_state(
    path: Path, model: nn.Module, notes: dict[str, Any], optimiser: torch.optim.Optimizer | None = None
) -> None:
    tensors = {f"model/{name}": value for name, value in changing_state(model).items()}
    for number, state in optimiser.state_dict()["state"].items() if optimiser else ():
        # Muon also notes there how it treats each weight, and works that out again.
        tensors.update({f"optimiser/{number}/{name}": v for name, v in state.items() if isinstance(v, Tensor)})
    metadata = {"gkd": json.dumps({"format_version": FORMAT_VERSION, **notes})}
    with atomic(path) as temporary:
        save_file({name: value.contiguous() for name, value in tensors.items()}, temporary, metadata)


def read_notes(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            return parse_versioned((file.metadata() or {}).get("gkd", ""), path, FORMAT_VERSION)
    except SafetensorError:
        raise GkdError(f"{path} is damaged. Delete it to start the run again.") from None


def load_state(path: Path, model: nn.Module, optimiser: torch.optim.Optimizer | None = None) -> dict[str, Any]:
    """Load strictly, and return the notes."""
    notes = read_notes(path)
    weights: dict[str, Tensor] = {}
    moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118
            owner, *number, name = key.split("/")
            (weights if owner == "model" else moments[int(number[0])])[name] = file.get_tensor(key).clone()
    if differing := weights.keys() ^ changing_state(model).keys():
        raise GkdError(f"{path} does not fit this model: see {min(differing)}.")
    model.load_state_dict({**model.state_dict(), **weights}, strict=True)
    if optimiser is not None:
        optimiser.load_state_dict({**optimiser.state_dict(), "state": dict(moments)})
    return notes
