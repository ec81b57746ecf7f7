"""`gkd-distill`: train a student to match a teacher's tokens."""

from typing import Any

from gkd_offline.devices.runtime import local_device, start_accelerator
from gkd_offline.methods.distillation.setup import set_up
from gkd_offline.settings.base import command
from gkd_offline.settings.training import DistillSettings
from gkd_offline.training.fit import fit


@command(DistillSettings)
def distill(settings: DistillSettings) -> dict[str, Any]:
    """Distil a student from a cache, or from a live teacher. Repeat it to resume."""
    method, schedule, info = set_up(settings, local_device(start_accelerator()))
    return fit(method, schedule, settings.folder, info, settings)
