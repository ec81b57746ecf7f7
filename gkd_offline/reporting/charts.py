"""The report's charts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from gkd_offline.reporting.findings import Findings
from gkd_offline.training.record import read_metrics, read_run

WIDTH, HEIGHT = 360, 200
_CURVES = {
    ("distill", "loss"): "Distillation loss",
    ("distill", "held_out_error"): "Feature error on held-out images",
    ("segment", "loss"): "Segmentation loss, {head} head",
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


def _y_at(value: float, ticks: list[float]) -> float:
    return round(HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1)


def _y_ticks(ticks: list[float]) -> list[tuple[float, str]]:
    return [(_y_at(value, ticks), f"{value:.4g}") for value in ticks]


def _line_chart(title: str, series: Mapping[str, Series]) -> dict[str, Any]:
    """Ticks and polylines in a WIDTH x HEIGHT box, for the template to draw."""
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _ticks(0, max(xs)), _ticks(min(ys), max(ys))

    def x_at(value: float) -> float:
        return round(WIDTH * value / across[-1], 1)

    return {
        "title": title,
        "x_ticks": [(x_at(value), f"{value:g}") for value in across],
        "y_ticks": _y_ticks(up),
        "lines": {name: [(x_at(x), _y_at(y, up)) for x, y in points] for name, points in series.items()},
    }


def trade_off_chart(title: str, points: Mapping[int, tuple[float, float]]) -> dict[str, Any]:
    """Numbered (milliseconds, mIoU) points, with time on a logarithmic axis, and those that no other beats on both."""
    times, scores = zip(*points.values(), strict=True)
    rounds = [factor * 10.0**power for power in range(-4, 9) for factor in (1, 2, 5)]
    first, last = max(t for t in rounds if t < min(times) / 1.1), min(t for t in rounds if t > max(times) * 1.1)
    across, up = [t for t in rounds if first <= t <= last], _ticks(max(0, min(scores) - 1), min(100, max(scores) + 1))

    def x_at(time: float) -> float:
        return round(WIDTH * math.log(time / first) / math.log(last / first), 1)

    places = {number: (x_at(time), _y_at(miou, up)) for number, (time, miou) in points.items()}
    unbeaten = [n for n, (time, miou) in points.items() if not any(t <= time and m > miou for t, m in points.values())]
    return {
        "title": title,
        "x_ticks": [(x_at(time), f"{time:g}") for time in across[:: 1 + len(across) // 9]],
        "y_ticks": _y_ticks(up),
        "points": places,
        "frontier": sorted(places[number] for number in unbeaten),
    }


def training_charts(findings: Findings) -> list[dict[str, Any]]:
    """Each head's loss has its own chart, since their scales differ a hundredfold."""
    runs = [(label, read_run(folder), read_metrics(folder)) for folder, label in findings.runs.items()]
    curves: dict[str, dict[str, Series]] = defaultdict(dict)
    for (kind, key), title in _CURVES.items():
        for label, record, metrics in runs:
            if record["kind"] == kind and (points := [(line["step"], line[key]) for line in metrics if key in line]):
                head = record["settings"].get("head", "").partition(" ")[0]
                curves[title.format(head=head)][label] = points
    return [_line_chart(title, series) for title, series in curves.items()]
