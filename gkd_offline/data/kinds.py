"""The public datasets, whose descriptions are shipped in kinds.yaml."""

import functools
from pathlib import Path

from gkd_offline.data.description import Description, parse_layouts
from gkd_offline.files import read_yaml


@functools.cache
def kinds() -> dict[str, list[Description]]:
    """The layouts of each kind."""
    shipped = read_yaml(Path(__file__).with_suffix(".yaml"), typed=False)
    return {kind: parse_layouts(values, kind) for kind, values in shipped.items()}
