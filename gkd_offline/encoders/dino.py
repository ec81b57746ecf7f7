"""Weights as the code of DINOv2, DINOv3 and GKD saves them. They have no config, so their shapes give the model."""

import math
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import eva, vision_transformer

from gkd_offline.encoders.hub import timm_model
from gkd_offline.encoders.states import Loaded, State, depth_of, filled
from gkd_offline.errors import GkdError

HEAD_WIDTH = 64
_SIZES = {384: "small", 768: "base", 1024: "large", 1280: "huge", 4096: "7b"}
_DINOV3_DATA = ("lvd1689m", "sat493m")


def input_shape(state: State) -> dict[str, int]:
    """timm's arguments for the patch and the image size that a ViT's weights were made for."""
    patch = state["patch_embed.proj.weight"].shape[-1]
    return {"patch_size": patch, "img_size": patch * math.isqrt(state["pos_embed"].shape[1])}


def is_dinov2(state: State) -> bool:
    """Whether the weights have a token that only DINOv2's code names so. GKD's students are made with that code."""
    plain_vit = {"pos_embed", "cls_token", "blocks.0.attn.qkv.bias", "norm.weight"} <= state.keys()
    return plain_vit and ("mask_token" in state or "register_tokens" in state)


def has_dinov2s_shape(state: State) -> bool:
    """No other family has LayerScale and 37 x 37 patches of 14 pixels."""
    scaled = {"pos_embed", "patch_embed.proj.weight", "blocks.0.ls1.gamma"} <= state.keys()
    return scaled and input_shape(state) == {"patch_size": 14, "img_size": 518}


def dinov2_shaped(state: State, **arguments: Any) -> Any:
    """An empty ViT of the shape that the weights have, with ImageNet's mean and std."""
    width = len(state["patch_embed.proj.weight"])
    registers = state.get("register_tokens", state.get("reg_token"))
    first, second = ("w12", "w3") if "blocks.0.mlp.w3.weight" in state else ("fc1", "fc2")
    hidden = len(state[f"blocks.0.mlp.{first}.weight"])
    gated = hidden != state[f"blocks.0.mlp.{second}.weight"].shape[1]
    size = "giant" if gated else _SIZES[width] if width in (768, 1024) else "small"
    shape = {
        "embed_dim": width,
        "num_heads": max(1, width // HEAD_WIDTH),
        "depth": depth_of(state),
        "mlp_ratio": math.ceil(1e5 * hidden / width) / 1e5,  # timm rounds the product down.
        "qkv_bias": "blocks.0.attn.qkv.bias" in state,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in state else 0.0,
        "reg_tokens": 0 if registers is None else registers.shape[1],
    }
    name = f"vit_{size}_patch14{'' if registers is None else '_reg4'}_dinov2.lvd142m"
    return timm_model(name, False, **{**shape, **input_shape(state), **arguments})


def normalisation_of(architecture: str, shaped: Any) -> dict[str, Any]:
    """The mean and std of a named ViT, which must be as large as `shaped`. GKD changes its patch and LayerScale."""
    with torch.device("meta"):
        named = timm_model(architecture, False)
    config = named.pretrained_cfg
    if not isinstance(named, vision_transformer.VisionTransformer) or _extent(named) != _extent(shaped):
        raise ValueError(f"it is a ViT of {_extent(shaped)}, which {architecture} is not.")
    return {key: config[key] for key in ("mean", "std")}


def _extent(vit: Any) -> str:
    return f"width {vit.embed_dim}, {len(vit.blocks)} blocks and {vit.blocks[0].attn.num_heads} heads"


def load_dinov2(state: State, architecture: str | None, pretrained: bool, from_gkd: bool = False) -> Loaded:
    model = dinov2_shaped(state)
    if architecture is not None:
        normalisation = normalisation_of(architecture, model)
        if not from_gkd:  # GKD trains each student on ImageNet's mean and std, whatever it had before.
            model.pretrained_cfg.update(normalisation)
    # timm's filter knows the layout by its mask token.
    converted = vision_transformer.checkpoint_filter_fn({"mask_token": torch.zeros(0), **state}, model)
    return filled(model, converted, pretrained, state.get("mask_token"))


def is_dinov3(state: State) -> bool:
    return "storage_tokens" in state and "blocks.0.attn.qkv.weight" in state


def _dinov3_name(path: Path, state: State) -> str:
    """The data that a model learnt from sets its mean and std, and only Meta's file name tells it."""
    width = len(state["patch_embed.proj.weight"])
    plus = "blocks.0.mlp.w3.weight" in state and _SIZES.get(width) != "7b"
    architecture = f"vit_{_SIZES.get(width)}{'_plus' * plus}_patch16_dinov3"
    released = [name for data in _DINOV3_DATA for name in timm.list_pretrained(f"{architecture}.{data}")]
    names = [name for name in released if name.partition(".")[2] in path.name] or released
    if len(names) != 1:
        raise GkdError(f"{path} does not say which DINOv3 it is. Write {' or '.join(names) or 'NAME'}={path}.")
    return names[0]


def load_dinov3(path: Path, state: State, architecture: str | None, pretrained: bool) -> Loaded:
    biases = [key for key in state if key.endswith("qkv.bias")]
    # Most released models have biases of zero, which timm's leave out. Its filter would drop any others too.
    biased = any(state[key].any() for key in biases)
    depth = {"depth": depth_of(state)} if architecture is None else {}
    model = timm_model(architecture or _dinov3_name(path, state), False, qkv_bias=biased, **depth)
    if not isinstance(model, eva.Eva):
        raise ValueError(f"it is a DINOv3, which {architecture} is not.")
    converted = eva.checkpoint_filter_fn({k: v for k, v in state.items() if biased or k not in biases}, model)
    return filled(model, converted, pretrained, state.get("mask_token"))
