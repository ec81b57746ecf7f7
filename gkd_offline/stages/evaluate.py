"""`gkd-segment eval`: score models on each domain."""

import contextlib
import json
from pathlib import Path
from typing import Any

from gkd_offline.data.checks import open_for_scoring
from gkd_offline.data.datasets import Dataset
from gkd_offline.data.fingerprints import is_source
from gkd_offline.errors import GkdError, repeated
from gkd_offline.evaluation.metrics import target_mean
from gkd_offline.evaluation.predictor import open_predictor
from gkd_offline.evaluation.scoring import score
from gkd_offline.files import write_json
from gkd_offline.heads.card import read_card
from gkd_offline.reporting.scores import keep_score, run_of
from gkd_offline.settings.base import command
from gkd_offline.settings.tools import EvalSettings

CONDITIONS = ("image_size", "scale", "flip", "inference", "stride", "precision")
_RESULT_KEYS = (["domains", "mean_miou"], ["model", "domains", "mean_miou"], ["models"])


@command(EvalSettings)
def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Score a model on each domain and class. The mean leaves out the domains that it was trained on.

    With several models, the result is {"models": [one such result for each]}.
    """
    if settings.out and settings.out.exists() and not _holds_scores(settings.out):
        raise GkdError(f"{settings.out} already holds something else. Choose another --out.")
    if twice := repeated(model.resolve() for model in settings.models):
        raise GkdError(f"--model {twice[0]} is given twice.")
    cards = [read_card(model) for model in settings.models]
    readings = [(card.class_list, card.ignore_label) for card in cards]
    opened = {reading: open_for_scoring(settings, *reading) for reading in dict.fromkeys(readings)}
    results = [_evaluate(model, opened[own], settings) for model, own in zip(settings.models, readings, strict=True)]
    result = results[0] if len(results) == 1 else {"models": results}
    if settings.out:
        write_json(settings.out, result)
    return result


def _evaluate(model: Path, datasets: list[Dataset], settings: EvalSettings) -> dict[str, Any]:
    predictor, sources = open_predictor(model, settings), run_of(model).get("sources", [])
    files = {key: path and str(path.absolute()) for key, path in settings if key in ("classes", "class_map")}
    conditions = settings.model_dump(mode="json", include=set(settings.changed(*CONDITIONS)))
    domains = {}
    for data in datasets:
        domains[data.name] = {
            **score(predictor, data),
            "conditions": conditions,
            "source": is_source(data, sources),
            "ignore_label": settings.ignore_label if data.ignore_label is None else data.ignore_label,
            **files,
            **data.account.summary(),
        }
        keep_score(model, {"name": data.name, **domains[data.name]})
    return {"model": str(model), "domains": domains, "mean_miou": target_mean(domains)}


def _holds_scores(path: Path) -> bool:
    """Whether a file is just as `eval` wrote it. One that was edited, or that only quotes scores, is the user's."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        result = json.loads(text := path.read_text())
        domains = [domain for own in result.get("models", [result]) for domain in own["domains"].values()]
        is_ours = list(result) in _RESULT_KEYS and all("protocol" in domain for domain in domains)
        return bool(domains) and is_ours and text == json.dumps(result, indent=1)
    return False
