"""Atomic writes, locks and the small text formats."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gkd_offline.errors import GkdError, repeated

LOCK = ".lock"
PARTIAL = ".partial"
MAX_TEXT_BYTES = 1 << 20


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder. On success it is synced and takes `path`'s place."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    remove(temporary)
    try:
        yield temporary
        for part in [*temporary.rglob("*"), temporary]:
            _sync(part)
        if temporary.is_dir():
            remove(path)
        temporary.replace(path)
        _sync(path.parent)
    finally:
        remove(temporary)


def write_bytes(path: Path, data: bytes) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(value, indent=1).encode())


@contextmanager
def claim(folder: Path, marker: str) -> Iterator[None]:
    """Hold an output folder for this process alone. It must be new, empty, or hold our `marker` file."""
    from filelock import FileLock, Timeout

    if folder.exists() and not (folder / marker).exists():
        ours = {LOCK, f".{marker}{PARTIAL}", ".DS_Store", "lost+found"}
        if folder.is_file() or any(entry.name not in ours for entry in folder.iterdir()):
            raise GkdError(f"{folder} already holds something else. Choose a new or empty --out.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, timeout=1)
    try:
        lock.acquire()
    except Timeout:
        raise GkdError(f"Another command is writing to {folder}. Wait for it to end.") from None
    try:
        yield
    finally:
        lock.release()


def refuse_foreign(path: Path, signature: bytes) -> None:
    """An output file may replace an earlier one of its kind, which holds `signature`, and nothing else."""
    if path.exists() and not (path.is_file() and signature in path.read_bytes()):
        raise GkdError(f"{path} already holds something else. Choose another --out.")


def read_text(path: Path) -> str:
    """A small text file that a person typed."""
    if not path.is_file():
        raise GkdError(f"{path} is not a file.")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise GkdError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MB, the limit for settings and lists.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise GkdError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            if twice := repeated(str(key.value) for key, _ in node.value):
                raise GkdError(f"{path}: the key '{twice[0]}' is given twice.")
            return {str(key): value for key, value in super().construct_mapping(node, deep).items()}

    try:
        value = yaml.load(read_text(path), Loader)
    except yaml.YAMLError as error:
        raise GkdError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(value, dict):
        raise GkdError(f"{path} must hold `key: value` lines.")
    return value


def read_json_lines(path: Path) -> list[Any]:
    """Every whole line of a log, if there is one. A kill may have cut the last line short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def append_json_line(path: Path, value: Any) -> None:
    with path.open("a") as file:
        file.write(json.dumps(value) + "\n")


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """A JSON document that this package wrote."""
    return parse_versioned(path.read_bytes(), path, version)


def parse_versioned(data: bytes | str, name: object, version: int) -> dict[str, Any]:
    try:
        document = json.loads(data)
        newer = document["format_version"] > version
    except (ValueError, KeyError, TypeError, RecursionError):
        raise GkdError(f"{name} is damaged, or was not written by gkd-offline.") from None
    if newer:
        raise GkdError(f"{name} has format version {document['format_version']}. Upgrade gkd-offline.")
    return document
