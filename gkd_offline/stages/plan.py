"""`gkd-cache plan`: what a build would cost."""

from typing import Any

from gkd_offline.building.pace import predicted_pace
from gkd_offline.building.request import Request
from gkd_offline.building.survey import Survey
from gkd_offline.cache.sizes import free_space
from gkd_offline.devices.runtime import default_device
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import BuildSettings


@command(BuildSettings)
def plan_cache(settings: BuildSettings) -> dict[str, Any]:
    """Predict a build's size, its time and when it pays off, from a measured sample. Writes nothing."""
    request = Request(settings, default_device())
    survey = Survey(request.extractor(), request.stored_axes())
    spec = request.spec if request.stored else survey.within_budget(settings)
    records, size = len(request.files) * spec.views, survey.size(spec)
    to_build = records - len(request.known) * (request.stored.spec.views if request.stored else 0)
    build, live, limited_by = predicted_pace(survey, spec)
    free = free_space(settings.folder)
    return {
        "images": len(request.files),
        "views": spec.views,
        "codec": spec.codec,
        "width": request.teacher().width,
        "records": records,
        "records_to_build": to_build,
        "bytes": size,
        "free_bytes": free,
        "fits": size * to_build / records <= free,
        "device": request.device.type,
        "records_per_second": round(1 / build, 2),
        "limited_by": limited_by,
        "build_seconds": round(to_build * build, 1),
        # A live teacher sees each image once an epoch. The cache has paid off when that has cost as much.
        "break_even_epochs": round(spec.views * build / live, 1),
        **request.account.summary(),
    }
