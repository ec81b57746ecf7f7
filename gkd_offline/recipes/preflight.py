"""Checking all of a recipe's labelled data before its first stage runs."""

from collections.abc import Sequence
from pathlib import Path

from gkd_offline.data.checks import open_for_scoring
from gkd_offline.data.classes import Classes
from gkd_offline.errors import GkdError
from gkd_offline.heads.card import read_card
from gkd_offline.methods.segmentation.selection import select_data
from gkd_offline.recipes.graph import Step

_READING = {"data", "val", "classes", "ignore_label", "class_map", "skip_bad_pairs", "val_fraction", "limit"}
Knowledge = tuple[Classes, int | None]
"""A model's classes and its ignore label."""


def check_data_of(pending: Sequence[Step]) -> None:
    """A flaw in the test data would otherwise show only after days of training."""
    models: dict[Path, Knowledge] = {}
    checked: dict[str, Knowledge] = {}  # A grid's runs mostly share their data.
    for step in pending:
        if step.kind not in ("segment", "eval"):
            continue
        model = _model_of(step, models)
        key = repr((step.kind, step.settings.model_dump(include=_READING), model))
        try:
            checked[key] = models[step.folder] = checked.get(key) or _check(step, model)
        except GkdError as error:
            raise GkdError(f"Stage {step.stage}: {error}") from None


def _model_of(step: Step, models: dict[Path, Knowledge]) -> Knowledge | None:
    """Of the model that a step scores or trains on from, whether or not it exists yet."""
    if step.kind == "segment" and not step.settings.continues:
        return None
    folder = Path(step.settings.model if step.kind == "eval" else step.settings.init)
    if folder in models:
        return models[folder]
    card = read_card(folder)
    return card.class_list, card.ignore_label


def _check(step: Step, model: Knowledge | None) -> Knowledge:
    settings = step.settings
    if step.kind == "eval":
        assert model is not None
        open_for_scoring(settings, *model)
        return model
    inherited = {"ignore_label": model[1]} if model and settings.ignore_label is None else {}
    first = select_data(settings.taking(**inherited, init="pretrained")).train[0]
    return first.classes, first.ignore_label
