"""Writing several shards at once, each on a core of its own.

Packing, checksums and the containers' libraries hold the interpreter lock for much of their time. So writers are
processes, wherever loader workers are.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Self

from gkd_offline.devices.host import spare_memory
from gkd_offline.devices.workers import FORKS, Worker, unpinned
from gkd_offline.errors import GkdError

# A shard is held as it came, as packed records, as columns, and by its container's library.
COPIES = 4


def fitting_writers(wanted: int, shard_bytes: int) -> int:
    """As many of the wanted writers as fit in half of the spare memory."""
    return max(1, min(wanted, spare_memory() // 2 // (COPIES * shard_bytes)))


class WriterPool:
    """Runs `write(lane, job)` in `lanes` lanes, one job in each at a time. That bounds the memory in use."""

    def __init__(self, write: Callable[[int, Any], None], lanes: int, processes: bool = True) -> None:
        self._writes: list[Callable[[Any], None]] = [partial(_write, write, lane) for lane in range(lanes)]
        self._processes = processes and FORKS
        self._busy: dict[int, Future[None]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self._processes:
                self._writes = [stack.enter_context(closing(Worker(write, unpinned))) for write in self._writes]
            self._threads = stack.enter_context(ThreadPoolExecutor(max(1, len(self._writes))))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Shards that were handed over are finished even after a failure: the teacher's work is in them."""
        self._stack.close()
        if failure is None:
            self._collect()

    def free_lane(self) -> int:
        """Wait for a lane. It is the first that is free, so lanes that are not needed never take memory."""
        if len(self._busy) == len(self._writes):
            wait(self._busy.values(), return_when=FIRST_COMPLETED)
        self._collect()
        return next(lane for lane in range(len(self._writes)) if lane not in self._busy)

    def submit(self, lane: int, job: Any) -> None:
        self._busy[lane] = self._threads.submit(self._writes[lane], job)

    def _collect(self) -> None:
        for lane in [lane for lane, future in self._busy.items() if future.done()]:
            self._busy.pop(lane).result()


def _write(write: Callable[[int, Any], None], lane: int, job: Any) -> None:
    try:
        write(lane, job)
    except OSError as error:
        raise GkdError(f"A shard cannot be written: {error}. Mend that, and repeat the command to resume.") from None
