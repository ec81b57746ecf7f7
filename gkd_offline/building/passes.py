"""Running the teacher so that its device never waits for the host, and the host waits once for a batch."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gkd_offline.cache.codecs import Codec, Quantised
from gkd_offline.devices.loading import Batch
from gkd_offline.devices.shrinking import Shrinking
from gkd_offline.encoders.teacher import Teacher


class Pass(NamedTuple):
    """Some rows of a batch, on the host or on their way there."""

    masks: Tensor
    """(B, M, N)"""
    tokens: list[Quantised]
    """Of the full views, and then under each mask."""
    sound: Tensor
    """False if the teacher overflowed or the codec missed its budget."""


class _Queued(NamedTuple):
    batch: Batch
    passes: list[Pass]
    arrived: torch.cuda.Event | None


class Passes:
    def __init__(self, teacher: Teacher, size: int) -> None:
        self._teacher = teacher
        self._shrinking = Shrinking(size, "Lower --size, choose a smaller teacher, or stop other programs on the GPU.")

    def tokens(self, batch: Batch) -> list[Tensor]:
        """The tokens of the full views, and then under each mask. This waits for each pass."""

        def run(rows: slice) -> list[Tensor]:
            return [self._teacher(batch["pixels"][rows], mask) for mask in _masks(batch, rows)]

        return [torch.cat(parts) for parts in zip(*self._shrinking.map(run, len(batch["slots"])), strict=True)]

    def quantised(self, codec: Codec, batches: Iterable[Batch]) -> Iterator[tuple[Batch, list[Pass]]]:
        """Each batch with its results on the host. They are awaited only when the next batch has been queued."""
        previous = None
        for batch in batches:
            queued = self._queue(codec, batch)
            if previous is not None:
                yield self._finish(codec, previous)
            previous = queued
        if previous is not None:
            yield self._finish(codec, previous)

    def _queue(self, codec: Codec, batch: Batch) -> _Queued:
        passes = self._shrinking.map(partial(self._unchecked, codec, batch), len(batch["slots"]))
        arrived = None
        if self._teacher.device.type == "cuda":
            arrived = torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(self._teacher.device))
        return _Queued(batch, passes, arrived)

    def _finish(self, codec: Codec, queued: _Queued) -> tuple[Batch, list[Pass]]:
        batch, passes, arrived = queued
        if arrived is not None:
            arrived.synchronize()
        if not all(done.sound for done in passes):
            passes = self._shrinking.map(partial(self._checked, codec, batch), len(batch["slots"]))
        return batch, passes

    def _unchecked(self, codec: Codec, batch: Batch, rows: slice) -> Pass:
        tokens, verdicts = [], []
        for mask in _masks(batch, rows):
            quantised, sound = codec.quantise_unchecked(self._teacher.unchecked(batch["pixels"][rows], mask))
            tokens.append({name: _start_download(part) for name, part in quantised.items()})
            verdicts.append(sound)
        return Pass(_start_download(batch["masks"][rows]), tokens, _start_download(torch.stack(verdicts).all()))

    def _checked(self, codec: Codec, batch: Batch, rows: slice) -> Pass:
        """The rare second try, in which the teacher widens its precision and the codec searches on."""
        variants = (codec.quantise(self._teacher(batch["pixels"][rows], mask)) for mask in _masks(batch, rows))
        tokens = [{name: part.cpu() for name, part in quantised.items()} for quantised in variants]
        return Pass(batch["masks"][rows].cpu(), tokens, torch.tensor(True))


def _masks(batch: Batch, rows: slice) -> list[Tensor | None]:
    return [None, *batch["masks"][rows].unbind(1)]


def _start_download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
