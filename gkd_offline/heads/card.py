"""All that a stored model needs beside its weights."""

import math
from pathlib import Path

from pydantic import Field

from gkd_offline.data.classes import Classes
from gkd_offline.digests import digest, digest_of
from gkd_offline.errors import GkdError
from gkd_offline.files import read_versioned
from gkd_offline.settings.base import Settings
from gkd_offline.settings.cache import Resize

FORMAT_VERSION = 2
CARD, HEAD = "model.json", "head.safetensors"


class ModelCard(Settings):
    format_version: int = FORMAT_VERSION
    head: str
    """A built-in head's name, or that of a user's class."""
    head_options: dict[str, bool] = Field(default_factory=dict)
    crop: int
    patch: int
    resize: Resize
    encoder_revision: int
    image_size: int | None
    whole_images: bool
    """Whether images are seen whole, unless they are huge. Otherwise they are seen in windows of the crop."""
    classes: tuple[str, ...]
    colours: tuple[tuple[int, int, int], ...] | None
    ignore_label: int | None

    @property
    def class_list(self) -> Classes:
        return Classes(self.classes, self.colours)

    @property
    def padded(self) -> int:
        """The crop, rounded up to whole patches."""
        return math.ceil(self.crop / self.patch) * self.patch


def read_card(folder: Path) -> ModelCard:
    if not (folder / CARD).is_file():
        raise GkdError(f"{folder} holds no model. Give the --out of a finished `gkd-segment train`.")
    stored = read_versioned(folder / CARD, FORMAT_VERSION)
    if stored.pop("format_version") == 1:
        options = {"upsample_masks": True} if stored.pop("upsample_masks", False) else {}
        stored.update(head_options=options, encoder_revision=1, whole_images=False)
    return ModelCard.parse(stored)


def model_fingerprint(folder: Path) -> str:
    return digest_of([(folder / CARD).read_text(), digest((folder / HEAD).read_bytes())])
