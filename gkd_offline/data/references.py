"""A DATA argument, and the description that it leads to."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from gkd_offline.data.class_files import find_class_file
from gkd_offline.data.description import DESCRIPTION, Description, read_layouts
from gkd_offline.data.folders import recognise
from gkd_offline.data.kinds import kinds
from gkd_offline.data.listing import Listing, MissingSplit, list_split
from gkd_offline.data.tree import Tree, spellings
from gkd_offline.errors import GkdError, suggestion

OWN = "folder"


def _is_description(path: str | Path) -> bool:
    return str(path).lower().endswith((".yaml", ".yml"))


@dataclass(frozen=True)
class DataRef:
    """FOLDER, FILE.yaml[:SPLIT], or KIND:FOLDER[:SPLIT]. The kind `folder` is a user's own."""

    kind: str
    root: Path
    split: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, colon, rest = text.partition(":")
        if os.path.exists(text) or not colon or len(kind) == 1 or _is_description(kind):
            kind, rest = OWN, text
        elif kind not in (known := [*kinds(), OWN]):
            raise GkdError(f"{text}: '{kind}' is not one of {', '.join(known)}.{suggestion(kind, known)}")
        folder, split = os.path.expanduser(rest), None
        if not os.path.exists(folder) and ":" in os.path.splitdrive(folder)[1]:
            folder, _, split = folder.rpartition(":")
        if not folder or not os.path.exists(folder):
            raise GkdError(f"{folder or text} does not exist.")
        return cls(kind, Path(folder), split)

    def __str__(self) -> str:
        return ":".join(filter(None, (self.kind, str(self.root.absolute()), self.split)))

    @property
    def is_public(self) -> bool:
        return self.kind != OWN

    @cached_property
    def file(self) -> Path | None:
        """A user's description."""
        file = self.root if _is_description(self.root) and self.root.is_file() else self.root / DESCRIPTION
        return file if not self.is_public and file.is_file() else None

    @property
    def is_described(self) -> bool:
        return self.is_public or self.file is not None

    @cached_property
    def layouts(self) -> list[Description]:
        if self.is_public:
            return kinds()[self.kind]
        return read_layouts(self.file) if self.file else [recognise(self.tree, self.split)]

    @property
    def layout(self) -> Description | None:
        """The description, if it says at what size the dataset is tested."""
        return self.layouts[0] if self.is_described and self.layouts[0].protocol else None

    @cached_property
    def tree(self) -> Tree:
        root = self.file.parent / os.path.expanduser(self.layouts[0].root) if self.file else self.root
        if not root.is_dir():
            raise GkdError(f"{root} is not a folder." + f" Correct `root` in {self.file}." * bool(self.file))
        return Tree(root)

    @property
    def name(self) -> str:
        if self.is_public or self.split:
            return self.kind if self.is_public else str(self.split)
        return self.file.stem if self.file and self.file.name != DESCRIPTION else self.tree.root.resolve().name

    @property
    def has_splits(self) -> bool:
        return self.layouts[0].has_splits

    def own_val_split(self) -> Self | None:
        """The val split that belongs to this train split. It may not exist."""
        split = self.split or "train"
        if self.has_splits and split.startswith("train") and split != "trainval":
            return replace(self, split="val" + split.removeprefix("training").removeprefix("train"))
        return None

    def listings(self, default_split: str) -> list[Listing]:
        if self.split and not self.has_splits:
            raise MissingSplit(f"{self.root} has no split named {self.split}.")
        split = self.split or (default_split if self.has_splits else None)
        return list_split(self.tree, self.layouts, split, lenient=self.is_public)

    def beyond(self, splits: list[str]) -> list[Path]:
        """The images of a user's dataset that lie in none of these splits."""
        if self.is_public or self.split or not self.has_splits:
            return []
        listings = [listing for split in splits for listing in self.listings(split)]
        within = {file for listing in listings for file in (*listing.images, *listing.masks)}
        masks = {path for text in listings[0].description.masks for path in self.tree.matching(text, None)}
        every = {path for text in listings[0].description.images for path in self.tree.matching(text, None)}
        return [file for path in every - masks if (file := self.tree.root / path) not in within]

    def class_file(self, split: str) -> Path | None:
        """In the dataset's folder, in its split's, or in the one above, which splits share."""
        root = self.tree.root
        splits = [root / name for name in spellings(self.split or split)] if self.has_splits else []
        return None if self.is_public else find_class_file([root.absolute(), *splits, root.resolve().parent])


def split_name(text: str) -> tuple[str, str]:
    """The two halves of [NAME=]DATA."""
    name, equals, data = text.partition("=")
    is_named = equals and not set(name) & {"/", ":"} and not os.path.exists(text)
    return (name, os.path.expanduser(data)) if is_named else ("", text)
