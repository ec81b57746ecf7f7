"""The report's pictures of features and predictions, embedded in the page."""

import base64
import io
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.numpy import load_file

from gkd_offline.data.checks import read_pair
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.datasets import Dataset, open_datasets
from gkd_offline.data.description import scaled
from gkd_offline.data.discovery import sample
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.pictures import overlay
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.own_code import Part
from gkd_offline.reporting.findings import Findings
from gkd_offline.reporting.scores import Score
from gkd_offline.reporting.tables import Table
from gkd_offline.training.record import PICTURES

log = logging.getLogger(__name__)
MOST_PICTURED = 12
THUMBNAIL = 512


def _embedded(image: Image.Image, kind: str = "jpeg") -> str:
    stream = io.BytesIO()
    image.save(stream, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def feature_gallery(findings: Findings, count: int) -> dict[str, list[dict[str, str]]]:
    shown = {}
    for folder in [folder for folder in findings.runs if (folder / PICTURES).exists() and count][:MOST_PICTURED]:
        stored = load_file(folder / PICTURES)
        parts = (("view", "pixels", "jpeg"), ("teacher", "teacher", "png"), ("student", "student", "png"))
        shown[findings.runs[folder]] = [
            {
                caption: _embedded(Image.fromarray(stored[key][row].transpose(1, 2, 0)), kind)
                for caption, key, kind in parts
            }
            for row in range(min(count, len(stored["pixels"])))
        ]
    return shown


def prediction_gallery(table: Table, count: int, code: Sequence[Part]) -> dict[str, Any]:
    """For each domain, rows of an image, its labels, and the first model of each group."""
    galleries: dict[str, Any] = {}
    for row in table.rows[: MOST_PICTURED if count else 0]:
        try:
            predictor = table.predictor(row, code)
            for column, (score, *_) in row.scores.items():
                _add_pictures(galleries, table.columns[column].title, row.label, predictor, score, count)
        except (GkdError, OSError) as error:  # The scores outlive their data.
            log.warning("No pictures for %s: %s", row.label, error)
    return galleries


def _reopened(score: Score, predictor: Predictor) -> Dataset:
    class_file, class_map = (Path(score[key]) if score.get(key) else None for key in ("classes", "class_map"))
    known = predictor.class_list, predictor.card.ignore_label
    datasets = open_datasets(score["data"], "val", class_file, score["ignore_label"], *known, read_class_map(class_map))
    return next((data for data in datasets if score["name"].endswith(data.name.rpartition("/")[2])), datasets[0])


def _add_pictures(
    galleries: dict[str, Any], title: str, label: str, predictor: Predictor, score: Score, count: int
) -> None:
    data = _reopened(score, predictor)
    pairs, classes = sample(data.pairs, count), data.classes
    key = list(zip(classes.names, classes.palette(), strict=True))
    gallery = galleries.setdefault(title, {"key": key, "rows": [[] for _ in pairs]})
    for pair, row in zip(pairs, gallery["rows"], strict=False):
        image, labels = read_pair(pair, data.labels)
        small = image.resize(scaled(image.size, min(1, THUMBNAIL / max(image.size))), Image.Resampling.BILINEAR)
        if not row:
            row += [(pair.image.name, _embedded(small)), ("labels", _embedded(overlay(small, labels, classes)))]
        predicted = predictor.segment(predictor.prepare(image, predictor.protocol(data.ref), small.size))
        predicted = data.class_map.indices(predictor.classes)[predicted] if data.class_map else predicted
        row.append((label, _embedded(overlay(small, predicted, classes))))
