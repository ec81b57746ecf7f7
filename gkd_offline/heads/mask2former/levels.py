"""The three coarse levels that both decoders attend to, and where their tokens lie."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gkd_offline.encoders.encoder import Grid


class Levels(NamedTuple):
    grids: tuple[Grid, ...]
    """From coarse to fine."""
    positions: Tensor
    """(S, C) fixed encodings of all their tokens."""
    centres: Tensor
    """(S, 1, L, 1, 2): each token's x and y in the pixels of each level."""

    @property
    def counts(self) -> list[int]:
        return [rows * columns for rows, columns in self.grids]


def levels_of(grid: Grid, width: int, device: torch.device) -> Levels:
    """Half, once and twice the encoder's grid."""
    # An exporter's tensors are placeholders, which must not be kept.
    return (_levels.__wrapped__ if torch.compiler.is_compiling() else _levels)(grid, width, device)


@functools.lru_cache(maxsize=4)
def _levels(grid: Grid, width: int, device: torch.device) -> Levels:
    rows, columns = grid
    grids = (max(1, rows // 2), max(1, columns // 2)), grid, (2 * rows, 2 * columns)
    positions = np.concatenate([_pairs(_sines(h, width // 2), _sines(w, width // 2)) for h, w in grids])
    spots = np.concatenate([_pairs(_fractions(h), _fractions(w)) for h, w in grids])
    centres = (spots[:, None] * np.array(grids) - 0.5)[:, None, :, None, ::-1]
    with torch.inference_mode(False):
        return Levels(grids, *(torch.from_numpy(part.astype(np.float32)).to(device) for part in (positions, centres)))


def _sines(count: int, width: int) -> NDArray[np.float64]:
    angle = np.arange(1, count + 1) / (count + 1e-6) * 2 * math.pi
    phase = angle[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.stack([np.sin(phase), np.cos(phase)], -1).reshape(count, width)


def _fractions(count: int) -> NDArray[np.float64]:
    return (np.arange(count)[:, None] + 0.5) / count


def _pairs(rows: NDArray[np.float64], columns: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each cell, row by row: its row's values and then its column's."""
    return np.concatenate([rows.repeat(len(columns), 0), np.tile(columns, (len(rows), 1))], 1)
