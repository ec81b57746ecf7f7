"""The files of one split of a dataset, and how its images pair with its masks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gkd_offline.data.discovery import MASK_SUFFIX, pairing_key
from gkd_offline.errors import GkdError


class MissingSplit(GkdError):
    pass


class Pair(NamedTuple):
    image: Path
    mask: Path


Keyed = list[tuple[str, Path]]


@dataclass
class Listing:
    """Images and masks, each under the key that pairs them. Masks are listed only when needed."""

    images: Keyed
    masks: Callable[[], Keyed]
    domain: str
    """The same for all splits of one domain."""
    part: str = ""
    """The name of a part that is scored on its own, such as one of ACDC's conditions."""


@dataclass
class Pairing:
    pairs: list[Pair] = field(default_factory=list)
    unpaired: list[str] = field(default_factory=list)
    """A sentence for each image that has no single mask."""
    spare_masks: list[Path] = field(default_factory=list)


def keyed(folder: Path, names: Iterable[str], prefix: str = "", suffix: str = "") -> Keyed:
    """The files whose names carry `suffix`, keyed by what is left without it and `prefix`."""
    keys = ((pairing_key(name), name) for name in names)
    return [(key.removesuffix(suffix).removeprefix(prefix), folder / n) for key, n in keys if key.endswith(suffix)]


def pair_up(listing: Listing) -> Pairing:
    images: dict[str, list[Path]] = defaultdict(list)
    for key, path in listing.images:
        images[key].append(path)
    masks: dict[str, list[Path]] = defaultdict(list)
    result = Pairing()
    for key, path in listing.masks():
        # a.png, then a_mask.png, then a.jpg.png
        match = next((k for k in (key, MASK_SUFFIX.sub("", key), pairing_key(key)) if k in images), None)
        if match is not None and (match in (key, MASK_SUFFIX.sub("", key)) or key.endswith(images[match][0].suffix)):
            masks[match].append(path)
        else:
            result.spare_masks.append(path)
    for key, paths in images.items():
        found = masks.get(key, [])
        if len(paths) == len(found) == 1:
            result.pairs.append(Pair(paths[0], found[0]))
        elif found:
            rivals = " and ".join(path.name for path in (paths if len(paths) > 1 else found))
            result.unpaired += [f"{path} cannot be paired: {rivals} share a name" for path in paths]
        else:
            result.unpaired += [f"{path} has no mask" for path in paths]
    return result
