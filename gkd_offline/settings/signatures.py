"""What `help()`, editors and `--help` show of a settings class."""

import inspect
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

# What a caller may pass for each type. Validation converts it.
_ACCEPTED: dict[Any, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str | PathLike[str]",
    Path: "str | PathLike[str]",
    ByteSize: "int | str",
    Fraction: "str",
    Callable: "Callable[..., Any]",
}


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def ordered_fields(settings: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    """Required settings first, then the class's own, then those that it inherits."""
    owners = [inspect.get_annotations(owner) for owner in settings.__mro__]

    def rank(item: tuple[str, FieldInfo]) -> tuple[bool, int]:
        return not item[1].is_required(), next(depth for depth, own in enumerate(owners) if item[0] in own)

    return sorted(settings.model_fields.items(), key=rank)


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) not in (Literal, Callable):
        for inner in get_args(annotation):
            yield from types_in(inner)


def _accepted(field: FieldInfo) -> str:
    types = [*types_in(field.annotation), *(marker for marker in field.metadata if marker is Fraction)]
    literals = [f"Literal[{', '.join(map(repr, get_args(kind)))}]" for kind in types if get_origin(kind) is Literal]
    plain = [text for kind, text in _ACCEPTED.items() if any(kind is (get_origin(own) or own) for own in types)]
    one = " | ".join(dict.fromkeys([*literals, *plain])) or "Any"
    many = f" | Sequence[{one}]" if any(get_origin(kind) is tuple for kind in types) else ""
    return one + many + " | None" * (NoneType in types)


def signature_of(settings: type[BaseModel], positional: str | None, returns: Any) -> inspect.Signature:
    parameters = []
    for name, field in ordered_fields(settings):
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name == positional else inspect.Parameter.KEYWORD_ONLY
        default = inspect.Parameter.empty if field.is_required() else field.default
        shown = str(default) if isinstance(default, Path) else default
        parameters.append(inspect.Parameter(name, kind, default=shown, annotation=_Text(_accepted(field))))
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind), return_annotation=returns)


def documented(settings: type[BaseModel], summary: str) -> str:
    lines = [f"    {name}: {field.description}" for name, field in ordered_fields(settings)]
    return "\n".join([summary, "", "Args:", *lines])
