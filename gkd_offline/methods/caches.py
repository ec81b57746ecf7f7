"""The part of each cache that a run learns from. It stays what it was when the run began, however the cache grows."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from gkd_offline.cache.reader import Cache, open_cache
from gkd_offline.errors import GkdError
from gkd_offline.training.record import Record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Portion:
    """The first views of a cache's first images."""

    cache: Cache
    fingerprint: str
    images: int
    views: int

    def __str__(self) -> str:
        """As a run stores it."""
        return f"{self.fingerprint} with {self.views} views"


def open_portions(locations: Sequence[str], views: int | None, attempt: Record | None) -> list[Portion]:
    caches = [open_cache(location) for location in locations]
    for cache in caches:
        _check_alike(cache, caches[0])
    stored = attempt["inputs"].get("cache", [])[: len(caches)] if attempt else []
    return [_portion(cache, views, then) for cache, then in zip_longest(caches, stored)]


def _portion(cache: Cache, views: int | None, stored: str | None) -> Portion:
    name = cache.storage.label
    if (views or 0) > cache.spec.views:
        raise GkdError(f"--views {views} is more than the {cache.spec.views} that {name} holds.")
    now = Portion(cache, cache.fingerprint(), cache.images, views or cache.spec.views)
    if stored == str(now) or not (then := re.fullmatch(r"(\w+) with (\d+) views", stored or "")):
        return now
    images, count = cache.fingerprints().get(then[1]), int(then[2])
    if images is None or count > cache.spec.views or views not in (None, count):
        return now  # Another cache, which the run will refuse.
    log.info("%s has grown. This run keeps to its %d images x %d views; a new --out uses all.", name, images, count)
    return Portion(cache, then[1], images, count)


def _check_alike(cache: Cache, first: Cache) -> None:
    both = f"{cache.storage.label} and {first.storage.label}"
    if (cache.teacher.fingerprint, cache.spec.resize) != (first.teacher.fingerprint, first.spec.resize):
        raise GkdError(f"{both} were made by different teachers, or with another --resize.")
    if (cache.spec.size, cache.spec.patch) != (first.spec.size, first.spec.patch):
        raise GkdError(f"{both} differ in size or patch. Chain two runs with --init RUN.")
