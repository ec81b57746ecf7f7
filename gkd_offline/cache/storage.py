"""Reading the bytes of a cache's files, from a folder or a URL."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from gkd_offline.errors import GkdError

PIECE = 8 << 20
Check = Callable[[bytes | bytearray], bool]


class Damaged(OSError):
    """A file is missing, or does not hold what it should. Failing to reach it is another error."""


class Missing(Damaged):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is missing")


class Storage(Protocol):
    """Reads take their checks along, so that a URL can tell a fault on the wire from one in the file."""

    label: str
    """The location, safe to print."""
    remote: bool

    def read_all(self, name: str, check: Check | None = None) -> bytes:
        """A small file, whole."""

    def read(self, name: str, start: int, stop: int, size: int, check: Check) -> bytearray:
        """Bytes `start` to `stop` of a file that must be `size` long."""

    def scan(self, name: str, size: int, check: Callable[[Iterator[bytes]], bool]) -> None:
        """Pass a file that must be `size` long through `check`, in pieces."""


def confirm(name: str, sound: bool) -> None:
    if not sound:
        raise Damaged(f"{name} fails its checksum")


class Folder:
    """Files are opened for each read: that costs microseconds, and leaves nothing open or to share."""

    remote = False

    def __init__(self, location: str | Path) -> None:
        self.label = os.path.abspath(location)

    def read_all(self, name: str, check: Check | None = None) -> bytes:
        try:
            data = Path(self.label, name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(name) from None
        confirm(name, check is None or check(data))
        return data

    def read(self, name: str, start: int, stop: int, size: int, check: Check) -> bytearray:
        data = bytearray(stop - start)
        with open(self._path_of(name, size), "rb", buffering=0) as file:
            file.seek(start)
            file.readinto(data)
        confirm(name, check(data))
        return data

    def scan(self, name: str, size: int, check: Callable[[Iterator[bytes]], bool]) -> None:
        confirm(name, check(pieces_of(self._path_of(name, size))))

    def has_all(self, files: Mapping[str, tuple[int, int]]) -> bool:
        """Whether every file is there with its size. It reads no data."""
        try:
            return all(self._path_of(name, size) for name, (size, _) in files.items())
        except Damaged:
            return False

    def _path_of(self, name: str, size: int) -> str:
        path = f"{self.label}/{name}"
        try:
            actual = os.stat(path).st_size
        except (FileNotFoundError, NotADirectoryError):
            raise Missing(name) from None
        if actual != size:
            raise Damaged(f"{name} has {actual} bytes, not {size}")
        return path


def pieces_of(path: str | Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        yield from iter(lambda: file.read(PIECE), b"")


def without_secrets(location: str) -> str:
    """A location that is safe to print and store: no password and no query."""
    if "://" not in location:
        return location
    try:
        parts = urlsplit(location)
        if "@" in location:
            _ = parts.port  # A / ? or # in a password leaves its first half here, where it would be printed.
    except ValueError:
        raise GkdError("The cache's URL has no valid host and port. Percent-encode any password in it.") from None
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def repair_advice(storage: Storage) -> str:
    if storage.remote:
        return "Upload it again, or run `gkd-cache verify --repair` on a local copy."
    return f"Run `gkd-cache verify --repair {shlex.quote(storage.label)}`."


def open_storage(location: str | os.PathLike[str]) -> Storage:
    location = os.path.expanduser(location)
    if re.match(r"\w+://", location):
        from gkd_offline.cache.remote import Url

        return Url(location)
    if location.startswith("pipe:"):
        raise GkdError("pipe: URLs run a shell command, so they are refused. Give a folder or an fsspec URL.")
    return Folder(location)
