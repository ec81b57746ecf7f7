"""Stopping between steps."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gkd_offline.devices.threads import Stalled, stop_requested
from gkd_offline.errors import Interrupted

# A launcher may pass on a signal that its whole process group got too. That is one request, not two.
ECHO_SECONDS = 1.0


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Note Ctrl-C and SIGTERM instead of dying, so that the step can end and be saved.

    A wait for data that does not come then raises `Stalled`, a GkdError, which leaves here as `Interrupted`.
    A second signal raises `Interrupted` at once, wherever the step is: nothing may be saved after that.
    """
    received: list[int] = []
    first = 0.0

    def note(number: int, _frame: object) -> None:
        nonlocal first
        if not received:
            first = time.monotonic()
            received.append(number)
            stop_requested.set()
        elif time.monotonic() - first > ECHO_SECONDS:
            raise Interrupted("Stopped at once. Repeat the command to resume from the last checkpoint.", number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    except Stalled as error:
        if not received:
            raise
        raise Interrupted(str(error), received[0]) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            stop_requested.clear()
