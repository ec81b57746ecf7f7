"""What a build asks for, set against what its folder already holds."""

from dataclasses import dataclass, field

import torch

from gkd_offline.building.choice import choose_images
from gkd_offline.building.extraction import Extractor
from gkd_offline.cache.codecs import Axes
from gkd_offline.cache.manifest import (
    CODEC_TABLES,
    Manifest,
    stored_manifest,
)
from gkd_offline.cache.reader import Cache, read_axes
from gkd_offline.cache.sources import SourceImage
from gkd_offline.cache.storage import Folder
from gkd_offline.data.discovery import Account
from gkd_offline.data.unlabelled import ImageFile, find_pictures
from gkd_offline.encoders.names import canonical_name, is_local
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError, refuse_conflicts
from gkd_offline.settings.base import Precision
from gkd_offline.settings.cache import BuildSettings, CacheSpec


@dataclass
class Request:
    settings: BuildSettings
    device: torch.device
    stored: Manifest | None = None
    known: list[SourceImage] = field(default_factory=list)
    files: list[ImageFile] = field(init=False)
    account: Account = field(init=False)
    spec: CacheSpec = field(init=False)
    _teacher: Teacher | None = None

    def __post_init__(self) -> None:
        settings, storage = self.settings, Folder(self.settings.folder)
        found = find_pictures(settings.images)
        self.spec = CacheSpec(**settings.model_dump(include=set(CacheSpec.model_fields)))
        self.stored = stored_manifest(settings.folder)
        if self.stored is not None:
            self._adopt(self.stored)
            if self.stored.complete:
                self.known = Cache(storage, self.stored).sources()
        self.files, self.account = choose_images(found, settings, self.known), found.account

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
    teacher = Teacher(name, spec, device, precision, cache.teacher.fingerprint if cache else None)
    if cache is not None and teacher.fingerprint != cache.teacher.fingerprint:
        raise GkdError(
            f"The cache was made by the teacher {cache.teacher.name}, and --teacher {name} has other weights. "
            "Give the original teacher, or choose another --out."
        )
    return teacher
