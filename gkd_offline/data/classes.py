"""Class lists, and class files as people write them."""

import colorsys
import csv
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from gkd_offline.errors import GkdError, repeated
from gkd_offline.files import read_text

IGNORE = 255
"""The label of an unlabelled pixel, once a mask has been read."""
CLASS_FILES = (
    "classes.txt",
    "class_names.txt",
    "label_colors.txt",
    "labelmap.txt",
    "labels.txt",
    "classes.csv",
    "class_dict.csv",
)

Colour = tuple[int, int, int]

_GAP = r"[\s,;:]+"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|\(?\d{{1,3}}{_GAP}\d{{1,3}}{_GAP}\d{{1,3}}\)?)"
_COLOURED = (re.compile(rf"{_COLOUR}{_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.+?){_GAP}{_COLOUR}:*"))
_NUMBERED = (
    re.compile(rf"(?P<index>\d+)[.)=]?{_GAP}(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<index>\d+)"),
)
_NAME_HEADINGS = ("name", "class_name", "classname", "class", "category", "label")
_COLOUR_HEADINGS = ("r red", "g green", "b blue", "color colour rgb hex")
_HEADING_WORDS = {*_NAME_HEADINGS, *" ".join(_COLOUR_HEADINGS).split(), "classes", "names", "id", "index", "value"}


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    colours: tuple[Colour, ...] | None = None

    def palette(self) -> tuple[Colour, ...]:
        """The classes' own colours, or well-spread ones."""
        hues = (colorsys.hsv_to_rgb(i * 0.618 % 1, 0.75, 1 - 0.2 * (i % 3)) for i in range(len(self.names)))
        return self.colours or tuple((round(r * 255), round(g * 255), round(b * 255)) for r, g, b in hues)


def find_class_file(folder: Path) -> Path | None:
    """A class file in the dataset's folder, or in the one above, which splits share."""
    places = (folder.absolute(), folder.resolve().parent)
    return next((place / name for place in places for name in CLASS_FILES if (place / name).is_file()), None)


def read_classes(path: Path) -> Classes:
    """One class a line: a name, with a colour or its index before or after it."""
    lines = [line.strip().strip(",;").strip() for line in unicodedata.normalize("NFC", read_text(path)).splitlines()]
    # labelme lists __ignore__ first, and gives it no index.
    lines = [line for line in lines if line and line != "__ignore__" and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    lines = _from_table(lines) or [line.replace('"', "") for line in lines]
    coloured = [_first_match(_COLOURED, line) for line in lines]
    colours = None
    if any(coloured):
        if not all(coloured):
            raise GkdError(f"{path}: '{lines[coloured.index(None)]}' has no colour, but other lines do.")
        colours = [_colour(path, match["colour"]) for match in coloured if match]
        lines = [match["name"].strip() for match in coloured if match]
    numbered = [match for line in lines if (match := _first_match(_NUMBERED, line))]
    if lines and len(numbered) == len(lines):
        indices = [int(match["index"]) for match in numbered]
        if sorted(indices) != list(range(len(lines))):
            raise GkdError(f"{path}: the classes must be numbered 0 to {len(lines) - 1}, each number once.")
        order = [indices.index(index) for index in range(len(lines))]
        lines = [numbered[row]["name"].strip() for row in order]
        colours = colours and [colours[row] for row in order]
    elif 2 * len(numbered) > len(lines):
        odd = next(line for line in lines if not _first_match(_NUMBERED, line))
        raise GkdError(f"{path}: '{odd}' has no index, but other lines do. If it is a title, remove it.")
    if leftover := [name for name in lines if re.search(r"[,;\t]\s*\d", name)]:
        raise GkdError(f"{path}: '{leftover[0]}' is not a name with an index or a colour of three whole numbers.")
    if not 2 <= len(lines) <= IGNORE:
        raise GkdError(f"{path} lists {len(lines)} classes. It needs 2 to {IGNORE}, one a line, background included.")
    if twice := repeated([*lines, *(colours or [])]):
        raise GkdError(f"{path} lists {twice[0]} twice.")
    return Classes(tuple(lines), tuple(colours) if colours else None)


def _from_table(lines: list[str]) -> list[str] | None:
    """The rows below a header such as `name,r,g,b`, as plain lines. Columns of other text are dropped."""
    if len(lines) < 2 or re.search(r"\d", lines[0]):
        return None
    if not (gap := re.search(r"[,;\t]", lines[0])):
        words = re.findall("[^ _]+", lines[0].lower())
        is_header = set(words) <= _HEADING_WORDS and (len(words) > 1 or words[0].startswith(("name", "class")))
        return lines[1:] if is_header else None
    header, *rows = csv.reader(lines, delimiter=gap[0], skipinitialspace=True)
    headings = [cell.strip().lower().replace(" ", "_") for cell in header]
    cells = {h: [row[i].strip() if i < len(row) else "" for row in rows] for i, h in enumerate(headings)}
    colour = [cells.pop(h) for known in _COLOUR_HEADINGS for h in known.split() if h in cells]
    numbers = [column for column in cells.values() if all(map(str.isdigit, column))]
    names = [cells[h] for h in _NAME_HEADINGS if h in cells and cells[h] not in numbers]
    return [",".join(row) for row in zip(*numbers[:1], names[0], *colour, strict=True)] if names else None


def _first_match(patterns: tuple[re.Pattern[str], ...], line: str) -> re.Match[str] | None:
    return next((match for pattern in patterns if (match := pattern.fullmatch(line[:300]))), None)


def _colour(path: Path, text: str) -> Colour:
    red, green, blue = bytes.fromhex(text[1:]) if text[0] == "#" else map(int, re.findall(r"\d+", text))
    if max(red, green, blue) > 255:
        raise GkdError(f"{path}: {text} is not a colour. Each channel runs from 0 to 255.")
    return red, green, blue
