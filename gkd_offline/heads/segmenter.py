"""An encoder with a head, and the folder that stores them."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from gkd_offline.digests import digest, digest_of
from gkd_offline.encoders.encoder import Encoder, Features, as_map, load_encoder, resize_map
from gkd_offline.errors import GkdError
from gkd_offline.files import read_versioned, write_bytes, write_json
from gkd_offline.heads.mask2former.head import Mask2Former, MaskPrediction
from gkd_offline.heads.mask2former.parts import SIZES
from gkd_offline.settings.base import Settings
from gkd_offline.settings.cache import Resize
from gkd_offline.settings.training import HeadName

FORMAT_VERSION = 1
CARD, HEAD, ENCODER = "model.json", "head.safetensors", "encoder"


class ModelCard(Settings):
    """All that a model needs beside its weights."""

    format_version: int = FORMAT_VERSION
    head: HeadName
    crop: int
    patch: int
    resize: Resize
    image_size: int | None
    upsample_masks: bool
    classes: tuple[str, ...]
    colours: tuple[tuple[int, int, int], ...] | None
    ignore_label: int | None

    @property
    def padded(self) -> int:
        """The crop, rounded up to whole patches."""
        return math.ceil(self.crop / self.patch) * self.patch


class Segmenter(nn.Module):
    """(B, 3, crop, crop) pixels in 0..255 to (B, K, crop, crop) class scores."""

    def __init__(self, encoder: Encoder, card: ModelCard) -> None:
        super().__init__()
        self.card = card
        self.encoder = encoder.resize(card.padded, card.patch, card.resize)
        self.head: nn.Module
        if card.head == "linear":
            self.head = nn.Linear(encoder.width, len(card.classes))
        else:
            self.head = Mask2Former(SIZES[card.head], encoder.map_widths, encoder.grid, len(card.classes))

    def encode(self, pixels: Tensor) -> Features:
        return self.encoder(pixels, maps=self.card.head != "linear")

    def decode(self, features: Features) -> Tensor | MaskPrediction:
        if self.card.head == "linear":
            return as_map(self.head(features.tokens[:, 1:]), self.encoder.grid)
        return self.head(features.maps)

    def pad(self, pixels: Tensor) -> Tensor:
        """Fill (..., 3, h, w) pixels up to the padded crop with the encoder's mean colour."""
        right, low = self.card.padded - pixels.shape[-1], self.card.padded - pixels.shape[-2]
        if not (right or low):
            return pixels.float()
        return F.pad(pixels - self.encoder.mean, (0, right, 0, low)) + self.encoder.mean

    def coarse_scores(self, padded_pixels: Tensor) -> Tensor:
        """Class scores of the padded crop, at the head's own resolution."""
        output = self.decode(self.encode(padded_pixels))
        if isinstance(output, MaskPrediction):
            return output.scores(self.card.padded if self.card.upsample_masks else None)
        return output.float()

    def forward(self, pixels: Tensor) -> Tensor:
        scores = resize_map(self.coarse_scores(self.pad(pixels)), self.card.padded)
        return scores[..., : self.card.crop, : self.card.crop]

    def save_head(self, folder: Path) -> None:
        """Write the head and then the card, whose presence marks a whole model."""
        write_bytes(folder / HEAD, save({key: v.contiguous() for key, v in self.head.state_dict().items()}))
        write_json(folder / CARD, self.card.model_dump(mode="json"))


def load_segmenter(folder: Path, device: torch.device) -> Segmenter:
    if not (folder / CARD).is_file():
        raise GkdError(f"{folder} holds no model. Give the --out of a finished `gkd-segment train`.")
    card = ModelCard.parse(read_versioned(folder / CARD, FORMAT_VERSION))
    # RUN/last shares a frozen encoder with its run.
    home = folder if (folder / ENCODER).is_dir() else folder.resolve().parent
    model = Segmenter(load_encoder(str((home / ENCODER).absolute())), card)
    try:
        model.head.load_state_dict(load_file(folder / HEAD), strict=True)
    except (SafetensorError, RuntimeError, OSError) as error:
        raise GkdError(f"{folder / HEAD} is missing or damaged: {str(error)[:200]}") from error
    return model.requires_grad_(False).eval().to(device)


def model_fingerprint(folder: Path) -> str:
    return digest_of([(folder / CARD).read_text(), digest((folder / HEAD).read_bytes())])
