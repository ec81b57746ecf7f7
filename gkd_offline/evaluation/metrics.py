"""Intersection over union, accumulated over a whole dataset."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.classes import IGNORE

_PIECE = 1 << 22


class Confusion:
    def __init__(self, names: Sequence[str], labelled: Container[int] = range(IGNORE)) -> None:
        """A class outside `labelled`, such as a "void" that is listed but ignored, is not scored."""
        self.names, self.labelled = names, labelled
        self.counts = np.zeros((IGNORE + 1) ** 2, np.int64)

    def add(self, predicted: NDArray[np.uint8], labels: NDArray[np.uint8]) -> None:
        """IGNORE as a prediction is no class, and so a miss."""
        assert predicted.shape == labels.shape
        found, wanted = predicted.ravel(), labels.ravel()
        for start in range(0, len(found), _PIECE):
            cells = wanted[start : start + _PIECE].astype(np.intp) * (IGNORE + 1) + found[start : start + _PIECE]
            self.counts += np.bincount(cells, minlength=len(self.counts))

    def scores(self) -> dict[str, Any]:
        """Percentages. A class that is neither labelled nor predicted has none, and is not in the mean."""
        matrix = self.counts.reshape(IGNORE + 1, -1)[: len(self.names)]
        hits = matrix.diagonal()
        unions = matrix.sum(0)[: len(self.names)] + matrix.sum(1) - hits
        iou = [float(100 * hits[i] / union) if union and i in self.labelled else None for i, union in enumerate(unions)]
        scored = [value for value in iou if value is not None]
        return {
            "miou": sum(scored) / len(scored) if scored else None,
            "iou": dict(zip(self.names, iou, strict=True)),
            "pixel_accuracy": float(100 * hits.sum() / matrix.sum()) if scored else None,
            # A row for each true class. With a class map, a last column counts predictions that it leaves out.
            "confusion": matrix[:, [*range(len(self.names)), *[IGNORE] * bool(matrix[:, IGNORE].any())]].tolist(),
        }


def target_mean(domains: dict[str, dict[str, Any]]) -> float:
    """The unweighted mean mIoU of the unseen domains, or of all if there are only source domains."""
    targets = [domain for domain in domains.values() if not domain["source"]] or list(domains.values())
    return sum(domain["miou"] for domain in targets) / len(targets)
