"""From a predictor to the bytes of its ONNX file, and how far the two agree."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.encoders.conv import ConvEncoder
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.predictor import Predictor
from gkd_offline.exporting.frames import Frames, Labelling
from gkd_offline.exporting.graph import Session, loop_over_batch, quietly, takes_any_batch, trace
from gkd_offline.exporting.int8 import quantise_linear_layers
from gkd_offline.units import human_bytes

Numbers = Literal["fp32", "fp16", "int8"]
MAX_BYTES = 2_000_000_000
WINDOW_OPSET, FRAME_OPSET = 18, 20
"""20 has GELU as one operation, which is faster."""


class Form(NamedTuple):
    numbers: Numbers = "fp32"
    labels: bool = False
    one_window: bool = False
    """A batch of 1, and the older opset."""


def as_batch(pictures: Sequence[Image.Image]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(np.stack([np.asarray(picture) for picture in pictures]).transpose(0, 3, 1, 2))


def onnx_bytes(predictor: Predictor, pictures: Sequence[Image.Image], form: Form, facts: Mapping[str, Any]) -> bytes:
    """The file for frames of the pictures' size. They also calibrate it. `facts` become its metadata, as JSON."""
    if (size := 4 * sum(weight.numel() for weight in predictor.model.parameters())) > MAX_BYTES:
        raise GkdError(f"The model takes {human_bytes(size)}, and one ONNX file holds 2 GB. Distil a smaller one.")
    predictor(pictures[0])  # Damaged weights are named before any work.
    frames = [as_batch([picture]) for picture in pictures]
    if form.numbers == "int8":
        predictor = Predictor(copy.deepcopy(predictor.model), predictor.settings)
        quantise_linear_layers(predictor.model.encoder, lambda: predictor(pictures))
    scoring = Frames(predictor, pictures[0].size)
    module, output = (Labelling(scoring), "labels") if form.labels else (scoring, "scores")
    with quietly():
        from gkd_offline.exporting import narrowing

        opset = WINDOW_OPSET if form.one_window else FRAME_OPSET
        model = trace(module, torch.from_numpy(frames[0]), output, not form.one_window, opset)
        if form.numbers == "fp16":
            model = narrowing.to_fp16(model, frames)
        elif form.numbers == "int8" and isinstance(predictor.model.encoder, ConvEncoder):
            model = narrowing.quantise_convolutions(model, frames)
        if not form.one_window and not takes_any_batch(model):
            loop_over_batch(model)
    for key, value in facts.items():
        model.metadata_props.add(key=key, value=json.dumps(value, ensure_ascii=False))
    return model.SerializeToString()


def agreement(predictor: Predictor, model: bytes, pictures: Sequence[Image.Image], form: Form) -> float:
    """The share of the pixels to which both give one class. The first two pictures go through as one batch."""
    with quietly():
        session = Session(model)
    together = 1 if form.one_window else 2
    shares = []
    for batch in [pictures[:together], *([picture] for picture in pictures[together:])]:
        found = session(as_batch(batch))
        if not np.isfinite(found).all():
            raise GkdError("The ONNX model's scores are not finite, so nothing was written.")
        labels = found if form.labels else found.argmax(1)
        shares += [np.mean(own == predictor(picture)) for own, picture in zip(labels, batch, strict=True)]
    return float(np.mean(shares))
