"""Reading weights, and loading them strictly. Nothing is unpickled but tensors."""

import argparse
import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from gkd_offline.errors import GkdError

State = dict[str, Tensor]


class Loaded(NamedTuple):
    model: Any
    """A timm model."""
    mask_token: Tensor | None = None


def read_state(path: Path) -> State:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, OSError, KeyError) as error:
        raise GkdError(f"{path} is missing, damaged, or holds more than tensors, so it is not loaded.") from error
    for key in ("model", "state_dict"):
        state = state.get(key, state) if isinstance(state, dict) else state
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise GkdError(f"{path} does not hold a model's weights.")
    return state


def read_config(path: Path | None) -> dict[str, Any]:
    """A JSON file that may lie beside the weights. It is empty if there is none."""
    if path is None or not path.is_file():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError):
        raise GkdError(f"{path} is damaged: it is not a JSON object.") from None


def within(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def depth_of(state: State) -> int:
    return 1 + max(int(key.split(".")[1]) for key in state if key.startswith("blocks."))


def filled(model: Any, state: State, pretrained: bool, mask_token: Tensor | None = None) -> Loaded:
    """`model` with every weight but its classifier's from `state`, or as it is if they are not wanted."""
    if pretrained:
        names = model.pretrained_cfg.get("classifier") or ()
        classifier = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
        model.reset_classifier(0)
        model.load_state_dict({k: v for k, v in state.items() if not k.startswith(classifier)}, strict=True)
    return Loaded(model, None if mask_token is None else mask_token.flatten().float())


@contextmanager
def fitting(source: object) -> Iterator[None]:
    """Within it, a missing tensor or one of the wrong shape is an error about `source`."""
    try:
        yield
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        raise GkdError(f"{source} does not fit the architecture: {' '.join(str(error).split())[:400]}") from error
