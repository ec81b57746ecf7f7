"""Accumulating a step's gradients over its micro-batches."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any], Tensor]
"""From a micro-batch to its part of the step's loss."""
Accumulate = Callable[[Iterator[Any], int], None]
"""Adds the gradients of the next so many micro-batches."""
LANES = 2


def in_turn(forward: Forward, no_sync: Callable[[], AbstractContextManager[Any]]) -> Accumulate:
    """One micro-batch after another. Processes exchange gradients on the last one only."""

    def accumulate(batches: Iterator[Any], parts: int) -> None:
        for part in range(parts):
            with no_sync() if part < parts - 1 else nullcontext():
                forward(next(batches)).backward()

    return accumulate


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # A thread's first call resets its count to the process's.
    torch.set_num_threads(count)


@contextmanager
def side_by_side(forward: Forward, model: nn.Module) -> Iterator[Accumulate]:
    """Two micro-batches at once, each on half of the CPU's cores.

    That beats sharing every operation among all cores, because one lane computes while the other waits for
    memory. Gradients are added in a fixed order, so the result does not depend on which lane ends first.
    """
    parameters, threads = [p for p in model.parameters() if p.requires_grad], torch.get_num_threads()

    def gradients(batch: Any) -> tuple[Tensor | None, ...]:
        return torch.autograd.grad(forward(batch), parameters, allow_unused=True)

    def accumulate(batches: Iterator[Any], parts: int) -> None:
        for first in range(0, parts, LANES):
            for found in list(pool.map(gradients, (next(batches) for _ in range(min(LANES, parts - first))))):
                for parameter, gradient in zip(parameters, found, strict=True):
                    if gradient is not None:
                        _add(parameter, gradient)

    try:
        with ThreadPoolExecutor(LANES, initializer=_use_threads, initargs=(threads // LANES,)) as pool:
            yield accumulate
    finally:
        torch.set_num_threads(threads)


def _add(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:  # The fused optimiser needs the parameter's own memory layout.
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    else:
        parameter.grad += gradient
