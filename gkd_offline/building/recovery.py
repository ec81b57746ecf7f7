"""Making the image list and the codec's tables again, when they are lost and have no spare."""

from collections.abc import Sequence
from pathlib import Path

import torch

from gkd_offline.building.live import is_readable
from gkd_offline.cache.codecs import Axes
from gkd_offline.cache.manifest import Manifest
from gkd_offline.cache.reader import Cache
from gkd_offline.cache.sizes import spread
from gkd_offline.cache.sources import SourceImage, identify, match_sources
from gkd_offline.cache.storage import Folder
from gkd_offline.data.unlabelled import ImageFile, find_images
from gkd_offline.digests import digest, digest_of
from gkd_offline.encoders.teacher import Teacher
from gkd_offline.errors import GkdError

TOKENS_PER_AXIS = 100
"""Recovered tables add about 1 / this to the codec's error."""


def source_files(sources: Sequence[SourceImage], folders: Sequence[str]) -> list[ImageFile]:
    """Where a cache's images are: in the given folders, or else where they were."""
    if folders:
        return match_sources(sources, find_images(folders))
    return [ImageFile(source.path, source.name) for source in sources]


def identify_all(files: list[ImageFile], manifest: Manifest) -> list[SourceImage]:
    """The image list that these files would have, if they are the cache's images in its order."""
    skipped = set(manifest.skipped)
    return [
        identify(file, "" if image in skipped else digest(Path(file.path).read_bytes()))
        for image, file in enumerate(files[: manifest.images])
    ]


def recover_sources(files: list[ImageFile], manifest: Manifest) -> list[SourceImage]:
    """The manifest's hash of all the images proves the list."""
    sources = identify_all(files, manifest)
    if digest_of(source.digest for source in sources) != manifest.content:
        raise GkdError(
            f"--images are not the cache's {manifest.images} images in its order, so its list cannot be made again. "
            "Give the original folders, unchanged, in the order in which they were added."
        )
    return sources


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
