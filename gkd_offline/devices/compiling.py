"""Compiling a model's layers for as long as it trains, with a way back to eager code."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gkd_offline.devices.loading import map_tensors
from gkd_offline.errors import GkdError

log = logging.getLogger(__name__)
TOLERANCE = 1e-3
"""Of a layer's output, as a relative squared error."""
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost layers that stand in a row or beside others of their class, such as a ViT's blocks.

    Those of a class share their compiled code, so this takes far less time than compiling the whole model.
    """
    kinds = Counter(map(type, model.children()))
    for child in model.children():
        is_primitive = type(child).__module__.startswith(("torch.nn.", "timm.layers.")) and not list(child.children())
        repeats = isinstance(model, CONTAINERS) or kinds[type(child)] > 1
        if repeats and not (is_primitive or isinstance(child, CONTAINERS)):
            yield child
        else:
            yield from repeated_layers(child)


class Compiler:
    """Its layers run compiled inside `active`. Outside they are as they were, so other shapes compile nothing."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._forwards = {layer: _Forward(layer) for layer in layers}

    @property
    def count(self) -> int:
        """How many layers run compiled."""
        return sum(forward.compiled is not None for forward in self._forwards.values())

    @contextmanager
    def active(self) -> Iterator[None]:
        for layer, forward in self._forwards.items():
            layer.forward = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del layer.forward

    def check(self, rehearse: Callable[[], object]) -> None:
        """Compile during a forward and backward pass, and keep what runs and agrees with eager code."""
        if not self._forwards:
            return
        try:
            with self.active():
                rehearse()
        except (torch.OutOfMemoryError, GkdError):
            raise
        except Exception as failure:  # Backward graphs are compiled on first use, and a toolchain can fail in any way.
            for forward in self._forwards.values():
                forward.compiled, forward.fault = None, f"compiling failed ({type(failure).__name__})"
        causes = Counter(forward.fault for forward in self._forwards.values() if forward.fault)
        for cause, count in causes.items():
            log.warning("%d layers run uncompiled: %s.", count, cause)

    def close(self) -> None:
        """torch keeps a few versions of a class's code, and then compiles no more. The next run needs the room."""
        if self._forwards:
            torch.compiler.reset()


class _Forward:
    """A layer's `forward`, which is compared with eager code on its first call."""

    def __init__(self, layer: nn.Module) -> None:
        self.eager, self.name = layer.forward, type(layer).__name__
        self.compiled: Callable[..., Any] | None = torch.compile(layer.forward)
        self.fault, self._is_checked = "", False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.compiled is not None:
            try:
                output = self.compiled(*arguments, **options)
                if self._is_checked or self._agrees(output, lambda: self.eager(*arguments, **options)):
                    self._is_checked = True
                    return output
                self.fault = f"a compiled {self.name} gives other values"
            except torch.OutOfMemoryError:
                raise
            except Exception as failure:  # If the fault is the layer's own, eager code raises it again.
                self.fault = f"compiling a {self.name} failed ({type(failure).__name__})"
                if self._is_checked:  # Each new shape is compiled when it first comes.
                    log.warning("A layer runs uncompiled from now on: %s.", self.fault)
            self.compiled = None
        return self.eager(*arguments, **options)

    @torch.no_grad()
    def _agrees(self, output: Any, eager: Callable[[], Any]) -> bool:
        """A layer with dropout differs even from itself, and is allowed for that."""
        found, wanted, again = map(_values, (output, eager(), eager()))
        allowed = TOLERANCE * wanted.square().sum() + 4 * (again - wanted).square().sum()
        return bool((found - wanted).square().sum() <= allowed)


def _values(output: Any) -> Tensor:
    parts: list[Tensor] = []
    map_tensors(lambda tensor: parts.append(tensor.float().flatten()), output)
    return torch.cat(parts)
