"""Class files as people and labelling tools write them."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gkd_offline.data.classes import IGNORE, Colour, Value, parse_colour
from gkd_offline.data.discovery import normalised
from gkd_offline.errors import GkdError, repeated
from gkd_offline.files import parse_yaml, read_text

CLASS_FILES = (
    "classes.txt",
    "class_names.txt",
    "label_colors.txt",
    "labelmap.txt",
    "labels.txt",
    "classes.csv",
    "class_dict.csv",
    "_classes.csv",
    "classes.json",
)

_GAP = r"[\s,;:]+"
_COLOUR = rf"(?P<colour>#[0-9a-fA-F]{{6}}|[(\[]?\d{{1,3}}{_GAP}\d{{1,3}}{_GAP}\d{{1,3}}[)\]]?)"
_COLOURED = (re.compile(rf"{_COLOUR}{_GAP}(?P<name>.+)"), re.compile(rf"(?P<name>.+?){_GAP}{_COLOUR}:*"))
_NUMBERED = (
    re.compile(rf"(?P<number>-?\d+)(?:[.)=]?{_GAP}(?:[-=]\s+)?|=)(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<number>-?\d+)"),
)
_NAMES = ("name", "class_name", "classname", "label_name", "class_names", "title", "class", "category", "label")
_NUMBERS = ("id", "index", "idx", "value", "pixel_value", "class_id", "label_id")
_CHANNELS = (("r", "red"), ("g", "green"), ("b", "blue"), ("color", "colour", "rgb", "hex"))
_LISTS = ("classes", "labels", "categories", "names")
_KEYS = (*_NAMES, *_NUMBERS, *_LISTS, *sum(_CHANNELS, ()), "type", "tag", "tags", "description")
_HEADINGS = {word for key in _KEYS for word in key.split("_")}
_VOID = ("void", "ignore", "ignored", "unlabeled", "unlabelled", "nodata", "no data")


class Row(NamedTuple):
    name: str
    number: int | None = None
    colour: Colour | None = None


class ClassFile(NamedTuple):
    """What a description's keys of the same names would say."""

    classes: dict[str, tuple[Value, ...]]
    ignore: tuple[Value, ...]


def find_class_file(folders: Iterable[Path]) -> Path | None:
    return next((folder / name for folder in folders for name in CLASS_FILES if (folder / name).is_file()), None)


def read_class_file(path: Path) -> ClassFile:
    """A class's value is its number, or its place in the file. Rows of one name are one class."""
    rows = read_rows(path)
    bare = [row.name for row in rows if row.number is None and row.colour is None]
    marks = [mark for row in rows for mark in (row.number, row.colour) if mark is not None]
    if twice := repeated([*bare, *marks]):
        raise GkdError(f"{path} lists {twice[0]} twice.")
    classes: dict[str, list[Value]] = {}
    ignore: list[Value] = []
    for name, number, colour in sorted(rows, key=lambda row: row.number or 0):
        is_void = number is not None and (number < 0 or (number == IGNORE and name.lower() in _VOID))
        values = ignore if is_void else classes.setdefault(name, [] if number is not None else [len(classes)])
        values += [mark for mark in (number, colour) if mark is not None]
    if not 2 <= len(classes) <= IGNORE:
        raise GkdError(f"{path} lists {len(classes)} classes. It needs 2 to {IGNORE}, one a line, background included.")
    return ClassFile({name: tuple(values) for name, values in classes.items()}, tuple(ignore))


def read_rows(path: Path) -> list[Row]:
    text = normalised(read_text(path))
    try:
        if path.suffix.lower() in (".yaml", ".yml"):
            rows = _from_document(parse_yaml(text, path, typed=False))
        elif path.suffix.lower() == ".json" or text.lstrip().startswith(("{", '["')):
            rows = _from_document(json.loads(text, object_pairs_hook=_without_repeats))
        else:
            rows = _from_lines(text, is_table=path.suffix.lower() in (".csv", ".tsv"))
        for what in ("number", "colour"):
            if 0 < len(lacking := [row.name for row in rows if getattr(row, what) is None]) < len(rows):
                raise ValueError(f"'{lacking[0]}' has no {what}, but other classes do. If it is a title, remove it")
        if any(not row.name or re.search(r"[\x00-\x1f]", row.name) for row in rows):
            raise ValueError("a class has no name, or one with a control character")
    except (ValueError, RecursionError, csv.Error) as error:
        raise GkdError(f"{path}: {error}.") from None
    return rows


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if twice := repeated(key for key, _ in pairs):
        raise ValueError(f"the key '{twice[0]}' is given twice")
    return dict(pairs)


def _from_document(document: Any) -> list[Row]:
    """A list of names or of records, or a mapping between names and their numbers or colours."""
    if isinstance(document, dict):
        document = next((document[key] for key in _LISTS if isinstance(document.get(key), list | dict)), document)
    if isinstance(document, dict):
        return [_from_entry(key, value) for key, value in document.items()]
    if not isinstance(document, list) or not all(isinstance(entry, str | dict) for entry in document):
        raise ValueError("it holds no list of classes")
    return [_from_record(entry) if isinstance(entry, dict) else Row(_tidy(entry)) for entry in document]


def _from_entry(key: str, value: Any) -> Row:
    if isinstance(value, dict):
        return _from_record({"id" if _is_number(key) else "name": key, **value})
    if _is_number(key):
        return _from_record({"id": key, "name": value})
    return _from_record({"name": key, "id" if _is_number(value) else "colour": value})


def _is_number(cell: Any) -> bool:
    return re.fullmatch(r"\s*[-+]?\d{1,10}(\.0*)?\s*", str(cell)) is not None


def _tidy(name: str) -> str:
    return " ".join(normalised(name).split())


def _from_record(record: dict[str, Any]) -> Row:
    """One class, by the headings of its cells. Cells of other text are dropped."""
    cells = {
        re.sub(r"[\s-]+", "_", key.strip().lower()): cell for key, cell in record.items() if cell not in ("", None)
    }
    colour = [cells.pop(key) for keys in _CHANNELS for key in keys if key in cells]
    names = [cells[key] for key in _NAMES if isinstance(cells.get(key), str) and not _is_number(cells[key])]
    if not names:
        raise ValueError(f"{str(record)[:80]} has no name under {', '.join(_NAMES)}")
    numeric = {key: int(float(cell)) for key, cell in cells.items() if _is_number(cell)}
    if odd := [key for key in _NUMBERS if key in cells and key not in numeric]:
        raise ValueError(f"the {odd[0]} of '{names[0]}' is not a whole number")
    rivals = {key: number for key, number in numeric.items() if re.search("id|index|value|label|class", key)}
    if len(set((rivals or numeric).values())) > 1:
        raise ValueError(f"'{names[0]}' has the numbers {rivals or numeric}. Keep only the one that the masks hold")
    shade = parse_colour(colour[0] if len(colour) == 1 else colour[:3]) if colour else None
    return Row(_tidy(names[0]), next(iter((rivals or numeric).values()), None), shade)


def _from_lines(text: str, is_table: bool) -> list[Row]:
    lines = [line.strip(" ") for line in text.splitlines() if line.strip().strip(',;"\t ')]
    # labelme lists __ignore__ first, and gives it no index.
    lines = [line for line in lines if line.strip() != "__ignore__" and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    lines = lines[1:] if lines and re.fullmatch("sep=.", lines[0]) else lines  # Excel's hint.
    if odd := [line for line in lines if line.startswith("```") or (is_table and line.count('"') % 2)]:
        raise ValueError(f"'{odd[0][:80]}' is no class. Each class takes one line, and the file holds nothing else")
    if is_table and (late := [line for line in lines[1:] if line.strip('",; ').lower() in (*_NAMES, *_LISTS)]):
        raise ValueError(f"'{late[0]}' may be a heading. Remove the lines above it, or number the classes from 0")
    if len(lines) > 1 and not re.search(r"\d", lines[0]):
        words = re.findall(r"[^\W_]+", lines[0].lower())
        if (gap := re.search(r"[,;\t]", lines[0].rstrip(",;\t"))) and set(words) & {*_NAMES, *_NUMBERS}:
            header, *cells = csv.reader(lines, delimiter=gap[0], skipinitialspace=True)
            if long := [row for row in cells if any(row[len(header) :])]:
                raise ValueError(f"the row {gap[0].join(long[0])[:80]} has more cells than the header")
            return [_from_record(dict(zip(header, map(str.strip, row), strict=False))) for row in cells]
        if words and set(words) <= _HEADINGS:
            if not (is_table or len(words) > 1 or words[0].startswith(("name", "class"))):
                raise ValueError(f"'{lines[0]}' may be a heading or a class. Remove it, or number the classes from 0")
            lines = lines[1:]
    return _from_plain_lines([line.strip().strip(",;").replace('"', "").strip() for line in lines])


def _from_plain_lines(lines: list[str]) -> list[Row]:
    rows = []
    for line in lines:
        coloured = _first_match(_COLOURED, line)
        rows.append(Row(coloured["name"].strip(), None, parse_colour(coloured["colour"])) if coloured else Row(line))
    numbered = [_first_match(_NUMBERED, row.name) for row in rows]
    if 2 * sum(map(bool, numbered)) > len(rows):  # A few names may well start with a number.
        pairs = zip(rows, numbered, strict=True)
        rows = [Row(match["name"], int(match["number"]), row.colour) if match else row for row, match in pairs]
    if leftover := [row.name for row in rows if re.search(r"[,;\t]\s*\d|\s#", row.name)]:
        raise ValueError(f"'{leftover[0]}' is not a name with a number or a colour of three whole numbers")
    return [row._replace(name=_tidy(row.name)) for row in rows]


def _first_match(patterns: tuple[re.Pattern[str], ...], line: str) -> re.Match[str] | None:
    return next((match for pattern in patterns if (match := pattern.fullmatch(line[:300]))), None)
