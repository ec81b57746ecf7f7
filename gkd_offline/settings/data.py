"""How labelled data is read."""

from pydantic import Field

from gkd_offline.settings.base import Location, Name, Settings


class Labels(Settings):
    """How a dataset's masks are read."""

    classes: Location | None = None
    """The class file of your own folder. Default: the model's classes, or a classes.txt beside the data."""
    ignore_label: int | None = Field(None, ge=0, le=65535)
    """The mask value that marks unlabelled pixels in your own folder. Default: 255."""


class LabelledData(Labels):
    skip_bad_pairs: bool = False
    """Leave out images with no mask or a mask of another size, instead of stopping."""


class CheckSettings(Labels):
    data: Name
    """A folder or KIND:FOLDER[:SPLIT]."""
