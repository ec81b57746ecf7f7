"""The parts of `gkd-cache verify` that need the teacher: repair and the live check."""

from pathlib import Path

from gkd_offline.building.extraction import Extractor
from gkd_offline.building.request import load_teacher
from gkd_offline.cache.manifest import MANIFEST, Manifest, refuse_if_changed
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sources import match_sources
from gkd_offline.cache.storage import Storage
from gkd_offline.cache.writer import Writer
from gkd_offline.data.unlabelled import ImageFile, find_images
from gkd_offline.devices.runtime import default_device
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.files import claim
from gkd_offline.settings.cache import VerifySettings

PRECISION_ALLOWANCE = 0.01
"""Relative squared error allowed for the teacher's arithmetic, on top of the codec's."""


def _teacher(settings: VerifySettings, manifest: Manifest) -> Teacher:
    name = settings.teacher or manifest.teacher.name
    return load_teacher(name, manifest.spec, default_device(), settings.precision, manifest)


def repair(settings: VerifySettings, storage: Storage, manifest: Manifest, numbers: list[int]) -> Manifest:
    """Make the given shards again from their source images."""
    if storage.remote:
        raise GkdError("--repair needs the cache in a local folder.")
    cache, folder = Cache(storage, manifest), Path(storage.label)
    known = cache.sources()
    files = [ImageFile(source.path, source.name) for source in known]
    if settings.images:
        files = match_sources(known, find_images(settings.images))
    extractor = Extractor(_teacher(settings, manifest), manifest.spec, files, known, workers=settings.workers)
    with claim(folder, MANIFEST):
        refuse_if_changed(folder, manifest)
        writer = Writer(folder, manifest, cache.codec)
        extractor.fill(writer, numbers)
        return writer.seal(numbers, known)


def live_error(settings: VerifySettings, storage: Storage, manifest: Manifest) -> tuple[float, float]:
    """The worst relative squared error among records from across the cache, and the largest that is sound."""
    cache = Cache(storage, manifest)
    teacher, errors = _teacher(settings, manifest), []
    count = min(settings.live, len(cache))
    for step in range(count):
        record = cache[step * len(cache) // count]
        pixels = record.pixels[None].to(teacher.device)
        variants = [
            (None, record.patches),
            *zip(record.get("masks", ()), record.get("masked_patches", ()), strict=True),
        ]
        for mask, patches in variants:
            live = teacher(pixels, None if mask is None else mask[None].to(teacher.device))
            wanted = live[0, 1:].cpu()
            # The median token: DINOv2's few high-norm tokens move with any change in rounding.
            errors.append(float((patches - wanted).square().mean(1).median() / wanted.square().mean()))
    return max(errors), 1.05 * (cache.codec.error + manifest.earlier_error) + PRECISION_ALLOWANCE
