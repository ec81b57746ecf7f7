"""The images of a build: cut into windows and sampled, like those that the cache holds already."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from gkd_offline.cache.sources import SourceImage, match_sources
from gkd_offline.cache.writer import RECEIPTS, Receipt
from gkd_offline.data.discovery import BEYOND_LIMIT, sample
from gkd_offline.data.images import is_deep
from gkd_offline.data.unlabelled import Found, ImageFile
from gkd_offline.data.windows import as_windows
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import BuildSettings

log = logging.getLogger(__name__)


def choose_images(found: Found, settings: BuildSettings, known: Sequence[SourceImage]) -> list[ImageFile]:
    """The `known` images of a complete cache come first. What --limit leaves out joins the account."""
    begun = known or _begun(settings.folder)
    if not known and any(source.high_byte for source in begun):
        return [by_high_byte(file) for file in found.files[: settings.limit]]
    kept = match_sources(known, found.files)[: len(known)]
    held = kept or [source.file for source in begun]
    every = _cut_alike(found, settings, held)
    if settings.limit is not None and settings.limit < len(kept):
        raise GkdError(
            f"The cache holds images that --images does not give within --limit {settings.limit}: it has "
            f"{len(kept)}. Raise the limit, or choose another --out."
        )
    taken = {(file.path, file.window) for file in kept}
    others = [file for file in every if (file.path, file.window) not in taken]
    new = sample(others, settings.limit and settings.limit - len(kept))
    found.account.pass_over(BEYOND_LIMIT, {f.path for f in others} - {f.path for f in (*kept, *new)})
    if any(file.reading.high_byte for file in kept) and _any_deep(new) and _any_deep(kept, high_byte=True):
        log.warning("This cache holds 16-bit images by their high byte, so new ones too. A new cache keeps contrast.")
        new = list(map(by_high_byte, new))
    return [*kept, *new]


def _begun(folder: Path) -> list[SourceImage]:
    """The images of the shards that an interrupted build finished."""
    sources: list[SourceImage] = []
    for path in (folder / RECEIPTS).glob("*.json"):
        with contextlib.suppress(ValueError, FileNotFoundError):
            sources += Receipt.model_validate_json(path.read_bytes()).sources.values()
    return sources


def _cut_alike(found: Found, settings: BuildSettings, held: Sequence[ImageFile]) -> list[ImageFile]:
    """A cache never mixes windows of two sizes, or windows and large images that were shrunk whole."""
    sides = (max(box[2] - box[0], box[3] - box[1]) for file in held if (box := file.window))
    stored = next(sides, None)
    files = as_windows(found, stored or settings.size, settings.window)
    whole = {file.path for file in held if file.window is None}
    if stored is None and any(file.window and file.path in whole for file in files):
        stored, files = 0, found.files
    elif stored and {file.path for file in held if file.window} & {file.path for file in files if not file.window}:
        files = as_windows(found, stored, stored)
    if stored is not None and settings.window not in (None, stored):
        raise GkdError(
            f"{settings.folder} was made with other settings: window is {stored} there and {settings.window} here. "
            "Repeat the original settings, or choose another --out."
        )
    if stored == 0 and settings.window is None:
        log.warning("%s holds large images shrunk whole, and stays so. A new cache would cut windows.", settings.folder)
    return files


def _any_deep(files: Sequence[ImageFile], high_byte: bool = False) -> bool:
    return any(is_deep(Path(file.path)) for file in files if file.reading.high_byte == high_byte)


def by_high_byte(file: ImageFile) -> ImageFile:
    return file if file.reading.bands else file._replace(reading=file.reading._replace(high_byte=True))
