"""A stage's key: a hash of its settings and of the files that it reads. Equal keys mean equal results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gkd_offline import own_code
from gkd_offline.cache.manifest import read_manifest
from gkd_offline.cache.storage import open_storage
from gkd_offline.data.fingerprints import class_map_key, classes_key, data_key
from gkd_offline.data.unlabelled import find_images
from gkd_offline.digests import digest_of, files_fingerprint
from gkd_offline.settings.base import Settings
from gkd_offline.training.identity import identity


def _images(source: str) -> Any:
    return files_fingerprint(file.path for file in find_images([source]))


def _weights(name: str) -> Any:
    if own_code.is_own(name):
        return own_code.identify(name)
    path = Path(name if Path(name).exists() else name.partition("=")[2] or name)
    files = sorted([*path.glob("*.safetensors"), *path.glob("*/*.safetensors"), *path.glob("*.bin")])
    return name, files_fingerprint([path] if path.is_file() else files)


def _cache(location: str) -> Any:
    return digest_of([read_manifest(open_storage(location)).model_dump(exclude={"shards"})])


_READERS: dict[str, Callable[[str], Any]] = {
    "images": _images,
    "cache": _cache,
    "classes": classes_key,
    "class_map": class_map_key,
    **dict.fromkeys(("data", "val"), data_key),
    **dict.fromkeys(("teacher", "student", "encoder", "init", "model"), _weights),
}


class Keys:
    """Computes keys, and looks at each input once however many stages read it."""

    def __init__(self) -> None:
        self._seen: dict[tuple[Any, str], Any] = {}

    def of(self, kind: str, settings: Settings, upstream: dict[str, str]) -> str:
        """`upstream` maps the paths of earlier stages to their keys."""
        # Defaults are left out, so that a release that adds a setting does not invalidate a cache.
        values = settings.model_dump(mode="json", exclude_defaults=True)
        if kind == "build":
            values.pop("batch_size", None)
        # Left unset, these are chosen from the cache or the budget, so naming their default is a choice too.
        chosen = {"resize"} if kind == "distill" else {"codec", "views"} if "disk_budget" in values else set()
        if kind == "segment" and getattr(settings, "continues", False):  # Or from the model that is continued.
            chosen = {"crop", "resize", "upsample_masks", "ignored_as_negative"}
        values.update(settings.model_dump(include=chosen & settings.model_fields_set))
        values.update({key: own_code.identify(values[key]) for key in values.keys() & {"loss", "distill_loss", "head"}})
        inputs = {}
        for name in values.keys() & _READERS.keys():
            texts = values[name] if isinstance(values[name], list) else [values[name]]
            inputs[name] = [upstream.get(text) or self._read(_READERS[name], text) for text in texts]
        return f"{kind}-{digest_of([identity(values, inputs)])[:12]}"

    def _read(self, reader: Callable[[str], Any], text: str) -> Any:
        if (reader, text) not in self._seen:
            self._seen[reader, text] = reader(text)
        return self._seen[reader, text]
