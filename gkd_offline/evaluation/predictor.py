"""Segmenting images of any size with a trained model."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.classes import Classes
from gkd_offline.data.description import Protocol
from gkd_offline.data.images import MAX_PIXELS, read_image, to_rgb
from gkd_offline.data.references import DataRef
from gkd_offline.devices.runtime import autocast, default_device, inference_batch
from gkd_offline.encoders.encoder import resize_map
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.windows import Mosaic
from gkd_offline.heads.segmenter import Segmenter, load_segmenter
from gkd_offline.settings.tools import InferenceSettings

T = TypeVar("T")
HUGE = 6
"""An image of more than so many crops' area is seen in windows, even by a model that sees others whole."""


@dataclass(frozen=True)
class Prepared:
    """An image at each test scale, and the (width, height) that its labels should have."""

    scales: list[torch.Tensor]
    size: tuple[int, int]
    whole: bool


class Predictor:
    """Call it with a PIL image or a path to get (H, W) uint8 indices into `classes`."""

    def __init__(self, model: Segmenter, settings: InferenceSettings) -> None:
        self.model, self.settings, self.card = model, settings, model.card
        self.classes = list(model.card.classes)
        self.device = model.encoder.mean.device
        self.stride = settings.stride or round(self.card.crop * 2 / 3)
        if self.stride > self.card.crop:
            raise GkdError(f"--stride {self.stride} would leave gaps between windows of {self.card.crop}.")

    @property
    def class_list(self) -> Classes:
        return Classes(self.card.classes, self.card.colours)

    def protocol(self, ref: DataRef | None = None) -> Protocol:
        """A public dataset's own protocol, or the size that the model was trained at."""
        if self.settings.image_size is None and ref and ref.layout and ref.layout.protocol:
            return ref.layout.protocol
        return Protocol(self.settings.image_size or self.card.image_size)

    def sees_whole(self, seen: tuple[int, int]) -> bool:
        if self.settings.inference != "auto":
            return self.settings.inference == "whole"
        return self.card.whole_images and not self.settings.stride and seen[0] * seen[1] <= HUGE * self.card.crop**2

    def prepare(self, image: Image.Image, protocol: Protocol, size: tuple[int, int] | None = None) -> Prepared:
        scales, whole, step = [], self.sees_whole(protocol.seen_size(image.size)), self.model.encoder.stride
        for scale in self.settings.scale:
            seen = protocol.seen_size(image.size, scale)
            if whole and seen != image.size:  # It is resized anyway, so it need not be padded too.
                seen = max(1, round(seen[0] / step)) * step, max(1, round(seen[1] / step)) * step
            if max(seen[0] * seen[1], image.width * image.height) > MAX_PIXELS:
                raise GkdError(
                    f"An image seen at {seen[0]}x{seen[1]} is over the limit of {MAX_PIXELS // 10**6} megapixels."
                )
            resized = image if seen == image.size else image.resize(seen, Image.Resampling.BILINEAR)
            scales.append(torch.from_numpy(np.array(resized)).permute(2, 0, 1))
        return Prepared(scales, size or image.size, whole)

    def __call__(self, image: Image.Image | str | os.PathLike[str]) -> NDArray[np.uint8]:
        picture = to_rgb(image) if isinstance(image, Image.Image) else read_image(Path(image))
        return self.segment(self.prepare(picture, self.protocol()))

    def segment(self, prepared: Prepared) -> NDArray[np.uint8]:
        return next(self.stream([(prepared, None)]))[0]

    def stream(self, items: Iterable[tuple[Prepared, T]]) -> Iterator[tuple[NDArray[np.uint8], T]]:
        """Each image's labels, in order and with what it came with. A batch may span several images."""
        for shape, alike in groupby(self._windows(items), lambda window: window[-1].shape[1:]):
            size = self.settings.batch_size or inference_batch(self.device, 2 * shape.numel() // self.card.patch**2)
            while batch := list(islice(alike, size)):
                with torch.no_grad(), autocast(self.device, self.settings.precision):
                    coarse = self.model.coarse_scores(torch.stack([pixels for *_, pixels in batch]))
                if self.settings.flip or len(self.settings.scale) > 1:
                    coarse = self.model.head.comparable(coarse)
                for (mosaic, extra, window, _), scores in zip(batch, coarse, strict=True):
                    scores = scores[None].contiguous(memory_format=torch.channels_last)
                    if mosaic.add(window, self._on_pixels(scores, shape, mosaic.whole)[0]):
                        yield mosaic.labels, extra

    def _on_pixels(self, scores: torch.Tensor, shape: torch.Size, whole: bool) -> torch.Tensor:
        """Scores that cover just the pixels, without the encoder's padding. A whole image's may stay coarse."""
        padded = tuple(-(-side // self.card.patch) * self.card.patch for side in shape)
        return scores if whole and padded == shape else resize_map(scores, padded)[..., : shape[0], : shape[1]]

    def _windows(self, items: Iterable[tuple[Prepared, T]]) -> Iterator[Any]:
        for prepared, extra in items:
            scales = [pixels.to(self.device) for pixels in prepared.scales]
            crop, side = None if prepared.whole else self.card.crop, self.card.padded
            mosaic = Mosaic(scales, self.settings.flip, prepared.size, len(self.classes), crop, self.stride)
            for window, pixels in mosaic.windows():
                padded = pixels if prepared.whole else self.model.encoder.pad(pixels, side, side)
                yield mosaic, extra, window, padded.float()


def open_predictor(settings: InferenceSettings) -> Predictor:
    return Predictor(load_segmenter(settings.model, default_device(), settings.code), settings)


def load_model(model: str | os.PathLike[str], **options: Any) -> Predictor:
    """Load a trained model. The options are `predict`'s: scale, flip, image_size, stride and so on."""
    return open_predictor(InferenceSettings.parse({"model": model, **options}))
