"""What runs and recipes store about their data. Data that is read as before must keep its values."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gkd_offline.data.class_files import read_class_file
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.description import Description
from gkd_offline.data.images import Reading, UnreadableImage, is_deep, read_image
from gkd_offline.data.listing import Listing, MissingSplit
from gkd_offline.data.meanings import make_labels
from gkd_offline.data.references import DataRef, split_name
from gkd_offline.data.tree import SPELLINGS
from gkd_offline.digests import digest, digest_of, files_fingerprint

_MARKS = 12


def datasets_fingerprint(datasets: Iterable[Dataset]) -> str:
    return digest_of(map(_identity, datasets))


def _identity(data: Dataset) -> list[Any]:
    files = files_fingerprint(file for pair in data.pairs for file in pair.files)
    identity: list[Any] = [data.classes, sorted(data.labels.values.items()), files]
    if not data.ref.is_public and set(data.labels.colours) != set(data.classes.colours or ()):
        identity.append(sorted(data.labels.colours.items()))
    if data.ref.file or data.description.bands:
        identity.append(data.description.model_dump(include={"bands", "channel", "threshold", "palette"}))
    if data.pairs and _is_rescaled(data.pairs[0].image):
        identity.append("scaled by the range in use")
    return identity


def _is_rescaled(path: Path) -> bool:
    """Whether 0.1.0 read another picture from this file."""
    try:
        return is_deep(path) and read_image(path).tobytes() != read_image(path, None, Reading(high_byte=True)).tobytes()
    except UnreadableImage:
        return False


def data_key(text: str) -> Any:
    """What a stage reads of [NAME=]DATA."""
    ref = DataRef.parse(split_name(text)[1])
    listings: list[Listing] = []
    for own, split in ((ref, "train"), (ref.own_val_split() or ref, "val")):
        with contextlib.suppress(MissingSplit):
            listings += own.listings(split)
    files = (os.fspath(file) for own in listings or ref.listings("train") for file in (*own.images, *own.masks))
    written = list(filter(None, (ref.class_file("train"), ref.file)))
    return text, files_fingerprint(files), files_fingerprint(written) if written else None


def class_map_key(path: str) -> Any:
    class_map = read_class_map(Path(path))
    return class_map and (class_map.classes, class_map.members)


def classes_key(path: str) -> Any:
    """What a stage reads of a class file."""
    found = read_class_file(Path(path))
    description = Description.model_construct(images=(), classes=found.classes, ignore=found.ignore)
    classes, labels = make_labels(description, {}, lenient=False)
    is_plain = list(labels.values) == list(range(len(classes.names))) and len(labels.colours) <= len(classes.names)
    return classes if is_plain else found


def _domain(data: Dataset) -> list[Listing]:
    """The split that a dataset's domain is known by: for a val split, its train split."""
    split = data.split or ""
    name, dash, bands = split.partition("-")
    if name in SPELLINGS["val"] or (data.ref.is_public and split):
        with contextlib.suppress(MissingSplit):
            return replace(data.ref, split=f"train{dash}{bands}").listings("train")
    return data.ref.listings(split)


def _mark(path: Path, data: Dataset) -> str:
    return f"{path.stat().st_size}:{digest(path.read_bytes() + str(data.description.bands).encode())}"


def source_mark(data: Dataset) -> str:
    """The sizes and hashes of a few training pictures, by which `is_source` knows the domain wherever it moves."""
    pictures = [path for listing in _domain(data) for path in listing.images]
    chosen = sorted(pictures, key=lambda path: digest(os.fsencode(path.name)))[:_MARKS]
    return " ".join(_mark(path, data) for path in chosen)


def is_source(data: Dataset, sources: Sequence[str]) -> bool:
    """Whether a model that stored `sources` was trained on this dataset's domain."""
    listings = _domain(data)
    if _folder_of(data, listings[0]) in sources:
        return True
    sizes = {mark.partition(":")[0] for source in sources for mark in source.split()}
    pictures = (path for listing in listings for path in listing.images)
    ours = {_mark(path, data) for path in pictures if str(path.stat().st_size) in sizes}
    return any(3 * len(ours & marks) >= len(marks) for marks in (set(source.split()) for source in sources))


def _folder_of(data: Dataset, listing: Listing) -> str:
    """How runs of 0.1.0 name a domain."""
    if data.ref.is_public:
        return ":".join(filter(None, (str(data.ref.root.resolve()), listing.description.domain)))
    return str(Path(next(iter(listing.account.used))).resolve())
