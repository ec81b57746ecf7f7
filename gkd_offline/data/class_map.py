"""Class maps: the classes that a model and some datasets share, and what counts as each."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.discovery import normalised
from gkd_offline.errors import GkdError, some
from gkd_offline.files import read_yaml

_LEFT_OUT = "ignore"


@dataclass(frozen=True)
class ClassMap:
    path: Path
    classes: Classes
    members: dict[str, int]
    """The shared class of each name that is listed, or IGNORE."""

    def indices(self, names: Sequence[str]) -> NDArray[np.uint8]:
        """The shared class of each of a model's or a dataset's classes. IGNORE for those that the map leaves out."""
        if tuple(names) == self.classes.names:
            return np.arange(len(names), dtype=np.uint8)
        keys = [_key(name) for name in names]
        unused = [member for member in self.members if member not in keys]
        for name, key in zip(names, keys, strict=True):
            if key not in self.members and (close := _likely_slip(key, unused)):
                raise GkdError(
                    f"{self.path} lists '{close}' but not the class '{name}'. "
                    f"Correct the name, or list '{name}' under `{_LEFT_OUT}` to leave it out."
                )
        indices = np.array([self.members.get(key, IGNORE) for key in keys], np.uint8)
        if (indices == IGNORE).all():
            raise GkdError(f"{self.path} lists none of the classes {some(names)}.")
        return indices


def _key(name: str) -> str:
    return " ".join(normalised(name).casefold().replace("_", " ").split())


def _likely_slip(key: str, members: list[str]) -> str | None:
    """A member that is this name misspelt, or a list that holds it and lacks its brackets."""
    joined = [member for member in members if key in re.split(r"\s*[,;]\s*", member)]
    return next(iter(joined or difflib.get_close_matches(key, members, n=1, cutoff=0.75)), None)


def read_class_map(path: Path | None) -> ClassMap | None:
    if path is None:
        return None
    listed = {normalised(name).strip(): members for name, members in read_yaml(path, typed=False).items()}
    shared = [name for name in listed if name != _LEFT_OUT]
    if not 2 <= len(shared) <= IGNORE:
        raise GkdError(f"{path} names {len(shared)} shared classes. It needs 2 to {IGNORE}, as `name: [classes]`.")
    members: dict[str, int] = {}
    for name, own in listed.items():
        index = shared.index(name) if name in shared else IGNORE
        for member in own if isinstance(own, list) else [own]:
            if not isinstance(member, str) or not member.strip():
                raise GkdError(f"{path}: '{name}' needs a list of class names, as in `{name}: [road, lane]`.")
            if members.setdefault(_key(member), index) != index:
                raise GkdError(f"{path} lists '{member}' under two classes. Keep one.")
    own_names = {_key(name): index for index, name in enumerate(shared)}
    return ClassMap(path, Classes(tuple(shared)), {**own_names, **members})
