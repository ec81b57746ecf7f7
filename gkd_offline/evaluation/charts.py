"""The geometry of the report's line charts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

WIDTH, HEIGHT = 420, 200
Series = Sequence[tuple[float, float]]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose a range."""
    rough = (high - low) / 4 or max(abs(high), 1) / 4
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [step * number for number in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def line_chart(title: str, series: Mapping[str, Series]) -> dict[str, Any]:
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
