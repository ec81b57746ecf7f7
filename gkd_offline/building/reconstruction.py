"""Making a manifest again that is lost and has no spare.

The shards show their own layout. The user names the teacher and the spec, and records that are made again must bear
both out. Nothing is written until they do.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from gkd_offline.building.live import allowed_error, has_view_of, is_readable, live_error
from gkd_offline.building.recovery import identify_all, likely_lists, recover_axes, source_files
from gkd_offline.building.request import load_teacher
from gkd_offline.cache.codecs import Axes, make_codec
from gkd_offline.cache.fields import record_fields
from gkd_offline.cache.inventory import take_inventory
from gkd_offline.cache.manifest import CODEC_TABLES, MANIFEST, Manifest, TeacherInfo
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sizes import spread
from gkd_offline.cache.sources import SourceImage, decode_sources, encode_sources
from gkd_offline.cache.storage import Folder
from gkd_offline.cache.writer import replace_files
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.devices.runtime import default_device
from gkd_offline.digests import digest_of
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import CacheSpec, VerifySettings, read_spec

SAMPLE = 16
_CURE = "Give the --teacher, the --images and a --spec with the settings that it was built with."


def reconstruct_manifest(settings: VerifySettings, folder: Path) -> Manifest:
    if not settings.teacher:
        raise GkdError(f"{folder} has lost its {MANIFEST}, and has no spare. {_CURE}")
    given = read_spec(settings.spec) if settings.spec else {}
    spec = CacheSpec.parse({key: value for key, value in given.items() if key in CacheSpec.model_fields})
    teacher = load_teacher(settings.teacher, spec, default_device(), settings.precision, None)
    info = TeacherInfo(name=teacher.name, fingerprint=teacher.fingerprint, width=teacher.width)
    axes = Axes.identity(teacher.width)
    manifest = take_inventory(folder, spec, info, record_fields(spec, make_codec(spec, teacher.width, axes).fields()))
    cache = Cache(Folder(folder), manifest, axes)
    sample = [index for index in spread(len(cache), SAMPLE, 2) if is_readable(cache, index)]
    if not sample:
        raise GkdError(f"The records of {folder} do not have the shape of this teacher and spec. {_CURE}")
    sources = _sources(settings, cache, manifest, sample)
    manifest = manifest.model_copy(update={"content": digest_of(source.digest for source in sources)})
    fits = (_fit(folder, manifest, rival, sample) for rival in _revisions(settings, spec, teacher))
    error, allowed, manifest, tables = min(fits, key=lambda fit: fit.error)
    if not error <= allowed:
        raise GkdError(f"The records of {folder} differ from this teacher's tokens by {error:.1%}. {_CURE}")
    return replace_files(folder, manifest, {**tables, manifest.images_file: encode_sources(sources)})


class _Fit(NamedTuple):
    """How well a teacher explains the records, with the manifest and the codec's tables that go with it."""

    error: float
    allowed: float
    manifest: Manifest
    tables: dict[str, bytes]


def _revisions(settings: VerifySettings, spec: CacheSpec, teacher: Teacher) -> list[Teacher]:
    """Version 0.1 ran some teachers a little differently. Only the records can tell which way made them."""
    weights, revised, _ = teacher.fingerprint.partition("-")
    if not revised:
        return [teacher]
    return [teacher, Teacher(settings.teacher or "", spec, teacher.device, settings.precision, weights)]


def _fit(folder: Path, manifest: Manifest, teacher: Teacher, sample: list[int]) -> _Fit:
    info = manifest.teacher.model_copy(update={"fingerprint": teacher.fingerprint})
    manifest, axes = manifest.model_copy(update={"teacher": info}), None
    if manifest.spec.codec == "compact":
        try:
            axes = Axes.from_bytes((folder / CODEC_TABLES).read_bytes())
        except (FileNotFoundError, SafetensorError, TypeError):
            axes, manifest = recover_axes(folder, manifest, teacher)
    cache, tables = Cache(Folder(folder), manifest, axes), {CODEC_TABLES: axes.to_bytes()} if axes else {}
    return _Fit(live_error(cache, teacher, sample), allowed_error(cache, manifest), manifest, tables)


def _sources(settings: VerifySettings, cache: Cache, manifest: Manifest, sample: list[int]) -> list[SourceImage]:
    """The image list. If that is lost too, a view of every image has to prove the order of --images."""
    if sources := _surviving_list(Path(cache.storage.label), manifest.images):
        candidates: Iterable[list[ImageFile]] = [source_files(sources, settings.images)]
    else:
        candidates = likely_lists(settings.images, cache, manifest)
        sample = sample + [index for index in range(0, len(cache), cache.spec.views) if is_readable(cache, index)]
    cause = f"The cache was made from {manifest.images} images, and --images has fewer."
    for files in candidates:
        wrong = next((index for index in sample if not has_view_of(cache, files, index)), None)
        if wrong is None:
            return sources or identify_all(files, manifest)
        cause = f"This spec gives another view of {files[cache.slot(wrong).image].path}."
    raise GkdError(f"{cause} {_CURE}")


def _surviving_list(folder: Path, images: int) -> list[SourceImage] | None:
    for path in folder.glob("images*.jsonl"):
        with suppress(ValueError, TypeError):
            if len(sources := decode_sources(path.read_bytes())) == images:
                return sources
    return None
