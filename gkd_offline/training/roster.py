"""Which files a run trains on and which it holds out, so that mending a few of them changes nothing else."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gkd_offline.errors import some
from gkd_offline.files import read_versioned, write_json
from gkd_offline.training.record import FORMAT_VERSION

log = logging.getLogger(__name__)
ROSTER = "files.json"
MENDABLE_SHARE = 0.1
Stamps = dict[str, str]
"""Samples by their names, each with a hash that changes when its files do."""


def read_parts(folder: Path) -> list[Stamps]:
    return read_versioned(folder / ROSTER, FORMAT_VERSION)["parts"] if (folder / ROSTER).is_file() else []


@dataclass(frozen=True)
class Roster:
    inputs: tuple[str, ...]
    """The settings whose files it lists."""
    pools: list[Stamps]
    parts: list[list[str]]
    """For each pool, the samples that are taken from it."""
    recalled: bool = False
    """Whether the parts are an unfinished run's own."""

    def as_begun(self, folder: Path) -> Self:
        """The parts of the unfinished run in `folder`, if at most a few files have changed since it began."""
        if len(parts := read_parts(folder)) != len(self.pools):
            return self
        sizes, pairs = read_versioned(folder / ROSTER, FORMAT_VERSION)["sizes"], zip(parts, self.pools, strict=True)
        changed = [name for part, pool in pairs for name, stamp in part.items() if pool.get(name) != stamp]
        added = max(len(pool) - size for pool, size in zip(self.pools, sizes, strict=True))
        total = sum(map(len, parts))
        if added > 0 or len(changed) == total or len(changed) > max(1, MENDABLE_SHARE * total):
            return self
        if changed:
            log.warning("Changed or removed since the run began: %s. The others keep their roles.", some(changed))
        kept = [[name for name in part if name in pool] for part, pool in zip(parts, self.pools, strict=True)]
        return replace(self, parts=kept, recalled=True)

    def write(self, folder: Path) -> None:
        parts = [{name: pool[name] for name in part} for part, pool in zip(self.parts, self.pools, strict=True)]
        sizes = [len(pool) for pool in self.pools]
        write_json(folder / ROSTER, {"format_version": FORMAT_VERSION, "sizes": sizes, "parts": parts})
