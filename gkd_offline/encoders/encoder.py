"""Teachers and students: any timm ViT or CNN behind one interface."""

import hashlib
import threading
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from timm.layers import resample_patch_embed
from timm.models import save_for_hf
from torch import Tensor, nn

from gkd_offline.devices.attention import fastest_attention
from gkd_offline.encoders.weights import FORMAT_VERSION, create_model
from gkd_offline.errors import GkdError
from gkd_offline.files import atomic
from gkd_offline.settings.cache import Resize

DINOV2_GRID = 37


class Features(NamedTuple):
    tokens: Tensor
    """(B, 1 + N, C) after the final norm: CLS, then the patches."""
    maps: list[Tensor]
    """Four (B, C, h, w) maps from shallow to deep, when asked for."""


class Masking(NamedTuple):
    mask: Tensor
    """(B, N), true where a patch is hidden."""
    token: Tensor
    """(mask_width,), what takes its place."""


class Encoder(nn.Module):
    """A timm model that takes (B, 3, size, size) pixels in 0..255 and normalises them its own way."""

    mean: Tensor
    std: Tensor
    mask_token: Tensor
    width: int
    map_widths: list[int]

    def __init__(self, model: Any, size: int, patch: int, mask_token: Tensor, pretrained: bool) -> None:
        super().__init__()
        self.model, self.size, self.patch = model, size, patch
        # Pretrained batch-norm statistics stay fixed, so results do not depend on how a batch is split.
        self.learns_statistics = not pretrained
        for name in ("mean", "std"):
            values = torch.tensor(model.pretrained_cfg[name]).view(3, 1, 1) * 255
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("mask_token", mask_token, persistent=False)
        self.eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.learns_statistics)
        return self

    def freeze(self) -> Self:
        """Fix the weights and the batch-norm statistics."""
        self.learns_statistics = False
        return self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor, masking: Masking | None = None, maps: bool = False) -> Features:
        with fastest_attention(pixels.device):
            return self._features((pixels - self.mean) / self.std, masking, maps)

    def _features(self, images: Tensor, masking: Masking | None, maps: bool) -> Features:
        raise NotImplementedError

    def resize(self, size: int, patch: int, method: Resize) -> Self:
        """Adapt in place to square inputs of `size`, with a token for each `patch` pixels."""
        self.size, self.patch = size, patch
        return self

    @property
    def grid(self) -> int:
        return self.size // self.patch

    def fingerprint(self) -> str:
        """A hash of the weights and the normalisation."""
        hasher = hashlib.sha256()
        tensors = {**self.model.state_dict(), "mean": self.mean, "std": self.std, "mask": self.mask_token}
        for _, tensor in sorted(tensors.items()):
            hasher.update(tensor.detach().cpu().contiguous().numpy().data)
        return hasher.hexdigest()[:32]

    def save(self, folder: Path) -> None:
        """Write timm's own format, which `timm.create_model("local-dir:...")` loads."""
        with atomic(folder) as temporary:
            config = {"format_version": FORMAT_VERSION}
            save_for_hf(self.model, str(temporary), model_config=config, safe_serialization=True)


_current = threading.local()


def _hide_patches(_module: nn.Module, _inputs: Any, embedded: Tensor) -> Tensor:
    """A hook on timm's patch embedding. The mask belongs to the thread, as two may run one model at once."""
    if (masking := getattr(_current, "masking", None)) is None:
        return embedded
    mask = masking.mask.view(*embedded.shape[:-1], 1)  # Embeddings are NLC or NHWC.
    return torch.where(mask, masking.token.to(embedded.dtype), embedded)


class VitEncoder(Encoder):
    def __init__(self, model: Any, mask_token: Tensor | None, pretrained: bool) -> None:
        self.width = model.embed_dim
        token = torch.zeros(self.width) if mask_token is None else mask_token
        patch = model.patch_embed.patch_size[0]
        super().__init__(model, model.patch_embed.grid_size[0] * patch, patch, token, pretrained)
        depth = len(model.blocks)
        self.taps = [max(0, round(depth * share) - 1) for share in (1 / 3, 1 / 2, 2 / 3, 1)]
        self.map_widths = [self.width] * 4
        model.patch_embed.register_forward_hook(_hide_patches)

    def _features(self, images: Tensor, masking: Masking | None, maps: bool) -> Features:
        taps = sorted(set(self.taps)) if maps else self.taps[-1:]
        _current.masking = masking
        try:
            tokens, outputs = self.model.forward_intermediates(images, indices=taps, output_fmt="NLC")
        finally:
            _current.masking = None
        if isinstance(self.model.norm, nn.Identity):  # EVA02 keeps its final norm in fc_norm.
            tokens = self.model.fc_norm(tokens)
        prefix = self.model.num_prefix_tokens
        if prefix != 1:
            has_cls = self.model.cls_token is not None
            cls = tokens[:, :1] if has_cls else tokens[:, prefix:].mean(1, keepdim=True)
            tokens = torch.cat([cls, tokens[:, prefix:]], 1)
        return Features(tokens, [as_map(outputs[taps.index(tap)], self.grid) for tap in self.taps if maps])

    @torch.no_grad()
    def resize(self, size: int, patch: int, method: Resize) -> Self:
        if (size, patch) == (self.size, self.patch) and self.model.patch_embed.img_size[0] == size:
            return self
        kernel = self.model.patch_embed.proj.weight.detach().clone()
        if patch != self.patch:
            pinv = method == "pinv"
            kernel = resample_patch_embed(kernel, [patch, patch]) if pinv else _bicubic(kernel, size=patch)
        positions = None if self.model.pos_embed is None else self._positions(size // patch, patch)
        # timm resizes with antialiasing, which harms DINOv2. It sets the shapes, and we set the values.
        self.model.set_input_size(img_size=(size, size), patch_size=(patch, patch))
        self.model.patch_embed.proj.weight.copy_(kernel)
        if positions is not None:
            self.model.pos_embed.copy_(positions)
        return super().resize(size, patch, method)

    def _positions(self, grid: int, patch: int) -> Tensor:
        prefix, spatial = self.model.pos_embed.tensor_split([-(self.grid**2)], dim=1)
        spatial = as_map(spatial, self.grid)
        if grid != self.grid:
            as_released = (self.grid, self.patch, patch) == (DINOV2_GRID, 14, 14) and prefix.shape[1] == 1
            # DINOv2 without registers was trained with this slightly larger scale factor.
            how = {"scale_factor": (grid + 0.1) / DINOV2_GRID} if as_released else {"size": grid}
            spatial = _bicubic(spatial, **how)
        return torch.cat([prefix, as_tokens(spatial)], 1)


class ConvEncoder(Encoder):
    """A CNN. Its tokens are its two deepest maps on the teacher's grid, and its CLS token is their mean."""

    def __init__(self, model: Any, pretrained: bool) -> None:
        super().__init__(model, model.pretrained_cfg["input_size"][-1], 16, torch.zeros(3), pretrained)
        self.map_widths = [stage["num_chs"] for stage in model.feature_info[-4:]]
        self.width = sum(self.map_widths[-2:])

    def _features(self, images: Tensor, masking: Masking | None, maps: bool) -> Features:
        if masking is not None:
            mask = masking.mask.view(-1, 1, self.grid, self.grid)
            mask = mask.repeat_interleave(self.patch, 2).repeat_interleave(self.patch, 3)
            images = torch.where(mask, masking.token.view(3, 1, 1), images)
        outputs = self.model.forward_intermediates(images, indices=4, intermediates_only=True)
        deepest = [as_tokens(resize_map(output, self.grid)) for output in outputs[-2:]]
        patches = torch.cat([F.layer_norm(part.float(), part.shape[-1:]) for part in deepest], -1)
        return Features(torch.cat([patches.mean(1, keepdim=True), patches], 1), outputs if maps else [])


def load_encoder(name: str, pretrained: bool = True) -> Encoder:
    model, mask_token = create_model(name, pretrained)
    if all(hasattr(model, part) for part in ("blocks", "pos_embed", "cls_token", "set_input_size")):
        if hasattr(model.patch_embed, "backbone"):
            raise GkdError(f"{name} is a hybrid ViT, whose patches cannot be resized. Choose a plain ViT.")
        return VitEncoder(model, mask_token, pretrained)
    stages = getattr(model, "feature_info", [])
    fixed = model.pretrained_cfg.get("fixed_input_size")
    if hasattr(model, "forward_intermediates") and not fixed and len({s["reduction"] for s in stages}) >= 4:
        return ConvEncoder(model, pretrained)
    raise GkdError(f"{name} is neither a plain ViT nor a CNN with four stages, so it cannot be used.")


def as_map(tokens: Tensor, grid: int) -> Tensor:
    """(B, grid * grid, C) to (B, C, grid, grid), without a copy."""
    return tokens.unflatten(1, (grid, grid)).permute(0, 3, 1, 2)


def as_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT


def resize_map(maps: Tensor, side: int) -> Tensor:
    return maps if maps.shape[-1] == side else F.interpolate(maps, (side, side), mode="bilinear")


def _bicubic(maps: Tensor, **how: Any) -> Tensor:
    return F.interpolate(maps, mode="bicubic", **how)
