"""The one model of a dataset: where its files lie, what its masks' values mean, and how it is tested."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from gkd_offline.data.classes import Colour, Value, parse_colour
from gkd_offline.data.discovery import normalised
from gkd_offline.data.patterns import check_pattern
from gkd_offline.errors import GkdError, suggestion
from gkd_offline.files import read_yaml
from gkd_offline.settings.base import Many, Settings, Side

DESCRIPTION = "dataset.yaml"
REST = "rest"
_MAX_RANGE = 65536


@dataclass(frozen=True)
class Protocol:
    """The size at which images are seen and scored. The aspect ratio is always kept."""

    short_side: int | None = None
    long_side: int | None = None
    label_scale: float = 1

    def seen_size(self, size: tuple[int, int], scale: float = 1) -> tuple[int, int]:
        factor = self.short_side / min(size) if self.short_side else 1
        factor = min(factor, self.long_side / max(size)) if self.long_side else factor
        return scaled(size, factor * scale)


def scaled(size: tuple[int, int], factor: float) -> tuple[int, int]:
    return max(1, int(size[0] * factor + 0.5)), max(1, int(size[1] * factor + 0.5))


def _values(listed: Any) -> list[Value]:
    """Numbers, ranges such as 3-7, colours, and the names of a legend."""
    values: list[Value] = []
    for item in listed if isinstance(listed, list | tuple) else [listed]:
        text = normalised(str(item).strip())
        if isinstance(item, list | tuple) or text.startswith(("#", "(")):
            values.append(parse_colour(item))
        elif re.fullmatch(r"[-+]?\d{1,10}(\.0*)?", text):
            values.append(int(float(text)))
        elif (span := re.fullmatch(r"(\d{1,10}) ?- ?(\d{1,10})", text)) and int(span[1]) < int(span[2]) < _MAX_RANGE:
            values += range(int(span[1]), int(span[2]) + 1)
        elif isinstance(item, str) and re.search(r"[^\W\d]", text):
            values.append(text)
        else:
            raise ValueError(
                f"'{text}' is no value. Write [1, 2] for values, and [[R, G, B]] or '#RRGGBB' for a colour"
            )
    return values


def _classes(listed: Any) -> Any:
    """A plain list of names is numbered from 0."""
    if not isinstance(listed, list):
        return {normalised(name).strip(): own for name, own in listed.items()} if isinstance(listed, dict) else listed
    if not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise ValueError("list each name once, or write `name: [values]` for each class, with no dash before it")
    return {normalised(name): [index] for index, name in enumerate(listed)}


Patterns = Annotated[tuple[Annotated[str, AfterValidator(check_pattern)], ...], Many]
Values = Annotated[tuple[Value, ...], BeforeValidator(_values)]


class Description(Settings):
    """docs/datasets.md explains each key."""

    root: str = "."
    images: Patterns = Field(min_length=1)
    masks: Patterns = ()
    exclude: Patterns = ()
    splits: dict[str, str] = Field(default_factory=dict)
    lists: str | dict[str, str | tuple[str, ...]] | None = None
    parts: tuple[str, ...] = ()
    domain: str | None = None
    bands: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(None, min_length=3, max_length=3)

    classes: Annotated[dict[str, Values] | None, BeforeValidator(_classes)] = None
    ignore: Values | None = None
    legend: Annotated[tuple[str, ...], Many] = ()
    colours: tuple[Annotated[Colour, BeforeValidator(parse_colour)], ...] | None = None
    channel: Literal["red", "green", "blue", "alpha"] | None = None
    threshold: int | None = Field(None, ge=1, le=255)
    palette: Literal["auto", "indices"] = "auto"
    skip_wrong_sizes: bool = False

    short_side: Side | None = None
    long_side: Side | None = None
    label_scale: float = Field(1, gt=0, le=1)
    train_side: Side | None = None
    tiles: bool = False

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for pattern in (*self.images, *(() if self.is_coco else self.masks)):
            if "{name}" not in pattern:
                raise ValueError(f"'{pattern}' needs {{name}}, the part of a path that an image and its mask share")
        if self.is_coco and len(self.masks) > 1:
            raise ValueError("masks may name one COCO file for each split, and nothing beside it")
        if self.has_splits and not (self.lists or self.is_coco or all("{split}" in text for text in self.images)):
            raise ValueError("with splits, each pattern of images needs {split}")
        if self.colours and len(self.colours) != len(self.classes or ()):
            raise ValueError("colours needs one colour for each of the classes")
        if self.train_side and not self.protocol:
            raise ValueError("train_side needs short_side, the size at test time")
        if self.tiles and (self.short_side or self.long_side or self.train_side):
            raise ValueError("tiles are seen at their own resolution, so they take no short_side or long_side")
        return self

    @property
    def is_coco(self) -> bool:
        return any(pattern.lower().endswith(".json") for pattern in self.masks)

    @property
    def has_splits(self) -> bool:
        return self.lists is not None or any("{split}" in pattern for pattern in (*self.images, *self.masks))

    @model_validator(mode="before")
    @classmethod
    def _train_as_tested(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {"train_side": values.get("short_side"), **values}

    @property
    def protocol(self) -> Protocol | None:
        """None leaves the size to the model."""
        stated = Protocol(self.short_side, self.long_side, self.label_scale)
        return stated if self.tiles or stated != Protocol() else None


def parse_layouts(values: dict[str, Any], source: object) -> list[Description]:
    """A description for each of the `layouts` that a dataset comes in. Each adds its keys to the shared ones."""
    shared = {key: value for key, value in values.items() if key != "layouts"}
    layouts = values.get("layouts") or [{}]
    if not isinstance(layouts, list) or not all(isinstance(layout, dict) for layout in layouts):
        raise GkdError(f"{source}: layouts must be a list, and each entry a set of keys such as images and masks.")
    try:
        return [Description.model_validate({**shared, **layout}) for layout in layouts]
    except ValidationError as error:
        problem = error.errors()[0]
        key, message = ": ".join(map(str, problem["loc"][:2])), problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            raise GkdError(f"{source}: unknown key '{key}'.{suggestion(key, Description.model_fields)}") from None
        raise GkdError(f"{source}: {key}{': ' * bool(key)}{message.rstrip('.')}.") from None


def read_layouts(path: Path) -> list[Description]:
    return parse_layouts(read_yaml(path, typed=False), path)
