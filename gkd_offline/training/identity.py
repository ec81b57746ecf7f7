"""The one meaning of "the same run", for resuming, for a recipe's stages and for the report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gkd_offline.settings.training import Operation

LAST = "last"
"""The folder of a run's last model, beside its best."""
# How and where work is carried out. The precision is not among them, since it shapes the result.
OPERATION = frozenset({*Operation.model_fields.keys() - {"precision"}, "out", "spec", "skip_unreadable", "code"})
MAY_CHANGE = frozenset({"precision", "skip_bad_pairs"})
"""What another device, or the cure for a bad file, may call for in the middle of a run."""


def identity(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All that shapes a result. `inputs` stand in for the settings that name files, so that files may move."""
    return {**{key: value for key, value in settings.items() if key not in OPERATION}, **inputs}


def resumed_identity(record: Mapping[str, Any], chosen: set[str]) -> dict[str, Any]:
    """What must agree for a run to go on: its inputs, and the settings that were `chosen` by the user, then or now.

    All others are taken from the run.
    """
    inputs = record["inputs"]
    whole = identity({key: record["settings"].get(key) for key in sorted(chosen - MAY_CHANGE)}, inputs)
    named = {f"the content of --{key}" if key in inputs else key: value for key, value in whole.items()}
    return {"the kind of run": record["kind"], **named}


def seedless_identity(record: Mapping[str, Any], earlier: Any) -> Any:
    """What runs that differ only in their seeds share. `earlier` is that of the run whose weights it began with."""
    settings, inputs = dict(record["settings"]), dict(record["inputs"])
    weights = {"student", "encoder", "init"}
    # The hashes of what a seed draws give way to the settings that say how it was drawn.
    drawn = weights if earlier or settings.get("init") == "random" else set()
    if settings.get("label_fraction", 1) < 1:
        drawn = drawn | {"data"}
    if earlier:
        from_last = any(LAST in Path(str(settings.get(key))).parts[-2:] for key in weights)
        how = settings.get("init") == "random", bool(inputs.get("init")), from_last
        settings.update(dict.fromkeys(weights), init=[earlier, *how])
    settings.pop("seed", None)
    return record["kind"], identity(settings, {key: value for key, value in inputs.items() if key not in drawn})
