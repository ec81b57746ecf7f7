"""The report's pictures of features and predictions, embedded in the page."""

import base64
import io
import logging
from pathlib import Path
from typing import Any

from PIL import Image
from safetensors.numpy import load_file

from gkd_offline.data.checks import read_pair
from gkd_offline.data.class_map import read_class_map
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.description import Protocol
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.pictures import overlay
from gkd_offline.evaluation.predictor import load_model
from gkd_offline.reporting.findings import Findings
from gkd_offline.training.record import PICTURES

log = logging.getLogger(__name__)
MOST_PICTURED = 12
THUMBNAIL = (512, 256)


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


def prediction_gallery(findings: Findings, count: int) -> dict[str, Any]:
    """For each domain, rows of an image, its labels, and the first model of each group."""
    galleries: dict[str, Any] = {}
    for label, ((model, domains), *_) in list(findings.groups.items())[: MOST_PICTURED if count else 0]:
        try:
            if model is not None:
                _add_model(galleries, label, model, domains, count)
        except GkdError as error:  # The scores outlive their data.
            log.warning("No pictures for %s: %s", label, error)
    return galleries


def _add_model(galleries: dict[str, Any], label: str, model: Path, domains: dict[str, Any], count: int) -> None:
    predictor = load_model(model)
    for name, domain in domains.items():
        class_file = domain["classes"] and Path(domain["classes"])
        class_map = read_class_map(Path(domain["class_map"]) if domain.get("class_map") else None)
        options = class_file, domain["ignore_label"], predictor.class_list, predictor.card.ignore_label, class_map
        datasets = open_datasets(domain["data"], "val", *options)
        classes = class_map.classes if class_map else predictor.class_list
        data = next((data for data in datasets if name.endswith(data.name.rpartition("/")[2])), datasets[0])
        pairs = data.pairs[:: max(1, len(data.pairs) // count)][:count]
        key = list(zip(classes.names, classes.palette(), strict=True))
        gallery = galleries.setdefault(name, {"data": domain["data"], "key": key, "rows": [[] for _ in pairs]})
        for pair, row in zip(pairs, gallery["rows"] if gallery["data"] == domain["data"] else (), strict=False):
            image, labels = read_pair(pair, data.labels)
            prepared = predictor.prepare(
                image, Protocol(domain["protocol"]["short_side"], domain["protocol"]["long_side"])
            )
            image.thumbnail(THUMBNAIL)
            if not row:
                row += [(pair.image.name, _embedded(image)), ("labels", _embedded(overlay(image, labels, classes)))]
            predicted = predictor.segment(prepared)
            predicted = class_map.indices(predictor.classes)[predicted] if class_map else predicted
            row.append((label, _embedded(overlay(image, predicted, classes))))
