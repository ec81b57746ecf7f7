"""Generated scenes and random weights. They are made in a child, which keeps the parent's memory out of every peak."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def prepare(
    folder: Path, models: dict[str, tuple[str, dict[str, Any]]], scenes: dict[str, tuple[int, tuple[int, int]]]
) -> str:
    """Write the models and the scenes. Returns the device's name."""
    import timm
    import torch

    from gkd_offline.data.synthetic import write_scenes

    for name, (architecture, options) in models.items():
        timm.models.save_for_hf(timm.create_model(architecture, **options), folder / name, safe_serialization=True)
    for name, (count, size) in scenes.items():
        write_scenes(folder / name, count, size, seed=0)
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
