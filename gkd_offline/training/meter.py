"""Losses and speed since the last logged step."""

import time
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

B = TypeVar("B")


class Meter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._parts: list[tuple[int, dict[str, Tensor]]] = []
        self._waited, self._started = 0.0, time.monotonic()

    def add(self, images: int, losses: dict[str, Tensor]) -> None:
        """Note a micro-batch. Its losses stay on the device until they are read."""
        self._parts.append((images, {name: value.detach() for name, value in losses.items()}))

    def timed(self, batches: Iterator[B]) -> Iterator[B]:
        """Pass batches on, and count the time spent waiting for them."""
        asked = time.monotonic()
        for batch in batches:
            self._waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def is_finite(self) -> bool:
        return all(losses["loss"].isfinite() for _, losses in self._parts)

    def sums(self, drop_overflows: bool) -> dict[str, Tensor]:
        """Each loss summed over the images, and their number as "images"."""
        names = list(self._parts[0][1])
        table = torch.stack([torch.stack([losses[name].float() for name in names]) for _, losses in self._parts])
        images = torch.tensor([count for count, _ in self._parts], dtype=torch.float64, device=table.device)
        kept = table.isfinite().all(1) | (not drop_overflows)
        return {**dict(zip(names, images[kept] @ table[kept].double(), strict=True)), "images": images[kept].sum()}

    def times(self) -> tuple[float, float]:
        """The seconds that have passed, and the share of them spent waiting for data."""
        elapsed = time.monotonic() - self._started
        return elapsed, self._waited / elapsed
