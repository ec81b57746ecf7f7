"""Comparing a cache's records with what its teacher and its source images give now."""

from collections.abc import Iterable, Sequence

from gkd_offline.building.batches import Job, make_views
from gkd_offline.cache.manifest import Manifest
from gkd_offline.cache.reader import Cache
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError

PRECISION_ALLOWANCE = 0.01
"""Relative squared error allowed for the teacher's arithmetic, on top of the codec's."""


def allowed_error(cache: Cache, manifest: Manifest) -> float:
    return 1.05 * (cache.codec.error + manifest.earlier_error) + PRECISION_ALLOWANCE


def live_error(cache: Cache, teacher: Teacher, indices: Iterable[int]) -> float:
    """The worst relative squared error among some records."""
    errors = []
    for record in map(cache.__getitem__, indices):
        pixels = record.pixels[None].to(teacher.device)
        masked = zip(record.get("masks", ()), record.get("masked_patches", ()), strict=True)
        for mask, patches in [(None, record.patches), *masked]:
            live = teacher(pixels, None if mask is None else mask[None].to(teacher.device))
            wanted = live[0, 1:].cpu()
            # The median token: DINOv2's few high-norm tokens move with any change in rounding.
            errors.append(float((patches - wanted).square().mean(1).median() / wanted.square().mean()))
    return max(errors)


def is_readable(cache: Cache, index: int) -> bool:
    """False in a damaged shard, and if the cache was opened with a spec that gives its tokens another shape."""
    try:
        cache.read(cache.slot(index))
    except (GkdError, ValueError):
        return False
    return True


def has_view_of(cache: Cache, files: Sequence[ImageFile], index: int) -> bool:
    """Whether making a record's view again gives its very pixels and masks."""
    slot = cache.slot(index)
    stored = cache.read(slot, range(cache.spec.masked_views))
    made = make_views(cache.spec, False, [Job(slot.image, (slot.view,), files[slot.image])])
    same_masks = made["masks"][0].tolist() == [mask.tolist() for mask in stored.masks]
    return same_masks and made["encoded"][0] == stored.encoded.tobytes()
