"""Progress bars, and which process shows them."""

import os
import sys
from typing import Any

from tqdm import tqdm


def progress(label: str, total: int, unit: str, initial: int = 0, show: bool = True) -> "tqdm[Any]":
    """A bar on standard error, with rate and time left. Logs get a line every half minute."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        disable=not show,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
    )


def is_first_process() -> bool:
    """Whether this process writes and prints for its job, when a launcher has started several."""
    return os.environ.get("RANK", "0") == "0"
