"""The named parts of a record. Every container stores the same ones."""

from typing import NamedTuple

from gkd_offline.settings.cache import CacheSpec


class Field(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...] | None
    """None for a string of bytes whose length varies."""
    extension: str = "npy"


def variant_prefix(masked_view: int | None) -> str:
    """What the names of a set of tokens start with: the full view's, or those under one of the masks."""
    return "" if masked_view is None else f"masked{masked_view}_"


def record_fields(spec: CacheSpec, token_fields: list[Field]) -> list[Field]:
    fields = [Field("pixels", "u1", None, {"jpeg": "jpg", "png": "png"}[spec.pixels]), *token_fields]
    for view in range(spec.masked_views):
        prefix = variant_prefix(view)
        fields.append(Field(f"{prefix}mask", "u1", (spec.patches,)))
        fields += [field._replace(name=prefix + field.name) for field in token_fields]
    return fields
