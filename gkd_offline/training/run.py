"""A run's folder while it trains."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from gkd_offline.errors import refuse_conflicts
from gkd_offline.files import append_json_line, claim, remove, write_bytes, write_json
from gkd_offline.training.identity import resumed_identity
from gkd_offline.training.record import CHECKPOINT, FORMAT_VERSION, METRICS, RUN, earlier_attempt, read_metrics
from gkd_offline.training.roster import Roster
from gkd_offline.training.schedule import Schedule


@dataclass(frozen=True)
class RunInfo:
    """What tells a run from others, beside its schedule."""

    kind: str
    settings: dict[str, Any] = field(default_factory=dict)
    """JSON values, with nothing left to choose."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """For each setting that names files or code, a hash of them."""
    chosen: frozenset[str] | None = None
    """The settings that the user gave. By default all, with the schedule's."""
    roster: Roster | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Anything else for run.json."""


class Run:
    def __init__(self, folder: Path, info: RunInfo, schedule: Schedule) -> None:
        settings = {**info.settings, **asdict(schedule)}
        record = {
            "format_version": FORMAT_VERSION,
            "kind": info.kind,
            "settings": settings,
            "chosen": sorted(settings if info.chosen is None else info.chosen),
            "inputs": info.inputs,
            **info.facts,
            "result": None,
        }
        self.folder, self.record, self._roster = folder, json.loads(json.dumps(record)), info.roster
        self.checkpoint = folder / CHECKPOINT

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
            if (attempt := earlier_attempt(self.folder)) is not None:
                self._continue(attempt)
            accelerator.wait_for_everyone()
            if main and self.result is None:
                write_json(self.folder / RUN, self.record)
                if self._roster is not None and not self._roster.recalled:
                    self._roster.write(self.folder)
            try:
                yield
            except Exception:  # A user's own code may raise anything.
                if main:
                    write_json(self.folder / RUN, {**self.record, "failed": True})
                raise
        accelerator.wait_for_everyone()

    def _continue(self, attempt: dict[str, Any]) -> None:
        if self._roster is not None and self._roster.recalled:
            attempt["inputs"].update({key: self.record["inputs"][key] for key in self._roster.inputs})
        chosen = {*attempt["chosen"], *self.record["chosen"]}
        refuse_conflicts(self.folder, resumed_identity(attempt, chosen), resumed_identity(self.record, chosen))
        self.record["result"] = attempt["result"]

    def rewind_metrics(self, step: int) -> None:
        kept = [line for line in read_metrics(self.folder) if 0 < step >= line["step"]]
        write_bytes(self.folder / METRICS, "".join(json.dumps(line) + "\n" for line in kept).encode())

    def log(self, values: dict[str, Any]) -> None:
        append_json_line(self.folder / METRICS, values)

    def finish(self, result: dict[str, Any]) -> None:
        self.record["result"] = result
        write_json(self.folder / RUN, self.record)
        remove(self.checkpoint)
