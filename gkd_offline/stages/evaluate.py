"""`gkd-segment eval`: score a model on each domain."""

import contextlib
from pathlib import Path
from typing import Any

from gkd_offline.data.checks import open_for_scoring
from gkd_offline.data.fingerprints import is_source
from gkd_offline.digests import digest_of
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
    datasets = open_for_scoring(settings, predictor.class_list, predictor.card.ignore_label)
    sources = _sources(settings.model)
    files = {key: path and str(path.absolute()) for key, path in settings if key in ("classes", "class_map")}
    domains = {
        data.name: {
            **score(predictor, data),
            "source": is_source(data, sources),
            "ignore_label": settings.ignore_label if data.ignore_label is None else data.ignore_label,
            **files,
            **data.account.summary(),
        }
        for data in datasets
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
