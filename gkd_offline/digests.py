"""Short, stable hashes of bytes, values and files. Stored formats hold them, so they must never change."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def digest_of(values: Iterable[Any]) -> str:
    """A short, stable hash of JSON-like values."""
    hasher = hashlib.sha256()
    for value in values:
        hasher.update(json.dumps(value, sort_keys=True, default=str).encode() + b"\n")
    return hasher.hexdigest()[:16]


def files_fingerprint(paths: Iterable[str | Path]) -> str:
    """Changes when a file is added, removed, renamed or rewritten, and not when its folder moves."""

    def identity(path: str | Path) -> tuple[str, int, int]:
        status = os.stat(path)
        return os.path.basename(path), status.st_size, status.st_mtime_ns

    return digest_of(map(identity, paths))
