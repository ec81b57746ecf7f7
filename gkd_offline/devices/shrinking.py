"""Passes without gradients that get smaller when the device runs out of memory."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

import torch

from gkd_offline.errors import GkdError

log = logging.getLogger(__name__)
R = TypeVar("R")


class Shrinking:
    """Splits work into passes of at most `size` rows. A size that proved too large is not tried again."""

    def __init__(self, size: int, cure: str) -> None:
        """`cure` is the sentence to offer if a single row does not fit."""
        self.size, self._cure = size, cure

    def map(self, work: Callable[[slice], R], count: int) -> list[R]:
        """`work` for slices that cover `count` rows in order. It must be safe to repeat."""
        results, start = [], 0
        while left := count - start:
            # Even passes: a last one for a row or two would cost a GPU nearly as much as a full one.
            rows = math.ceil(left / math.ceil(left / self.size))
            try:
                results.append(work(slice(start, start + rows)))
                start += rows
            except torch.OutOfMemoryError:
                self._halve(rows)
        return results

    def _halve(self, rows: int) -> None:
        if rows == 1:
            raise GkdError(f"The device runs out of memory even at a batch of 1. {self._cure}") from None
        self.size = math.ceil(rows / 2)
        log.warning("The device ran out of memory at a batch of %d, so the batch is now %d.", rows, self.size)
