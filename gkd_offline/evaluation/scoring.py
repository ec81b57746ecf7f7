"""Scoring a model on one dataset."""

import zlib
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.checks import read_pair
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.description import scaled
from gkd_offline.data.images import resize_labels
from gkd_offline.data.listing import Pair
from gkd_offline.devices.loading import read_ahead
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.bands import Size
from gkd_offline.evaluation.metrics import Confusion
from gkd_offline.evaluation.predictor import Predictor, Prepared
from gkd_offline.progress import progress


class _Seen(NamedTuple):
    checksum: int
    """Of an image and its labels."""
    size: Size
    whole: bool


def score(predictor: Predictor, data: Dataset, show: bool = True) -> dict[str, Any]:
    """IoU over all of a dataset's pixels, with the protocol that produced it and a hash of the `content` scored."""
    protocol = predictor.protocol(data.ref)
    confusion = Confusion(data.classes.names, data.labels.labelled)
    shared = data.class_map.indices(predictor.classes) if data.class_map else None

    def read(pair: Pair) -> tuple[Prepared, tuple[NDArray[np.uint8], _Seen]]:
        image, labels = read_pair(pair, data.labels)
        if protocol.label_scale != 1:
            labels = resize_labels(labels, scaled(image.size, protocol.label_scale))
        prepared = predictor.prepare(image, protocol, (labels.shape[1], labels.shape[0]))
        checksum = zlib.crc32(labels.tobytes(), zlib.crc32(image.tobytes()))
        return prepared, (labels, _Seen(checksum, image.size, prepared.whole))

    images = []
    with progress(data.name, len(data.pairs), "image", show=show) as bar:
        for predicted, (labels, seen) in predictor.stream(read_ahead(read, data.pairs, predictor.device)):
            confusion.add(predicted if shared is None else shared[predicted], labels)
            images.append(seen)
            bar.update()
    scores = confusion.scores()
    if scores["miou"] is None:
        raise GkdError(f"{data.name} has no labelled pixel to score. Check --ignore-label.")
    return {
        **scores,
        "images": len(images),
        "data": str(data.ref),
        "content": digest_of([data.classes.names, sorted(image.checksum for image in images)]),
        "size": list(sorted((image.size for image in images), key=np.prod)[len(images) // 2]),
        "protocol": {**asdict(protocol), **_how_seen(predictor, {image.whole for image in images})},
    }


def _how_seen(predictor: Predictor, whole: set[bool]) -> dict[str, Any]:
    has_windows = False in whole
    return {
        "inference": "mixed" if len(whole) > 1 else "windows" if has_windows else "whole",
        "window": predictor.card.crop if has_windows else None,
        "stride": predictor.stride if has_windows else None,
        "scales": list(predictor.settings.scale),
        "flip": predictor.settings.flip,
        "precision": predictor.passes.precision,
    }
