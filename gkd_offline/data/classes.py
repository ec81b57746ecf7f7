"""Class lists, and what may stand for a class in a mask."""

import colorsys
import re
from dataclasses import dataclass
from typing import Any

IGNORE = 255
"""The label of an unlabelled pixel, once a mask has been read."""

Colour = tuple[int, int, int]
Value = int | Colour | str
"""A mask's number, a mask's colour, or the name that a legend gives to either."""


@dataclass(frozen=True)
class Classes:
    """Runs store a hash of this class's repr."""

    names: tuple[str, ...]
    colours: tuple[Colour, ...] | None = None

    def palette(self) -> tuple[Colour, ...]:
        """The classes' own colours, or well-spread ones."""
        hues = (colorsys.hsv_to_rgb(i * 0.618 % 1, 0.75, 1 - 0.2 * (i % 3)) for i in range(len(self.names)))
        return self.colours or tuple((round(r * 255), round(g * 255), round(b * 255)) for r, g, b in hues)


def parse_colour(written: Any) -> Colour:
    """#RRGGBB, or three numbers as text or in a list."""
    text = (" ".join(map(str, written)) if isinstance(written, list | tuple) else str(written)).strip()
    if re.fullmatch("#[0-9a-fA-F]{6}", text):
        channels = list(bytes.fromhex(text[1:]))
    else:
        channels = [int(part) if part.isdecimal() else 256 for part in re.split(r"[\s,;:]+", text.strip("()[] "))]
    if len(channels) != 3 or max(channels) > 255:
        raise ValueError(f"{text[:40]} is not a colour. Write #RRGGBB, or three whole numbers from 0 to 255")
    return channels[0], channels[1], channels[2]
