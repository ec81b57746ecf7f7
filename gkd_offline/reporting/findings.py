"""Gathering what a report shows, from runs and from recipes' summaries."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.metrics import target_mean
from gkd_offline.files import read_versioned
from gkd_offline.training.identity import seedless_identity
from gkd_offline.training.record import FORMAT_VERSION, RUN, SCORES, read_run

Domains = dict[str, dict[str, Any]]


@dataclass
class Findings:
    titles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: dict[Path, str] = field(default_factory=dict)
    """Each training run's label."""
    groups: dict[str, list[tuple[Path | None, Domains]]] = field(default_factory=lambda: defaultdict(list))
    """The models that differ only in their seeds, each with its scores."""
    stages: list[dict[str, Any]] = field(default_factory=list)
    _group_names: dict[str, str] = field(default_factory=dict)

    def add(self, path: Path) -> None:
        if (path / RUN).is_file():
            self._add_run(path.resolve())
            return
        summaries = [path] if path.is_file() else sorted(path.glob("*.json")) if (path / "stages").is_dir() else []
        if not summaries:
            raise GkdError(f"{path} is not a run or a recipe's folder.")
        for summary in summaries:
            self._add_recipe(summary, f"{summary.stem}: " * (len(summaries) > 1))

    def _add_run(self, folder: Path) -> None:
        if folder in self.runs:
            return
        if (earlier := _earlier_run(folder)) is not None:
            self._add_run(earlier)
        label = folder.name if folder.name not in self.runs.values() else str(folder)
        self.runs[folder] = label
        scores = (read_versioned(file, FORMAT_VERSION) for file in sorted((folder / SCORES).glob("*.json")))
        if domains := {domain["name"]: domain for domain in scores}:
            protocols = {name: domain["protocol"] for name, domain in domains.items()}
            self.groups[self._group_names.setdefault(digest_of([_lineage(folder), protocols]), label)].append(
                (folder, domains)
            )

    def _add_recipe(self, path: Path, prefix: str) -> None:
        summary = read_versioned(path, FORMAT_VERSION)
        if "recipe" not in summary:
            raise GkdError(f"{path} is not a recipe's summary.")
        self.titles.append(summary["recipe"])
        self.notes.append(summary["description"])
        self.stages += summary["stages"]
        several = len({stage["stage"] for stage in summary["stages"] if stage["kind"] == "eval"}) > 1
        for stage in summary["stages"]:
            if stage["kind"] in ("distill", "segment"):
                self.runs.setdefault(path.parent / stage["folder"], prefix + stage["label"])
            elif stage["kind"] == "eval":
                model = next((path.parent / "stages" / key for key in stage["parents"]), None)
                label = ": ".join(filter(None, [stage["stage"] * several, stage["group"]])) or "model"
                self.groups[prefix + label].append((model, stage["result"]["domains"]))

    def tables(self) -> dict[str, Any]:
        domains: dict[str, dict[str, Any]] = {}
        for name, domain in (item for members in self.groups.values() for _, own in members for item in own.items()):
            entry = domains.setdefault(name, {"classes": {}, "protocols": {}})
            entry["classes"].update(domain["iou"])
            how = {"images": domain["images"], **domain["protocol"]}
            entry["protocols"][", ".join(f"{k.replace('_', ' ')} {v}" for k, v in how.items() if v is not None)] = None
        rows = []
        for label, members in self.groups.items():
            scored = {name: [own[name] for _, own in members if name in own] for name in domains}
            miou = {name: _spread(domain["miou"] for domain in scored[name]) for name in domains}
            iou = {
                name: {key: _spread(domain["iou"].get(key) for domain in scored[name]) for key in entry["classes"]}
                for name, entry in domains.items()
            }
            mean = _spread(target_mean(own) for _, own in members)
            rows.append({"label": label, "runs": len(members), "miou": miou, "iou": iou, "mean": mean})
        return {"domains": domains, "groups": rows}


def _spread(values: Iterable[float | None]) -> tuple[float, float | None] | None:
    """The mean, and the standard deviation if there is more than one value."""
    known = [value for value in values if value is not None]
    return (statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None) if known else None


def _earlier_run(folder: Path) -> Path | None:
    """The run whose encoder this one started from."""
    earlier = read_run(folder).get("started_from")
    return Path(earlier) if earlier and (Path(earlier) / RUN).is_file() and Path(earlier) != folder else None


def _lineage(folder: Path) -> Any:
    """All that shaped a run and those before it, except for seeds."""
    earlier = _earlier_run(folder)
    return seedless_identity(read_run(folder), earlier and _lineage(earlier))
