"""What a model costs: its parameters, its bytes, and the time that a frame takes."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from gkd_offline.data.synthetic import make_scene
from gkd_offline.evaluation.bands import Size
from gkd_offline.heads.segmenter import Segmenter

_SCENE = (256, 192)
LEAST_RUNS, MOST_RUNS = 3, 50


def generated_frames(size: Size, count: int) -> list[Image.Image]:
    scenes = (make_scene(np.random.default_rng(seed), _SCENE, False)[0] for seed in range(count))
    return [scene.resize(size, Image.Resampling.BILINEAR) for scene in scenes]


def weight_counts(model: Segmenter) -> dict[str, int]:
    """Of the weights that take part in a prediction, so without the classifier that an encoder may still carry."""
    classifier: Any = getattr(model.encoder.model, "get_classifier", tuple)()
    layers = classifier if isinstance(classifier, tuple) else (classifier,)
    unused = {weight for layer in layers for weight in layer.parameters()}
    weights = [weight for weight in model.parameters() if weight not in unused]
    return {"parameters": sum(weight.numel() for weight in weights), "bytes": sum(weight.nbytes for weight in weights)}


def median_milliseconds(work: Callable[[], object], seconds: float) -> float:
    """`work` runs once unmeasured, and then for about `seconds`. It must wait for its device."""
    work()
    times: list[float] = []
    while len(times) < LEAST_RUNS or (sum(times) < seconds and len(times) < MOST_RUNS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
        if times[0] > LEAST_RUNS * seconds:  # So slow that noise does not matter.
            break
    return round(1000 * statistics.median(times), 3)
