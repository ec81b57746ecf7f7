"""`gkd report`: one self-contained HTML file."""

import base64
import io
import logging
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image
from safetensors.numpy import load_file

from gkd_offline.data.checks import read_pair
from gkd_offline.data.datasets import open_datasets
from gkd_offline.data.kinds import Protocol
from gkd_offline.errors import GkdError
from gkd_offline.evaluation import charts
from gkd_offline.evaluation.pictures import overlay
from gkd_offline.evaluation.predictor import load_model
from gkd_offline.files import human_bytes, human_time, refuse_foreign, write_bytes
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import REPORT_SIGNATURE, ReportSettings
from gkd_offline.stages.distill import PICTURES
from gkd_offline.stages.findings import Findings
from gkd_offline.training.run import read_metrics, read_run

log = logging.getLogger(__name__)
MOST_PICTURED = 12
THUMBNAIL = (512, 256)
_CURVES = {
    ("distill", "loss"): "Distillation loss",
    ("distill", "held_out_error"): "Feature error on held-out images",
    ("segment", "loss"): "Segmentation loss",
    ("segment", "val_miou"): "Validation mIoU",
}


@command(ReportSettings, "runs")
def report(settings: ReportSettings) -> dict[str, Any]:
    """Write curves, score tables, feature pictures and predictions into one HTML file."""
    if settings.out.suffix not in (".html", ".htm"):
        raise GkdError(f"--out {settings.out} must end in .html.")
    refuse_foreign(settings.out, REPORT_SIGNATURE)
    findings = Findings()
    for path in settings.runs:
        findings.add(path)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters.update(bytes=human_bytes, time=human_time)
    template = environment.from_string(
        resources.files("gkd_offline.evaluation").joinpath("report.html").read_text("utf-8")
    )
    page = template.render(
        title=", ".join(findings.titles) or "gkd-offline report",
        notes=findings.notes,
        stages=findings.stages,
        charts=_charts(findings),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        features=_features(findings, settings.pictures),
        predictions=_predictions(findings, settings.pictures),
        **findings.tables(),
    )
    write_bytes(settings.out, page.encode(errors="replace"))
    return {"report": str(settings.out), "runs": len(findings.runs)}


def _charts(findings: Findings) -> list[dict[str, Any]]:
    runs = [(label, read_run(folder)["kind"], read_metrics(folder)) for folder, label in findings.runs.items()]
    drawn = []
    for (kind, key), title in _CURVES.items():
        series = {
            label: [(m["step"], m[key]) for m in metrics if key in m] for label, own, metrics in runs if own == kind
        }
        if series := {label: points for label, points in series.items() if points}:
            drawn.append(charts.line_chart(title, series))
    return drawn


def _embedded(image: Image.Image, kind: str = "jpeg") -> str:
    stream = io.BytesIO()
    image.save(stream, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def _features(findings: Findings, count: int) -> dict[str, list[dict[str, str]]]:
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


def _predictions(findings: Findings, count: int) -> dict[str, Any]:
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
    classes = predictor.class_list
    for name, domain in domains.items():
        class_file = domain["classes"] and Path(domain["classes"])
        datasets = open_datasets(domain["data"], "val", class_file, domain["ignore_label"], classes)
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
            row.append((label, _embedded(overlay(image, predictor.segment(prepared), classes))))
