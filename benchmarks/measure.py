"""Running one measurement in a process of its own, so that its peak memory and start-up are its own."""

import importlib
import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

_PROGRAMS = {"gkd": "main", "gkd-cache": "cache", "gkd-distill": "distill", "gkd-segment": "segment"}


@dataclass(frozen=True)
class Measurement:
    rate: float
    """Items a second in the main loop."""
    working: float
    """Seconds in the main loop."""
    peak: int
    """Bytes: on the GPU if one was used, else resident in the largest process."""
    wall: float


def _in_child(*job: Any) -> Measurement:
    started = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "benchmarks.measure", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{job} failed:\n{done.stderr[-3000:]}")
    return Measurement(*json.loads(done.stdout.splitlines()[-1]), time.perf_counter() - started)


def baseline(function: str, *arguments: Any) -> Measurement:
    return _in_child("baseline", function, *arguments)


def command(program: str, *arguments: Any) -> Measurement:
    """Run a real command. Its main loop is the longest stretch that one of its progress bars covers."""
    return _in_child(program, *map(str, arguments))


def _run_command(program: str, arguments: list[str]) -> tuple[float, float]:
    from tqdm import tqdm

    bars, close = [(0.0, 0.0)], tqdm.close

    def noting(bar: Any) -> None:
        if not bar.disable:
            bars.append((bar.format_dict["elapsed"], bar.n))
        close(bar)

    tqdm.close = noting
    importlib.import_module(f"gkd_cli.{_PROGRAMS[program]}").main(arguments, standalone_mode=False)
    seconds, items = max(bars)
    return items / seconds if seconds else 0.0, seconds


def _peak() -> int:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized() and torch.cuda.max_memory_allocated():
        return torch.cuda.max_memory_allocated()
    largest = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return largest * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    kind, *rest = json.loads(sys.argv[1])
    if kind == "baseline":
        timing = getattr(importlib.import_module("benchmarks.baselines"), rest[0])(*rest[1:]), 0.0
    else:
        timing = _run_command(kind, rest)
    print(json.dumps([*timing, _peak()]))
