"""Scoring a model on one dataset."""

from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.checks import read_pair
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.description import scaled
from gkd_offline.data.images import resize_labels
from gkd_offline.data.listing import Pair
from gkd_offline.devices.loading import read_ahead
from gkd_offline.devices.runtime import pick_precision
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.metrics import Confusion
from gkd_offline.evaluation.predictor import Predictor, Prepared
from gkd_offline.progress import progress


def score(predictor: Predictor, data: Dataset, show: bool = True) -> dict[str, Any]:
    """IoU over all of a dataset's pixels, with the protocol that produced it."""
    protocol, settings = predictor.protocol(data.ref), predictor.settings
    confusion = Confusion(data.classes.names, data.labels.labelled)
    shared = data.class_map.indices(predictor.classes) if data.class_map else None

    def read(pair: Pair) -> tuple[Prepared, NDArray[np.uint8]]:
        image, labels = read_pair(pair, data.labels)
        if protocol.label_scale != 1:
            labels = resize_labels(labels, scaled(image.size, protocol.label_scale))
        return predictor.prepare(image, protocol, (labels.shape[1], labels.shape[0])), labels

    with progress(data.name, len(data.pairs), "image", show=show) as bar:
        for predicted, labels in predictor.stream(read_ahead(read, data.pairs, predictor.device)):
            confusion.add(predicted if shared is None else shared[predicted], labels)
            bar.update()
    scores = confusion.scores()
    if scores["miou"] is None:
        raise GkdError(f"{data.name} has no labelled pixel to score. Check --ignore-label.")
    how = {
        "inference": "whole" if predictor.sees_whole((1, 1)) else "windows",
        "window": predictor.card.crop,
        "stride": predictor.stride,
        "scales": list(settings.scale),
        "flip": settings.flip,
    }
    how["precision"] = pick_precision(settings.precision, predictor.device)
    return {**scores, "images": len(data.pairs), "data": str(data.ref), "protocol": {**asdict(protocol), **how}}
