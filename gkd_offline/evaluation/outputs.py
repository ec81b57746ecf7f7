"""The folder that `predict` writes: the names in it, the journal of what it wrote, and what it must not touch."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import yaml

from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.discovery import EXTENSIONS, JOURNAL, read_journal
from gkd_offline.data.folders import IMAGE_FOLDERS
from gkd_offline.errors import GkdError, some
from gkd_offline.files import append_json_line, atomic

_DATASET_JOURNAL = ".labelling"
"""Readers pass over what a folder's journal lists. A dataset is there to be read, so its journal lies out of sight."""


def output_stems(paths: list[Path]) -> list[str]:
    """Plain stems if they all differ. Otherwise the subfolders are kept, and then the extensions."""
    root = os.path.commonpath([path.parent for path in paths])
    stems = [path.stem for path in paths]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [str(path.relative_to(root).with_suffix("")) for path in paths]
    uses = Counter(stem.casefold() for stem in stems)
    taken: set[str] = set()
    unique = []
    for stem, path in zip(stems, paths, strict=True):
        stem += path.suffix if uses[stem.casefold()] > 1 else ""
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        unique.append(stem)
    return unique


def describe_dataset(classes: Classes) -> bytes:
    """The dataset.yaml of a folder of images/ and labels/."""
    colours = {"colours": [f"#{bytes(colour).hex()}" for colour in classes.colours]} if classes.colours else {}
    files = {"images": "images/{name}.*", "masks": "labels/{name}.png", "palette": "indices"}
    values = {"classes": {name: [index] for index, name in enumerate(classes.names)}, "ignore": [IGNORE], **colours}
    return yaml.safe_dump(files | values, allow_unicode=True, sort_keys=False, default_flow_style=None).encode()


class Outputs:
    """Each file has a stamp of all that it was made from. One with the right stamp is never written again."""

    def __init__(self, folder: Path, is_dataset: bool) -> None:
        self.folder, self.is_dataset = folder, is_dataset
        self._journal = folder / _DATASET_JOURNAL / JOURNAL if is_dataset else folder / JOURNAL
        self._stamps = read_journal(self._journal.parent)

    def has(self, name: str, stamp: str) -> bool:
        return self._stamps.get(name) == stamp and (self.folder / name).exists()

    def write(self, name: str, stamp: str, save: Callable[[Path], object]) -> None:
        """Wherever a kill falls, no old file bears the new stamp, and no new file is without one."""
        with atomic(self.folder / name) as temporary:
            save(temporary)
            (self.folder / name).unlink(missing_ok=True)
            self._journal.parent.mkdir(exist_ok=True)
            append_json_line(self._journal, [name, stamp])

    def refuse_harm(
        self, wanted: Mapping[str, str], inputs: Collection[str], roots: list[Path], overwrite: bool
    ) -> None:
        """`wanted` has the outputs' names and stamps. `roots` are the folders in which inputs were looked for."""
        existing = [name for name in wanted if (self.folder / name).exists()]
        real_inputs, real = set(map(os.path.realpath, inputs)), self.folder.resolve()
        if clashes := [self.folder / name for name in existing if os.path.realpath(self.folder / name) in real_inputs]:
            raise GkdError(f"An output would replace the input {some(clashes)}. Choose another --out.")
        if self.is_dataset:
            self._refuse_shared_folder(roots)
        for place in {(real / name).parent for name in wanted} if not self.is_dataset else ():
            is_searched = any(place.is_relative_to(root.resolve()) for root in roots)
            is_named = place.name.lower() in IMAGE_FOLDERS or place.parent.name.lower() in IMAGE_FOLDERS
            if (is_searched or is_named) and (others := self._other_pictures(place, wanted)):
                raise GkdError(
                    f"{place} holds pictures such as {others[0]}, which masks must not join. Choose a new --out."
                )
        if not overwrite and (foreign := [self.folder / name for name in existing if not self.has(name, wanted[name])]):
            raise GkdError(f"{some(foreign)} came from something else. Choose another --out, or add --overwrite.")

    def _other_pictures(self, place: Path, wanted: Collection[str]) -> list[str]:
        names = (os.path.relpath(path, self.folder.resolve()) for path in place.glob("[!.]*"))
        others = (name for name in names if name not in self._stamps and name not in wanted)
        return sorted(name for name in others if name.lower().endswith(EXTENSIONS))

    def _refuse_shared_folder(self, roots: list[Path]) -> None:
        if not self._journal.parent.exists() and any(self.folder.glob("[!.]*")):
            raise GkdError(f"With --confidence, {self.folder} becomes a dataset, so it must be new or empty.")
        if outer := [root for root in roots if self.folder.resolve().is_relative_to(root.resolve())]:
            raise GkdError(f"A dataset inside {outer[0]} would repeat its pictures. Choose an --out outside it.")
