"""From a mask's stored values to class indices."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gkd_offline.data.classes import Colour
from gkd_offline.data.images import read_mask
from gkd_offline.errors import GkdError, some


@dataclass(frozen=True)
class LabelMap:
    """Every value that a mask may hold. Any other is an error, never a guess."""

    values: Mapping[int, int]
    colours: Mapping[Colour, int] = field(default_factory=dict)
    channel: int | None = None
    """The channel of an RGB mask that holds the values."""
    saturate: bool = False
    """Round each channel to 0 or 255 first. Some ISPRS tiles have slightly off colours."""
    cure: str = "Check the dataset's kind."

    def read(self, path: Path) -> NDArray[np.uint8]:
        """(H, W) class indices, with IGNORE for unlabelled pixels."""
        stored = read_mask(path)
        if stored.ndim == 3:
            if self.colours and stored.dtype == np.uint8:
                return self._from_colours(path, stored)
            stored = self._one_channel(path, stored)
        table = np.full(65537, -1, np.int16)
        table[list(self.values)] = list(self.values.values())
        labels = table[stored if stored.itemsize <= 2 else stored.clip(-1, 65536)]
        if labels.min() < 0:
            unknown = np.unique(stored[labels < 0]).tolist()
            raise GkdError(f"{path} holds the value {some(unknown)}, which is not a class. {self.cure}")
        return labels.astype(np.uint8)

    def _one_channel(self, path: Path, stored: NDArray[np.integer]) -> NDArray[np.integer]:
        if self.channel is not None:
            return stored[..., self.channel]
        if (stored[..., 0] == stored[..., 1]).all() and (stored[..., 0] == stored[..., 2]).all():
            return stored[..., 0]
        used = [channel for channel in range(3) if stored[..., channel].any()]
        if len(used) == 1 and stored.dtype == np.uint16:
            return stored[..., used[0]]
        raise GkdError(f"{path} is a colour mask. Give a class file with each class's colour: `R G B name`.")

    def _from_colours(self, path: Path, stored: NDArray[np.integer]) -> NDArray[np.uint8]:
        if self.saturate:
            stored = (stored >> 7) * np.uint8(255)
        packed = stored[..., 0].astype(np.uint32) << 16 | stored[..., 1].astype(np.uint32) << 8 | stored[..., 2]
        table = np.zeros(1 << 24, np.uint16)  # Untouched pages cost nothing.
        for (red, green, blue), label in self.colours.items():
            table[red << 16 | green << 8 | blue] = label + 1
        labels = table[packed]
        if not labels.all():
            unknown = [tuple(int(value).to_bytes(3)) for value in np.unique(packed[labels == 0])]
            raise GkdError(f"{path} holds the colour {some(unknown)}, which is not in the class list.")
        return (labels - 1).astype(np.uint8)
