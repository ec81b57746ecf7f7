"""Gathering what a report shows, from runs and from recipes' summaries."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.files import read_versioned
from gkd_offline.reporting.scores import Score, kept_scores
from gkd_offline.training.identity import seedless_identity
from gkd_offline.training.record import FORMAT_VERSION, RUN, ancestry, read_run

Group = dict[Path, list[Score]]
"""Models that differ only in their seeds, each with its scores."""


@dataclass
class Findings:
    titles: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: dict[Path, str] = field(default_factory=dict)
    """Each training run's label."""
    groups: dict[str, Group] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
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

    def unscored(self) -> dict[str, str]:
        """The segmentation runs that no table shows, each with the reason."""
        scored = {model for group in self.groups.values() for model in group}
        records = {label: read_run(folder) for folder, label in self.runs.items() if folder not in scored}
        return {
            label: "not scored yet" if record.get("result") else "not finished"
            for label, record in records.items()
            if record["kind"] == "segment"
        }

    def _add_run(self, folder: Path) -> None:
        for run in (run for run in reversed(ancestry(folder)) if run not in self.runs):
            self.runs[run] = label = run.name if run.name not in self.runs.values() else str(run)
            if scores := kept_scores(run):
                self.groups[self._group_names.setdefault(digest_of([_lineage(run)]), label)][run] = scores

    def _add_recipe(self, path: Path, prefix: str) -> None:
        summary, root = read_versioned(path, FORMAT_VERSION), path.parent.resolve()
        if "recipe" not in summary:
            raise GkdError(f"{path} is not a recipe's summary.")
        self.titles.append(summary["recipe"])
        self.notes.append(summary["description"])
        self.stages += summary["stages"]
        several = len({stage["stage"] for stage in summary["stages"] if stage["kind"] == "segment"}) > 1
        labels: dict[Path, str] = {}
        for stage in summary["stages"]:
            if stage["kind"] in ("distill", "segment"):
                self.runs.setdefault(folder := root / stage["folder"], prefix + stage["label"])
                labels.setdefault(
                    folder, ": ".join(filter(None, [stage["stage"] * several, stage["group"]])) or "model"
                )
            for result in stage["result"].get("models", [stage["result"]]) if stage["kind"] == "eval" else ():
                model = _scored_model(root, stage, result)
                scores = self.groups[prefix + labels.get(model, model.name)][model]
                scores += [{"name": name, **domain} for name, domain in result["domains"].items()]


def _scored_model(root: Path, stage: dict[str, Any], result: dict[str, Any]) -> Path:
    """A stage of the recipe, wherever its folder has moved, or else a model that the recipe names."""
    named = Path(result.get("model") or next(iter(stage["parents"]), stage["label"]))
    return root / "stages" / named.name if named.name in stage["parents"] else named.resolve()


def _lineage(folder: Path) -> Any:
    """All that shaped a run and those before it, except for seeds."""
    lineage = None
    for run in reversed(ancestry(folder)):
        lineage = seedless_identity(read_run(run), lineage)
    return lineage
