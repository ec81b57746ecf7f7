"""Distil a vision foundation model into a small segmenter, from cached teacher features."""

from importlib import import_module
from typing import Any

from gkd_offline.errors import GkdError, Interrupted

__version__ = "0.2.0.dev0"

# Imported on first use: most of them load torch, which `--help` and `gkd-cache info` must not wait for.
# Editors and type checkers read __init__.pyi instead, which `python -m tests.stub` writes.
_HOMES = {
    "bench": "stages.bench",
    "build_cache": "stages.build",
    "cache_info": "stages.info",
    "check_data": "stages.check",
    "convert_cache": "stages.convert",
    "RunInfo": "training.run",
    "Draw": "training.sampler",
    "Features": "encoders.encoder",
    "Labels": "heads.head",
    "Tokens": "losses.loss",
    "Head": "heads.head",
    "Loss": "losses.loss",
    "Method": "training.method",
    "Operation": "settings.training",
    "Schedule": "training.schedule",
    "fit": "training.fit",
    "keep_freed_memory": "devices.allocator",
    "demo": "recipes.demo",
    "distill": "stages.distill",
    "evaluate": "stages.evaluate",
    "export_onnx": "stages.export",
    "load_model": "evaluation.predictor",
    "open_cache": "cache.reader",
    "plan_cache": "stages.plan",
    "predict": "stages.predict",
    "report": "stages.report",
    "run_recipe": "recipes.runner",
    "train_segmenter": "stages.segment",
    "verify_cache": "stages.verify",
}

__all__ = ["GkdError", "Interrupted", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
