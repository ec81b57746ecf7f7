"""Which samples a step sees. It depends on the seed and the step alone, so a run resumes exactly."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Draw(NamedTuple):
    sample: int
    position: int
    """How many samples the run drew before this one. It seeds all that is random about the sample."""

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng([seed, 1, self.position])


def first_draws(count: int) -> list[Draw]:
    return [Draw(sample, sample) for sample in range(count)]


@functools.lru_cache(maxsize=4)
def _order(seed: int, size: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 0, epoch]).permutation(size)


@dataclass(frozen=True)
class Sampler:
    """An endless row of shuffled epochs, cut into batches. Nothing is dropped and nothing is padded."""

    size: int
    batch_size: int
    seed: int
    rank: int = 0
    processes: int = 1

    def draw(self, position: int) -> Draw:
        epoch, place = divmod(position, self.size)
        return Draw(int(_order(self.seed, self.size, epoch)[place]), position)

    def share(self, step: int) -> list[Draw]:
        """This process's part of a step's batch."""
        first, last = (
            step * self.batch_size + self.batch_size * r // self.processes for r in (self.rank, self.rank + 1)
        )
        return [self.draw(position) for position in range(first, last)]

    def micro_batches(self, step: int, most: int) -> list[list[Draw]]:
        """The share, in the fewest even parts of at most `most` samples."""
        draws = self.share(step)
        parts = -(-len(draws) // most)
        return [draws[len(draws) * part // parts : len(draws) * (part + 1) // parts] for part in range(parts)]

    def stream(self, steps: range, most: int) -> Iterator[list[Draw]]:
        for step in steps:
            yield from self.micro_batches(step, most)
