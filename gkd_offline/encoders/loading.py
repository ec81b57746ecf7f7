"""From a name, a path or a user's class to an encoder."""

from collections.abc import Iterable
from pathlib import Path

from timm.models import Eva, VisionTransformer
from torch import nn

from gkd_offline import own_code
from gkd_offline.encoders.conv import OWN_CONFIG, OWN_WEIGHTS, ConvEncoder, OwnEncoder
from gkd_offline.encoders.encoder import ENCODER, REVISION, Encoder
from gkd_offline.encoders.names import is_local
from gkd_offline.encoders.stored import load_weights
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.encoders.weights import FORMAT_VERSION, create_model
from gkd_offline.errors import GkdError
from gkd_offline.files import read_versioned
from gkd_offline.own_code import Part


def load_encoder(source: Part, pretrained: bool = True, code: Iterable[Part] = (), revision: int = REVISION) -> Encoder:
    """`code` holds the user's classes that a stored encoder may be built on."""
    if not isinstance(source, str) or own_code.is_own(source):
        return OwnEncoder(_build(source), own_code.name_of(source), pretrained=False)
    for folder in (Path(source, ENCODER), Path(source)) if is_local(source) else ():
        if (folder / OWN_CONFIG).is_file():
            name = read_versioned(folder / OWN_CONFIG, FORMAT_VERSION)["class"]
            model = _build(own_code.among(name, code, source))
            return OwnEncoder(load_weights(model, folder / OWN_WEIGHTS) if pretrained else model, name, pretrained)
    encoder = _from_timm(source, pretrained)
    encoder.revision = revision
    return encoder


def _build(part: Part) -> nn.Module:
    if not isinstance(model := own_code.build(own_code.find(part, {}, "--student"), (), {}), nn.Module):
        raise GkdError(f"{own_code.name_of(part)} must be an nn.Module.")
    return model


def _from_timm(name: str, pretrained: bool) -> Encoder:
    model, mask_token = create_model(name, pretrained)
    if isinstance(model, VisionTransformer | Eva):
        if hasattr(model.patch_embed, "backbone"):
            raise GkdError(f"{name} is a hybrid ViT, whose patches cannot be resized. Choose a plain ViT.")
        return VitEncoder(model, mask_token, pretrained)
    stages = getattr(model, "feature_info", [])
    fixed = model.pretrained_cfg.get("fixed_input_size")
    if hasattr(model, "forward_intermediates") and not fixed and len({s["reduction"] for s in stages}) >= 4:
        return ConvEncoder(model, model.pretrained_cfg, [stage["num_chs"] for stage in stages[-4:]], pretrained)
    raise GkdError(f"{name} is neither a plain ViT nor a CNN with four stages, so it cannot be used.")
