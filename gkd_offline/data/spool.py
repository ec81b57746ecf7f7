"""Decoded large images in temporary files, so that a crop reads its own rows and decodes nothing."""

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gkd_offline.digests import digest_of


class Spool:
    """Shared by a run's loader workers, and removed with this object. It takes half of the free space at most."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="gkd-tiles-"))
        self._reserve = shutil.disk_usage(self._folder).free // 2
        weakref.finalize(self, _remove, self._folder, os.getpid())

    def array(self, key: object, decode: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """What `decode` returns, mapped from the disk after the first time."""
        path = self._folder / f"{digest_of([key])}.npy"
        if path.exists():
            return np.load(path, mmap_mode="r")
        values = decode()
        if shutil.disk_usage(self._folder).free - values.nbytes > self._reserve:
            own = path.with_name(f"{os.getpid()}-{threading.get_ident()}.npy")  # Two workers may decode one image.
            np.save(own, values)
            own.replace(path)
        return values


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked worker.
        shutil.rmtree(folder, ignore_errors=True)
