"""What a model's name refers to: timm's registry, the Hugging Face Hub, or this machine's files."""

import re
from pathlib import Path

import timm
from timm.models import split_model_name_tag

_SIZES = {"s": "small", "b": "base", "l": "large", "g": "giant"}
ALIASES = {
    **{f"dinov2_vit{s}14": f"vit_{size}_patch14_dinov2.lvd142m" for s, size in _SIZES.items()},
    **{f"dinov2_vit{s}14_reg": f"vit_{size}_patch14_reg4_dinov2.lvd142m" for s, size in _SIZES.items()},
    **{f"dinov3_vit{s}16": f"vit_{_SIZES[s]}_patch16_dinov3.lvd1689m" for s in "sbl"},
    **{f"dino_vit{s}16": f"vit_{_SIZES[s]}_patch16_224.dino" for s in "sb"},
    **{f"eva02_vit{s}14": f"eva02_{_SIZES[s]}_patch14_224.mim_in22k" for s in "sb"},
    "eva02_vitl14": "eva02_large_patch14_224.mim_m38m",
}
NO_TOKEN = "fb_distilled_in1k"
"""Our tag for a plain DeiT that has a distilled one's weights, without its distillation token."""
ALL_ALIASES = ALIASES | {
    f"deit_{size}_distilled_patch16_224_no_token": f"deit_{size}_patch16_224.{NO_TOKEN}"
    for size in ("tiny", "small", "base")
}
# Other owners need the prefix. A mistyped path, such as runs/studnet, must never fetch a stranger's weights.
_HUB_NAME = re.compile(r"(?:hf[-_]hub:|(?=facebook/|timm/))([^=]+)")


def timm_name(name: str) -> str | None:
    """timm's full name, if `name` is an alias or in timm's registry."""
    name = ALL_ALIASES.get(name, name)
    if "=" in name or not timm.is_model(split_model_name_tag(name)[0]):
        return None
    config = None if "." in name else timm.get_pretrained_cfg(name)
    return f"{name}.{config.tag}" if config and config.tag else name


def hub_name(name: str) -> str | None:
    """OWNER/NAME, if `name` is a model on the Hugging Face Hub."""
    match = _HUB_NAME.fullmatch(name)
    return match[1] if match and not Path(name).exists() else None


def canonical_name(name: str) -> str:
    """One spelling for each model: timm's full name, hf-hub:OWNER/NAME, or an absolute path."""
    if hub := hub_name(name):
        return f"hf-hub:{hub}"
    return timm_name(name) or (str(Path(name).absolute()) if Path(name).exists() else name)


def is_local(name: str) -> bool:
    return not (timm_name(name) or hub_name(name))
