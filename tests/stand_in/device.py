"""Tensors that say `cuda:0` and keep their values on the CPU, and the one function that runs their operations."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

from tests.stand_in import kernels, rules
from tests.stand_in.kernels import map_tensors

DEVICE = torch.device("cuda", 0)


@dataclass
class Card:
    """What tests may read and set."""

    owner: int | None = None
    """The process that the stand-in was installed in."""
    has_bf16: bool = True
    warns_of_waits: bool = False
    operations: Counter = field(default_factory=Counter)

    def wait(self):
        if self.warns_of_waits:  # The words of torch's own debug mode, so that one test serves both.
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)


card = Card()


class DeviceTensor(torch.Tensor):
    """torch's autocast and autograd see a CUDA tensor, and apply their real rules to it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)

    def __init__(self, values):
        self.held = values

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return execute(operation, args, kwargs or {})

    def __repr__(self):
        return f"{self.held} on {DEVICE}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        """torch's own goes through the storage, which is on the host here."""
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("A tensor on cuda:0 must be copied to the host before NumPy can read it.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    def untyped_storage(self):
        return self.held.untyped_storage()

    def record_stream(self, stream):
        """There is one stream."""


class Factories(TorchDispatchMode):
    """Catches the operations that name the device and have no tensor on it yet."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled here, and the guard against that would be paid for every operation.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DeviceTensor in types or (kwargs.get("device") and kwargs["device"].type == "cuda"):
            return execute(operation, args, kwargs)
        return operation(*args, **kwargs)


def execute(operation, arguments, options):
    if os.getpid() != card.owner:
        raise RuntimeError(f"{operation} uses CUDA in a forked process.")
    given = {}

    def unwrapped(tensor):
        values = getattr(tensor, "held", tensor)
        given[id(values)] = tensor
        return values

    plain_arguments = map_tensors(unwrapped, arguments)
    plain_options = {name: map_tensors(unwrapped, value) for name, value in options.items()}
    rules.refuse_mistakes(operation, arguments, options, given.values())
    if rules.waits(operation, arguments, options):
        card.wait()
    if rules.launches(operation):
        card.operations[operation.overloadpacket.__name__] += 1

    if (options.get("device") or DEVICE).type != "cuda":
        return operation(*plain_arguments, **plain_options)
    if "device" in options:
        plain_options["device"] = torch.device("cpu")
    result = kernels.compute(operation, plain_arguments, plain_options)
    if result is None or not operation._schema.is_mutable:
        return map_tensors(DeviceTensor, result)
    if torch.Tag.inplace_view in operation.tags or "out" in options:  # These change a tensor's shape.
        return return_and_correct_aliasing(operation, arguments, options, map_tensors(DeviceTensor, result))
    return map_tensors(lambda values: given[id(values)] if id(values) in given else DeviceTensor(values), result)
