"""`gkd-segment export`: one ONNX file, checked against torch before it is kept."""

from typing import Any

from PIL import Image, ImageOps

from gkd_offline.data.discovery import sample
from gkd_offline.data.references import split_name
from gkd_offline.data.unlabelled import ImageFile, find_images
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.bands import Size
from gkd_offline.evaluation.cost import generated_frames, weight_counts
from gkd_offline.evaluation.predictor import Predictor, open_predictor
from gkd_offline.exporting.file import Form, agreement, onnx_bytes
from gkd_offline.exporting.graph import need_export_extra
from gkd_offline.files import write_bytes
from gkd_offline.heads.card import FORMAT_VERSION, model_fingerprint, read_card
from gkd_offline.reporting.scores import run_of
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import ExportSettings, Inferring, Seeing, frame_size

LEAST_AGREEMENT = {"fp32": 0.999, "fp16": 0.99, "int8": 0.9}
CALIBRATED_ON, CHECKED_ON, GENERATED = 32, 8, 3
"""Numbers of pictures."""


@command(ExportSettings)
def export_onnx(settings: ExportSettings) -> dict[str, Any]:
    """Write a model as ONNX, from uint8 RGB (batch, 3, H, W) to class scores (batch, K, H, W) or to labels."""
    need_export_extra()
    if settings.out.suffix != ".onnx" or settings.out.is_dir():
        raise GkdError(f"--out {settings.out} must be a file that ends in .onnx.")
    card, fingerprint = read_card(settings.model), model_fingerprint(settings.model)
    if settings.out.exists() and not settings.overwrite and fingerprint.encode() not in settings.out.read_bytes():
        raise GkdError(f"{settings.out} holds another model. Choose another --out, or add --overwrite.")
    size = frame_size(settings.size) if settings.size else (card.crop, card.crop)
    form = Form("int8" if settings.int8 else "fp16" if settings.fp16 else "fp32", settings.labels, not settings.size)
    files, predictor = _real_pictures(settings), _reference(settings, card.crop)
    # Pictures that did not set the ranges make the better check, if there are enough to spare.
    checking = sample(files, CHECKED_ON if not settings.int8 else min(CHECKED_ON, len(files) // 4) or len(files))
    calibrating = sample([file for file in files if file not in checking] or files, CALIBRATED_ON)
    checked = _frames(checking, size) or generated_frames(size, GENERATED)
    facts = {
        "format_version": FORMAT_VERSION,
        "classes": card.classes,
        "colours": predictor.class_list.palette(),
        "crop": card.crop,
        "image_size": settings.image_size or card.image_size,
        "parameters": weight_counts(predictor.model)["parameters"],
        "model": fingerprint,
    }
    model = onnx_bytes(predictor, _frames(calibrating, size) if settings.int8 else checked, form, facts)
    if (share := agreement(predictor, model, checked, form)) < LEAST_AGREEMENT[form.numbers]:
        cure = f" This model does not bear --{form.numbers}." * (form.numbers != "fp32")
        raise GkdError(f"ONNX and torch agree on only {share:.2%} of the pixels, so nothing was written.{cure}")
    write_bytes(settings.out, model)
    return {
        "out": str(settings.out),
        "bytes": len(model),
        "size": settings.size,
        "precision": form.numbers,
        "output": "labels" if form.labels else "scores",
        "agreement": share,
        "checked_on": len(checked),
        "real_pictures": bool(files),
    }


def _reference(settings: ExportSettings, crop: int) -> Predictor:
    """What the file must agree with. Without --size, it takes one window at the size that it comes in."""
    seeing = {key: getattr(settings, key) for key in Seeing.model_fields}
    window = {} if settings.size else {"image_size": crop}
    return open_predictor(settings.model, Inferring(**seeing | window, precision="fp32", device="cpu"))


def _real_pictures(settings: ExportSettings) -> list[ImageFile]:
    if settings.images or not settings.int8:
        return find_images(settings.images, training=False) if settings.images else []
    cure = "--int8 needs real pictures to measure its ranges on. Give --images, with frames like those it will see."
    if not (sources := run_of(settings.model).get("settings", {}).get("data")):
        raise GkdError(cure)
    try:
        return find_images([split_name(source)[1] for source in sources])
    except GkdError as error:
        raise GkdError(f"{cure} The model's training images are out of reach: {error}") from None


def _frames(files: list[ImageFile], size: Size) -> list[Image.Image]:
    """The middle of each picture, at the frames' shape."""
    return [ImageOps.fit(file.read(), size, Image.Resampling.BILINEAR) for file in files]
