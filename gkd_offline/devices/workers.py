"""Forked workers, which take keys and send results through sockets.

Shared memory is not used, because containers have little of it. The kernel copies each tensor straight into its final,
pinned place, outside the interpreter lock, so the threads that receive from several workers run side by side.
"""

import gc
import io
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor

from gkd_offline.devices.threads import in_order
from gkd_offline.errors import GkdError

K = TypeVar("K")
R = TypeVar("R")
Allocate = Callable[[int], Tensor]
"""Gives that many uninitialised bytes."""

# Elsewhere a fork is unsafe, and a spawned process would run the user's script again. So workers are threads there.
FORKS = sys.platform == "linux"
_LENGTH_BYTES = 8
_WATCH_SECONDS = 0.2


def forks(workers: int) -> bool:
    return FORKS and workers > 0


def unpinned(length: int) -> Tensor:
    return torch.empty(length, dtype=torch.uint8)


class _Describer(pickle.Pickler):
    """Writes a pickle in which each tensor is only described, and gathers the tensors' bytes."""

    def __init__(self, message: io.BytesIO) -> None:
        super().__init__(message, pickle.HIGHEST_PROTOCOL)
        self.contents: list[memoryview] = []

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return None
        last = sum((size - 1) * stride for size, stride in zip(item.shape, item.stride(), strict=True))
        content = item.as_strided([last + 1 if item.numel() else 0], [1]).view(torch.uint8)
        self.contents.append(content.numpy().data)
        return len(content), item.dtype, item.shape, item.stride()


def _send(channel: socket.socket, value: Any) -> None:
    describer = _Describer(message := io.BytesIO())
    describer.dump(value)
    channel.sendall(message.tell().to_bytes(_LENGTH_BYTES))
    for part in (message.getbuffer(), *describer.contents):
        channel.sendall(part)


def _fill(channel: socket.socket, space: memoryview) -> memoryview:
    filled = 0
    while filled < len(space):
        if not (count := channel.recv_into(space[filled:], flags=socket.MSG_WAITALL)):
            raise ConnectionResetError
        filled += count
    return space


class _Receiver(pickle.Unpickler):
    """Reads one value that `_send` sent. Only this process and its own fork hold the channel."""

    def __init__(self, channel: socket.socket, allocate: Allocate) -> None:
        self.channel, self.allocate = channel, allocate
        length = int.from_bytes(_fill(channel, memoryview(bytearray(_LENGTH_BYTES))))
        super().__init__(io.BytesIO(_fill(channel, memoryview(bytearray(length)))))

    def persistent_load(self, description: Any) -> Tensor:
        length, dtype, shape, strides = description
        _fill(self.channel, (content := self.allocate(length)).numpy().data)
        return content.view(dtype).as_strided(shape, strides)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(0)


def _serve(make: Callable[[Any], Any], channel: socket.socket, parent: int) -> None:
    gc.freeze()  # Collecting the parent's garbage could free CUDA tensors, which a fork must not touch.
    torch.set_num_threads(1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    while True:
        key = _Receiver(channel, unpinned).load()
        try:
            _send(channel, make(key))
        except GkdError as error:
            _send(channel, error)
        except Exception:  # Not every error can be pickled, and none keeps its traceback.
            _send(channel, RuntimeError(f"A worker failed.\n{traceback.format_exc()}"))


class Worker:
    """Calling it with a key returns `make(key)`, made in another process. It ends when closed, or with its parent."""

    def __init__(self, make: Callable[[Any], Any], allocate: Allocate) -> None:
        self.allocate, parent = allocate, os.getpid()
        self.channel, theirs = socket.socketpair()
        for end in (self.channel, theirs):
            end.setblocking(True)  # Whatever default timeout the program has set.
        # They stay blocked in the worker: the parent decides when to stop.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
        try:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _serve(make, theirs, parent)
                finally:
                    os._exit(1)
        except OSError as error:
            raise GkdError(f"A worker cannot be started: {error.strerror}. Give fewer --workers.") from None
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def __call__(self, key: Any) -> Any:
        try:
            _send(self.channel, key)
            reply = _Receiver(self.channel, self.allocate).load()
        except ConnectionError:
            raise GkdError(
                "A worker was killed, as happens when memory runs out. "
                "Repeat the command to resume, with fewer --workers."
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError):  # The program may reap its children itself.
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.channel.close()


def in_workers(
    make: Callable[[K], R],
    keys: Iterable[K],
    workers: int,
    ahead: int | Callable[[R], int],
    allocate: Allocate = unpinned,
) -> Generator[R, None, None]:
    """Yield `make(key)` for each key, as `in_order` does. Close it when done early.

    `make` must be safe in threads. With no workers it runs in one, so that a stalled read cannot hold up a stop.
    """
    with ExitStack() as stack:
        makers = [make] * max(1, workers)
        if forks(workers):
            makers = [stack.enter_context(closing(Worker(make, allocate))) for _ in range(workers)]
        yield from in_order(makers, keys, ahead)
