"""Making the image list and the codec's tables again, when they are lost and have no spare."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from gkd_offline.building.choice import by_high_byte
from gkd_offline.building.live import has_view_of, is_readable
from gkd_offline.cache.codecs import Axes
from gkd_offline.cache.manifest import Manifest
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sizes import spread
from gkd_offline.cache.sources import SourceImage, identify, match_sources
from gkd_offline.cache.storage import Folder
from gkd_offline.data.discovery import sample
from gkd_offline.data.images import is_deep
from gkd_offline.data.unlabelled import ImageFile, find_images, find_pictures
from gkd_offline.data.windows import as_windows
from gkd_offline.digests import digest, digest_of
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError

TOKENS_PER_AXIS = 100
"""Recovered tables add about 1 / this to the codec's error."""


def source_files(sources: Sequence[SourceImage], folders: Sequence[str]) -> list[ImageFile]:
    """Where a cache's images are: in the given folders, or else where they were."""
    if folders:
        return match_sources(sources, find_images(folders))
    return [source.file for source in sources]


def identify_all(files: list[ImageFile], manifest: Manifest) -> list[SourceImage]:
    """The image list that these files would have, if they are the cache's images in its order."""
    skipped = set(manifest.skipped)
    digest_of_file = functools.lru_cache(1)(lambda path: digest(Path(path).read_bytes()))  # Windows share a file.
    return [identify(file, "" if image in skipped else digest_of_file(file.path)) for image, file in enumerate(files)]


def likely_lists(folders: Sequence[str], cache: Cache, manifest: Manifest) -> Iterator[list[ImageFile]]:
    """The lists that a build may have made of these folders: whole or in windows, in order or sampled by --limit."""
    found = find_pictures(folders)
    counts = sorted({block.first_image + block.images for block in manifest.blocks})
    for every in dict.fromkeys((tuple(found.files), tuple(as_windows(found, manifest.spec.size, None)))):
        sampled: tuple[ImageFile, ...] = ()
        for count in counts:
            taken = set(sampled)
            sampled += tuple(sample([file for file in every if file not in taken], count - len(sampled)))
        for files in dict.fromkeys((every[: manifest.images], sampled)):
            if len(files) == manifest.images:
                yield _read_as_built(list(files), cache)


def _read_as_built(files: list[ImageFile], cache: Cache) -> list[ImageFile]:
    """A view of a 16-bit image shows whether the cache holds such images by their high byte."""
    records = range(0, len(cache), cache.spec.views)
    deep = (i for i in records if is_deep(Path(files[cache.slot(i).image].path)) and is_readable(cache, i))
    index = next(deep, None)
    return files if index is None or has_view_of(cache, files, index) else list(map(by_high_byte, files))


def recover_sources(folders: Sequence[str], folder: Path, manifest: Manifest) -> list[SourceImage]:
    """The manifest's hash of all the images proves the list."""
    cache = Cache(Folder(folder), manifest, Axes.identity(manifest.teacher.width))
    for files in likely_lists(folders, cache, manifest):
        sources = identify_all(files, manifest)
        if digest_of(source.digest for source in sources) == manifest.content:
            return sources
    raise GkdError(
        f"--images are not the cache's {manifest.images} images in its order, so its list cannot be made again. "
        "Give the original folders, unchanged, in the order in which they were added."
    )


def recover_axes(folder: Path, manifest: Manifest, teacher: Teacher) -> tuple[Axes, Manifest]:
    """The compact codec's tables, and the manifest with the error that they add.

    The shards hold rotated tokens and the pixels that they belong to. The teacher gives the same tokens unrotated, and
    the rotation between the two has a closed form (orthogonal Procrustes). Fitting principal axes afresh would not
    do: axes of like variance come out in any order and with any sign.
    """
    width = manifest.teacher.width
    cache = Cache(Folder(folder), manifest, Axes.identity(width))
    wanted = max(32, TOKENS_PER_AXIS * width // manifest.spec.patches)
    count, sums, products = 0, torch.zeros(2, width).double(), torch.zeros(width, width).double()
    for index in spread(len(cache), wanted, 0):
        if is_readable(cache, index):  # A damaged shard is rebuilt later, with these tables.
            record = cache[index]
            tokens = teacher(record.pixels[None].to(teacher.device))[0].cpu().double()
            rotated = torch.cat([record.cls[None], record.patches]).double()
            count += len(tokens)
            sums += torch.stack([tokens.sum(0), rotated.sum(0)])
            products += tokens.T @ rotated
    if count < 2 * width:
        raise GkdError(f"{folder} has too few whole records to recover its codec's tables from. Build it again.")
    token_mean, rotated_mean = sums / count
    left, _, right = torch.linalg.svd(products - count * token_mean.outer(rotated_mean))
    basis = left @ right
    axes = Axes((token_mean - basis @ rotated_mean).float(), basis.float().contiguous())
    added_error = manifest.spec.error_budget * width / count
    return axes, manifest.model_copy(update={"earlier_error": manifest.earlier_error + added_error})
