"""`gkd-segment train`: train a segmenter on labels."""

from typing import Any

from gkd_offline.devices.runtime import local_device, start_accelerator
from gkd_offline.methods.segmentation.setup import set_up
from gkd_offline.settings.base import command
from gkd_offline.settings.training import SegmentSettings
from gkd_offline.training.fit import fit


@command(SegmentSettings)
def train_segmenter(settings: SegmentSettings) -> dict[str, Any]:
    """Train a segmentation head on an encoder, which is frozen unless told otherwise. Repeat it to resume."""
    method, schedule, info = set_up(settings, local_device(start_accelerator()))
    return {**fit(method, schedule, settings.out, info, settings), **info.facts["read"]}
