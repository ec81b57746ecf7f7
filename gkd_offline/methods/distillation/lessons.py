"""Opening what a student learns from, and holding a few images out of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gkd_offline.data.spool import Spool
from gkd_offline.data.unlabelled import ImageFile, find_pictures
from gkd_offline.data.windows import as_windows
from gkd_offline.devices.loading import Batch
from gkd_offline.digests import files_fingerprint
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.methods.caches import Portion, open_portions
from gkd_offline.methods.views import CachedViews, LiveViews, Views, cached_targets, live_targets
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.record import Record
from gkd_offline.training.roster import Roster


@dataclass(frozen=True)
class Lessons:
    """What a student learns from: caches, or a live teacher."""

    spec: ViewSpec
    width: int
    images: int
    train: Views
    held_out: Views
    targets: Callable[[Batch], torch.Tensor]
    inputs: dict[str, Any]
    roster: Roster | None = None


def open_lessons(settings: DistillSettings, attempt: Record | None, device: torch.device) -> Lessons:
    return _from_caches(settings, attempt) if settings.cache else _from_teacher(settings, attempt, device)


def _split(settings: DistillSettings, images: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Training and held-out images. The seed plays no part, so that runs can be compared."""
    count = int(min(32, max(images // 50, images >= 10))) if settings.held_out is None else settings.held_out
    if count >= images:
        raise GkdError(f"--held-out {count} leaves none of the {images} images to train on.")
    order = np.random.default_rng(0).permutation(images)
    return np.sort(order[count:]), np.sort(order[:count])


def _view_spec(settings: DistillSettings) -> ViewSpec:
    return ViewSpec(**settings.model_dump(include=set(ViewSpec.model_fields)))


def _live_images(settings: DistillSettings, attempt: Record | None) -> list[ImageFile]:
    """A run that began on whole images goes on with them."""
    found = find_pictures(settings.images)
    began_whole = attempt and attempt["inputs"].get("images") == files_fingerprint(file.path for file in found.files)
    return found.files if began_whole else as_windows(found, settings.size, settings.window)


def _from_teacher(settings: DistillSettings, attempt: Record | None, device: torch.device) -> Lessons:
    spec, files = _view_spec(settings), _live_images(settings, attempt)
    known = attempt and attempt["inputs"].get("teacher")
    teacher = Teacher(settings.teacher or "", spec, device, settings.precision, known or None)
    names = [f"{file.name} {file.window}" if file.window else file.name for file in files]
    if len(set(names)) < len(names):  # Several folders hold the same names.
        names = [f"{name} {file.path}" for name, file in zip(names, files, strict=True)]
    named = dict(zip(names, files, strict=True))
    stamps = {name: files_fingerprint([file.path]) for name, file in named.items()}
    roster = Roster(("images",), [stamps] * 2, [[names[i] for i in part] for part in _split(settings, len(files))])
    if attempt and attempt["result"] is None:
        roster = roster.as_begun(settings.folder)
    train, held_out = ([named[name] for name in part] for part in roster.parts)
    targets = partial(live_targets, teacher, settings.mask_target == "masked")
    inputs = {"teacher": teacher.fingerprint, "images": files_fingerprint(file.path for file in files)}
    spool = Spool() if any(file.window for file in files) else None
    views = LiveViews(train, spec, settings.views, spool), LiveViews(held_out, spec, 1, spool)
    return Lessons(spec, teacher.width, len(train), *views, targets, inputs, roster)


def _from_caches(settings: DistillSettings, attempt: Record | None) -> Lessons:
    portions = open_portions(settings.cache, settings.views, attempt)
    caches = [portion.cache for portion in portions]
    inherited = {"size", "patch", "augment", "pixels"} | ({"resize"} - settings.chosen)
    if settings.mask_target == "masked":
        inherited.add("mask_ratio")
        for portion in portions:
            _check_masks(settings, portion)
    spec = _view_spec(settings).model_copy(update=caches[0].spec.model_dump(include=inherited))
    starts = np.cumsum([0, *(portion.images for portion in portions)])
    train, held_out = (
        [part[(start <= part) & (part < stop)] - start for start, stop in pairwise(starts)]
        for part in _split(settings, int(starts[-1]))
    )
    counts = [portion.views for portion in portions]
    views = CachedViews(caches, train, counts), CachedViews(caches, held_out, [1] * len(caches))
    inputs = {"cache": [str(portion) for portion in portions]}
    return Lessons(spec, caches[0].teacher.width, sum(map(len, train)), *views, partial(cached_targets, caches), inputs)


def _check_masks(settings: DistillSettings, portion: Portion) -> None:
    name, spec = portion.cache.storage.label, portion.cache.spec
    if not spec.masked_views:
        raise GkdError(f"--mask-target masked needs a cache built with --masked-views, and {name} has none.")
    if "mask_ratio" in settings.chosen and settings.mask_ratio != spec.mask_ratio:
        raise GkdError(f"--mask-ratio {settings.mask_ratio} differs from the {spec.mask_ratio} of {name}'s masks.")
