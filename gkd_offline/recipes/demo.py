"""`gkd demo`: the whole pipeline, on scenes that it generates."""

import logging
from typing import Any

from gkd_offline.data.synthetic import write_scenes
from gkd_offline.recipes.recipe import shipped_recipes
from gkd_offline.recipes.runner import run_recipe
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import DemoSettings

log = logging.getLogger(__name__)
NOTE = "The demo's scenes are synthetic. Its scores show the pipeline working, and say nothing about real images."
NEXT = "For your own data: gkd run small-model --set train=FOLDER"
SIZE = (150, 112)


@command(DemoSettings)
def demo(settings: DemoSettings) -> dict[str, Any]:
    """Cache DINOv2-S, teach its first blocks and a DeiT-Ti by day, test them at dusk, and write a report."""
    log.info(NOTE)
    scenes = settings.out.absolute() / "scenes"
    for seed, (name, count) in enumerate({"train": 160, "day": 32, "dusk": 32}.items()):
        write_scenes(scenes / name, count, SIZE, seed, dusk=name == "dusk")
    overrides = [f"scenes={str(scenes).replace('$', '$$')}", *settings.set]
    return {**run_recipe(str(shipped_recipes()["demo"]), out=settings.out, set=overrides), "note": f"{NOTE} {NEXT}"}
