"""Reading a run's folder. It loads no torch."""

from pathlib import Path
from typing import Any, TypeVar

from gkd_offline.errors import GkdError
from gkd_offline.files import read_json_lines, read_versioned
from gkd_offline.settings.base import Settings
from gkd_offline.training.identity import MAY_CHANGE, OPERATION

FORMAT_VERSION = 2
RUN, METRICS, CHECKPOINT = "run.json", "metrics.jsonl", "checkpoint.safetensors"
PICTURES, SCORES = "pictures.safetensors", "scores"
Record = dict[str, Any]
S = TypeVar("S", bound=Settings)

# What runs of format 1 did, for the settings that they lack.
IMPLIED_BY_FORMAT_1: dict[str, dict[str, Any]] = {
    "distill": {"optimiser": "adamw", "blocks": None, "corrupt": 0},
    "segment": {"blocks": None, "corrupt": 0, "inference": "windows", "cache": [], "records": 1, "soft_weight": 1},
}
# Format 1 does not say which settings the user chose. Those that differ from its defaults must have been.
_DEFAULTS_OF_FORMAT_1 = {
    **dict.fromkeys(("epochs", "views", "held_out", "val_every", "ignore_label"), None),
    **dict.fromkeys(("photometric", "unfreeze", "skip_bad_pairs", "ignored_as_negative", "upsample_masks"), False),
    **dict.fromkeys(("cls_weight", "feat_weight", "mask_weight", "distill_weight", "label_fraction"), 1),
    **{"seed": 0, "weight_decay": 0.05, "init": "pretrained", "optimiser": "adamw", "warm_start": True},
    **{"loss": "qsd", "mask_target": "full", "head": "mask2former", "crop": 512, "distill_loss": "mse"},
    **{"val_fraction": 0.1, "encoder_lr_scale": 0.1},
}


def read_run(folder: Path) -> Record:
    """The run's record, as today's format has it."""
    if not (folder / RUN).is_file():
        raise GkdError(f"{folder} is not a run: it has no {RUN}.")
    record = read_versioned(folder / RUN, FORMAT_VERSION)
    if record["format_version"] == 1:
        settings = {**IMPLIED_BY_FORMAT_1[record["kind"]], **record["settings"]}
        chosen = [key for key, default in _DEFAULTS_OF_FORMAT_1.items() if settings.get(key, default) != default]
        record.update(settings=settings, chosen=chosen, encoder_revision=1)
    return record


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_json_lines(folder / METRICS)


def earlier_attempt(folder: Path) -> Record | None:
    """The run that a folder holds, unless it failed before it had anything to keep."""
    if not (folder / RUN).is_file():
        return None
    record = read_run(folder)
    return None if record.get("failed") and not (folder / CHECKPOINT).exists() else record


def as_begun(settings: S, attempt: Record | None) -> S:
    """Take from a stored run all that the user chose neither then nor now, whatever today's defaults are."""
    if attempt is None:
        return settings
    fixed = {*attempt["chosen"], *settings.chosen, *attempt["inputs"], *OPERATION, *MAY_CHANGE}
    automatic = type(settings).model_fields.keys() - fixed
    stored = {key: value for key, value in attempt["settings"].items() if key in automatic}
    return settings.taking(**{key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()})


def run_holding(folder: Path) -> Path | None:
    """The run that is this folder, or holds it as it does `last` and `encoder`."""
    folder = folder.resolve()
    return next((run for run in (folder, folder.parent) if (run / RUN).is_file()), None)


def origin(source: object) -> str | None:
    """The run whose weights a setting names, if it names one."""
    if not (isinstance(source, str) and Path(source).is_dir()):
        return None
    run = run_holding(Path(source)) or run_holding(Path(source).resolve().parent)  # RUN/last/encoder lies deeper.
    return None if run is None else str(run)


def ancestry(folder: Path) -> list[Path]:
    """A run, the run that it began from, and so on, as far as they still exist."""
    runs: list[Path] = []
    while (folder / RUN).is_file() and folder not in runs:
        runs.append(folder)
        folder = Path(read_run(folder).get("started_from") or folder)
    return runs
