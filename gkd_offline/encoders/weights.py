"""From a name or a path to a timm model, through the reader of its format."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import VisionTransformer
from torch import Tensor

from gkd_offline.encoders import dino
from gkd_offline.encoders.hub import download, timm_model
from gkd_offline.encoders.names import ALL_ALIASES, NO_TOKEN, hub_name, timm_name
from gkd_offline.encoders.states import Loaded, State, filled, fitting, read_config, read_state, within
from gkd_offline.encoders.transformers_format import backbone_of, load_transformers
from gkd_offline.errors import GkdError, suggestion
from gkd_offline.files import read_versioned

FORMAT_VERSION = 1
_GKD_STUDENT = "student.backbone."


def create_model(name: str, pretrained: bool = True) -> tuple[Any, Tensor | None]:
    """The timm model without its classifier, and its mask token if the weights have one.

    `name` is an alias, a timm name, a model on the Hub, a run, a model's folder, a weights file, or NAME=FILE.
    """
    before, _, file = name.partition("=")
    path = Path(name.removeprefix("local-dir:"))
    if registered := timm_name(name):
        loaded = _from_registry(registered, pretrained)
    elif hub := hub_name(name):
        loaded = _from_hub(hub, pretrained)
    elif path.is_dir():
        loaded = _from_folder(path, pretrained)
    elif path.is_file():
        loaded = _from_file(path, None, pretrained)
    elif file and (architecture := timm_name(before)):
        loaded = _from_file(Path(file).expanduser(), architecture, pretrained)
    else:
        hint = suggestion(name, [*ALL_ALIASES, *timm.list_models()])
        hint += f" For a model on the Hugging Face Hub, write hf-hub:{name}." if name.count("/") == 1 else ""
        raise GkdError(f"{name} is not a known model, a run or a weights file.{hint}")
    loaded.model.reset_classifier(0)
    return loaded


def _from_registry(name: str, pretrained: bool) -> Loaded:
    plain, _, tag = name.partition(".")
    if tag != NO_TOKEN:
        return Loaded(timm_model(name, pretrained))
    distilled = timm_model(plain.replace("_patch", "_distilled_patch"), pretrained)
    model = timm_model(plain, False, pretrained_cfg_overlay={"tag": tag})
    return filled(model, _without_distillation_token(distilled.state_dict()), pretrained)


def _without_distillation_token(state: State) -> State:
    if "dist_token" not in state:
        return state
    positions = state["pos_embed"]
    kept = {key: value for key, value in state.items() if not key.startswith(("dist_token", "head_dist."))}
    return {**kept, "pos_embed": torch.cat([positions[:, :1], positions[:, 2:]], 1)}


def _is_transformers(config: dict[str, Any]) -> bool:
    """transformers also saves the timm models that it wraps, in timm's format."""
    return "model_type" in config and "architecture" not in config


def _from_hub(name: str, pretrained: bool) -> Loaded:
    if _is_transformers(read_config(download(name, "config.json"))):
        return load_transformers(name, partial(download, name), pretrained)
    return Loaded(timm_model(f"hf-hub:{name}", pretrained))


def _file_in(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _from_folder(path: Path, pretrained: bool) -> Loaded:
    file = _file_in(path / "encoder", "config.json") or _file_in(path, "config.json")
    if file is None:
        raise GkdError(f"{path} holds no encoder. If it is an interrupted run, repeat its command to finish it.")
    if _is_transformers(config := read_config(file)):
        return load_transformers(path, partial(_file_in, file.parent), pretrained)
    if "format_version" in config:
        read_versioned(file, FORMAT_VERSION)
    return Loaded(timm_model(f"local-dir:{file.parent}", pretrained))


def _from_file(path: Path, architecture: str | None, pretrained: bool) -> Loaded:
    state = read_state(path)
    student = within(state, _GKD_STUDENT)
    # DINOv2's training code may nest blocks in chunks: blocks.CHUNK.BLOCK.
    state = {re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", k): v for k, v in (student or state).items()}
    config = {} if architecture else read_config(path.with_name("config.json"))
    with fitting(path):
        if architecture and architecture.endswith(NO_TOKEN):
            architecture, state = architecture.partition(".")[0], _without_distillation_token(state)
        if (backbone := backbone_of(state)) and (architecture or _is_transformers(config)):
            return load_transformers(path, partial(_file_in, path.parent), pretrained, backbone, architecture)
        if dino.is_dinov3(state):
            return dino.load_dinov3(path, state, architecture, pretrained)
        if student or dino.is_dinov2(state):
            return dino.load_dinov2(state, architecture, pretrained, from_gkd=bool(student))
        if architecture:
            return filled(_sized_for(state, architecture), state, pretrained)
        if "architecture" in config:
            return filled(timm_model(f"local-dir:{path.parent}", False), state, pretrained)
        if dino.has_dinov2s_shape(state):
            return dino.load_dinov2(state, None, pretrained)
    raise GkdError(f"{path} does not say which architecture it is. Write NAME={path}, with a timm name.")


def _sized_for(state: State, architecture: str) -> Any:
    """An empty model of that name. A plain ViT takes the patch and the image size that its weights have."""
    model = timm_model(architecture, False)
    own, keys = model.state_dict(), {"pos_embed", "patch_embed.proj.weight"}
    plain_vit = isinstance(model, VisionTransformer) and keys <= own.keys() & state.keys()
    if plain_vit and any(state[key].shape != own[key].shape for key in keys):
        return timm_model(architecture, False, **dino.input_shape(state))
    return model
