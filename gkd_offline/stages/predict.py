"""`gkd-segment predict`: write a mask for each image."""

import os
import shutil
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.classes import IGNORE
from gkd_offline.data.description import DESCRIPTION, Protocol
from gkd_offline.data.discovery import BEYOND_LIMIT, EXTENSIONS, sample
from gkd_offline.data.images import opened, read_size
from gkd_offline.data.unlabelled import ImageFile, find_pictures
from gkd_offline.devices.loading import read_ahead
from gkd_offline.digests import digest, digest_of
from gkd_offline.evaluation.bands import best_class
from gkd_offline.evaluation.outputs import Outputs, describe_dataset, output_stems
from gkd_offline.evaluation.pictures import overlay, with_palette
from gkd_offline.evaluation.predictor import Predictor, Prepared, open_predictor
from gkd_offline.heads.card import model_fingerprint
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import PredictSettings


class Job(NamedTuple):
    file: ImageFile
    protocol: Protocol
    stamp: str
    names: dict[str, str]
    """Of its "mask", and perhaps of its "overlay" and of the "copy" of its image."""


@command(PredictSettings)
def predict(settings: PredictSettings) -> dict[str, Any]:
    """Write STEM.png of class indices, with the classes' palette, for each image. Repeat it to resume."""
    found = find_pictures(settings.images, training=False)
    every = [(ref, file) for ref, files in found.by_source for file in files]
    # Names are given before --limit, so that a later run over more images finds these outputs.
    stems = output_stems([Path(file.path) for _, file in every])
    chosen = sample(list(zip(every, stems, strict=True)), settings.limit)
    inputs = {file.path for _, file in every}
    found.account.pass_over(BEYOND_LIMIT, inputs - {file.path for (_, file), _ in chosen})
    for (_, file), _ in chosen:
        read_size(Path(file.path))  # Refuse an oversized or empty file before any work.
    predictor = open_predictor(settings.model, settings)
    how = settings.model_dump(include={"scale", "flip", "stride", "precision"})
    made_by = [model_fingerprint(settings.model), how | settings.changed("inference", "confidence")]
    jobs = [_job(file, predictor.protocol(ref), stem, made_by, settings) for (ref, file), stem in chosen]

    outputs, description = (
        Outputs(settings.out, settings.confidence is not None),
        describe_dataset(predictor.class_list),
    )
    wanted = {name: job.stamp for job in jobs for name in job.names.values()}
    described = {DESCRIPTION: digest(description)} if outputs.is_dataset else {}
    roots = [ref.root for ref, _ in found.by_source if ref.root.is_dir()]
    outputs.refuse_harm(wanted | described, inputs, roots, settings.overwrite)
    if described and not outputs.has(DESCRIPTION, described[DESCRIPTION]):
        outputs.write(DESCRIPTION, described[DESCRIPTION], lambda path: path.write_bytes(description))
    pending = [job for job in jobs if not all(outputs.has(name, job.stamp) for name in job.names.values())]
    shares = _carry_out(pending, predictor, outputs, settings.confidence)
    result = {"out": str(settings.out), "images": len(jobs), "written": len(pending), "classes": predictor.classes}
    if outputs.is_dataset:
        result["labelled"] = float(np.mean(shares)) if shares else None
    return {**result, **found.account.summary()}


def _job(file: ImageFile, protocol: Protocol, stem: str, made_by: list[Any], settings: PredictSettings) -> Job:
    status, bands = os.stat(file.path), file.reading.bands or ()
    stamp = digest_of([made_by, protocol, file.path, status.st_size, status.st_mtime_ns, *bands])
    names = {"mask": f"{stem}.png", "overlay": f"{stem}.overlay.jpg"}
    if settings.confidence is not None:
        ending = Path(file.path).suffix if _is_copied(file) else ".png"
        names = {"copy": f"images/{stem}{ending}", "mask": f"labels/{stem}.png", "overlay": f"overlays/{stem}.jpg"}
    return Job(
        file, protocol, stamp, {key: name for key, name in names.items() if key != "overlay" or settings.overlay}
    )


def _is_copied(file: ImageFile) -> bool:
    """Whether a dataset that holds this file's bytes would read the same picture from it."""
    return not file.reading.bands and file.path.lower().endswith(EXTENSIONS)


def _carry_out(jobs: list[Job], predictor: Predictor, outputs: Outputs, confidence: float | None) -> list[float]:
    """Returns each new mask's share of labelled pixels."""
    classes = predictor.class_list

    def read(job: Job) -> tuple[Prepared, Job]:
        return predictor.prepare(job.file.read(), job.protocol), job

    def draw_overlay(job: Job, path: Path) -> None:
        """From the mask as it lies in the folder, where a person may have corrected it."""
        with opened(outputs.folder / job.names["mask"], pillow=True) as mask:
            assert isinstance(mask, Image.Image)
            labels = np.asarray(mask if mask.mode in ("L", "P") else mask.convert("RGB"))
        overlay(job.file.read(), labels, classes).save(path, "JPEG", quality=90)

    def save(labels: NDArray[np.uint8] | None, job: Job) -> float | None:
        savers = {"copy": partial(_copy, job.file), "overlay": partial(draw_overlay, job)}
        if labels is not None:
            savers["mask"] = partial(with_palette(labels, classes).save, format="PNG")
        for kind, name in job.names.items():
            if not outputs.has(name, job.stamp):
                outputs.write(name, job.stamp, savers[kind])
        return None if labels is None else float(np.mean(labels != IGNORE))

    masked = [(None, job) for job in jobs if outputs.has(job.names["mask"], job.stamp)]
    unmasked = [job for job in jobs if not outputs.has(job.names["mask"], job.stamp)]
    decide = best_class if confidence is None else predictor.confident(confidence)
    results = chain(masked, predictor.stream(read_ahead(read, unmasked, predictor.device), decide))
    shares = []
    with progress("predict", len(jobs), "image") as bar:
        for share in read_ahead(lambda result: save(*result), results, predictor.device):
            shares += [] if share is None else [share]
            bar.update()
    return shares


def _copy(file: ImageFile, path: Path) -> None:
    if _is_copied(file):
        shutil.copyfile(file.path, path)
    else:
        file.read().save(path, "PNG")
