"""`gkd-segment eval`: score a model on each domain."""

import contextlib
from pathlib import Path
from typing import Any

from gkd_offline.data.checks import usable
from gkd_offline.data.datasets import open_datasets
from gkd_offline.errors import GkdError
from gkd_offline.evaluation.predictor import open_predictor
from gkd_offline.evaluation.scoring import score
from gkd_offline.files import digest_of, write_json
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import EvalSettings
from gkd_offline.training.run import RUN, read_run

SCORES = "scores"


@command(EvalSettings)
def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Score a model on each domain and class. The mean leaves out the domains that it was trained on."""
    predictor = open_predictor(settings)
    ignore_label = predictor.card.ignore_label if settings.ignore_label is None else settings.ignore_label
    datasets = [
        usable(data, settings.skip_bad_pairs)
        for text in settings.data
        for data in open_datasets(text, "val", settings.classes, ignore_label, predictor.class_list)
    ]
    names = [data.name for data in datasets]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise GkdError(f"Two domains are called {repeated[0]}. Name them: --data NAME=DATA.")
    sources = _sources(settings.model)
    domains = {data.name: {**score(predictor, data), "source": data.domain in sources} for data in datasets}
    targets = [domain for domain in domains.values() if not domain["source"]] or list(domains.values())
    result = {"domains": domains, "mean_miou": sum(domain["miou"] for domain in targets) / len(targets)}
    if settings.out:
        write_json(settings.out, result)
    for name, domain in domains.items():
        with contextlib.suppress(OSError):  # A model on a read-only disk can still be scored.
            kept = {"name": name, **domain, "classes": settings.classes and str(settings.classes.absolute())}
            write_json(
                settings.model / SCORES / f"{digest_of([name])}.json", {**kept, "ignore_label": ignore_label}
            )
    return result


def _sources(model: Path) -> list[str]:
    runs = (folder for folder in (model, model.resolve().parent) if (folder / RUN).is_file())
    return next((read_run(folder).get("sources", []) for folder in runs), [])
