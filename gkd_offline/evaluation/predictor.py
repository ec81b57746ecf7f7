"""Segmenting images of any size with a trained model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from gkd_offline.data.classes import IGNORE, Classes
from gkd_offline.data.description import Protocol
from gkd_offline.data.images import MAX_PIXELS
from gkd_offline.data.references import DataRef
from gkd_offline.devices.runtime import default_device
from gkd_offline.encoders.encoder import resize_map
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.bands import Decide, Size, best_class
from gkd_offline.evaluation.canvas import Canvas, WholeImage, Window
from gkd_offline.evaluation.inputs import Picture, as_image, is_batch
from gkd_offline.evaluation.passes import Passes
from gkd_offline.evaluation.windows import Mosaic
from gkd_offline.heads.segmenter import Segmenter, load_segmenter
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import InferenceSettings, Inferring

T = TypeVar("T")
HUGE, SMALL = 6, 512**2
"""An image of over `HUGE` crops is seen in windows even by a model that sees others whole, unless it is `SMALL`."""


class Framing(NamedTuple):
    seen: list[Size]
    """An image's size at each test scale."""
    whole: bool


@dataclass(frozen=True)
class Prepared:
    """An image's (3, h, w) pixels at each test scale, and the size that its labels should have."""

    scales: list[Tensor]
    size: Size
    whole: bool


class _Task(NamedTuple):
    canvas: Canvas
    window: Window
    pixels: Tensor
    extra: Any


class Predictor:
    """Call it with a picture to get (H, W) uint8 indices into `classes`.

    A picture is a path, a PIL image, an (H, W, 3) array or a (3, H, W) tensor of uint8 RGB. A list of them gives a
    list, and a batch of four dimensions gives one array.
    """

    def __init__(self, model: Segmenter, settings: Inferring) -> None:
        self.model, self.settings, self.card = model, settings, model.card
        self.classes = list(model.card.classes)
        self.passes = Passes(model, settings.precision, settings.batch_size)
        self.device = self.passes.device
        self.stride = settings.stride or round(self.card.crop * 2 / 3)
        if self.stride > self.card.crop:
            raise GkdError(f"--stride {self.stride} would leave gaps between windows of {self.card.crop}.")
        self._averages_looks = settings.flip or len(settings.scale) > 1

    @overload
    def __call__(self, pictures: Picture) -> NDArray[np.uint8]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Sequence[Picture]) -> list[NDArray[np.uint8]]: ...
    def __call__(self, pictures: Any) -> Any:
        return self._each(pictures, best_class)

    @overload
    def probabilities(self, pictures: Picture) -> NDArray[np.float32]: ...  # type: ignore[overload-overlap]
    @overload
    def probabilities(self, pictures: Sequence[Picture]) -> list[NDArray[np.float32]]: ...
    def probabilities(self, pictures: Any) -> Any:
        """(classes, H, W) for each picture. They sum to 1 at each pixel, and the largest is its label."""
        return self._each(pictures, lambda scores: self._probabilities(scores).cpu().numpy())

    def confident(self, least: float) -> Decide:
        """Labels, with IGNORE where the best class's probability is under `least`."""

        def decide(scores: Tensor) -> NDArray[np.uint8]:
            is_sure = (self._probabilities(scores).amax(0) >= least).cpu().numpy()
            return np.where(is_sure, best_class(scores), np.uint8(IGNORE))

        return decide

    @property
    def class_list(self) -> Classes:
        return self.card.class_list

    def protocol(self, ref: DataRef | None = None) -> Protocol:
        """The size that was asked for, or else a dataset's own protocol, or else the size that the model knows."""
        if self.settings.image_size is None and ref and ref.layout and ref.layout.protocol:
            return ref.layout.protocol
        return Protocol(self.settings.image_size or self.card.image_size)

    def sees_whole(self, seen: Size) -> bool:
        if self.settings.inference != "auto":
            return self.settings.inference == "whole"
        most = max(HUGE * self.card.crop**2, SMALL if self.card.image_size else 0)
        return self.card.whole_images and not self.settings.stride and seen[0] * seen[1] <= most

    def framing(self, size: Size, protocol: Protocol) -> Framing:
        framing, step = Framing([], self.sees_whole(protocol.seen_size(size))), self.model.encoder.stride
        for scale in self.settings.scale:
            width, height = protocol.seen_size(size, scale)
            if framing.whole and (width, height) != size:  # It is resized anyway, so it need not be padded too.
                width, height = (max(1, round(side / step)) * step for side in (width, height))
            if max(width * height, size[0] * size[1]) > MAX_PIXELS:
                limit = f"{MAX_PIXELS // 10**6} megapixels"
                raise GkdError(
                    f"An image of {size[0]}x{size[1]}, seen at {width}x{height}, is over the limit of {limit}."
                )
            framing.seen.append((width, height))
        return framing

    def prepare(self, image: Image.Image, protocol: Protocol, size: Size | None = None) -> Prepared:
        framing = self.framing(image.size, protocol)
        scales = [torch.from_numpy(np.array(_resized(image, seen))).permute(2, 0, 1) for seen in framing.seen]
        return Prepared(scales, size or image.size, framing.whole)

    def segment(self, prepared: Prepared) -> NDArray[np.uint8]:
        return next(self.stream([(prepared, None)]))[0]

    def stream(
        self, items: Iterable[tuple[Prepared, T]], decide: Decide = best_class
    ) -> Iterator[tuple[NDArray[Any], T]]:
        """Each image's labels, in order and with what it came with. A batch may span several images."""
        for shape, alike in groupby(self._tasks(items, decide), lambda task: task.pixels.shape):
            while batch := list(islice(alike, self.passes.batch(shape).size)):
                for task, coarse in zip(batch, self.passes([task.pixels for task in batch]), strict=True):
                    scores = self.model.head.comparable(coarse[None]) if self._averages_looks else coarse[None]
                    scores = self.on_pixels(scores, shape[1:], isinstance(task.canvas, WholeImage))
                    if task.canvas.add(task.window, scores[0]):
                        yield task.canvas.result, task.extra

    def on_pixels(self, coarse: Tensor, shape: Sequence[int], whole: bool) -> Tensor:
        """(B, K, ...) scores for just the (H, W) pixels, without the encoder's padding. If `whole`, perhaps coarse."""
        padded = self.model.encoder.in_whole_patches(shape)
        return coarse if whole and padded == tuple(shape) else resize_map(coarse, padded)[..., : shape[0], : shape[1]]

    def _tasks(self, items: Iterable[tuple[Prepared, T]], decide: Decide) -> Iterator[_Task]:
        side = self.card.padded
        for prepared, extra in items:
            image = [pixels.to(self.device) for pixels in prepared.scales], self.settings.flip, prepared.size, decide
            canvas = WholeImage(*image) if prepared.whole else Mosaic(*image, self.card.crop, self.stride)
            for window, pixels in canvas.windows():
                padded = pixels if prepared.whole else self.model.encoder.pad(pixels, side, side).float()
                yield _Task(canvas, window, padded, extra)

    def _each(self, given: Any, decide: Decide) -> Any:
        is_list = isinstance(given, list | tuple)
        pictures = given if is_list or is_batch(given) else [given]
        if not is_list and not len(pictures):
            raise GkdError("The batch holds no picture.")
        prepared = ((self.prepare(as_image(picture), self.protocol()), None) for picture in pictures)
        results = [result for result, _ in self.stream(prepared, decide)]
        return results if is_list else np.stack(results) if is_batch(given) else results[0]

    def _probabilities(self, scores: Tensor) -> Tensor:
        if not self._averages_looks:
            return self.model.head.probabilities(scores[None])[0]
        scores = scores + torch.finfo(scores.dtype).eps  # Sums of comparable scores, which are never negative.
        return scores / scores.sum(0)


def _resized(image: Image.Image, size: Size) -> Image.Image:
    """Across and then down, as an export does. Pillow rounds between the two, and would choose their order itself."""
    for step in ((size[0], image.height), size):
        image = image if step == image.size else image.resize(step, Image.Resampling.BILINEAR)
    return image


def open_predictor(folder: Path, settings: Inferring) -> Predictor:
    model = load_segmenter(folder, named_device(settings.device), settings.code)
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and weight.sum(dtype=torch.float32).isnan():
            raise GkdError(f"{folder} is damaged: its weight {name} holds a NaN. Restore it, or train it again.")
    return Predictor(model, settings)


def named_device(name: str | None) -> torch.device:
    if name is None:
        return default_device()
    try:
        probe = torch.zeros(1, device=name)
        probe.add(1).cpu()  # A device may be named, and even hold tensors, without being able to compute.
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise GkdError(f"--device {name} cannot be used: {str(error).splitlines()[0][:200]}") from None


@command(InferenceSettings, "model")
def load_model(settings: InferenceSettings) -> Predictor:
    """Load a trained model. Call it with a picture for its labels."""
    return open_predictor(settings.model, settings)
