"""An encoder's linear layers in 8 bits, with ranges measured on real pictures.

A ViT's activations have a few channels that are tens of times larger than the rest, and one range for all would
leave the rest with hardly any levels. So each channel is scaled first, and the weights take the inverse scale.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

WEIGHT_LEVELS = 63
"""Without VNNI, a CPU adds pairs of uint8 x int8 products in 16 bits. Weights of 7 bits can never saturate that."""
BALANCE = 0.75
"""How much of the channels' unevenness moves into the weights, from 0 to 1."""
DAMPING = 0.01
_COLUMNS_AT_A_TIME = 64


class Statistics:
    """Of a layer's (..., C) inputs."""

    def __init__(self, width: int) -> None:
        self.low, self.high = torch.zeros(2, width)
        self.products, self.sums, self.count = torch.zeros(width, width), torch.zeros(width), 0

    def add(self, inputs: Tensor) -> None:
        rows = inputs.flatten(0, -2).float()
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        self.products.addmm_(rows.T, rows)
        self.sums += rows.sum(0)
        self.count += len(rows)


class Int8Linear(nn.Module):
    """It is exported as a product of dequantised values, which a runtime turns into one product of integers."""

    gain: Tensor
    zero: Tensor
    levels: Tensor
    steps: Tensor
    no_offsets: Tensor
    negated_bias: Tensor

    def __init__(self, layer: nn.Linear, seen: Statistics) -> None:
        super().__init__()
        weight = layer.weight.detach()
        largest = torch.maximum(-seen.low, seen.high).clamp(min=1e-5)
        gain = weight.abs().amax(0).clamp(min=1e-5) ** (1 - BALANCE) / largest**BALANCE
        low, high = (seen.low * gain).min(), (seen.high * gain).max()
        step = ((high - low) / 255).clamp(min=1e-12)
        gain = gain / step
        mean = seen.sums / seen.count * gain
        covariance = seen.products / seen.count * gain * gain[:, None] - mean * mean[:, None]
        levels, steps = round_weights(weight / gain, covariance)
        # Whatever the rounding does to the mean output, the bias undoes.
        bias = (weight / gain - levels * steps[:, None]) @ mean + (0 if layer.bias is None else layer.bias.detach())
        inputs = {"gain": gain, "zero": (-low / step).round().byte()}
        weights = {"levels": levels.T.contiguous().char(), "steps": steps, "no_offsets": torch.zeros_like(steps).char()}
        for name, value in {**inputs, **weights, "negated_bias": -bias}.items():
            self.register_buffer(name, value)

    def forward(self, inputs: Tensor) -> Tensor:
        scaled = inputs * self.gain
        if not torch.compiler.is_compiling():
            zero = int(self.zero)
            return scaled.round().clamp(-zero, 255 - zero) @ (self.levels * self.steps) - self.negated_bias
        emit, unit = torch.onnx.ops.symbolic, (self.steps.new_ones(()), self.zero)
        codes = emit("::QuantizeLinear", (scaled, *unit), dtype=torch.uint8, shape=scaled.shape)
        values = emit("::DequantizeLinear", (codes, *unit), dtype=scaled.dtype, shape=scaled.shape)
        stored = self.levels, self.steps, self.no_offsets
        weights = emit("::DequantizeLinear", stored, {"axis": 1}, dtype=scaled.dtype, shape=self.levels.shape)
        # With fixed shapes, onnxruntime would merge a product and an Add into one Gemm, in floats.
        return values @ weights - self.negated_bias


def round_weights(weight: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Whole levels for (out, in) weights, and each row's step. This is GPTQ (Frantar et al., 2022).

    Columns are rounded in turn, and those that remain make up for each one's error, as far as the inputs correlate.
    """
    steps = (weight.abs().amax(1) / WEIGHT_LEVELS).clamp(min=1e-20)
    order = covariance.diagonal().argsort(descending=True)
    damped = covariance[order][:, order].double()
    damped.diagonal().add_(DAMPING * damped.diagonal().mean() + 1e-3)
    spread = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True).float()
    spread = spread / spread.diagonal()[:, None]
    columns = (weight / steps[:, None]).T[order]
    for start in range(0, len(columns), _COLUMNS_AT_A_TIME):
        stop = min(len(columns), start + _COLUMNS_AT_A_TIME)
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            rounded = columns[index].round().clamp(-WEIGHT_LEVELS, WEIGHT_LEVELS)
            errors[index - start], columns[index] = columns[index] - rounded, rounded
            columns[index + 1 : stop].addr_(spread[index, index + 1 : stop], errors[index - start], alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)
    return columns[order.argsort()].T, steps


def quantise_linear_layers(encoder: nn.Module, calibrate: Callable[[], object]) -> None:
    """Replace, in place, the linear layers that `calibrate` passes pictures through."""
    layers = {name: layer for name, layer in encoder.named_modules() if type(layer) is nn.Linear}
    seen = {layer: Statistics(layer.in_features) for layer in layers.values()}
    hooks = [layer.register_forward_pre_hook(lambda own, given: seen[own].add(given[0])) for layer in seen]
    try:
        calibrate()
    finally:
        for hook in hooks:
            hook.remove()
    for name, layer in layers.items():
        if seen[layer].count:
            encoder.set_submodule(name, Int8Linear(layer, seen.pop(layer)))
