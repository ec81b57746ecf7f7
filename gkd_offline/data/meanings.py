"""What a dataset's mask values mean, from its description, its class file and the options."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from gkd_offline.data.class_files import ClassFile, read_class_file, read_rows
from gkd_offline.data.classes import IGNORE, Classes, Colour, Value
from gkd_offline.data.coco import BACKGROUND, UNCOVERED
from gkd_offline.data.description import REST, Description
from gkd_offline.data.labels import LabelMap, Mask
from gkd_offline.data.masks import read_mask
from gkd_offline.errors import GkdError, repeated, some, suggestion

Listed = Mapping[str, tuple[Value, ...]]


def read_legend(description: Description, root: Path) -> dict[int, str]:
    """The name of each mask value, from the first of the description's legends that exists."""
    if not description.legend:
        return {}
    file = next((root / name for name in description.legend if (root / name).is_file()), None)
    if file is None:
        raise GkdError(f"{root} lacks the list of its masks' values ({' or '.join(description.legend)}).")
    return {place if row.number is None else row.number: row.name for place, row in enumerate(read_rows(file))}


def chosen_class_file(given: Path | None, own: Path | None) -> ClassFile | None:
    """--classes may supply a folder's classes or add their colours. It may not change what the folder says."""
    if given is None:
        return read_class_file(own) if own else None
    chosen, theirs = read_class_file(given), None
    with contextlib.suppress(GkdError):  # A file that merely has a class file's name says nothing.
        theirs = own and read_class_file(own)
    if theirs:
        refuse_contradiction(given, chosen.classes, own, theirs.classes)
    return chosen


def refuse_contradiction(given: Path, chosen: Listed, own: object, theirs: Listed) -> None:
    for kind in (int, tuple):
        ours, others = (
            {value: name for name, values in listed.items() for value in values if isinstance(value, kind)}
            for listed in (chosen, theirs)
        )
        different = [value for value in {**others, **ours} if ours.get(value) != others.get(value)]
        if ours and others and different:
            value = different[0]
            raise GkdError(
                f"--classes {given} contradicts {own}, which makes {value} '{others.get(value, 'no class')}' and not "
                f"'{ours.get(value, 'no class')}'. To match one set of classes to another, use --class-map."
            )


def make_labels(description: Description, legend: Mapping[int, str], lenient: bool) -> tuple[Classes, LabelMap]:
    """Raises ValueError. If `lenient`, a name that the legend lacks stands for nothing."""
    listed = description.classes or {name: (name,) for name in legend.values()}
    if not 2 <= len(listed) <= IGNORE:
        raise ValueError(f"it has {len(listed)} classes, and needs 2 to {IGNORE}, background included")
    if empty := [name for name, values in listed.items() if not values or not name.strip()]:
        raise ValueError(f"the class '{empty[0]}' needs a name and some values")
    ignore = description.ignore or ()
    marks = [(mark, label) for label, own in enumerate(listed.values()) for mark in _marks(own, legend, lenient)]
    if twice := repeated(mark for mark, _ in marks):
        raise ValueError(f"{twice[0]} is listed twice. Write a colour in brackets of its own: [[R, G, B]]")
    values = {mark: label for mark, label in marks if isinstance(mark, int)}
    colours = {mark: label for mark, label in marks if isinstance(mark, tuple)}
    if description.is_coco and UNCOVERED not in values and BACKGROUND not in ignore:
        values[UNCOVERED] = _uncovered_label(list(listed), {0: IGNORE} if 0 in ignore else values, legend)
    if REST in ignore:
        values = {**dict.fromkeys(legend, IGNORE), **values}
    elif description.ignore is None:
        values.setdefault(IGNORE, IGNORE)
    firsts = {label: colour for colour, label in reversed(colours.items()) if label != IGNORE}
    shown: tuple[Colour, ...] | None = description.colours
    if shown is None and len(firsts) == len(listed):
        shown = tuple(firsts[label] for label in range(len(listed)))
    labels = LabelMap(values, colours, channel=description.channel, threshold=description.threshold)
    labels = replace(labels, rest=IGNORE) if REST in ignore and not legend else labels
    for mark in _marks((value for value in ignore if value != REST), legend, lenient):
        labels = ignoring(labels, mark)
    return Classes(tuple(listed), shown), labels


def _marks(values: Iterable[Value], legend: Mapping[int, str], lenient: bool) -> list[int | Colour]:
    marks: list[int | Colour] = []
    for value in values:
        if not isinstance(value, str):
            marks.append(value)
        elif (numbers := [number for number, name in legend.items() if name == value]) or lenient:
            marks += numbers
        else:
            known = f", or one of the names {some(list(legend.values()))}" if legend else ""
            raise ValueError(f"'{value}' is not a number or a colour{known}.{suggestion(value, legend.values())}")
    return marks


def _uncovered_label(names: list[str], values: Mapping[int, int], legend: Mapping[int, str]) -> int:
    if 0 in values and 0 not in legend:
        return values[0]
    if BACKGROUND in names:
        return names.index(BACKGROUND)
    raise ValueError(f"list `{BACKGROUND}`, the pixels that no annotation covers, under a class or under ignore")


def ignoring(labels: LabelMap, mark: int | Colour) -> LabelMap:
    """Make a value or a colour unlabelled. A class that loses its only value loses its colours too."""
    if isinstance(mark, tuple):
        return replace(labels, colours={**labels.colours, mark: IGNORE})
    values = {**labels.values, mark: IGNORE}
    lost = set(labels.values.values()) - set(values.values())
    colours = {colour: IGNORE if label in lost else label for colour, label in labels.colours.items()}
    return replace(labels, values=values, colours=colours)


def meaning_of_255(labels: LabelMap, masks: Iterable[Mask]) -> int | None:
    """For two classes, 0 and 1: 1 if no mask holds a 1, IGNORE if one holds both, and None if none holds 255."""
    holding: dict[int, Mask] = {}
    for mask in masks:
        assert isinstance(mask, Path)
        try:
            values = labels.chosen_channels(mask, read_mask(mask))
        except GkdError:  # Reported where the mask is used.
            continue
        held = [value for value in (1, 255) if (values == value).any()]
        if len(held) == 2:
            return IGNORE
        holding = {**dict.fromkeys(held, mask), **holding}
    if len(holding) == 2 and not labels.colours:
        raise GkdError(
            f"{holding[1]} holds 1 and {holding[255]} holds 255, and no mask holds both. If 255 is unlabelled, give "
            "--ignore-label 255. If it is the foreground too, list [1, 255] for that class in a dataset.yaml."
        )
    return 1 if 1 not in holding else IGNORE if 255 in holding else None
