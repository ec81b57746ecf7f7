"""The scores that a model's folder keeps. Each test has its own file, so no score replaces an unlike one."""

import contextlib
from pathlib import Path
from typing import Any

from gkd_offline.digests import digest_of
from gkd_offline.files import read_versioned, write_json
from gkd_offline.training.record import FORMAT_VERSION, SCORES, read_run, run_holding

Score = dict[str, Any]
"""A domain of `eval`'s result, with its "name"."""


def run_of(model: Path) -> dict[str, Any]:
    """The record of the run that made a model, which for RUN/last lies above it. Empty if it is gone."""
    return read_run(run) if (run := run_holding(model)) else {}


def conditions(score: Score) -> dict[str, Any]:
    """The options of `eval` that changed how the model saw the images. Its own ways are part of the model."""
    if "conditions" in score:
        return score["conditions"]
    protocol = score["protocol"]  # Format 1 does not say which of these were asked for, so all of them count.
    known = {"image_size": protocol["short_side"], "scale": protocol["scales"], "flip": protocol["flip"]}
    stride = {} if protocol["stride"] == round(protocol["window"] * 2 / 3) else {"stride": protocol["stride"]}
    return {key: value for key, value in known.items() if value and value != [1]} | stride


def data_key(score: Score) -> str:
    """Equal for scores on the same pixels and labels, under the same name."""
    content = score.get("content") or [score[key] for key in ("data", "images", "classes", "ignore_label")]
    sizes = [score["protocol"][key] for key in ("long_side", "label_scale")]
    return digest_of([score["name"], content, sizes])


def score_key(score: Score) -> str:
    return digest_of([data_key(score), conditions(score)])


def keep_score(model: Path, score: Score) -> None:
    with contextlib.suppress(OSError):  # A model on a read-only disk can still be scored.
        write_json(model / SCORES / f"{score_key(score)}.json", {"format_version": FORMAT_VERSION, **score})


def kept_scores(model: Path) -> list[Score]:
    scores = (read_versioned(file, FORMAT_VERSION) for file in (model / SCORES).glob("*.json"))
    return sorted(scores, key=lambda score: (score["name"], score["data"], score_key(score)))
