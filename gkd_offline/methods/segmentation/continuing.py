"""`--init RUN`: training on from a model, on new labels or for longer."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from gkd_offline import own_code
from gkd_offline.encoders.loading import load_encoder
from gkd_offline.errors import GkdError, some
from gkd_offline.heads.card import CARD, HEAD, ModelCard, read_card
from gkd_offline.heads.segmenter import Segmenter, encoder_folder, head_of
from gkd_offline.settings.base import flag
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.record import read_run, run_holding


def inherit(settings: SegmentSettings) -> SegmentSettings:
    """The model's encoder and head, and its other settings wherever the user gave none."""
    folder = Path(settings.init)
    if not (folder / CARD).is_file():
        raise GkdError(
            f"--init {folder} is not pretrained, random or a finished `gkd-segment train`. "
            "Give a distillation run as --encoder."
        )
    card = read_card(folder)
    given = {"head": own_code.name_of(settings.head), "patch": settings.patch, "resize": settings.resize}
    for key, value in given.items():
        if key in settings.chosen and value != getattr(card, key):
            raise GkdError(f"{flag(key)} {value} differs from the {getattr(card, key)} of --init {folder}.")
    if settings.encoder is not None and not _is_its_encoder(settings, folder):
        raise GkdError(f"--init {folder} brings its own encoder. Leave out --encoder.")
    return with_model(settings, card, folder).taking(encoder=str(encoder_folder(folder)))


def with_model(settings: SegmentSettings, card: ModelCard, holder: object) -> SegmentSettings:
    own = {**card.model_dump(include={"crop", "patch", "resize", "image_size", "ignore_label"}), **card.head_options}
    inherited = {key: value for key, value in own.items() if key not in settings.chosen}
    return settings.taking(**inherited, head=head_of(card, [settings.head, *settings.code], holder))


def _is_its_encoder(settings: SegmentSettings, folder: Path) -> bool:
    """Whether --encoder names the model itself, or the encoder that it began with."""
    encoder = settings.encoder
    if isinstance(encoder, str) and Path(encoder).resolve() == folder.resolve():
        return True
    began_with = (run := run_holding(folder)) and read_run(run)["inputs"]["encoder"]
    return load_encoder(encoder or "", code=settings.code).keep_blocks(settings.blocks).fingerprint() == began_with


@torch.no_grad()
def carry_over(folder: Path, segmenter: Segmenter, smaller: Segmenter) -> None:
    """Give the head the weights of the model in `folder`. Classes are matched by name, and new ones start afresh.

    `smaller` has one class fewer. Where its weights are shorter, they hold a run of values for each class.
    """
    known, wanted, stored = read_card(folder).classes, segmenter.card.classes, load_file(folder / HEAD)
    if not (shared := [name for name in wanted if name in known]):
        raise GkdError(f"--init {folder} knows none of the classes {some(wanted)}. To keep its encoder, use --encoder.")
    state, shorter = segmenter.head.state_dict(), smaller.head.state_dict()
    for key, weights in state.items():
        axes = [axis for axis, side in enumerate(weights.shape) if side != shorter[key].shape[axis]]
        if key not in stored or not axes or known == wanted:
            continue
        if len(axes) > 1:
            raise GkdError(f"{key} has two axes of classes, so --init cannot change this head's classes.")
        new, old = weights.movedim(axes[0], 0), stored[key].movedim(axes[0], 0)
        run = len(new) - shorter[key].shape[axes[0]]
        for name in shared:
            to, start = run * wanted.index(name), run * known.index(name)
            new[to : to + run] = old[start : start + run]
        new[run * len(wanted) :] = old[run * len(known) :]  # Such as Mask2Former's "no object".
        stored[key] = weights
    try:
        segmenter.head.load_state_dict(stored, strict=True)
    except RuntimeError as error:
        raise GkdError(f"The head of --init {folder} does not fit: {' '.join(str(error).split())[:300]}") from error
