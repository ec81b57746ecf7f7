"""`fit`: carry a method through a schedule, in a folder that makes it resumable."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from gkd_offline import own_code
from gkd_offline.devices.runtime import start_accelerator
from gkd_offline.errors import GkdError
from gkd_offline.settings.training import Operation
from gkd_offline.training.loop import Trainer
from gkd_offline.training.method import Method
from gkd_offline.training.record import read_metrics
from gkd_offline.training.run import Run, RunInfo
from gkd_offline.training.schedule import Schedule

REJECTED = "rejected"


def fit(
    method: Method,
    schedule: Schedule,
    out: str | os.PathLike[str],
    info: RunInfo | None = None,
    operation: Operation | None = None,
) -> dict[str, Any]:
    """Train a method, with checkpoints, mixed precision and any number of processes. Repeat it to resume.

    Without `info`, a run is the same if its schedule, its class's code and its plain attributes are.
    """
    if not getattr(method, "samples", 0):
        raise GkdError(f"{own_code.name_of(method)} needs `samples`, the number that make an epoch.")
    operation = operation or Operation()
    info = info or RunInfo(own_code.name_of(method), inputs={"method": own_code.identify(method)})
    run = Run(Path(out), info, schedule)
    accelerator = _join_job(operation, run.folder)
    with run.open(accelerator):
        if run.result is not None:
            method.load(run.folder)
            return {**run.result, "already_finished": True}
        trainer = Trainer(method, schedule, operation, run, accelerator)
        trainer.train()
        history = read_metrics(run.folder)
        if setback := method.setback(history):
            if accelerator.is_main_process:
                method.save(run.folder / REJECTED, history)
            raise GkdError(
                f"The run ended worse than it began: {setback}. Its weights are in {run.folder / REJECTED}. "
                "Try a lower learning rate, with a new --out."
            )
        if accelerator.is_main_process:
            facts = method.save(run.folder, history)
            run.finish({"steps": schedule.steps, "seconds": round(trainer.seconds, 1), **facts})
            method.tidy(run.folder)
    return run.result or {}


def _join_job(operation: Operation, folder: Path) -> Accelerator:
    for tracker in operation.tracker:
        if importlib.util.find_spec(tracker) is None:
            raise GkdError(f"--tracker {tracker} needs its extra: pip install '.[{tracker}]'.")
    return start_accelerator(log_with=list(operation.tracker) or None, project_dir=str(folder))
