"""The files of one split of a described dataset, and how its images pair with its masks."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gkd_offline.data.coco import read_coco
from gkd_offline.data.description import Description
from gkd_offline.data.discovery import EXTENSIONS, PREDICTIONS, Account, normalised
from gkd_offline.data.images import PLAIN, Reading
from gkd_offline.data.labels import Mask
from gkd_offline.data.patterns import Pattern
from gkd_offline.data.tree import Match, Tree, spellings
from gkd_offline.errors import GkdError
from gkd_offline.files import read_text

UNLISTED = "images that are not in the split's list"
STRAYS = "pictures that are neither images nor masks of the dataset"


class MissingSplit(GkdError):
    pass


class Pair(NamedTuple):
    image: Path
    mask: Mask
    reading: Reading = PLAIN

    @property
    def files(self) -> tuple[Path, Path]:
        return self.image, Path(self.mask)


@dataclass
class Listing:
    description: Description
    part: str = ""
    """The name of a part that is scored on its own, such as one of ACDC's conditions."""
    images: list[Path] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    """A sentence for each image that has no single mask."""
    spare_masks: list[Mask] = field(default_factory=list)
    legend: dict[int, str] = field(default_factory=dict)
    account: Account = field(default_factory=Account)


def list_split(tree: Tree, layouts: Sequence[Description], split: str | None, lenient: bool) -> list[Listing]:
    """A listing for each part, in the first layout that has images and masks, or else images.

    If `lenient`, a split list may name images that are absent.
    """
    unlabelled = None
    for description in layouts:
        listings = _Split(tree, description, split and description.splits.get(split, split), lenient).listings()
        if any(listing.pairs for listing in listings):
            return listings
        unlabelled = unlabelled or listings
    if not unlabelled:
        wanted = " or ".join(dict.fromkeys(text for description in layouts for text in description.images))
        which = f"no split named {split}" if split else "no images"
        raise MissingSplit(f"{tree.root} has {which}: its pictures are looked for as {wanted}.")
    return unlabelled


def _names_in(path: str) -> Iterator[str]:
    """The names that a path in a list or a COCO file may stand for, from the fullest to the barest."""
    path = normalised(path.replace("\\", "/"))
    folders = (os.path.splitext(path)[0] if path.lower().endswith(EXTENSIONS) else path).split("/")
    return ("/".join(folders[start:]) for start in range(len(folders)))


def _first_known(names: Iterable[str], known: Container[str]) -> str | None:
    return next((name for name in names if name in known), None)


class _Split:
    def __init__(self, tree: Tree, description: Description, split: str | None, lenient: bool) -> None:
        self.tree, self.description, self.split, self.lenient = tree, description, split, lenient
        self.account = Account()
        self.images = {path: match for text in description.images for path, match in self._matching(text).items()}
        self.masks = [self._matching(text) for text in description.masks if self.images and not description.is_coco]
        for masks in self.masks:
            for path in masks.keys() & self.images.keys():
                del (self.images if masks[path].pattern.exactness > self.images[path].pattern.exactness else masks)[
                    path
                ]

    def _matching(self, text: str) -> dict[str, Match]:
        excluded = [Pattern(own, self.split) for own in self.description.exclude]
        found = self.tree.matching(text, self.split)
        dropped = {path for path in found if any(pattern.matches(path) for pattern in excluded)}
        self._pass_over("pictures that the description excludes", dropped)
        return {path: match for path, match in found.items() if path not in dropped}

    def _pass_over(self, reason: str, paths: Iterable[str]) -> None:
        self.account.pass_over(reason, (self.tree.root / path for path in paths))

    def listings(self) -> list[Listing]:
        self._account_for_the_rest()
        by_name: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for path, match in sorted(self.images.items()):
            by_name[match.part][match.names[0]].append(path)
        wanted = self._listed() if self.images else None
        order = self.description.parts
        parts = sorted(by_name, key=lambda part: order.index(part) if part in order else len(order))
        listings = [self._pair(part, by_name[part], wanted) for part in parts]
        return [listing for listing in listings if listing.images]

    def _account_for_the_rest(self) -> None:
        """Count the files that lie among the images and masks and are neither."""
        matched = {path: match for found in (self.images, *self.masks) for path, match in found.items()}
        told = set().union(*self.account.passed.values())
        any_split = [Pattern(text) for text in (*self.description.images, *self.description.masks)]
        for folder in {match.pattern.folder for match in matched.values()}:
            files = self.tree.files(folder)
            files.account_for_others(self.tree.root / folder, self.account)
            predicted = {folder + name for name in files.predicted} & self.images.keys()
            self._pass_over(PREDICTIONS, predicted)
            self.images = {path: match for path, match in self.images.items() if path not in predicted}
            rest = (path for name in files.pictures if (path := folder + name) not in matched)
            strays = (path for path in rest if not any(pattern.matches(path) for pattern in any_split))
            self._pass_over(STRAYS, (path for path in strays if str(self.tree.root / path) not in told))

    def _listed(self) -> set[str] | None:
        """The names in the split's list, if the dataset has lists."""
        lists = self.description.lists
        if not lists or self.split is None:
            return None
        entry = lists if isinstance(lists, str) else lists.get(_first_known(spellings(self.split), lists) or "", ())
        file = self.tree.file(entry, self.split) if isinstance(entry, str) else None
        lines = read_text(file).splitlines() if file else () if isinstance(entry, str) else entry
        wanted = set()
        for line in filter(None, map(str.strip, lines)):
            # A line may go on to name the mask.
            if name := self._image_called(line) or self._image_called(line.split()[0]):
                wanted.add(name)
            elif not self.lenient:
                raise GkdError(
                    f"{file or 'The split ' + self.split} lists {line[:200]}, which is not among the images."
                )
        return wanted

    @cached_property
    def _aliases(self) -> dict[str, str]:
        """An image's name, by itself or by its file's path without the extension or the pattern's folder."""
        aliases: dict[str, str] = {}
        for path, (pattern, _, (name, *_)) in self.images.items():
            aliases |= {next(_names_in(own)): name for own in (path, path.removeprefix(pattern.folder))}
        return aliases | {name: name for name in aliases.values()}

    def _image_called(self, path: str) -> str | None:
        return self._aliases.get(_first_known(_names_in(path), self._aliases) or "")

    def _pair(self, part: str, images: dict[str, list[str]], wanted: set[str] | None) -> Listing:
        root, reading = self.tree.root, Reading(self.description.bands)
        listing = Listing(self.description, part, account=self.account + Account())
        for name in images.keys() - wanted if wanted is not None else ():
            listing.account.pass_over(UNLISTED, (root / path for path in images[name]))
        kept = {name: paths for name, paths in images.items() if wanted is None or name in wanted}
        for path in sorted(path for paths in kept.values() for path in paths):
            listing.images.append(root / path)
            listing.account.used[str(root / self.images[path].pattern.folder)] += 1
        masks = self._masks_of(listing, images, kept)
        for name, paths in kept.items():
            files, found = [root / path for path in paths], masks.get(name, [])
            if len(files) == len(found) == 1:
                listing.pairs.append(Pair(files[0], found[0], reading))
            elif found:
                rivals = " and ".join(rival.name for rival in (files if len(files) > 1 else found))
                listing.unpaired += [f"{file} cannot be paired: {rivals} share a name" for file in files]
            else:
                listing.unpaired += [f"{file} has no mask" for file in files]
        return listing

    def _masks_of(self, listing: Listing, images: Container[str], kept: Container[str]) -> dict[str, list[Mask]]:
        """Each kept image's masks, from the first pattern that has any. The listing learns which were used."""
        masks: dict[str, list[Mask]] = {}
        for place, candidates in self._candidates(listing):
            named = [(mask, _first_known(names, images)) for mask, names in candidates]
            new = {name for _, name in named if name and name in kept and name not in masks}
            # With lists, a folder holds every split. A later pattern may match another pattern's files.
            counts_spares = bool(new) and not masks and not self.description.lists
            for mask, name in named:
                if name is not None and name in new:
                    masks.setdefault(name, []).append(mask)
                    listing.account.used[str(place)] += 1
                elif name is None and counts_spares:
                    listing.spare_masks.append(mask)
                else:
                    continue
                listing.masks.append(mask)
        return masks

    def _candidates(self, listing: Listing) -> Iterator[tuple[Path, list[tuple[Mask, list[str]]]]]:
        """For each pattern of masks, where they lie, and each with the names that it may have."""
        root = self.tree.root
        for masks in filter(None, self.masks):
            own = {path: match for path, match in masks.items() if match.part == listing.part}
            folder = next(iter(masks.values())).pattern.folder
            yield root / folder, [(root / path, match.names) for path, match in own.items()]
        if self.description.is_coco and (file := self.tree.file(self.description.masks[0], self.split)):
            drawings, listing.legend = read_coco(file)
            yield file, [(drawing, [self._image_called(drawing.name) or ""]) for drawing in drawings]
