"""Atomic writes, locks and the small text formats."""

import errno
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from gkd_offline.errors import GkdError, repeated

LOCK = ".lock"
PARTIAL = ".partial"
MAX_TEXT_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 32
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TAG = "tag:yaml.org,2002:"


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
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """Turn a full disk into a GkdError. safetensors and HDF5 report one only in the text of their own errors."""
    try:
        yield
    except GkdError:
        raise
    except Exception as error:
        phrases = [*map(os.strerror, _NO_ROOM), "not enough space on the disk"]
        if getattr(error, "errno", None) not in _NO_ROOM and not any(phrase in str(error) for phrase in phrases):
            raise
        raise GkdError(f"The disk of {path} is full. Free some space and repeat the command to resume.") from None


def _new_file_mode(vacant: Path) -> int:
    """The mode that a new file gets here. Asking for the umask would change it under other threads."""
    vacant.touch()
    mode = stat.S_IMODE(vacant.stat().st_mode)
    vacant.unlink()
    return mode


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder. On success it is synced and takes `path`'s place."""
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    with naming_a_full_disk(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(temporary)
        try:
            mode = _new_file_mode(temporary)
            yield temporary
            for part in [*temporary.rglob("*"), temporary]:
                if part.is_file() and stat.S_IMODE(part.stat().st_mode) != mode:
                    part.chmod(mode)  # safetensors writes files that only their owner can read.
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
    lock = FileLock(folder / LOCK, timeout=1)
    try:
        with naming_a_full_disk(folder):
            folder.mkdir(parents=True, exist_ok=True)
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


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Keep as text what YAML 1.1 would silently change: dates, `no`, `010` (octal) and `1:30` (base 60)."""
        tag = super().resolve(kind, value, implicit)
        name = tag.removeprefix(_TAG)
        odd_bool = name == "bool" and value.lower() not in ("true", "false")
        odd_number = name in ("int", "float") and re.match(r"[-+]?0[\d_]|.*:", value)
        return f"{_TAG}str" if odd_bool or odd_number or name in ("timestamp", "value") else tag


class _TextLoader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        """Keep every value as text. Unlike with PyYAML's BaseLoader, `<<` still merges."""
        is_text = kind is yaml.ScalarNode and value != "<<"
        return f"{_TAG}str" if is_text else super().resolve(kind, value, implicit)


def _check_yaml(root: yaml.Node, name: object) -> None:
    """Bound a document with its aliases written out, and make its keys unique text, before it is built."""
    pending, values, characters = [(root, 0)], 0, 0
    while pending:
        node, depth = pending.pop()
        children = []
        if isinstance(node, yaml.MappingNode):
            keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
            if twice := repeated(key.value for key in keys):
                raise GkdError(f"{name}: the key '{twice[0]}' is given twice.")
            for key in keys:
                key.tag = key.tag if key.value == "<<" else f"{_TAG}str"
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        else:
            characters += len(node.value)
        values += len(children)
        if depth > MAX_YAML_DEPTH:
            raise RecursionError
        if values > MAX_YAML_VALUES or characters > MAX_TEXT_BYTES:
            limits = f"{MAX_YAML_VALUES} values or {MAX_TEXT_BYTES >> 20} MB"
            raise GkdError(f"{name} is over the limit of {limits}, with its aliases written out.")
        pending += [(child, depth + 1) for child in children]


def parse_yaml(text: str, name: object, typed: bool = True) -> Any:
    """The value that a person typed. Keys are text, as is all else unless `typed`. Errors call it `name`."""
    try:
        loader = _Loader(text) if typed else _TextLoader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_yaml(root, name)
        return loader.construct_document(root)
    except RecursionError:
        raise GkdError(f"{name} contains itself, or is nested over the limit of {MAX_YAML_DEPTH} levels.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # As from `!!int x`, the last three.
        raise GkdError(f"{name} is not valid YAML: {error}") from None


def read_yaml(path: Path, typed: bool = True) -> dict[str, Any]:
    value = parse_yaml(read_text(path), path, typed)
    if not isinstance(value, dict):
        raise GkdError(f"{path} must hold `key: value` lines.")
    return value


def read_json_lines(path: Path) -> list[Any]:
    """The lists or objects in a log, if there is one, without any that a kill or a full disk cut short."""
    values = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            values.append(json.loads(line))
    return values


def append_json_line(path: Path, value: Any) -> None:
    with naming_a_full_disk(path), path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        after_torn_line = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * after_torn_line + json.dumps(value).encode() + b"\n")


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
