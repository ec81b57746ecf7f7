"""Finding the shards that a cache lacks, and sharing them among the processes."""

import logging
from typing import Any

from accelerate.utils import broadcast_object_list

from gkd_offline.building.request import Request
from gkd_offline.building.survey import Survey
from gkd_offline.cache.codecs import make_codec
from gkd_offline.cache.manifest import Manifest, TeacherInfo, refuse_if_changed
from gkd_offline.cache.reader import read_axes
from gkd_offline.cache.sizes import refuse_if_too_large, with_shard_size
from gkd_offline.cache.sources import is_unchanged, refuse_changed
from gkd_offline.cache.storage import Folder
from gkd_offline.cache.writer import Writer, begin
from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.errors import GkdError
from gkd_offline.units import human_bytes

log = logging.getLogger(__name__)


def fill_cache(request: Request, accelerator: Any) -> None:
    folder = request.settings.folder
    accelerator.wait_for_everyone()  # Every process has read the folder before it changes.
    shared: list[Any] = [_prepare(request) if accelerator.is_main_process else None]
    manifest, missing = broadcast_object_list(shared)[0]
    request.spec = manifest.spec
    codec = make_codec(manifest.spec, manifest.teacher.width, read_axes(Folder(folder), manifest))
    writer = Writer(folder, manifest, codec)
    share = missing[accelerator.process_index :: accelerator.num_processes]
    request.extractor().fill(writer, share, show=accelerator.is_main_process)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        moved = [source._replace(path=file.path) for source, file in zip(request.known, request.files, strict=False)]
        writer.seal(range(len(manifest.shards), manifest.shard_count), moved)
    accelerator.wait_for_everyone()


def _prepare(request: Request) -> tuple[Manifest, list[int]]:
    """Settle the manifest, check that it fits, and list the shards that are still to be made."""
    settings, folder, teacher = request.settings, request.settings.folder, request.teacher()
    refuse_if_changed(folder, request.stored)
    survey = Survey(request.extractor(), request.stored_axes())
    if request.stored is None:
        spec = with_shard_size(survey.within_budget(settings), teacher.width)
        info = TeacherInfo(name=teacher.name, fingerprint=teacher.fingerprint, width=teacher.width)
        stored = Manifest(spec=spec, teacher=info, images=len(request.files))
    else:
        spec, stored = request.spec, request.stored
    manifest = stored.grown(len(request.files), spec.views)
    writer = Writer(folder, manifest, survey.codec(spec))
    new = range(len(manifest.shards), manifest.shard_count)
    missing = [number for number in new if not _is_reusable(writer, number, request.files)]
    size = survey.size(spec)
    if request.stored and settings.disk_budget and size > settings.disk_budget:
        raise GkdError(f"{folder} would grow to {human_bytes(size)}, which is over --disk-budget.")
    refuse_if_too_large(folder, size * sum(map(manifest.slot_count, missing)) / (manifest.images * spec.views))
    if not stored.complete:
        manifest = begin(folder, manifest, survey.axes if spec.codec == "compact" else None)
    log.info(
        "%s: %d images x %d views in %s, about %s.", folder, manifest.images, spec.views, spec.codec, human_bytes(size)
    )
    return manifest, missing


def _is_reusable(writer: Writer, number: int, files: list[ImageFile]) -> bool:
    """Whether an interrupted build finished this shard from the same images."""
    receipt = writer.receipt(number)
    if receipt is None:
        return False
    if any(files[image]._replace(name=source.name) != source.file for image, source in receipt.sources.items()):
        return False
    refuse_changed([source.path for source in receipt.sources.values() if not is_unchanged(source, source.path)])
    # An image that was skipped gets another chance: it may have been mended since.
    return all(source.digest for source in receipt.sources.values())
