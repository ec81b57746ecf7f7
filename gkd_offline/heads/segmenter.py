"""An encoder with a head, and the folder that stores them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from gkd_offline import own_code
from gkd_offline.encoders.encoder import ENCODER, Encoder, Features, resize_map
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.stored import load_weights, save_weights
from gkd_offline.errors import GkdError
from gkd_offline.files import write_json
from gkd_offline.heads import HEADS
from gkd_offline.heads.card import CARD, HEAD, ModelCard, read_card
from gkd_offline.heads.head import EncoderShape, Head
from gkd_offline.own_code import Part


def make_head(part: Part, encoder: EncoderShape, classes: int, options: Mapping[str, bool]) -> Head:
    head, name = (
        own_code.build(own_code.find(part, HEADS, "--head"), (encoder, classes), options),
        own_code.name_of(part),
    )
    if not isinstance(head, Head):
        raise GkdError(f"The head {name} must be a subclass of gkd_offline.Head.")
    return head


def head_of(card: ModelCard, code: Sequence[Part], holder: object) -> Part:
    return card.head if card.head in HEADS else own_code.among(card.head, code, holder)


class Segmenter(nn.Module):
    """(B, 3, H, W) pixels in 0..255 to (B, K, H, W) class scores."""

    def __init__(self, encoder: Encoder, card: ModelCard, head: Part | None = None) -> None:
        """`head` is needed if it is a user's own."""
        super().__init__()
        self.card, self.encoder = card, encoder.resize(None, card.patch, card.resize)
        self.head = make_head(card.head if head is None else head, encoder, len(card.classes), card.head_options)

    def encode(self, pixels: Tensor, twin: Encoder | None = None) -> Features:
        """A `twin` stands in for the encoder."""
        return (twin or self.encoder)(pixels, maps=self.head.reads_maps)

    def coarse_scores(self, pixels: Tensor, twin: Encoder | None = None) -> Tensor:
        """Class scores at the head's own resolution. They cover the pixels as padded to whole patches."""
        return self.head.scores(self.head(self.encode(pixels, twin)))

    def forward(self, pixels: Tensor) -> Tensor:
        """A model that works in windows fills smaller pixels up to its crop, and gives scores for all of that."""
        least = 0 if self.card.whole_images else self.card.crop
        height, width = (max(least, side) for side in pixels.shape[-2:])
        padded = self.encoder.in_whole_patches((height, width))
        return resize_map(self.coarse_scores(self.encoder.pad(pixels, *padded)), padded)[..., :height, :width]

    def save_head(self, folder: Path) -> None:
        """Write the head and then the card, whose presence marks a whole model."""
        save_weights(self.head, folder / HEAD)
        self.save_card(folder)

    def save_card(self, folder: Path) -> None:
        write_json(folder / CARD, self.card.model_dump(mode="json"))


def encoder_folder(model: Path) -> Path:
    """RUN/last shares a frozen encoder with its run."""
    return ((model if (model / ENCODER).is_dir() else model.resolve().parent) / ENCODER).absolute()


def load_segmenter(folder: Path, device: torch.device, code: Sequence[Part] = ()) -> Segmenter:
    """`code` holds the user's classes that the model may be built on."""
    card = read_card(folder)
    with torch.random.fork_rng(devices=[]):  # Building layers draws their first weights.
        encoder = load_encoder(str(encoder_folder(folder)), code=code, revision=card.encoder_revision)
        model = Segmenter(encoder, card, head_of(card, code, folder))
    load_weights(model.head, folder / HEAD)
    return model.requires_grad_(False).eval().to(device)
