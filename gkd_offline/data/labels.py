"""From a mask's stored values to class indices."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.classes import IGNORE, Colour
from gkd_offline.data.coco import Drawing
from gkd_offline.data.masks import Stored, read_mask
from gkd_offline.errors import GkdError, some

Mask = Path | Drawing
_CHANNELS = ("red", "green", "blue")
_UNKNOWN = -1


class UnknownValues(GkdError):
    def __init__(self, message: str, values: list[Any] | None = None) -> None:
        super().__init__(message)
        self.values = values or []


@dataclass(frozen=True)
class LabelMap:
    """Every value and colour that a mask may hold. Any other is an error, never a guess."""

    values: Mapping[int, int]
    colours: Mapping[Colour, int] = field(default_factory=dict)
    rest: int = _UNKNOWN
    """The label of what is not listed."""
    channel: str | None = None
    threshold: int | None = None
    """Round each channel of 8 bits to 0 or 255 first."""
    trust_indices: bool = True
    """Never look at a palette's colours."""
    cure: str = ""
    _palette: dict[int, tuple[Colour, Mask]] = field(default_factory=dict, compare=False, repr=False)
    """The colour of each index so far, and where it was first met."""

    @property
    def labelled(self) -> set[int]:
        """The classes that some value or colour stands for."""
        return {*self.values.values(), *self.colours.values()} - {IGNORE}

    def relabelled(self, indices: NDArray[np.uint8]) -> Self:
        table = {IGNORE: IGNORE, **dict(enumerate(indices.tolist()))}
        values = {value: table[label] for value, label in self.values.items()}
        return replace(self, values=values, colours={key: table[label] for key, label in self.colours.items()})

    def read(self, mask: Mask) -> NDArray[np.uint8]:
        """(H, W) class indices, with IGNORE for unlabelled pixels."""
        if isinstance(mask, Drawing):
            return self._look_up(mask, mask.values(), self.values)
        stored = read_mask(mask)
        values = self.chosen_channels(mask, stored)
        if values.shape[2] == 3 and self.colours and values.dtype == np.uint8:
            return self._from_colours(mask, values)
        plane = self._one_channel(mask, values)
        if stored.palette is not None and not self.trust_indices:
            return self._look_up(mask, plane, self._palette_table(mask, plane, stored.palette))
        return self._look_up(mask, plane, self._grey_table(plane))

    def chosen_channels(self, mask: Path, stored: Stored) -> NDArray[Any]:
        """(H, W, 1) or (H, W, 3) values, after `channel` and `threshold`."""
        values, alpha = stored.values, stored.alpha
        if self.channel == "alpha":
            values = np.full_like(values[..., :1], 255) if alpha is None else alpha[..., None]
        elif self.channel and values.shape[2] == 3:
            values = values[..., _CHANNELS.index(self.channel), None]
        elif alpha is not None and np.ptp(alpha) and (values == values[0, 0]).all():
            raise GkdError(f"{mask} is one colour, and only its alpha varies. Set `channel: alpha` in a dataset.yaml.")
        threshold = self.threshold or (self._lossy_threshold(mask, values) if stored.lossy else None)
        if threshold and values.dtype == np.uint8 and (values.shape[2] == 3 or not self.colours or stored.lossy):
            return (values >= threshold) * np.uint8(255)
        return values

    def _lossy_threshold(self, mask: Path, values: NDArray[Any]) -> int:
        """JPEG blurs values, so only those as far apart as 0 and 255 can be told apart."""
        by_colour = bool(self.colours) and {level for colour in self.colours for level in colour} <= {0, 255}
        if not (by_colour or set(self.values) <= {0, 1, 255}) or 0 < values.max() < 128:
            raise GkdError(f"{mask} is a JPEG, which blurs any labels but 0 and 255. Export the masks as PNG.")
        return 128

    def _one_channel(self, mask: Path, values: NDArray[Any]) -> NDArray[Any]:
        if (values == values[..., :1]).all():
            return values[..., 0]
        used = [values[..., channel] for channel in range(3) if values[..., channel].any()]
        # Pure red is a colour, unless 255 is a class's value.
        if len(used) == 1 and not (self.values.get(255) == IGNORE and np.isin(used[0], (0, 255)).all()):
            return used[0]
        raise UnknownValues(
            f"{mask} is a colour mask. Give each class's colour: `R G B name` in a class file, or "
            "`name: [[R, G, B]]` in a dataset.yaml, where `channel` can also pick red, green, blue or alpha."
        )

    def _grey_table(self, plane: NDArray[Any]) -> Mapping[int, int]:
        """Where every class is a shade of grey, a mask of just those shades holds colours."""
        greys = {red: label for (red, green, blue), label in self.colours.items() if red == green == blue}
        if greys and len(greys) == len(self.colours) and plane.dtype == np.uint8 and _held(plane) <= greys.keys():
            return greys
        return self.values

    def _palette_table(self, mask: Path, plane: NDArray[Any], palette: NDArray[np.uint8]) -> Mapping[int, int]:
        """Indices are values, unless their colours say otherwise."""
        shown = {i: (r, g, b) for i in _held(plane) if i < len(palette) for r, g, b in [palette[i].tolist()]}
        named = {index: self.colours[colour] for index, colour in shown.items() if colour in self.colours}
        if any(self.values.get(index) != label for index, label in named.items()):
            if strange := [c for i, c in shown.items() if i not in named and self.values.get(i) != IGNORE]:
                self._refuse_unknown(mask, "colour", strange)
            return {**dict.fromkeys(shown, IGNORE), **named}
        levels = set(palette[:, 0].tolist())
        if (palette == palette[:, :1]).all() and len(levels - {255}) > 1 and levels <= self.values.keys():
            return {index: self.values[colour[0]] for index, colour in shown.items()}  # An optimised greyscale file.
        for index, colour in shown.items():
            if index in named or index == IGNORE:
                continue
            first, where = self._palette.setdefault(index, (colour, mask))
            if first != colour:
                raise UnknownValues(
                    f"{mask} gives index {index} the colour {colour}, and the palette of {where} gives it {first}. "
                    "Give each class's colour in the class file, or set `palette: indices` in a dataset.yaml."
                )
        return self.values

    def _refuse_unknown(self, mask: Mask, what: str, unknown: list[Any]) -> None:
        if self.rest == _UNKNOWN:
            raise UnknownValues(f"{mask} holds the {what} {some(unknown)}, which is not a class. {self.cure}", unknown)

    def _look_up(self, mask: Mask, plane: NDArray[Any], table: Mapping[int, int]) -> NDArray[np.uint8]:
        if plane.dtype.kind == "u" and plane.itemsize <= 2:
            values = np.arange(256**plane.itemsize)
        else:
            values, plane = np.unique(plane, return_inverse=True)
        labels = np.full(len(values), _UNKNOWN, np.int16)
        listed = np.flatnonzero(np.isin(values, list(table)))
        labels[listed] = [table[value] for value in values[listed].tolist()]
        found = labels[plane]
        if found.min() == _UNKNOWN:
            self._refuse_unknown(mask, "value", values[np.unique(plane[found == _UNKNOWN])].tolist())
        return found.astype(np.uint8)  # What is unknown wraps round to IGNORE.

    def _from_colours(self, mask: Path, values: NDArray[np.uint8]) -> NDArray[np.uint8]:
        packed = values[..., 0].astype(np.uint32) << 16 | values[..., 1].astype(np.uint32) << 8 | values[..., 2]
        table = np.zeros(1 << 24, np.int16)  # Untouched pages cost nothing.
        for (red, green, blue), label in self.colours.items():
            table[red << 16 | green << 8 | blue] = label + 1
        found = table[packed] - 1
        if found.min() == _UNKNOWN:
            unknown = [tuple(int(value).to_bytes(3)) for value in np.unique(packed[found == _UNKNOWN])]
            self._refuse_unknown(mask, "colour", unknown)
        return found.astype(np.uint8)


def _held(plane: NDArray[Any]) -> set[int]:
    """The values in a plane."""
    held = np.flatnonzero(Image.fromarray(plane).histogram()) if plane.dtype == np.uint8 else np.unique(plane)
    return set(held.tolist())
