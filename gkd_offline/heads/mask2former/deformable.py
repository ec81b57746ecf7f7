"""Multi-scale deformable attention.

Each query and head averages a few bilinear samples of the value maps. A GPU, the compiler and ONNX do that with
`grid_sample`. On a CPU it is several times faster as a sparse product: a weighted sum of table rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gkd_offline.devices.casting import lowered
from gkd_offline.devices.runtime import full_precision
from gkd_offline.encoders.encoder import Grid
from gkd_offline.heads.mask2former.levels import Levels
from gkd_offline.heads.mask2former.parts import LEVELS, Dimensions, init_xavier


def sample_grids(values: Tensor, grids: Sequence[Grid], where: Tensor, weights: Tensor) -> Tensor:
    """Weighted bilinear samples, with zeros outside the maps.

    values (B, S, H, D): the levels' pixels in a row. where (B, Q, H, L, P, 2): x and y, in pixels of each
    level with centres at whole numbers. weights (B, Q, H, L, P). Returns (B, Q, H, D).
    """
    batch, _, heads, _ = values.shape
    # In grid_sample's units, from -1 to 1: the size of each level's pixels, and the centre of its first.
    table = torch.tensor([[[2 / w, 2 / h, 1 / w - 1, 1 / h - 1]] for h, w in grids])
    pitch, first = table.to(where.device, non_blocking=True).chunk(2, -1)
    unit = torch.addcmul(first, where, pitch)
    values = values.permute(0, 2, 3, 1).to(where.dtype, memory_format=torch.contiguous_format)
    maps = values.flatten(0, 1).split([h * w for h, w in grids], -1)
    spots, shares = (part.movedim((3, 2), (0, 2)).flatten(1, 2).unbind() for part in (unit, weights))
    parts = [
        (F.grid_sample(level.unflatten(-1, grid), spot, align_corners=False) * share[:, None]).sum(-1)
        for level, grid, spot, share in zip(maps, grids, spots, shares, strict=True)
    ]
    return sum(parts[1:], parts[0]).unflatten(0, (batch, heads)).permute(0, 3, 1, 2)


class _SampleRows(torch.autograd.Function):
    """Bilinear samples of one image. Only the coordinates are kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, x: Tensor, y: Tensor, weights: Tensor, origin: Tensor, pitch: Tensor
    ) -> Tensor:
        ctx.save_for_backward(table, x, y, weights, origin, pitch)
        rows, shares = _corners(x, y, weights, origin, pitch)
        return F.embedding_bag(rows, table, per_sample_weights=shares, mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from scipy import sparse  # Importing it adds warning filters, which loading a model must not.

        table, x, y, weights, origin, pitch = (tensor.detach() for tensor in ctx.saved_tensors)
        rows, shares = _corners(x, y, weights, origin, pitch)
        grad = grad.contiguous()
        # torch sorts every index for the table's gradient. SciPy scatters, ten times faster.
        starts = np.arange(0, rows.numel() + 1, rows.shape[1], dtype=np.int32)
        matrix = (shares.numpy().ravel(), rows.numpy().ravel(), starts)
        grad_table = torch.from_numpy(sparse.csc_array(matrix, (len(table), len(rows))) @ grad.numpy())
        with torch.enable_grad():
            output = F.embedding_bag(rows, table, per_sample_weights=shares.requires_grad_(), mode="sum")
        (dots,) = torch.autograd.grad(output, shares, grad)
        top_left, top_right, low_left, low_right = dots.view(len(rows), 4, -1).transpose(0, 1).contiguous()
        across, down = x - x.floor(), y - y.floor()
        top, low = top_left.lerp(top_right, across), low_left.lerp(low_right, across)
        grad_x = (top_right - top_left).lerp(low_right - low_left, down) * weights
        return grad_table, grad_x, (low - top) * weights, top.lerp(low, down), None, None


def _corners(x: Tensor, y: Tensor, weights: Tensor, origin: Tensor, pitch: Tensor) -> tuple[Tensor, Tensor]:
    """The table rows of each sample's four corners, and their weights: both (R, 4 * samples)."""
    left, top = x.floor(), y.floor()
    first = origin + top.int() * pitch + left.int()
    below = first + pitch
    low = weights * (y - top)
    high = weights - low
    across = x - left
    high_right, low_right = high * across, low * across
    rows = torch.cat([first, first + 1, below, below + 1], 1)
    return rows, torch.cat([high - high_right, high_right, low - low_right, low_right], 1)


def sample_rows(values: Tensor, grids: Sequence[Grid], where: Tensor, weights: Tensor) -> Tensor:
    """The same result as `sample_grids`, on a CPU."""
    batch, queries, heads, _, points, _ = where.shape
    # A border of zeros, one wide before and two after, holds every corner of a clamped sample.
    levels = zip(values.float().transpose(1, 2).split([h * w for h, w in grids], 2), grids, strict=True)
    padded = [F.pad(maps.unflatten(2, grid), (0, 0, 1, 2, 1, 2)).flatten(2, 3) for maps, grid in levels]
    tables = torch.cat(padded, 2)
    height, width = torch.tensor(grids, dtype=torch.int32).repeat_interleave(points, 0).T.contiguous()
    pitch = width + 3
    starts = np.cumsum([0, *[maps.shape[2] for maps in padded[:-1]]])
    origin = torch.from_numpy(starts).repeat_interleave(points) + pitch + 1
    origin = (origin + torch.arange(heads)[:, None] * tables.shape[2]).int().repeat(queries, 1)
    least, limits = torch.tensor(-1.0), (width.float(), height.float())
    outputs = []
    for table, spots, shares in zip(tables, where.view(batch, queries * heads, -1, 2), weights, strict=True):
        # nan_to_num keeps a diverged run's indices inside the table; its loss still reports the NaN.
        axes = zip(spots.unbind(-1), limits, strict=True)
        x, y = (axis.contiguous().nan_to_num().clamp(least, most) for axis, most in axes)
        outputs.append(_SampleRows.apply(table.flatten(0, 1), x, y, shares.view_as(x), origin, pitch))
    return torch.stack(outputs).unflatten(1, (queries, heads))


class DeformableAttention(nn.Module):
    def __init__(self, size: Dimensions) -> None:
        super().__init__()
        self.shape = size.heads, LEVELS, size.points
        samples = math.prod(self.shape)
        self.offsets, self.weights = nn.Linear(size.width, 2 * samples), nn.Linear(size.width, samples)
        self.value, self.out = nn.Linear(size.width, size.width), nn.Linear(size.width, size.width)
        init_xavier(self)
        # Each head starts by looking in its own direction, its points one pixel apart and equally weighted.
        angles = torch.arange(size.heads) * (2 * math.pi / size.heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], -1), p=math.inf, dim=-1)
        steps = directions[:, None, None] * torch.arange(1, size.points + 1)[:, None]
        with torch.no_grad():
            self.offsets.weight.zero_()
            self.weights.weight.zero_()
            self.offsets.bias.copy_(steps.expand(*self.shape, 2).flatten())

    def forward(self, tokens: Tensor, positions: Tensor, levels: Levels) -> Tensor:
        """(B, S, C) tokens of all levels attend to themselves."""
        tokens = lowered(tokens)
        query = tokens + positions
        values = self.value(tokens).unflatten(-1, (self.shape[0], -1))
        offsets = self.offsets(query).unflatten(-1, (*self.shape, 2))
        weights = self.weights(query).unflatten(-1, (self.shape[0], -1))
        sparse_is_faster = tokens.device.type == "cpu" and not torch.compiler.is_compiling()
        sample = sample_rows if sparse_is_faster else sample_grids
        with full_precision(tokens.device):
            weights = weights.softmax(-1, dtype=torch.float32).unflatten(-1, self.shape[1:])
            sampled = sample(values, levels.grids, levels.centres + offsets, weights)
        return self.out(sampled.flatten(2))
