"""DINOv2 as the transformers library saves it, read without that library."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gkd_offline.encoders.dino import dinov2_shaped, normalisation_of
from gkd_offline.encoders.states import Loaded, State, filled, fitting, read_config, read_state, within
from gkd_offline.errors import GkdError

Find = Callable[[str], Path | None]
"""A model's file of that name, if it has one."""

_TYPES = ("dinov2", "dinov2_with_registers")
_CLS = "embeddings.cls_token"
# What timm's DINOv2 cannot vary, or could not be saved with.
_FIXED = {"hidden_act": "gelu", "layer_norm_eps": 1e-6, "num_channels": 3}
_RENAMES = {
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.": "",
    r"^encoder\.layer": "blocks",
    r"^layernorm": "norm",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"weights_in": "fc1",
    r"weights_out|down_proj": "fc2",
}
_JOINS = {".attn.qkv.": (".attn.q.", ".attn.k.", ".attn.v."), ".fc1.": (".gate_proj.", ".up_proj.")}


def backbone_of(state: State) -> State:
    """The DINOv2 in weights of this format, without any head. It is empty for other formats."""
    prefixes = [key.removesuffix(_CLS) for key in state if key.endswith(_CLS)]
    return within(state, prefixes[0]) if len(prefixes) == 1 else {}


def _timm_names(backbone: State) -> State:
    state = {}
    for key, value in backbone.items():
        for old, new in _RENAMES.items():
            key = re.sub(old, new, key)
        state[key] = value.float()
    for whole, parts in _JOINS.items():
        for key in [key for key in state if parts[0] in key]:
            state[key.replace(parts[0], whole)] = torch.cat([state.pop(key.replace(parts[0], p)) for p in parts])
    return state


def _normalisation(preprocessor: dict[str, Any]) -> dict[str, Any]:
    if not preprocessor.get("do_normalize", True):
        return {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    given = {key: preprocessor.get(f"image_{key}") for key in ("mean", "std")}
    return {key: tuple(v if isinstance(v, list) else [v] * 3) for key, v in given.items() if v is not None}


def _read_weights(source: object, find: Find) -> State:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if file := find(name):
            return read_state(file)
        if shards := read_config(find(f"{name}.index.json")).get("weight_map"):
            files = [find(shard) for shard in sorted(set(shards.values()))]
            return {key: value for file in files if file for key, value in read_state(file).items()}
    raise GkdError(f"{source} has no model.safetensors or pytorch_model.bin.")


def _check(source: object, config: dict[str, Any]) -> None:
    if (kind := config.get("model_type")) not in _TYPES:
        raise GkdError(
            f"{source} is a model of transformers' type {kind}, and only its DINOv2 can be read. "
            "Give timm's name for it, such as dinov3_vits16."
        )
    for key, value in _FIXED.items():
        if config.get(key, value) != value:
            raise GkdError(f"{source} has {key} {config[key]}, and only DINOv2's own {value} can be read.")


def load_transformers(
    source: object, find: Find, pretrained: bool, backbone: State | None = None, architecture: str | None = None
) -> Loaded:
    """A model from its files. A named `architecture` takes the place of its config files."""
    config = {} if architecture else read_config(find("config.json"))
    if architecture is None:
        _check(source, config)
    with fitting(source):
        state = _timm_names(backbone or backbone_of(_read_weights(source, find)))
        mask_token = state.pop("mask_token", None)
        # With the CLS token's position added to it, the other positions are resized as transformers resizes them,
        # without the offset of DINOv2's own code. The fingerprint then differs from that teacher's, as it must.
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
        heads = {"num_heads": config["num_attention_heads"]} if config else {}
        model = dinov2_shaped(state, no_embed_class=True, **heads)
        if architecture is None:
            model.pretrained_cfg.update(_normalisation(read_config(find("preprocessor_config.json"))))
        else:
            model.pretrained_cfg.update(normalisation_of(architecture, model))
        return filled(model, state, pretrained, mask_token)
