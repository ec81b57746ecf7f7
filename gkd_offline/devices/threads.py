"""Work done ahead by threads. Unlike an executor's, they cannot keep the process alive when a read stalls."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

from gkd_offline.errors import GkdError

K = TypeVar("K")
R = TypeVar("R")

STALLED_SECONDS = 3.0
CLOSING_SECONDS = 1.0
_POLL_SECONDS = 0.1

stop_requested = threading.Event()
"""Set while a signal waits for the end of a step. It belongs to the process, as signals do."""


class Stalled(GkdError):
    """A stop was requested, and the data that the step needs did not come."""


def _serve(call: Callable[[K], R], tasks: SimpleQueue[tuple[K, Future[R]] | None]) -> None:
    for key, future in iter(tasks.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call(key))
            except BaseException as error:
                future.set_exception(error)
                return  # Nothing that follows an error is used.
        del future  # Or an idle thread would keep its last result in memory.


def _submitted(keys: Iterable[K], tasks: SimpleQueue[tuple[K, Future[R]] | None]) -> Iterator[Future[R]]:
    try:
        for key in keys:
            future: Future[R] = Future()
            tasks.put((key, future))
            yield future
    except Exception as error:  # It takes its turn, after the results of the keys before it.
        future = Future()
        future.set_exception(error)
        yield future


def _awaited(future: Future[R]) -> R:
    started = time.monotonic()
    while not wait([future], _POLL_SECONDS).done:
        if stop_requested.is_set() and time.monotonic() - started > STALLED_SECONDS:
            raise Stalled("Stopped while waiting for data. Repeat the command to resume.")
    return future.result()


def in_order(
    calls: Sequence[Callable[[K], R]], keys: Iterable[K], ahead: int | Callable[[R], int]
) -> Generator[R, None, None]:
    """Yield a result for each key, from whichever of `calls` is free. Each of them has a thread.

    `ahead` is how many later results may be made while one is in use. As a function, it is asked about each result.
    """
    tasks: SimpleQueue[tuple[K, Future[R]] | None] = SimpleQueue()
    threads = [threading.Thread(target=_serve, args=(call, tasks), daemon=True) for call in calls]
    futures = _submitted(keys, tasks)
    pending: deque[Future[R]] = deque()

    def fill(count: int) -> int:
        pending.extend(islice(futures, max(0, count - len(pending))))
        return len(pending)

    for thread in threads:
        thread.start()
    try:
        while fill(1 if callable(ahead) else max(1, ahead)):
            result = _awaited(pending.popleft())
            fill(ahead(result) if callable(ahead) else ahead)
            yield result
    finally:
        for future in pending:
            future.cancel()
        for _ in threads:
            tasks.put(None)
        deadline = time.monotonic() + CLOSING_SECONDS
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
