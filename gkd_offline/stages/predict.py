"""`gkd-segment predict`: write a mask for each image."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from gkd_offline.data.description import Protocol
from gkd_offline.data.discovery import BEYOND_LIMIT, JOURNAL, read_journal, sample
from gkd_offline.data.images import read_size
from gkd_offline.data.unlabelled import ImageFile, find_pictures
from gkd_offline.devices.loading import read_ahead
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError, some
from gkd_offline.evaluation.pictures import overlay
from gkd_offline.evaluation.predictor import Predictor, Prepared, open_predictor
from gkd_offline.files import append_json_line, atomic
from gkd_offline.heads.card import model_fingerprint
from gkd_offline.progress import progress
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import PredictSettings


@command(PredictSettings)
def predict(settings: PredictSettings) -> dict[str, Any]:
    """Write STEM.png of class indices for each image. Repeat it to resume."""
    out, written = settings.out, read_journal(settings.out)
    found = find_pictures(settings.images, training=False)
    every = [(ref, file) for ref, files in found.by_source for file in files]
    # Names are given before --limit, so that a later run over more images finds these outputs.
    stems = output_stems([Path(file.path) for _, file in every])
    chosen = sample(list(zip(every, stems, strict=True)), settings.limit)
    inputs = {file.path for _, file in every}
    found.account.pass_over(BEYOND_LIMIT, inputs - {file.path for (_, file), _ in chosen})
    for (_, file), _ in chosen:
        read_size(Path(file.path))  # Refuse an oversized or empty file before any work.
    predictor = open_predictor(settings)
    how = [model_fingerprint(settings.model), settings.model_dump(include={"scale", "flip", "stride", "precision"})]
    jobs, outputs = [], []
    for (ref, file), stem in chosen:
        protocol, status = predictor.protocol(ref), os.stat(file.path)
        stamp = digest_of([how, protocol, file.path, status.st_size, status.st_mtime_ns, *(file.reading.bands or ())])
        names = [f"{stem}.png", *[f"{stem}.overlay.jpg"] * settings.overlay]
        outputs += [(name, stamp) for name in names]
        if not all(written.get(name) == stamp and (out / name).exists() for name in names):
            jobs.append((file, protocol, names, stamp))
    existing = [(out / name, written.get(name) == stamp) for name, stamp in outputs if (out / name).exists()]
    real_inputs = set(map(os.path.realpath, inputs))
    if clashes := [path for path, _ in existing if os.path.realpath(path) in real_inputs]:
        raise GkdError(f"An output would replace the input {some(clashes)}. Choose another --out.")
    if not settings.overwrite and (foreign := [path for path, same in existing if not same]):
        raise GkdError(f"{some(foreign)} came from something else. Choose another --out, or add --overwrite.")
    _write(predictor, jobs, out)
    counts = {"images": len(chosen), "written": len(jobs)}
    return {"out": str(out), **counts, "classes": predictor.classes, **found.account.summary()}


def output_stems(paths: list[Path]) -> list[str]:
    """Plain stems if they all differ. Otherwise the subfolders are kept, and then the extensions."""
    root = os.path.commonpath([path.parent for path in paths])
    stems = [path.stem for path in paths]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [str(path.relative_to(root).with_suffix("")) for path in paths]
    uses = Counter(stem.casefold() for stem in stems)
    taken: set[str] = set()
    unique = []
    for stem, path in zip(stems, paths, strict=True):
        stem += path.suffix if uses[stem.casefold()] > 1 else ""
        while stem.casefold() in taken:
            stem += "_"
        taken.add(stem.casefold())
        unique.append(stem)
    return unique


Job = tuple[ImageFile, Protocol, list[str], str]


def _write(predictor: Predictor, jobs: list[Job], out: Path) -> None:
    def read(job: Job) -> tuple[Prepared, tuple[Image.Image | None, Job]]:
        image = job[0].read()
        return predictor.prepare(image, job[1]), (image if len(job[2]) > 1 else None, job)

    def save(labels: NDArray[np.uint8], image: Image.Image | None, job: Job) -> None:
        pictures = [Image.fromarray(labels), *([overlay(image, labels, predictor.class_list)] if image else [])]
        for name, picture, kind in zip(job[2], pictures, ("PNG", "JPEG"), strict=False):
            with atomic(out / name) as temporary:
                picture.save(temporary, kind, quality=90)
                append_json_line(out / JOURNAL, [name, job[3]])

    results = predictor.stream(read_ahead(read, jobs, predictor.device))
    with progress("predict", len(jobs), "image") as bar:
        for _ in read_ahead(lambda result: save(result[0], *result[1]), results, predictor.device):
            bar.update()
