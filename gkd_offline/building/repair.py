"""The parts of `gkd-cache verify` that need the teacher or the source images."""

from pathlib import Path

from gkd_offline.building.extraction import Extractor
from gkd_offline.building.live import allowed_error, live_error
from gkd_offline.building.recovery import recover_axes, recover_sources, source_files
from gkd_offline.building.request import load_teacher
from gkd_offline.cache.manifest import CODEC_TABLES, Manifest
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sources import encode_sources
from gkd_offline.cache.storage import Folder, Storage
from gkd_offline.cache.writer import Writer, replace_files
from gkd_offline.devices.runtime import default_device
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import VerifySettings


def _teacher(settings: VerifySettings, manifest: Manifest) -> Teacher:
    name = settings.teacher or manifest.teacher.name
    return load_teacher(name, manifest.spec, default_device(), settings.precision, manifest)


def repair_files(settings: VerifySettings, folder: Path, manifest: Manifest, names: list[str]) -> Manifest:
    """Make the image list or the codec's tables again."""
    contents = {}
    if manifest.images_file in names:
        if not settings.images:
            raise GkdError(f"{folder} has lost its list of images. Add --images with the original folders.")
        contents[manifest.images_file] = encode_sources(recover_sources(settings.images, folder, manifest))
    if CODEC_TABLES in names:
        axes, manifest = recover_axes(folder, manifest, _teacher(settings, manifest))
        contents[CODEC_TABLES] = axes.to_bytes()
    return replace_files(folder, manifest, contents)


def repair_shards(settings: VerifySettings, folder: Path, manifest: Manifest, numbers: list[int]) -> Manifest:
    """Make the given shards again from their source images."""
    cache = Cache(Folder(folder), manifest)
    known = cache.sources()
    files = source_files(known, settings.images)
    extractor = Extractor(_teacher(settings, manifest), manifest.spec, files, known, workers=settings.workers)
    writer = Writer(folder, manifest, cache.codec)
    extractor.fill(writer, numbers)
    return writer.seal(numbers, known)


def check_live(settings: VerifySettings, storage: Storage, manifest: Manifest) -> tuple[float, float]:
    """The worst relative squared error among records from across the cache, and the largest that is sound."""
    cache = Cache(storage, manifest)
    count = min(settings.live, len(cache))
    indices = (step * len(cache) // count for step in range(count))
    return live_error(cache, _teacher(settings, manifest), indices), allowed_error(cache, manifest)
