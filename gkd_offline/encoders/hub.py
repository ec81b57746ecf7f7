"""Asking timm and the Hugging Face Hub for models, with errors that name the true cause."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from gkd_offline.errors import GkdError

_TOKEN = "set HF_TOKEN or run `hf auth login`"
# By name, because the hub's HTTP library changes with its version.
_NETWORK_ERRORS = {"LocalEntryNotFoundError", "ConnectionError", "TimeoutError", "TransportError", "URLError"}


def _explain(error: BaseException) -> str:
    kinds, statuses = set[str](), set[int]()
    cause: BaseException | None = error
    while cause is not None:  # The hub reports some refusals as a lost connection, caused by the refusal.
        kinds |= {kind.__name__ for kind in type(cause).__mro__}
        statuses.add(getattr(getattr(cause, "response", None), "status_code", 0))
        cause = cause.__cause__
    if "RepositoryNotFoundError" in kinds and "GatedRepoError" not in kinds:
        return f"the Hugging Face Hub has no such model. Check its name. If it is private, {_TOKEN}."
    if statuses & {401, 403}:
        return f"it needs a token with access to it. Accept its terms on the Hugging Face Hub, then {_TOKEN}."
    reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return f"{reason} Check the network, or give local weights." if kinds & _NETWORK_ERRORS else reason


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # timm, the hub and the file formats share no base class.
        raise GkdError(f"Cannot load {name.removeprefix('local-dir:')}: {_explain(error)}") from error


def timm_model(name: str, pretrained: bool, **arguments: Any) -> Any:
    # Never pass num_classes here: timm stops loading strictly when it differs from the weights'.
    with _loading(name):
        return timm.create_model(name, pretrained=pretrained, **arguments)


def download(model: str, file: str) -> Path | None:
    """A file of OWNER/NAME or OWNER/NAME@REVISION, if it has one."""
    repository, _, revision = model.partition("@")
    with _loading(model):
        try:
            return Path(hf_hub_download(repository, file, revision=revision or None))
        except LocalEntryNotFoundError:  # Offline, the cache may still know that there is no such file.
            if try_to_load_from_cache(repository, file, revision=revision or None) is None:
                raise
        except EntryNotFoundError:
            pass
    return None
