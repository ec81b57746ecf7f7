"""Which files of a cache are damaged."""

from collections.abc import Mapping

from gkd_offline.cache.manifest import Checksum
from gkd_offline.cache.storage import Storage


def wrong_size(storage: Storage, files: Mapping[str, Checksum]) -> str | None:
    """What is wrong with the first file that is missing or has another size. It reads no data."""
    for name, (size, _) in files.items():
        try:
            if (actual := storage.size(name)) != size:
                return f"{name} has {actual} bytes, not {size}"
        except FileNotFoundError:
            return f"{name} is missing"
    return None
