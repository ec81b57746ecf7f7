"""How tokens are stored.

Each codec has a half that runs on the device (`quantise`, `restore`) and a half that runs beside the
disk (`pack`, `unpack`). Only the small quantised form travels between the two.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numcodecs import Zstd
from numpy.typing import NDArray
from safetensors.torch import load, save
from torch import Tensor

from gkd_offline.cache.fields import Field
from gkd_offline.devices.runtime import full_precision
from gkd_offline.errors import GkdError
from gkd_offline.settings.cache import CacheSpec

Parts = dict[str, NDArray[Any]]
Quantised = dict[str, Tensor]
FRAME_BYTES = 24_000


class Codec:
    """Tokens are (B, T, C) fp32. `pack` and `unpack` work on one record's share of the quantised form."""

    error: float
    """The relative squared error to expect, at most."""

    def __init__(self, tokens: int, width: int) -> None:
        self.shape = (tokens, width)

    def fields(self) -> list[Field]:
        raise NotImplementedError

    def quantised_fields(self) -> list[Field]:
        """A record's share of the quantised form. Each of its fields has a fixed shape."""
        return self.fields()

    def quantised_bytes(self) -> int:
        return sum(np.dtype(field.dtype).itemsize * math.prod(field.shape or ()) for field in self.quantised_fields())

    def quantise(self, tokens: Tensor) -> Quantised:
        raise NotImplementedError

    def quantise_unchecked(self, tokens: Tensor) -> tuple[Quantised, Tensor]:
        """`quantise` with no wait for the device, and a flag that is false if the result must not be used."""
        return self.quantise(tokens), tokens.sum().isfinite()

    def restore(self, quantised: Quantised) -> Tensor:
        raise NotImplementedError

    def pack(self, parts: Parts) -> Parts:
        return parts

    def unpack(self, parts: Parts) -> Parts:
        return parts

    def encode(self, tokens: Tensor) -> list[Parts]:
        """Each record's quantised form, on the host."""
        arrays = {name: part.cpu().numpy() for name, part in self.quantise(tokens).items()}
        return [{name: array[row] for name, array in arrays.items()} for row in range(len(tokens))]


class Fp16(Codec):
    error = 1e-6

    def fields(self) -> list[Field]:
        return [Field("tokens", "<f2", self.shape)]

    def quantise(self, tokens: Tensor) -> Quantised:
        if tokens.abs().max() > torch.finfo(torch.float16).max:
            raise GkdError("The teacher's tokens are too large for --codec fp16. Use int8 or compact.")
        return {"tokens": tokens.half()}

    def quantise_unchecked(self, tokens: Tensor) -> tuple[Quantised, Tensor]:
        return {"tokens": tokens.half()}, tokens.abs().max() <= torch.finfo(torch.float16).max

    def restore(self, quantised: Quantised) -> Tensor:
        return quantised["tokens"].float()


class Int8(Codec):
    """One scale for each token."""

    error = 2e-3

    def fields(self) -> list[Field]:
        return [Field("tokens", "i1", self.shape), Field("scales", "<f4", self.shape[:1])]

    def quantise(self, tokens: Tensor) -> Quantised:
        scales = (tokens.abs().amax(-1) / 127).clamp(min=1e-30)
        return {"tokens": (tokens / scales[..., None]).round_().to(torch.int8), "scales": scales}

    def restore(self, quantised: Quantised) -> Tensor:
        return quantised["tokens"].float().mul_(quantised["scales"][..., None])


class Axes(NamedTuple):
    """The mean (C) of the teacher's tokens, and their principal axes as the columns of (C, C)."""

    mean: Tensor
    basis: Tensor

    @classmethod
    def fit(cls, tokens: Tensor) -> Self:
        rows = tokens.flatten(0, -2)
        mean = rows.mean(0)
        centred = rows - mean
        basis = torch.linalg.eigh((centred.T @ centred).cpu().double()).eigenvectors
        return cls(mean.cpu(), basis.flip(1).float().contiguous())

    @classmethod
    def identity(cls, width: int) -> Self:
        return cls(torch.zeros(width), torch.eye(width))

    def to_bytes(self) -> bytes:
        return save(self._asdict())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        return cls(**load(data))


class Compact(Codec):
    """Rotate to the principal axes, round with one step for each record, and entropy-code axis by axis.

    The step is searched until the record's own error is within the budget, so the budget holds for any
    image. Axes that suit an image badly cost bits, never accuracy.
    """

    def __init__(self, tokens: int, width: int, budget: float, axes: Axes) -> None:
        super().__init__(tokens, width)
        if (axes.mean.shape, axes.basis.shape) != ((width,), (width, width)):
            raise GkdError("The codec's tables do not fit the teacher's width.")
        self.error, self.axes = budget, axes
        self._placed: dict[torch.device, Axes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_placed": {}}  # Loader workers never touch the device.

    def _axes_on(self, device: torch.device) -> Axes:
        if device not in self._placed:
            self._placed[device] = Axes(*(part.to(device) for part in self.axes))
        return self._placed[device]

    def fields(self) -> list[Field]:
        return [Field("tokens", "u1", None, "zst"), Field("scales", "<f4", (1,))]

    def quantised_fields(self) -> list[Field]:
        return [Field("tokens", "<i2", self.shape[::-1]), Field("scales", "<f4", (1,))]

    def quantise(self, tokens: Tensor) -> Quantised:
        return next(quantised for quantised, within_budget in self._search(tokens) if within_budget)

    def quantise_unchecked(self, tokens: Tensor) -> tuple[Quantised, Tensor]:
        search = self._search(tokens)
        next(search)  # The first step leaves a record in a few hundred over its budget, and the second hardly any.
        quantised, within_budget = next(search)
        return quantised, within_budget & tokens.sum().isfinite()

    def _search(self, tokens: Tensor) -> Iterator[tuple[Quantised, Tensor]]:
        """Ever finer roundings, each with whether all records are within the budget. Such records stay fixed."""
        mean, basis = self._axes_on(tokens.device)
        rotated = basis.T @ (tokens - mean).mT
        allowed = 0.999 * self.error * tokens.square().mean((1, 2), keepdim=True)
        finest = (rotated.abs().amax((1, 2), keepdim=True) / 32000).clamp(min=1e-30)  # Nothing is clipped.
        step = (11.9 * allowed).sqrt().maximum(finest)  # Rounding's error is about step ** 2 / 12.
        while True:
            values = (rotated / step).round_()
            error = (values * step).sub_(rotated).square_().mean((1, 2), keepdim=True)
            over = (error > allowed) & (step > finest)
            yield {"tokens": values.to(torch.int16), "scales": step[:, 0]}, ~over.any()
            step = torch.where(over, (0.995 * step * (allowed / error).sqrt()).maximum(finest), step)

    def restore(self, quantised: Quantised) -> Tensor:
        mean, basis = self._axes_on(quantised["tokens"].device)
        with full_precision(mean.device):
            rotated = quantised["tokens"].float().mul_(quantised["scales"][..., None])
            return torch.baddbmm(mean, rotated.mT, basis.T.expand(len(rotated), -1, -1))

    def pack(self, parts: Parts) -> Parts:
        """Signed low bytes of all axes, then high bytes up to the last axis that needs them."""
        values = parts["tokens"]
        low = values.astype(np.int8)
        high = ((values - low) >> 8).astype(np.int8)
        needed = np.flatnonzero(high.any(1)).max(initial=-1) + 1
        planes = np.concatenate([low, high[:needed]])
        # Each frame gets its own code table, fitted to axes of like variance. Near-Gaussian values have
        # no repeats to find, so the fastest level is also the smallest.
        frames = np.array_split(planes, max(1, planes.size // FRAME_BYTES))
        packed = b"".join(map(Zstd(level=1).encode, frames))
        return {**parts, "tokens": np.frombuffer(packed, np.uint8)}

    def unpack(self, parts: Parts) -> Parts:
        count, width = self.shape
        planes = np.frombuffer(Zstd().decode(parts["tokens"]), np.int8).reshape(-1, count)
        values = planes[:width].astype(np.int16)
        values[: len(planes) - width] += planes[width:].astype(np.int16) << 8
        return {**parts, "tokens": values}


def make_codec(spec: CacheSpec, width: int, axes: Axes | None) -> Codec:
    if spec.codec != "compact":
        return {"fp16": Fp16, "int8": Int8}[spec.codec](1 + spec.patches, width)
    assert axes is not None
    return Compact(1 + spec.patches, width, spec.error_budget, axes)


def stack(records: Sequence[Mapping[str, NDArray[Any]]]) -> Quantised:
    return {name: torch.from_numpy(np.stack([record[name] for record in records])) for name in records[0]}
