"""How fast a build will run: at the pace of the slowest of the teacher, the loaders and the writers."""

import tempfile
import time
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from gkd_offline.building.survey import Survey
from gkd_offline.cache.containers import CONTAINERS
from gkd_offline.cache.manifest import Manifest, TeacherInfo
from gkd_offline.cache.shards import assemble, write_shard
from gkd_offline.cache.sizes import with_shard_size
from gkd_offline.devices.host import usable_cores
from gkd_offline.settings.cache import CacheSpec

TRIAL_BYTES = 32 << 20


class Pace(NamedTuple):
    build: float
    """Seconds for a record."""
    live: float
    """Seconds for a view with a live teacher."""
    limited_by: str


def predicted_pace(survey: Survey, spec: CacheSpec) -> Pace:
    extractor, view, write = survey.extractor, survey.view_seconds, write_seconds(survey, spec)
    teacher, live = survey.teacher_seconds, survey.teacher_seconds / (1 + spec.masked_views)
    if extractor.teacher.device.type == "cpu":  # While a core makes views or writes, the teacher's others wait for it.
        costs = {"teacher": teacher, "views": view, "writing": write}
        return Pace(sum(costs.values()), live + view, max(costs, key=costs.__getitem__))
    cores = max(1, usable_cores() - 1)  # One drives the GPU.
    limits = {
        "teacher": teacher,
        "views": view / min(cores, max(1, extractor.loaders)),
        "writing": write / min(cores, extractor.writers(spec, survey.codec(spec))),
        "cores": (view + write) / cores,
    }
    slowest = max(limits, key=limits.__getitem__)
    return Pace(limits[slowest], max(live, limits["views"]), slowest)


def write_seconds(survey: Survey, spec: CacheSpec) -> float:
    """A writer's processor time for a record, from a trial shard in the temporary folder. The disk's is not known."""
    codec = survey.codec(spec)
    sample, width = survey.unpacked_records(codec), codec.shape[1]
    trial_records = max(1, TRIAL_BYTES // ((1 + spec.masked_views) * codec.quantised_bytes()))
    count = min(with_shard_size(spec, width).shard_records or 1, trial_records)
    teacher = TeacherInfo(name="", fingerprint="", width=width)
    trial = Manifest(spec=spec.model_copy(update={"shard_records": count}), teacher=teacher, images=1).grown(count, 1)
    CONTAINERS[spec.format].load_library()
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        records = {slot: assemble(codec, *record) for slot, record in zip(trial.slots(0), cycle(sample))}
        write_shard(Path(folder), trial, codec, 0, records)
        return (time.process_time() - started) / count
