"""`gkd-segment bench`: what models cost on this machine, trained or not."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from gkd_offline.errors import GkdError
from gkd_offline.evaluation.cost import generated_frames, median_milliseconds, weight_counts
from gkd_offline.evaluation.predictor import Predictor, named_device, open_predictor
from gkd_offline.evaluation.untrained import untrained_models
from gkd_offline.exporting.file import Form, Numbers, as_batch, onnx_bytes
from gkd_offline.exporting.graph import Session, can_export, need_export_extra, quietly
from gkd_offline.heads.card import read_card
from gkd_offline.settings.base import command, flag
from gkd_offline.settings.tools import BenchSettings, Inferring, frame_size

log = logging.getLogger(__name__)
SECONDS = 1.0
"""For each timing."""
Row = dict[str, Any]


@command(BenchSettings)
def bench(settings: BenchSettings) -> dict[str, Any]:
    """Give models' parameters, bytes, and median time from a frame to its labels, in torch and onnxruntime."""
    files = [path for path in settings.model if path.suffix == ".onnx" and not path.is_dir()]
    if settings.onnx or settings.int8 or files:
        need_export_extra()
    for path in set(settings.model) - set(files):
        read_card(path)  # A mistyped name is refused before the others are timed.
    device, (frame,) = named_device(settings.device), generated_frames(frame_size(settings.size), 1)
    rows: list[Row] = []
    with _threads(settings.threads or torch.get_num_threads()) as threads:
        for path in settings.model:
            rows += [_time_file(path, frame)] if path in files else _time_run(path, frame, settings)
        for options, model in untrained_models(settings) if settings.has_untrained else ():
            name = shlex.join(word for key, value in options.items() if value for word in (flag(key), str(value)))
            predictor = Predictor(model.to(device), Inferring(precision=settings.precision))
            rows.append({**_time_model(name, predictor, frame, bool(settings.onnx), settings.int8), **options})
    for row in rows if settings.budget else ():
        row["fits"] = min(value for key, value in row.items() if key.endswith("milliseconds")) <= settings.budget
    return {"models": rows, "size": settings.size, "device": str(device), "threads": threads, "budget": settings.budget}


@contextmanager
def _threads(count: int) -> Iterator[int]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield count
    finally:
        torch.set_num_threads(before)


def _time_run(folder: Path, frame: Image.Image, settings: BenchSettings) -> Iterator[Row]:
    onnx = can_export() if settings.onnx is None else settings.onnx
    for size in settings.image_size or [None]:
        how = Inferring(image_size=size, precision=settings.precision, device=settings.device, code=settings.code)
        row = _time_model(str(folder), open_predictor(folder, how), frame, onnx, settings.int8)
        yield {**row, "image_size": size or read_card(folder).image_size}


def _time_model(name: str, predictor: Predictor, frame: Image.Image, onnx: bool, int8: bool) -> Row:
    log.info("Timing %s.", name)
    whole = predictor.framing(frame.size, predictor.protocol()).whole
    row: Row = {"model": name, **weight_counts(predictor.model)}
    row["milliseconds"] = median_milliseconds(lambda: predictor(frame), SECONDS)
    row.update(runtime="torch", precision=predictor.passes.precision, inference="whole" if whole else "windows")
    exports: dict[str, tuple[bool, Numbers]] = {"onnx": (onnx, "fp32"), "int8": (int8, "int8")}
    on_cpu = Predictor(predictor.model.cpu(), predictor.settings.model_copy(update={"precision": "fp32"}))
    for key, (is_wanted, numbers) in exports.items():
        try:
            if is_wanted:
                model = onnx_bytes(on_cpu, [frame], Form(numbers, labels=True), {})
                row |= {f"{key}_bytes": len(model), f"{key}_milliseconds": _time_session(_open(model), frame)}
        except GkdError as error:  # Its time in torch, and the other models', are still worth having.
            log.warning("%s is not timed in onnxruntime: %s", name, error)
    return row


def _open(model: bytes) -> Session:
    with quietly():
        return Session(model)


def _time_session(session: Session, frame: Image.Image) -> float:
    pixels = as_batch([frame])
    return median_milliseconds(lambda: session(pixels), SECONDS)


def _time_file(path: Path, frame: Image.Image) -> Row:
    model = path.read_bytes()
    try:
        session = _open(model)
        parameters = json.loads(session.runtime.get_modelmeta().custom_metadata_map.get("parameters", "null"))
        *_, height, width = session.runtime.get_inputs()[0].shape
        if (width, height) != frame.size:
            raise GkdError(f"{path} takes frames of {width}x{height}. Give that as --size, or export it again.")
        milliseconds = _time_session(session, frame)
    except GkdError:
        raise
    except Exception as error:  # onnxruntime's errors have no common class.
        raise GkdError(f"{path} is damaged, or is not from `gkd-segment export`: {str(error)[:200]}") from None
    cost = {"parameters": parameters, "bytes": len(model), "milliseconds": milliseconds}
    return {"model": str(path), **cost, "runtime": "onnxruntime"}
