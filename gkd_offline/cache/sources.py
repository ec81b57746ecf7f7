"""The identity of each source image, so that a changed one is never mixed with its old records."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gkd_offline.data.unlabelled import ImageFile
from gkd_offline.digests import digest
from gkd_offline.errors import GkdError, some


class SourceImage(NamedTuple):
    path: str
    name: str
    size: int
    modified_ns: int
    digest: str
    """Of the file's bytes. Empty if the image was skipped as unreadable."""


def identify(file: ImageFile, content_digest: str) -> SourceImage:
    if not content_digest:
        return SourceImage(*file, 0, 0, "")
    status = os.stat(file.path)
    return SourceImage(*file, status.st_size, status.st_mtime_ns, content_digest)


def encode_sources(sources: Sequence[SourceImage]) -> bytes:
    return b"".join(json.dumps(source._asdict()).encode() + b"\n" for source in sources)


def decode_sources(data: bytes) -> list[SourceImage]:
    return [SourceImage(**json.loads(line)) for line in data.splitlines()]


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
    """Order the given files as the cache has them, with new ones last. Their folders may have moved."""
    free = {file.path: file for file in given}
    matched = [free.pop(source.path, None) for source in stored]
    by_name = defaultdict(list)
    for file in free.values():
        by_name[os.path.basename(file.name)].append(file)
    files, missing = [], []
    for source, match in zip(stored, matched, strict=True):
        if match is None and (rivals := by_name[os.path.basename(source.name)]):
            alike = (file for file in rivals if file.name == source.name or source.digest)
            match = next((file for file in alike if is_unchanged(source, file.path)), None)
            match = match or next((file for file in rivals if file.name == source.name), None)
            if match is not None:
                rivals.remove(free.pop(match.path))
        if match is None and source.digest:
            missing.append(source.path)
        files.append(match or ImageFile(source.path, source.name))
    if missing:
        raise GkdError(
            f"The cache holds images that --images does not: {some(missing)}. "
            "To add images, give the old folders too. Otherwise choose another --out."
        )
    refuse_changed([f.path for source, f in zip(stored, files, strict=True) if not is_unchanged(source, f.path)])
    return [*files, *free.values()]
