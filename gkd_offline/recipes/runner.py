"""`gkd run`: carry out a recipe, reusing every stage whose inputs and settings are unchanged."""

import logging
import time
from pathlib import Path
from typing import Any

import gkd_offline
from gkd_offline.cache.manifest import MANIFEST, stored_manifest
from gkd_offline.digests import digest_of
from gkd_offline.files import claim, read_versioned, refuse_foreign, write_bytes, write_json
from gkd_offline.progress import is_first_process
from gkd_offline.recipes.graph import Step, expand
from gkd_offline.recipes.identity import Keys
from gkd_offline.recipes.recipe import KINDS, read_recipe
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import CacheSpec
from gkd_offline.settings.tools import REPORT_SIGNATURE, RunSettings

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


@command(RunSettings, "recipe")
def run_recipe(settings: RunSettings) -> dict[str, Any]:
    """Run a pipeline or a grid from YAML, and write its report. Repeat it to resume."""
    recipe = read_recipe(settings.recipe, settings.set)
    steps = expand(recipe, settings.out.absolute() / "stages", Keys())
    pending = _pending(steps)
    if pending:
        from gkd_offline.recipes.preflight import check_data_of

        check_data_of([step for step in steps if step.key in pending])
    if settings.dry_run:
        from gkd_offline.recipes.estimates import estimate_all

        costs = estimate_all([step for step in steps if step.key in pending])
        rows = [_row(step, "to run", costs.pop(step.key)) if step.key in costs else _reused(step) for step in steps]
        return {
            "stages": rows,
            "note": "The disk and time of stages to run are estimates, from samples on this device.",
        }
    summary, report = (settings.out / f"{recipe.name}.{extension}" for extension in ("json", "html"))
    refuse_foreign(summary, b'"recipe"')
    refuse_foreign(report, REPORT_SIGNATURE)
    rows = []
    for step in steps:
        if step.key in pending:
            pending.remove(step.key)
            log.info("== %s: %s", _label(step), step.folder)
            rows.append(_row(step, "ran", _carry_out(step)))
        else:
            rows.append(_reused(step))
    if not is_first_process():
        return {"stages": rows}
    stored = [{**row, "status": "done", "folder": f"stages/{step.key}"} for row, step in zip(rows, steps, strict=True)]
    record = {
        "format_version": FORMAT_VERSION,
        "recipe": recipe.name,
        "description": recipe.description,
        "stages": stored,
    }
    if not (report.exists() and summary.exists() and read_versioned(summary, FORMAT_VERSION) == record):
        report.unlink(missing_ok=True)
        write_json(summary, record)
        gkd_offline.report(runs=summary, out=report)
    return {"stages": rows, "report": str(report)}


def _marker(step: Step) -> Path:
    return step.folder.with_suffix(".json")


def _pending(steps: list[Step]) -> set[str]:
    """A finished stage that was deleted, to free the disk, is made again only if something still needs it."""
    pending, needed = set(), set()
    for step in reversed(steps):
        dispensable = step.kind == "build" and step.key not in needed
        if not _marker(step).exists() or not (step.folder.exists() or dispensable):
            pending.add(step.key)
            needed |= {parent.key for parent in step.parents.values()}
    return pending


def _carry_out(step: Step) -> dict[str, Any]:
    if not is_first_process() and step.kind in ("eval", "export"):
        return {}
    if is_first_process():
        _marker(step).unlink(missing_ok=True)
        if step.kind == "build":
            _adopt_unfinished(step)
    function = getattr(gkd_offline, KINDS[step.kind].function)
    started = time.monotonic()
    result = function.run(step.settings)
    size = sum(path.stat().st_size for path in step.folder.rglob("*") if path.is_file())
    # A resumed run has trained for longer than this call took.
    record = {
        "seconds": round(max(time.monotonic() - started, result.get("seconds", 0)), 1),
        "bytes": size,
        "result": result,
    }
    if is_first_process():
        write_json(_marker(step), {"format_version": FORMAT_VERSION, **record})
    return record


def _adopt_unfinished(step: Step) -> None:
    """Mending an image changes a build's key. The shards that it had finished under the old key still serve."""
    request = step.settings.model_dump(include={*CacheSpec.model_fields, "teacher", "images", "limit"})
    note = step.folder.with_name(f".latest-{digest_of([request])}")
    if note.exists() and not step.folder.exists():
        earlier = step.folder.with_name(note.read_text())
        if (manifest := stored_manifest(earlier)) and not manifest.complete:
            with claim(earlier, MANIFEST):
                earlier.rename(step.folder)
    write_bytes(note, step.key.encode())


def _label(step: Step) -> str:
    return f"{step.stage} ({step.title()})" if step.choices else step.stage


def _reused(step: Step) -> dict[str, Any]:
    record = read_versioned(_marker(step), FORMAT_VERSION) if _marker(step).exists() else {"seconds": 0, "bytes": 0}
    record.pop("format_version", None)
    return _row(step, "reused", record)


def _row(step: Step, status: str, record: dict[str, Any]) -> dict[str, Any]:
    names = {"stage": step.stage, "kind": step.kind, "label": _label(step), "group": step.title(seeds=False)}
    parents = [parent.key for parent in step.parents.values()]
    return {**names, "status": status, "folder": str(step.folder), "parents": parents, **record}
