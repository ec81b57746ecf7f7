"""Temporary copies of the files of a server that ignores ranges, so that each is sent once and not for each read."""

import logging
import os
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path

from gkd_offline.cache.storage import Check, Damaged, Folder
from gkd_offline.errors import GkdError

log = logging.getLogger(__name__)


class Mirror:
    """Shared by a process and its workers. Its folder is made on first use, and goes when its owner does."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._folder = Path(tempfile.gettempdir(), f"gkd-mirror-{uuid.uuid4().hex}")
        # The temporary folder may be memory, and others need it too.
        self._reserve = shutil.disk_usage(self._folder.parent).free // 2
        weakref.finalize(self, _discard, self._folder, os.getpid())

    def read(self, name: str, start: int, stop: int, size: int, check: Check) -> bytearray | None:
        """None if the file was never kept, or was garbled on its way here."""
        try:
            return Folder(self._folder).read(_flat(name), start, stop, size, check)
        except Damaged:
            return None

    def keep(self, name: str, data: bytes) -> None:
        if not self._folder.exists():
            log.warning("%s ignores range requests, so its shards are copied to %s.", self._label, self._folder)
            self._folder.mkdir(0o700, exist_ok=True)
        if shutil.disk_usage(self._folder).free - len(data) < self._reserve:
            raise GkdError(
                f"{self._label} ignores range requests, and its shards would fill {self._folder.parent}. "
                "Use a server that supports Range, download the cache, or set TMPDIR to a larger disk."
            )
        partial = self._folder / uuid.uuid4().hex  # Several workers may fetch one file at once.
        partial.write_bytes(data)
        partial.replace(self._folder / _flat(name))


def _flat(name: str) -> str:
    return name.replace("/", "-")


def _discard(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
