"""What a table's models cost, measured together on this machine so that they can be compared."""

from collections.abc import Sequence
from typing import Any

from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.bands import Size
from gkd_offline.evaluation.cost import generated_frames, median_milliseconds, weight_counts
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.own_code import Part
from gkd_offline.reporting.charts import trade_off_chart
from gkd_offline.reporting.tables import Table

SECONDS = 0.3
"""For each timing."""
USUAL_FRAME, LONGEST_SIDE = (1024, 512), 2048
"""For scores of format 1, which hold no size, and for tiles and slides, which would take minutes."""
Cost = dict[str, float]


class Costs:
    def __init__(self, code: Sequence[Part]) -> None:
        self._code = code
        self._times: dict[str, float] = {}

    def of(self, table: Table) -> dict[str, Any]:
        """Each row's cost, or else why it has none, on a frame of the first target domain's size."""
        width, height = table.columns[(table.targets or list(table.columns))[0]].size or USUAL_FRAME
        size = min(width, LONGEST_SIDE), min(height, LONGEST_SIDE)
        costs: list[Cost | None] = []
        untimed, timed_on = {}, None
        for row in table.rows:
            try:
                predictor = table.predictor(row, self._code)
                costs.append(self._measure(predictor, size, table.conditions))
                timed_on = f"{size[0]}x{size[1]} on {predictor.device.type.upper()}"
            except (GkdError, OSError) as error:  # The scores outlive their model.
                costs.append(None)
                untimed[row.label] = str(error)
        return {"costs": costs, "untimed": untimed, "timed_on": timed_on, "charts": _charts(table, costs)}

    def _measure(self, predictor: Predictor, size: Size, conditions: dict[str, Any]) -> Cost:
        """Models that differ only in their weights are timed once, or noise would rank them."""
        counts, (frame,) = weight_counts(predictor.model), generated_frames(size, 1)
        key = digest_of([predictor.model.encoder.architecture, predictor.card, counts, size, conditions])
        if key not in self._times:
            self._times[key] = median_milliseconds(lambda: predictor(frame), SECONDS)
        return {**counts, "milliseconds": self._times[key]}


def _charts(table: Table, costs: list[Cost | None]) -> list[dict[str, Any]]:
    """One for the mean if every model has one, and otherwise one for each domain."""
    scores = {"Mean mIoU": [table.mean(row) for row in table.rows]}
    if not all(scores["Mean mIoU"]):
        scores = {f"mIoU on {own.title}": [row.miou(key) for row in table.rows] for key, own in table.columns.items()}
    charts = []
    for title, spreads in scores.items():
        pairs = enumerate(zip(costs, spreads, strict=True))
        points = {number: (cost["milliseconds"], spread[0]) for number, (cost, spread) in pairs if cost and spread}
        if len(points) > 1:
            charts.append(trade_off_chart(f"{title} against latency", points))
    return charts
