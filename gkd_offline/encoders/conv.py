"""Models that give feature maps: timm's CNNs, and a user's own module."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn

from gkd_offline.encoders.encoder import Encoder, Grid, Masking, as_tokens, resize_map
from gkd_offline.encoders.stored import save_weights
from gkd_offline.encoders.weights import FORMAT_VERSION
from gkd_offline.errors import GkdError
from gkd_offline.files import atomic, write_json

OWN_CONFIG, OWN_WEIGHTS = "own.json", "model.safetensors"
PATCH, DEEPEST_STRIDE = 16, 32


class ConvEncoder(Encoder):
    """Its tokens are its two deepest maps on the grid of patches, and its CLS token is their mean."""

    def __init__(self, model: Any, config: dict[str, Any], widths: list[int], pretrained: bool) -> None:
        super().__init__(model, config, PATCH, torch.zeros(3), pretrained)
        self.map_widths, self.width = _four(widths), sum(widths[-2:])

    @property
    def stride(self) -> int:
        return DEEPEST_STRIDE if self.patch == PATCH else self.patch

    def _maps(self, images: Tensor) -> list[Tensor]:
        return self.model.forward_intermediates(images, indices=4, intermediates_only=True)

    def _encode(self, images: Tensor, grid: Grid, masking: Masking | None, maps: bool) -> tuple[Tensor, list[Tensor]]:
        if masking is not None:
            mask = masking.mask.view(-1, 1, *grid).repeat_interleave(self.patch, 2).repeat_interleave(self.patch, 3)
            images = torch.where(mask, masking.token.view(3, 1, 1), images)
        outputs = self._maps(images)
        deepest = [as_tokens(resize_map(output, grid)) for output in outputs[-2:]]
        patches = torch.cat([F.layer_norm(part.float(), part.shape[-1:]) for part in deepest], -1)
        return torch.cat([patches.mean(1, keepdim=True), patches], 1), _four(outputs) if maps else []


class OwnEncoder(ConvEncoder):
    """A module from images, normalised as for ImageNet, to a (B, C, h, w) map or a list of them, deepest last."""

    def __init__(self, model: nn.Module, name: str, pretrained: bool) -> None:
        with torch.no_grad():
            maps = _listed(model.cpu().eval()(torch.zeros(1, 3, 224, 224)))
        if not maps or not all(isinstance(found, Tensor) and found.ndim == 4 for found in maps):
            raise GkdError(f"{name} must return a (B, C, h, w) map, or a list of them from shallow to deep.")
        config = {"architecture": name, "mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
        super().__init__(model, config, [found.shape[1] for found in maps], pretrained)

    def _maps(self, images: Tensor) -> list[Tensor]:
        return _listed(self.model(images))

    def save(self, folder: Path) -> None:
        with atomic(folder) as temporary:
            save_weights(self.model, temporary / OWN_WEIGHTS)
            write_json(temporary / OWN_CONFIG, {"format_version": FORMAT_VERSION, "class": self.architecture})


def _listed(output: Any) -> list[Any]:
    return list(output) if isinstance(output, list | tuple) else [output]


def _four(items: list[Any]) -> list[Any]:
    """The last four, with the first repeated if there are fewer."""
    return [items[0]] * (4 - len(items)) + items[-4:]
