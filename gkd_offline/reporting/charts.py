"""The report's line charts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gkd_offline.reporting.findings import Findings
from gkd_offline.training.record import read_metrics, read_run

WIDTH, HEIGHT = 420, 200
_CURVES = {
    ("distill", "loss"): "Distillation loss",
    ("distill", "held_out_error"): "Feature error on held-out images",
    ("segment", "loss"): "Segmentation loss",
    ("segment", "val_miou"): "Validation mIoU",
}
Series = Sequence[tuple[float, float]]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose a range."""
    rough = (high - low) / 4 or max(abs(high), 1) / 4
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * number for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _line_chart(title: str, series: Mapping[str, Series]) -> dict[str, Any]:
    """Ticks and polylines in a WIDTH x HEIGHT box, for the template to draw."""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _ticks(0, max(xs)), _ticks(min(ys), max(ys))

    def x_at(value: float) -> float:
        return round(WIDTH * value / across[-1], 1)

    def y_at(value: float) -> float:
        return round(HEIGHT * (up[-1] - value) / (up[-1] - up[0]), 1)

    return {
        "title": title,
        "x_ticks": [(x_at(value), f"{value:g}") for value in across],
        "y_ticks": [(y_at(value), f"{value:.4g}") for value in up],
        "lines": {name: [(x_at(x), y_at(y)) for x, y in points] for name, points in series.items()},
    }


def training_charts(findings: Findings) -> list[dict[str, Any]]:
    runs = [(label, read_run(folder)["kind"], read_metrics(folder)) for folder, label in findings.runs.items()]
    drawn = []
    for (kind, key), title in _CURVES.items():
        series = {
            label: [(m["step"], m[key]) for m in metrics if key in m] for label, own, metrics in runs if own == kind
        }
        if series := {label: points for label, points in series.items() if points}:
            drawn.append(_line_chart(title, series))
    return drawn
