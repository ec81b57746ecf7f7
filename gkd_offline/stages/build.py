"""`gkd-cache build`: run the teacher once and store its features."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from gkd_offline.cache.codecs import Axes, make_codec
from gkd_offline.cache.manifest import (
    CODEC_TABLES,
    MANIFEST,
    Manifest,
    TeacherInfo,
    read_manifest,
    refuse_if_changed,
    stored_manifest,
)
from gkd_offline.cache.reader import Cache, read_axes
from gkd_offline.cache.sizes import refuse_if_too_large, with_shard_size
from gkd_offline.cache.sources import SourceImage, is_unchanged, match_sources, refuse_changed
from gkd_offline.cache.storage import Folder
from gkd_offline.cache.writer import Writer, begin
from gkd_offline.data.unlabelled import ImageFile, find_images
from gkd_offline.errors import GkdError, refuse_conflicts
from gkd_offline.files import claim
from gkd_offline.models.teacher import Teacher
from gkd_offline.models.weights import canonical_name, is_local
from gkd_offline.runtime import local_device, start_accelerator
from gkd_offline.settings.base import Precision, command
from gkd_offline.settings.cache import BuildSettings, CacheSpec
from gkd_offline.stages.extraction import Extractor
from gkd_offline.stages.info import describe
from gkd_offline.stages.survey import Survey
from gkd_offline.units import human_bytes

log = logging.getLogger(__name__)


@dataclass
class Request:
    """What a build asks for, set against what its folder already holds."""

    settings: BuildSettings
    device: torch.device
    stored: Manifest | None = None
    known: list[SourceImage] = field(default_factory=list)
    files: list[ImageFile] = field(init=False)
    spec: CacheSpec = field(init=False)
    _teacher: Teacher | None = None

    def __post_init__(self) -> None:
        settings, storage = self.settings, Folder(self.settings.folder)
        self.files = find_images(settings.images)[: settings.limit]
        self.spec = CacheSpec(**settings.model_dump(include=set(CacheSpec.model_fields)))
        self.stored = stored_manifest(settings.folder)
        if self.stored is not None:
            self._adopt(self.stored)
            if self.stored.complete:
                self.known = Cache(storage, self.stored).sources()
                self.files = match_sources(self.known, self.files)

    def _adopt(self, stored: Manifest) -> None:
        """Take over what was chosen automatically, and refuse every other difference but growth."""
        settings = self.settings
        automatic = {"shard_records"} if settings.shard_records is None else set()
        if settings.disk_budget:
            automatic |= {"codec", "views"} - settings.model_fields_set
        self.spec = self.spec.model_copy(update=stored.spec.model_dump(include=automatic))
        wanted = {**self.spec.model_dump(), "views": min(self.spec.views, stored.spec.views)}
        refuse_conflicts(settings.folder, stored.spec.model_dump(), wanted)
        if is_local(settings.teacher) or canonical_name(settings.teacher) != stored.teacher.name:
            self.teacher()

    def teacher(self) -> Teacher:
        if self._teacher is None:
            self._teacher = load_teacher(
                self.settings.teacher, self.spec, self.device, self.settings.precision, self.stored
            )
        return self._teacher

    def extractor(self) -> Extractor:
        settings = self.settings
        options = settings.skip_unreadable, settings.batch_size, settings.workers
        return Extractor(self.teacher(), self.spec, self.files, self.known, *options)

    def stored_axes(self) -> Axes | None:
        fitted = self.stored is not None and CODEC_TABLES in self.stored.files
        return read_axes(Folder(self.settings.folder), self.stored) if self.stored and fitted else None

    @property
    def is_done(self) -> bool:
        stored = self.stored
        return bool(
            stored and stored.complete and (stored.images, stored.spec.views) == (len(self.files), self.spec.views)
        )


def load_teacher(
    name: str, spec: CacheSpec, device: torch.device, precision: Precision, cache: Manifest | None
) -> Teacher:
    """Load a teacher, which must have the very weights that `cache` was made with."""
    teacher = Teacher(name, spec, device, precision)
    if cache is not None and teacher.fingerprint != cache.teacher.fingerprint:
        raise GkdError(
            f"The cache was made by the teacher {cache.teacher.name}, and --teacher {name} has other weights. "
            "Give the original teacher, or choose another --out."
        )
    return teacher


@command(BuildSettings)
def build_cache(settings: BuildSettings) -> dict[str, Any]:
    """Run a teacher over views of the images and store its tokens. Repeat it to resume or to grow."""
    accelerator, folder = start_accelerator(), settings.folder
    main = accelerator.is_main_process
    request = Request(settings, local_device(accelerator))
    if not request.is_done:
        request.teacher()  # A wrong name should fail before the folder is made.
        with claim(folder, MANIFEST) if main else nullcontext():
            _build(request, accelerator)
    info = describe(storage := Folder(folder), read_manifest(storage))
    if not info["complete"]:
        raise GkdError(f"{folder} has lost some of its files. Run `gkd-cache verify --repair {folder}`.")
    return info


def _build(request: Request, accelerator: Any) -> None:
    folder = request.settings.folder
    accelerator.wait_for_everyone()  # Every process has read the folder before it changes.
    shared: list[Any] = [_prepare(request) if accelerator.is_main_process else None]
    plan, missing = broadcast_object_list(shared)[0]
    request.spec = plan.spec
    writer = Writer(folder, plan, make_codec(plan.spec, plan.teacher.width, read_axes(Folder(folder), plan)))
    share = missing[accelerator.process_index :: accelerator.num_processes]
    request.extractor().fill(writer, share, show=accelerator.is_main_process)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        moved = [source._replace(path=file.path) for source, file in zip(request.known, request.files, strict=False)]
        writer.seal(range(len(plan.shards), plan.shard_count), moved)
    accelerator.wait_for_everyone()


def _prepare(request: Request) -> tuple[Manifest, list[int]]:
    """Settle the plan, check that it fits, and list the shards that are still to be made."""
    settings, folder, teacher = request.settings, request.settings.folder, request.teacher()
    refuse_if_changed(folder, request.stored)
    survey = Survey(request.extractor(), request.stored_axes())
    if request.stored is None:
        spec = with_shard_size(survey.within_budget(settings), teacher.width)
        info = TeacherInfo(name=teacher.name, fingerprint=teacher.fingerprint, width=teacher.width)
        stored = Manifest(spec=spec, teacher=info, images=len(request.files))
    else:
        spec, stored = request.spec, request.stored
    plan = stored.grown(len(request.files), spec.views)
    writer = Writer(folder, plan, survey.codec(spec))
    missing = [n for n in range(len(plan.shards), plan.shard_count) if not _is_reusable(writer, n, request.files)]
    size = survey.size(spec)
    if request.stored and settings.disk_budget and size > settings.disk_budget:
        raise GkdError(f"{folder} would grow to {human_bytes(size)}, which is over --disk-budget.")
    refuse_if_too_large(folder, size * sum(len(plan.slots(n)) for n in missing) / (plan.images * spec.views))
    if not stored.complete:
        plan = begin(folder, plan, survey.axes if spec.codec == "compact" else None)
    log.info(
        "%s: %d images x %d views in %s, about %s.", folder, plan.images, spec.views, spec.codec, human_bytes(size)
    )
    return plan, missing


def _is_reusable(writer: Writer, number: int, files: list[ImageFile]) -> bool:
    """Whether an interrupted build finished this shard from the same images."""
    receipt = writer.receipt(number)
    if receipt is None or any(files[image].path != source.path for image, source in receipt.sources.items()):
        return False
    refuse_changed([source.path for source in receipt.sources.values() if not is_unchanged(source, source.path)])
    # An image that was skipped gets another chance: it may have been mended since.
    return all(source.digest for source in receipt.sources.values())
