"""Reading byte ranges of a cache's files, from a folder or a URL."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from gkd_offline.errors import GkdError


class Folder:
    """Files are opened for each read: that costs microseconds, and leaves nothing open or to share."""

    remote = False

    def __init__(self, location: str | Path) -> None:
        self.label = os.path.abspath(location)

    def read_all(self, name: str) -> bytes:
        return Path(self.label, name).read_bytes()

    def read(self, name: str, start: int, stop: int, size: int) -> bytearray:
        """Bytes `start` to `stop` of a file that must be `size` long."""
        with open(f"{self.label}/{name}", "rb", buffering=0) as file:
            if (actual := os.fstat(file.fileno()).st_size) != size:
                raise OSError(f"{name} has {actual} bytes, not {size}")
            data = bytearray(stop - start)
            file.seek(start)
            file.readinto(data)
        return data

    def size(self, name: str) -> int:
        return os.stat(f"{self.label}/{name}").st_size


class Url:
    """Any fsspec URL. fsspec keeps one file system for each process, so workers open their own."""

    remote = True

    def __init__(self, location: str) -> None:
        self._url = location.rstrip("/")
        self.label = without_secrets(self._url)

    def _call(self, method: str, name: str, **arguments: int) -> Any:
        try:
            import fsspec

            system, path = fsspec.url_to_fs(f"{self._url}/{name}")
            return getattr(system, method)(path, **arguments)
        except ImportError as error:
            raise GkdError(f"{self.label} needs the remote extra: pip install '.[remote]' ({error}).") from None
        except FileNotFoundError:
            raise FileNotFoundError(f"{name} is missing, or the server cannot be reached") from None
        except Exception as error:  # Each file system raises its own client's errors.
            reason = str(error).replace(self._url, self.label)
            raise GkdError(f"Cannot read {self.label}/{name}: {type(error).__name__}: {reason}") from None

    def read_all(self, name: str) -> bytes:
        return self._call("cat_file", name)

    def read(self, name: str, start: int, stop: int, size: int) -> bytearray:
        data = self._call("cat_file", name, start=start, end=stop)
        return bytearray(data[start:stop] if len(data) == size else data)  # Some servers ignore ranges.

    def size(self, name: str) -> int:
        return self._call("size", name)


Storage = Folder | Url


def without_secrets(location: str) -> str:
    """A location that is safe to print and store: no password and no query."""
    if "://" not in location:
        return location
    parts = urlsplit(location)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="").geturl()


def open_storage(location: str | os.PathLike[str]) -> Storage:
    location = os.path.expanduser(location)
    if re.match(r"\w+://", location):
        return Url(location)
    if location.startswith("pipe:"):
        raise GkdError("pipe: URLs run a shell command, so they are refused. Give a folder or an fsspec URL.")
    return Folder(location)


def wrong_size(storage: Storage, files: Mapping[str, tuple[int, int]]) -> str | None:
    """What is wrong with the first file that is missing or has another size. It reads no data."""
    for name, (size, _) in files.items():
        try:
            if (actual := storage.size(name)) != size:
                return f"{name} has {actual} bytes, not {size}"
        except FileNotFoundError:
            return f"{name} is missing"
    return None
