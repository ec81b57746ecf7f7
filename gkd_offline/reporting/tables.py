"""Scores in tables. A table has one set of conditions and a column one set of pixels, so only like meets like."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gkd_offline.digests import digest_of
from gkd_offline.evaluation.predictor import Predictor, load_model
from gkd_offline.own_code import Part
from gkd_offline.reporting.findings import Findings
from gkd_offline.reporting.scores import Score, conditions, data_key
from gkd_offline.settings.base import flag

Spread = tuple[float, float | None] | None
"""A mean, and the standard deviation if there is more than one value."""
MOST_CONFUSIONS, MOST_CONFUSED_CLASSES = 12, 32


def _spread(values: Iterable[float | None]) -> Spread:
    known = [value for value in values if value is not None]
    return (statistics.fmean(known), statistics.stdev(known) if len(known) > 1 else None) if known else None


@dataclass
class Column:
    title: str
    data: str
    images: int
    classes: list[str]
    size: list[int] | None
    is_source: bool = False
    """Whether any of the table's models was trained on it."""


@dataclass
class Row:
    label: str
    models: dict[Path, dict[str, Score]] = field(default_factory=lambda: defaultdict(dict))
    """Each seed's scores, by their columns."""

    @property
    def scores(self) -> dict[str, list[Score]]:
        keys = dict.fromkeys(key for own in self.models.values() for key in own)
        return {key: [own[key] for own in self.models.values() if key in own] for key in keys}

    def miou(self, key: str) -> Spread:
        return _spread(score["miou"] for score in self.scores.get(key, ()))

    def iou(self, key: str, name: str) -> Spread:
        return _spread(score["iou"].get(name) for score in self.scores[key])


@dataclass
class Table:
    conditions: dict[str, Any]
    columns: dict[str, Column] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    @property
    def options(self) -> str:
        """The conditions, as they are typed."""
        pairs = ((key, v) for key, given in self.conditions.items() for v in np.atleast_1d(given).tolist())
        return " ".join(flag(key) if value is True else f"{flag(key)} {value}" for key, value in pairs)

    @property
    def targets(self) -> list[str]:
        return [key for key, column in self.columns.items() if not column.is_source]

    @property
    def sources(self) -> list[str]:
        return [column.title for column in self.columns.values() if column.is_source]

    def mean(self, row: Row) -> Spread:
        complete = [own for own in row.models.values() if self.targets and own.keys() >= set(self.targets)]
        return _spread(statistics.fmean(own[key]["miou"] for key in self.targets) for own in complete)

    def rows_of(self, key: str) -> list[Row]:
        return [row for row in self.rows if key in row.scores]

    def protocols(self, key: str) -> dict[str, list[str]]:
        """How the column's models saw its images, and which did."""
        users: dict[str, list[str]] = defaultdict(list)
        for row in self.rows_of(key):
            for how in dict.fromkeys(_in_words(score["protocol"]) for score in row.scores[key]):
                users[how].append(row.label)
        return users

    def confusions(self, key: str) -> dict[str, dict[str, Any]]:
        """Of the column's best models, the best first."""
        rows = sorted(self.rows_of(key), key=lambda row: -statistics.fmean(s["miou"] for s in row.scores[key]))
        counts = {row.label: [own["confusion"] for own in row.scores[key] if "confusion" in own] for row in rows}
        known = [(label, own) for label, own in counts.items() if own][:MOST_CONFUSIONS]
        return {label: _shares(own, self.columns[key].classes) for label, own in known}

    def predictor(self, row: Row, code: Sequence[Part]) -> Predictor:
        """The row's first model, under this table's conditions."""
        return load_model(next(iter(row.models)), code=code, **self.conditions)

    def add(self, label: str, model: Path, score: Score) -> None:
        if (key := data_key(score)) not in self.columns:
            namesakes = sum(column.title.split(" [")[0] == score["name"] for column in self.columns.values())
            title = f"{score['name']} [{namesakes + 1}]" if namesakes else score["name"]
            self.columns[key] = Column(title, score["data"], score["images"], list(score["iou"]), score.get("size"))
        self.columns[key].is_source |= score["source"]
        if not self.rows or self.rows[-1].label != label:
            self.rows.append(Row(label))
        self.rows[-1].models[model][key] = score


def make_tables(findings: Findings) -> list[Table]:
    """The one for models as they come is the first."""
    tables: dict[str, Table] = {}
    for label, group in findings.groups.items():
        for model, scores in group.items():
            for score in scores:
                tables.setdefault(digest_of([conditions(score)]), Table(conditions(score))).add(label, model, score)
    return sorted(tables.values(), key=lambda table: (len(table.conditions), table.options))


def _in_words(protocol: dict[str, Any]) -> str:
    windows = f"windows of {protocol['window']} at a stride of {protocol['stride']}"
    ways = {"whole": "whole images", "windows": windows, "mixed": f"some images whole and some in {windows}"}
    sizes = [f"{key.replace('_', ' ')} {protocol[key]}" for key in ("short_side", "long_side") if protocol[key]]
    labels = [f"labels scaled by {protocol['label_scale']}"] * (protocol["label_scale"] != 1)
    return ", ".join(
        [ways[protocol.get("inference", "windows")], *(sizes or ["own size"]), *labels, protocol["precision"]]
    )


def _shares(matrices: list[list[list[int]]], classes: list[str]) -> dict[str, Any]:
    """Where each true class's pixels went, in percent, over all seeds."""
    counts = np.zeros((len(classes), len(classes) + 1))
    for matrix in matrices:
        counts[:, : len(matrix[0])] += matrix
    totals = counts.sum(1)
    shown = sorted(np.argsort(-totals, kind="stable")[:MOST_CONFUSED_CLASSES])
    columns = [*shown, *[len(classes)] * bool(counts[:, -1].any())]
    return {
        "predicted": [[*classes, "(other)"][index] for index in columns],
        "rows": {classes[row]: (100 * counts[row, columns] / totals[row]).tolist() for row in shown if totals[row]},
        "left_out": len(classes) - len(shown),
    }
