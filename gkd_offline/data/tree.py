"""The files below a dataset's root that a pattern matches."""

from pathlib import Path
from typing import NamedTuple

from gkd_offline.data.discovery import Files, walk
from gkd_offline.data.patterns import Pattern

SPELLINGS = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}


class Match(NamedTuple):
    pattern: Pattern
    part: str
    names: list[str]


def spellings(split: str) -> list[str]:
    return [written for name in SPELLINGS.get(split, (split,)) for written in (name, name.title(), name.upper())]


class Tree:
    """A dataset's root. Only the folders that patterns lead to are walked, each once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._walked: dict[str, Files] = {}

    def files(self, folder: str) -> Files:
        if folder not in self._walked:
            self._walked[folder] = walk(self.root / folder) if (self.root / folder).is_dir() else Files()
        return self._walked[folder]

    def matching(self, text: str, split: str | None) -> dict[str, Match]:
        """The pictures that a pattern matches, by their paths, under the first spelling of the split that has any."""
        for written in spellings(split) if split and "{split}" in text else [None]:
            pattern, found = Pattern(text, written), {}
            for path in (pattern.folder + name for name in self.files(pattern.folder).pictures):
                if fields := pattern.matches(path):
                    found[path] = Match(pattern, fields[0].get("part", ""), [own.get("name", "") for own in fields])
            if found:
                return found
        return {}

    def file(self, text: str, split: str | None) -> Path | None:
        paths = (self.root / text.replace("{split}", written) for written in spellings(split or ""))
        return next((path for path in paths if path.is_file()), None)
