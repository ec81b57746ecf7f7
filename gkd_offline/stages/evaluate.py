"""`gkd-segment eval`: score a model on each domain."""

import contextlib
from pathlib import Path
from typing import Any

from gkd_offline.data.checks import usable
from gkd_offline.data.datasets import open_datasets
from gkd_offline.digests import digest_of
from gkd_offline.errors import GkdError, repeated
from gkd_offline.evaluation.metrics import target_mean
from gkd_offline.evaluation.predictor import open_predictor
from gkd_offline.evaluation.scoring import score
from gkd_offline.files import refuse_foreign, write_json
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import EvalSettings
from gkd_offline.training.record import FORMAT_VERSION, RUN, SCORES, read_run


@command(EvalSettings)
def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Score a model on each domain and class. The mean leaves out the domains that it was trained on."""
    if settings.out:
        refuse_foreign(settings.out, b'"mean_miou"')
    predictor = open_predictor(settings)
    ignore_label = predictor.card.ignore_label if settings.ignore_label is None else settings.ignore_label
    datasets = [
        usable(data, settings.skip_bad_pairs)
        for text in settings.data
        for data in open_datasets(text, "val", settings.classes, ignore_label, predictor.class_list)
    ]
    if twice := repeated(data.name for data in datasets):
        raise GkdError(f"Two domains are called {twice[0]}. Name them: --data NAME=DATA.")
    sources = _sources(settings.model)
    read_with = {"classes": settings.classes and str(settings.classes.absolute()), "ignore_label": ignore_label}
    domains = {
        data.name: {**score(predictor, data), "source": data.domain in sources, **read_with} for data in datasets
    }
    result = {"domains": domains, "mean_miou": target_mean(domains)}
    if settings.out:
        write_json(settings.out, result)
    for name, domain in domains.items():
        with contextlib.suppress(OSError):  # A model on a read-only disk can still be scored.
            kept = {"format_version": FORMAT_VERSION, "name": name, **domain}
            write_json(settings.model / SCORES / f"{digest_of([name])}.json", kept)
    return result


def _sources(model: Path) -> list[str]:
    runs = (folder for folder in (model, model.resolve().parent) if (folder / RUN).is_file())
    return next((read_run(folder).get("sources", []) for folder in runs), [])
