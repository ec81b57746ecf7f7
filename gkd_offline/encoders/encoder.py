"""What every teacher and student offers."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from timm.models import save_for_hf
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from gkd_offline.devices.attention import fastest_attention
from gkd_offline.encoders.weights import FORMAT_VERSION
from gkd_offline.errors import GkdError
from gkd_offline.files import atomic
from gkd_offline.settings.cache import Resize

ENCODER = "encoder"
"""Its folder in a run."""
REVISION = 2
"""How encoders compute. In revision 1, DINOv2 with registers resizes its positions without antialiasing, and a lone
register counts as CLS. Stored caches, runs and models keep the revision that made them."""

Grid = tuple[int, int]
"""Rows and columns."""


class Features(NamedTuple):
    tokens: Tensor
    """(B, 1 + N, C) after the final norm: CLS, then the patches row by row."""
    maps: list[Tensor]
    """Four (B, C, h, w) maps from shallow to deep, when asked for."""
    grid: Grid
    pixels: Tensor
    """(B, 3, H, W) in 0..255, as the encoder saw them."""

    @property
    def patches(self) -> Tensor:
        """The patch tokens as a (B, C, rows, columns) map."""
        return as_map(self.tokens[:, 1:], self.grid)

    def in_fp32(self) -> "Features":
        return self._replace(tokens=self.tokens.float(), maps=[part.float() for part in self.maps])

    def rows(self, start: int, stop: int | None) -> "Features":
        """Those of some of the images."""
        maps = [part[start:stop] for part in self.maps]
        return Features(self.tokens[start:stop], maps, self.grid, self.pixels[start:stop])


class Masking(NamedTuple):
    mask: Tensor
    """(B, N), true where a patch is hidden."""
    token: Tensor
    """What takes its place, shaped like the encoder's `mask_token`."""


class Encoder(nn.Module):
    """A model that takes (B, 3, H, W) pixels in 0..255 and normalises them its own way.

    It fills the right and lower edges up to whole patches with its mean colour.
    """

    mean: Tensor
    std: Tensor
    mask_token: Tensor
    width: int
    """Channels of the tokens."""
    map_widths: list[int]
    revision = REVISION

    def __init__(self, model: Any, config: dict[str, Any], patch: int, mask_token: Tensor, pretrained: bool) -> None:
        super().__init__()
        self.model, self.patch, self.architecture = model, patch, config["architecture"]
        # Pretrained batch-norm statistics stay fixed, so results do not depend on how a batch is split.
        self.learns_statistics = not pretrained
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config[name]).view(3, 1, 1) * 255, persistent=False)
        self.register_buffer("mask_token", mask_token, persistent=False)
        self._changed_arguments: dict[str, Any] = {}
        self.eval()

    @property
    def stride(self) -> int:
        """Sides that it divides line up with all of the encoder's maps."""
        return self.patch

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.learns_statistics)
        return self

    def freeze(self) -> Self:
        """Fix the weights and the batch-norm statistics."""
        self.learns_statistics = False
        return self.requires_grad_(False).eval()

    def settle(self, batches: Iterable[Tensor]) -> None:
        """Batch norm that will learn takes its statistics from these pixels, so that it is judged as it will train."""
        if self.learns_statistics:
            update_bn(batches, self)

    def in_whole_patches(self, size: Sequence[int]) -> tuple[int, int]:
        """The height and width that `forward` fills a picture up to."""
        height, width = (-(-side // self.patch) * self.patch for side in size)
        return height, width

    def pad(self, pixels: Tensor, height: int, width: int) -> Tensor:
        right, low = width - pixels.shape[-1], height - pixels.shape[-2]
        return F.pad(pixels - self.mean, (0, right, 0, low)) + self.mean if right or low else pixels

    def forward(self, pixels: Tensor, masking: Masking | None = None, maps: bool = False) -> Features:
        height, width = self.in_whole_patches(pixels.shape[-2:])
        pixels, rows, columns = self.pad(pixels, height, width), height // self.patch, width // self.patch
        with fastest_attention(pixels.device):
            tokens, found = self._encode((pixels - self.mean) / self.std, (rows, columns), masking, maps)
        return Features(tokens, found, (rows, columns), pixels)

    def _encode(self, images: Tensor, grid: Grid, masking: Masking | None, maps: bool) -> tuple[Tensor, list[Tensor]]:
        raise NotImplementedError

    def resize(self, size: int | None, patch: int, method: Resize) -> Self:
        """Give a token for each `patch` pixels. With a `size`, stock timm will expect squares of that side."""
        self.patch = patch
        return self

    def keep_blocks(self, count: int | None) -> Self:
        if count is not None:
            raise GkdError(f"--blocks cuts a ViT, and {self.architecture} is not one. In a recipe: --set blocks=null.")
        return self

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
            save_for_hf(self.model, str(temporary), config, self._changed_arguments, safe_serialization=True)


def as_map(tokens: Tensor, grid: Sequence[int]) -> Tensor:
    """(B, rows * columns, C) to (B, C, rows, columns), without a copy."""
    return tokens.unflatten(1, tuple(grid)).permute(0, 3, 1, 2)


def as_tokens(maps: Tensor) -> Tensor:
    return maps.flatten(2).mT


def resize_map(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if maps.shape[-2:] == tuple(size) else F.interpolate(maps, tuple(size), mode="bilinear")
