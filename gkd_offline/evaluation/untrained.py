"""Models with random weights, which cost what they would cost once trained."""

import itertools
from collections.abc import Iterator

from gkd_offline import own_code
from gkd_offline.devices.runtime import seeded
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.encoders.vit import VitEncoder
from gkd_offline.errors import GkdError
from gkd_offline.heads.card import ModelCard
from gkd_offline.heads.segmenter import Segmenter
from gkd_offline.settings.tools import BenchSettings

ENCODERS = ("dinov2_vits14", "deit_tiny_patch16_224", "resnet18")
IMAGE_SIZES = (140, 168, 224)
MAX_MODELS = 200


def untrained_models(settings: BenchSettings) -> Iterator[tuple[dict[str, object], Segmenter]]:
    """Each combination, with the options of `gkd-segment train` that make it."""
    heads, sizes = settings.head or ("fast",), settings.image_size or IMAGE_SIZES
    names = settings.encoder or ENCODERS
    if len(names) * len(heads) * len(sizes) * len(settings.blocks or [None]) > MAX_MODELS:
        raise GkdError(f"These options make more than {MAX_MODELS} models, the limit. Give fewer.")
    classes = tuple(map(str, range(settings.class_count)))
    unlearnt = {"classes": classes, "colours": None, "ignore_label": None, "resize": "pinv", "whole_images": True}
    for name in names:
        with seeded(0):
            encoder = load_encoder(name, False, settings.code)
        # Beside ViTs, a CNN is timed whole. Alone with --blocks it is a mistake, which `keep_blocks` names.
        is_cut = settings.blocks and (isinstance(encoder, VitEncoder) or len(names) == 1)
        for blocks in sorted(set(settings.blocks), reverse=True) if is_cut else [None]:
            encoder.keep_blocks(blocks)
            for head, size in itertools.product(heads, sizes):
                shape = {"head": own_code.name_of(head), "crop": max(32, size), "image_size": size}
                card = ModelCard.parse(
                    {**shape, **unlearnt, "patch": encoder.patch, "encoder_revision": encoder.revision}
                )
                with seeded(0):
                    model = Segmenter(encoder, card, head).requires_grad_(False).eval()
                yield {"encoder": own_code.name_of(name), "blocks": blocks, **shape}, model
