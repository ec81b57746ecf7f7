"""A run's folder: its resolved settings, its metrics, and whether it is finished."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from gkd_offline.errors import GkdError, refuse_conflicts
from gkd_offline.files import append_json_line, claim, read_json_lines, read_versioned, remove, write_bytes, write_json
from gkd_offline.settings.training import Operation
from gkd_offline.training.optimiser import Plan

FORMAT_VERSION = 1
RUN, METRICS, CHECKPOINT = "run.json", "metrics.jsonl", "checkpoint.safetensors"
PICTURES, SCORES = "pictures.safetensors", "scores"
_MENDABLE = ("images", "data", "val")


def read_run(folder: Path) -> dict[str, Any]:
    if not (folder / RUN).is_file():
        raise GkdError(f"{folder} is not a run: it has no {RUN}.")
    record = read_versioned(folder / RUN, FORMAT_VERSION)
    record["settings"].setdefault("optimiser", "adamw")  # Runs of 0.1.0 do not name theirs.
    return record


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    return read_json_lines(folder / METRICS)


@dataclass
class Run:
    folder: Path
    record: dict[str, Any]

    @classmethod
    def describe(
        cls, folder: Path, kind: str, settings: dict[str, Any], plan: Plan, inputs: dict[str, Any], **facts: Any
    ) -> "Run":
        """`inputs` maps each setting that names files to a hash of them, so that they may move."""
        resolved = {**settings, **asdict(plan)}
        start = Path(settings.get("encoder") or settings["init"])
        facts["started_from"] = str(start.resolve()) if (start / RUN).is_file() else None
        record = {"format_version": FORMAT_VERSION, "kind": kind, "settings": resolved, "inputs": inputs, **facts}
        return cls(folder, json.loads(json.dumps({**record, "result": None})))

    @property
    def checkpoint(self) -> Path:
        return self.folder / CHECKPOINT

    @property
    def result(self) -> dict[str, Any] | None:
        """What the run returned when it finished."""
        return self.record["result"] and {"run": str(self.folder), **self.record["result"]}

    @contextmanager
    def open(self, accelerator: Accelerator) -> Iterator[None]:
        """Claim the folder, and refuse one that holds a different run."""
        main = accelerator.is_main_process
        with claim(self.folder, RUN) if main else nullcontext():
            accelerator.wait_for_everyone()
            if (self.folder / RUN).exists():
                self._continue(read_run(self.folder))
            accelerator.wait_for_everyone()
            if main and self.result is None:
                write_json(self.folder / RUN, self.record)
            try:
                yield
            except GkdError:
                if main:
                    write_json(self.folder / RUN, {**self.record, "failed": True})
                raise
        accelerator.wait_for_everyone()

    def _continue(self, stored: dict[str, Any]) -> None:
        """After an error the user may have mended an image. With no checkpoint either, there is nothing to keep."""
        if stored.get("failed"):
            if not self.checkpoint.exists() and stored["kind"] == self.record["kind"]:
                return
            if all(stored["settings"].get(key) == self.record["settings"].get(key) for key in _MENDABLE):
                stored["inputs"].update({k: value for k, value in self.record["inputs"].items() if k in _MENDABLE})
        refuse_conflicts(self.folder, _identity(stored), _identity(self.record))
        self.record["result"] = stored["result"]

    def rewind_metrics(self, step: int) -> None:
        kept = [line for line in read_metrics(self.folder) if 0 < step >= line["step"]]
        write_bytes(self.folder / METRICS, "".join(json.dumps(line) + "\n" for line in kept).encode())

    def log(self, values: dict[str, Any]) -> None:
        append_json_line(self.folder / METRICS, values)

    def finish(self, result: dict[str, Any]) -> None:
        self.record["result"] = result
        write_json(self.folder / RUN, self.record)
        remove(self.checkpoint)


def _identity(record: dict[str, Any]) -> dict[str, Any]:
    free = {*Operation.model_fields, *record["inputs"], "out", "epochs"}
    settings = {key: value for key, value in record["settings"].items() if key not in free}
    contents = {f"the content of --{key}": value for key, value in record["inputs"].items()}
    return {"the kind of run": record["kind"], **settings, **contents}
