"""How labelled data is read."""

from pydantic import Field

from gkd_offline.settings.base import Location, Name, Settings


class MaskReading(Settings):
    """How a dataset's masks are read."""

    classes: Location | None = None
    """The class file of a folder that has none. Default: the model's classes."""
    ignore_label: int | None = Field(None, ge=-(2**31), lt=2**32)
    """The mask value that marks unlabelled pixels in your own folder. Default: 255."""
    class_map: Location | None = None
    """A YAML file of shared classes, each with the model's and the datasets' classes that count as it."""


class LabelledData(MaskReading):
    skip_bad_pairs: bool = False
    """Leave out images with no mask or a mask of another size, instead of stopping."""


class CheckSettings(MaskReading):
    data: Name
    """A folder, a description, or KIND:FOLDER[:SPLIT]."""
