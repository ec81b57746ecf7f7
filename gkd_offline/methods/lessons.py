"""Opening what a student learns from, and holding a few images out of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gkd_offline.cache.reader import Cache, open_cache
from gkd_offline.data.unlabelled import find_images
from gkd_offline.devices.loading import Batch
from gkd_offline.digests import files_fingerprint
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.methods.targets import CachedViews, LiveViews, Views, cached_targets, live_targets
from gkd_offline.settings.cache import ViewSpec
from gkd_offline.settings.training import DistillSettings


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


def open_lessons(settings: DistillSettings, device: torch.device) -> Lessons:
    return _from_caches(settings) if settings.cache else _from_teacher(settings, device)


def _held_out_count(settings: DistillSettings, images: int) -> int:
    count = min(32, max(images // 50, images >= 10)) if settings.held_out is None else settings.held_out
    if count >= images:
        raise GkdError(f"--held-out {count} leaves none of the {images} images to train on.")
    return int(count)


def _split(settings: DistillSettings, images: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Training and held-out images. The seed plays no part, so that runs can be compared."""
    order = np.random.default_rng(0).permutation(images)
    count = _held_out_count(settings, images)
    return np.sort(order[count:]), np.sort(order[:count])


def _view_spec(settings: DistillSettings) -> ViewSpec:
    return ViewSpec(**settings.model_dump(include=set(ViewSpec.model_fields)))


def _from_teacher(settings: DistillSettings, device: torch.device) -> Lessons:
    spec, files = _view_spec(settings), find_images(settings.images)
    teacher = Teacher(settings.teacher or "", spec, device, settings.precision)
    train, held_out = ([files[image] for image in part] for part in _split(settings, len(files)))
    targets = partial(live_targets, teacher, settings.mask_target == "masked")
    inputs = {"teacher": teacher.fingerprint, "images": files_fingerprint(file.path for file in files)}
    views = LiveViews(train, spec, settings.views), LiveViews(held_out, spec, 1)
    return Lessons(spec, teacher.width, len(train), *views, targets, inputs)


def _from_caches(settings: DistillSettings) -> Lessons:
    caches = [open_cache(location) for location in settings.cache]
    first = caches[0]
    for cache in caches:
        _check_cache(settings, cache, first)
    inherited = {"size", "patch", "augment", "pixels"} | ({"resize"} - settings.model_fields_set)
    inherited |= {"mask_ratio"} if settings.mask_target == "masked" else set()
    spec = _view_spec(settings).model_copy(update=first.spec.model_dump(include=inherited))
    starts = np.cumsum([0, *(cache.images for cache in caches)])
    train, held_out = (
        [part[(start <= part) & (part < stop)] - start for start, stop in pairwise(starts)]
        for part in _split(settings, int(starts[-1]))
    )
    views = CachedViews(caches, train, settings.views), CachedViews(caches, held_out, 1)
    inputs = {"cache": [f"{c.fingerprint()} with {settings.views or c.spec.views} views" for c in caches]}
    return Lessons(spec, first.teacher.width, sum(map(len, train)), *views, partial(cached_targets, caches), inputs)


def _check_cache(settings: DistillSettings, cache: Cache, first: Cache) -> None:
    name, spec = cache.storage.label, cache.spec
    if (cache.teacher.fingerprint, spec.resize) != (first.teacher.fingerprint, first.spec.resize):
        raise GkdError(f"{name} and {first.storage.label} were made by different teachers, or with another --resize.")
    if (spec.size, spec.patch) != (first.spec.size, first.spec.patch):
        raise GkdError(f"{name} and {first.storage.label} differ in size or patch. Chain two runs with --init RUN.")
    if (settings.views or 0) > spec.views:
        raise GkdError(f"--views {settings.views} is more than the {spec.views} that {name} holds.")
    if settings.mask_target == "masked":
        if not spec.masked_views:
            raise GkdError(f"--mask-target masked needs a cache built with --masked-views, and {name} has none.")
        if "mask_ratio" in settings.model_fields_set and settings.mask_ratio != spec.mask_ratio:
            raise GkdError(f"--mask-ratio {settings.mask_ratio} differs from the {spec.mask_ratio} of {name}'s masks.")
