"""From a name or a path to a timm model. Weights load strictly, and nothing is unpickled but tensors."""

import argparse
import json
import math
import pickle
import re
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models import split_model_name_tag
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor

from gkd_offline.errors import GkdError, suggestion
from gkd_offline.files import read_versioned

FORMAT_VERSION = 1
_SIZES = {"s": "small", "b": "base", "l": "large", "g": "giant"}
_WIDTHS = {192: "tiny", 384: "small", 768: "base", 1024: "large", 1536: "giant"}
ALIASES = {
    **{f"dinov2_vit{s}14": f"vit_{size}_patch14_dinov2.lvd142m" for s, size in _SIZES.items()},
    **{f"dinov2_vit{s}14_reg": f"vit_{size}_patch14_reg4_dinov2.lvd142m" for s, size in _SIZES.items()},
    **{f"dinov3_vit{s}16": f"vit_{_SIZES[s]}_patch16_dinov3.lvd1689m" for s in "sbl"},
    **{f"dino_vit{s}16": f"vit_{_SIZES[s]}_patch16_224.dino" for s in "sb"},
    **{f"eva02_vit{s}14": f"eva02_{_SIZES[s]}_patch14_224.mim_in22k" for s in "sb"},
    "eva02_vitl14": "eva02_large_patch14_224.mim_m38m",
}
_GKD_PREFIX = "student.backbone."


def canonical_name(name: str) -> str:
    """timm's full name for an alias or a timm name, and an absolute path for local weights."""
    if Path(name).exists() and not _is_model_name(name):
        return str(Path(name).absolute())
    name = ALIASES.get(name, name)
    if _is_model_name(name) and "." not in name and (config := timm.get_pretrained_cfg(name)) and config.tag:
        return f"{name}.{config.tag}"
    return name


def _is_model_name(name: str) -> bool:
    return "=" not in name and timm.is_model(split_model_name_tag(ALIASES.get(name, name))[0])


def is_local(name: str) -> bool:
    return not _is_model_name(name) and not name.startswith("hf-hub:")


def create_model(name: str, pretrained: bool = True) -> tuple[Any, Tensor | None]:
    """The timm model without its classifier, and its mask token if the weights have one.

    `name` is an alias, a timm name, a run, a folder in timm's format, a weights file, or NAME=FILE.
    """
    mask_token = None
    architecture, _, file = name.partition("=")
    path = Path(name.removeprefix("local-dir:"))
    if not is_local(name):
        model = _create(ALIASES.get(name, name), pretrained)
    elif path.is_dir():
        model = _create(f"local-dir:{_timm_folder(path)}", pretrained)
    elif path.is_file():
        model, mask_token = _from_file(path, None, pretrained)
    elif file and _is_model_name(architecture):
        model, mask_token = _from_file(Path(file), ALIASES.get(architecture, architecture), pretrained)
    else:
        hint = suggestion(name, [*ALIASES, *timm.list_models()])
        raise GkdError(f"{name} is not a known model, a run or a weights file.{hint}")
    model.reset_classifier(0)
    return model, mask_token


def _timm_folder(path: Path) -> Path:
    for folder in (path / "encoder", path):
        if (config := folder / "config.json").is_file():
            if b'"format_version"' in config.read_bytes():
                read_versioned(config, FORMAT_VERSION)
            return folder
    raise GkdError(f"{path} holds no encoder. If it is an interrupted run, repeat its command to finish it.")


def _create(name: str, pretrained: bool, **arguments: Any) -> Any:
    # Never pass num_classes here: timm stops loading strictly when it differs from the weights'.
    try:
        return timm.create_model(name, pretrained=pretrained, **arguments)
    except Exception as error:  # timm, the hub and the file formats share no base class.
        cure = "" if name.startswith("local-dir:") else " Check the network, or give local weights."
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise GkdError(f"Cannot load {name.removeprefix('local-dir:')} ({reason}).{cure}") from error


def _read_state(path: Path) -> dict[str, Tensor]:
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


def _from_file(path: Path, architecture: str | None, pretrained: bool) -> tuple[Any, Tensor | None]:
    state = _read_state(path)
    student = {key.removeprefix(_GKD_PREFIX): v for key, v in state.items() if key.startswith(_GKD_PREFIX)}
    # DINOv2's training code may nest blocks in chunks: blocks.CHUNK.BLOCK.
    state = {re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", k): v for k, v in (student or state).items()}
    mask_token = state.get("mask_token")
    dinov2_layout = bool(student) or ("blocks.0.ls1.gamma" in state and "pos_embed" in state)
    config = path.with_name("config.json")
    try:
        if architecture is None and config.is_file() and "architecture" in json.loads(config.read_bytes()):
            model = _create(f"local-dir:{path.parent}", False)
        elif student or (dinov2_layout and "head.weight" not in state):
            model = _dinov2_shaped(state)
        elif architecture is not None:
            model = _create(architecture, False)
        else:
            raise GkdError(f"{path} does not say which architecture it is. Write NAME={path}, with a timm name.")
        if pretrained:
            if dinov2_layout:
                state = checkpoint_filter_fn({"mask_token": torch.zeros(0), **state}, model)
            names = model.pretrained_cfg.get("classifier") or ()
            classifier = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
            model.reset_classifier(0)
            model.load_state_dict({k: v for k, v in state.items() if not k.startswith(classifier)}, strict=True)
    except (RuntimeError, KeyError, ValueError) as error:
        raise GkdError(f"{path} does not fit the architecture: {' '.join(str(error).split())[:400]}") from error
    return model, None if mask_token is None else mask_token.flatten().float()


def _dinov2_shaped(state: dict[str, Tensor]) -> Any:
    """An empty ViT of the shape that DINOv2-style weights have. All of them use ImageNet's mean and std."""
    width, _, patch, _ = state["patch_embed.proj.weight"].shape
    registers = "register_tokens" in state or "reg_token" in state
    grid = math.isqrt(state["pos_embed"].shape[1])
    depth = 1 + max(int(key.split(".")[1]) for key in state if key.startswith("blocks."))
    size = _WIDTHS.get(width, "tiny").replace("tiny", "small")
    name = f"vit_{size}_patch14{'_reg4' * registers}_dinov2.lvd142m"
    return _create(
        name,
        False,
        embed_dim=width,
        num_heads=max(1, width // 64),
        depth=depth,
        patch_size=patch,
        img_size=grid * patch,
        init_values=1.0 if "blocks.0.ls1.gamma" in state else 0.0,
    )
