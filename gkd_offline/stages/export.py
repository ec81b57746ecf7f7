"""`gkd-segment export`: one ONNX file, checked against torch before it is kept."""

import importlib.util
import json
import logging
import warnings
from typing import Any

import numpy as np
import torch

from gkd_offline.data.synthetic import make_scene
from gkd_offline.errors import GkdError
from gkd_offline.files import atomic
from gkd_offline.heads.card import FORMAT_VERSION, model_fingerprint
from gkd_offline.heads.segmenter import load_segmenter
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import ExportSettings

OPSET = 18
LEAST_AGREEMENT = 0.999


@command(ExportSettings)
def export_onnx(settings: ExportSettings) -> dict[str, Any]:
    """Write a model as ONNX: uint8 RGB (1, 3, crop, crop) in, class scores (1, K, crop, crop) out."""
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime", "onnxscript")):
        raise GkdError("Exporting needs the export extra: pip install '.[export]'.")
    import onnxruntime

    if settings.out.suffix != ".onnx" or settings.out.is_dir():
        raise GkdError(f"--out {settings.out} must be a file that ends in .onnx.")
    model = load_segmenter(settings.model, torch.device("cpu"), settings.code)
    card, fingerprint = model.card, model_fingerprint(settings.model)
    if settings.out.exists() and not settings.overwrite and fingerprint.encode() not in settings.out.read_bytes():
        raise GkdError(f"{settings.out} holds another model. Choose another --out, or add --overwrite.")
    scenes = (make_scene(np.random.default_rng(seed), (card.crop, card.crop), False)[0] for seed in range(3))
    samples = [torch.from_numpy(np.array(scene)).permute(2, 0, 1)[None].contiguous() for scene in scenes]
    for chatty in ("torch.onnx", "onnxscript"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            model,
            (samples[0],),
            input_names=["pixels"],
            output_names=["scores"],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with the paths of this machine.
    facts = {
        "format_version": FORMAT_VERSION,
        "classes": card.classes,
        "crop": card.crop,
        "image_size": card.image_size,
        "model": fingerprint,
    }
    program.model.metadata_props.update({key: json.dumps(value, ensure_ascii=False) for key, value in facts.items()})
    with atomic(settings.out) as temporary:
        program.save(temporary, external_data=False)
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        same = [session.run(None, {"pixels": x.numpy()})[0].argmax(1) == model(x).argmax(1).numpy() for x in samples]
        if (agreement := float(np.mean(same))) < LEAST_AGREEMENT:
            raise GkdError(f"ONNX and torch agree on only {agreement:.2%} of the pixels, so nothing was written.")
    return {"out": str(settings.out), "bytes": settings.out.stat().st_size, "agreement": agreement}
