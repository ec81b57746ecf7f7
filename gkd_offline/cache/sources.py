"""The identity of each source image, so that a changed one is never mixed with its old records."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gkd_offline.data.images import Reading
from gkd_offline.data.unlabelled import Box, ImageFile
from gkd_offline.digests import digest
from gkd_offline.errors import GkdError, some


class SourceImage(NamedTuple):
    path: str
    name: str
    size: int
    modified_ns: int
    digest: str
    """Of the file's bytes. Empty if the image was skipped as unreadable."""
    window: Box | None = None
    bands: tuple[int, ...] | None = None
    high_byte: bool = True
    """As in `Reading`. The lists of 0.1.0 end before these three."""

    @property
    def file(self) -> ImageFile:
        return ImageFile(self.path, self.name, self.window, Reading(self.bands, self.high_byte))


def identify(file: ImageFile, content_digest: str) -> SourceImage:
    status = os.stat(file.path) if content_digest else None
    size, modified = (status.st_size, status.st_mtime_ns) if status else (0, 0)
    return SourceImage(file.path, file.name, size, modified, content_digest, file.window, *file.reading)


def encode_sources(sources: Sequence[SourceImage]) -> bytes:
    defaults = SourceImage._field_defaults
    lines = ({k: v for k, v in source._asdict().items() if k not in defaults or v != defaults[k]} for source in sources)
    return b"".join(json.dumps(line).encode() + b"\n" for line in lines)


def decode_sources(data: bytes) -> list[SourceImage]:
    return [SourceImage(**json.loads(line, object_hook=_with_tuples)) for line in data.splitlines()]


def _with_tuples(line: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in line.items()}


def is_unchanged(source: SourceImage, path: str) -> bool:
    """A file is hashed only if its size or its time differs."""
    if not source.digest:
        return True
    status = os.stat(path)
    if (status.st_size, status.st_mtime_ns) == (source.size, source.modified_ns):
        return True
    return status.st_size == source.size and digest(Path(path).read_bytes()) == source.digest


def refuse_changed(paths: Sequence[str]) -> None:
    if paths:
        raise GkdError(
            f"{some(paths)} changed since the cache was built. Restore the original, or choose another --out."
        )


def match_sources(stored: Sequence[SourceImage], given: Sequence[ImageFile]) -> list[ImageFile]:
    """The cache's images as it has them, and then the given ones of other files. Their folders may have moved."""
    originals = list({source.path: source for source in stored}.values())
    homes = _find_again(originals, given)
    taken = set(homes.values())
    kept = [source.file._replace(path=homes[source.path]) for source in stored]
    return [*kept, *(file for file in given if file.path not in taken)]


def _find_again(stored: Sequence[SourceImage], given: Sequence[ImageFile]) -> dict[str, str]:
    """Where each file is now."""
    free = {file.path: file for file in given}
    matched = [free.pop(source.path, None) for source in stored]
    by_name = defaultdict(list)
    for file in free.values():
        by_name[os.path.basename(file.name)].append(file)
    homes, missing = {}, []
    for source, match in zip(stored, matched, strict=True):
        if match is None and (rivals := by_name[os.path.basename(source.name)]):
            alike = (file for file in rivals if file.name == source.name or source.digest)
            match = next((file for file in alike if is_unchanged(source, file.path)), None)
            match = match or next((file for file in rivals if file.name == source.name), None)
            if match is not None:
                rivals.remove(match)
        if match is None and source.digest:
            missing.append(source.path)
        homes[source.path] = match.path if match else source.path
    if missing:
        raise GkdError(
            f"The cache holds images that --images does not: {some(missing)}. "
            "To add images, give the old folders too. Otherwise choose another --out."
        )
    refuse_changed([homes[source.path] for source in stored if not is_unchanged(source, homes[source.path])])
    return homes
