"""From 16-bit, signed or floating-point values to 8 bits. Only the image decides, so every command scales alike."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_SAMPLE = 1 << 20
_ROWS = 256


def to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """(H, W, bands) values, with all bands scaled alike."""
    if values.dtype == np.uint8:
        return values
    low, high = _range_in_use(values)
    if values.dtype.str[1:] == "u2" and (high == low or high - low >= 2**14):
        return (values >> 8).astype(np.uint8)  # An ordinary 16-bit picture, whose exposure is meant.
    if low >= 0 and high <= 1 and (high == low or high - low >= 1 / 4):
        low, high = 0, 1
    elif 0 <= low <= high / 2:
        low = 0  # Black stays black, and colours keep their hue.
    scaled = np.empty(values.shape, np.uint8)
    for top in range(0, len(values), _ROWS):  # A whole tile in float64 would take gigabytes.
        rows = np.nan_to_num(values[top : top + _ROWS].astype(np.float64), nan=low).clip(low, high)
        scaled[top : top + _ROWS] = np.rint((rows - low) * (255 / (high - low or 1)))
    return scaled


def _range_in_use(values: NDArray[Any]) -> tuple[float, float]:
    """From the least value to the greatest, short of hot pixels and no-data fills that lie far from the rest."""
    step = math.ceil(math.sqrt(values.size / _SAMPLE))
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not sample.size:
        return 0, 0
    least, greatest = float(sample.min()), float(sample.max())
    inner = sample[(least < sample) & (sample < greatest)]  # A fill may cover most of a tile.
    low, high = np.percentile(inner, (0.1, 99.9)).tolist() if inner.size else (0, 0)
    if low == high:
        return least, greatest
    reach = high - low
    return least if least >= low - reach else low, greatest if greatest <= high + reach else high + reach / 2
