"""`gkd-cache build`: run the teacher once and store its features."""

from contextlib import nullcontext
from typing import Any

from gkd_offline.building.filling import fill_cache
from gkd_offline.building.request import Request
from gkd_offline.cache.manifest import MANIFEST, read_manifest
from gkd_offline.cache.storage import Folder, repair_advice
from gkd_offline.devices.runtime import local_device, start_accelerator
from gkd_offline.errors import GkdError
from gkd_offline.files import claim
from gkd_offline.settings.base import command
from gkd_offline.settings.cache import BuildSettings
from gkd_offline.stages.info import describe


@command(BuildSettings)
def build_cache(settings: BuildSettings) -> dict[str, Any]:
    """Run a teacher over views of the images and store its tokens. Repeat it to resume or to grow."""
    accelerator, folder = start_accelerator(), settings.folder
    main = accelerator.is_main_process
    request = Request(settings, local_device(accelerator))
    if not request.is_done:
        request.teacher()  # A wrong name should fail before the folder is made.
        with claim(folder, MANIFEST) if main else nullcontext():
            fill_cache(request, accelerator)
    info = describe(storage := Folder(folder), read_manifest(storage))
    if not info["complete"]:
        raise GkdError(f"{folder} has lost some of its files. {repair_advice(storage)}")
    before = request.stored.records if request.stored and request.stored.complete else 0
    return {**info, "new_records": info["records"] - before, **request.account.summary()}
