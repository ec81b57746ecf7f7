"""What CUDA refuses, and what makes the host wait for it."""

import functools

import torch

aten = torch.ops.aten
COPIES = {aten._to_copy, aten.copy_}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# The host needs a value of theirs, or the shape of their result depends on one.
READ_BACK = {
    aten._linalg_check_errors,
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
}
device_generators = set()
"""The addresses of those that were made for the device. An operation gets a new Python object for each."""


def is_on_host(value):
    return isinstance(value, torch.Tensor) and value.is_cpu


def refuse_mistakes(operation, arguments, options, tensors):
    """Raise as CUDA would. A host tensor may take part only as a plain number, an index, or a copy's other end."""
    name = operation.overloadpacket
    crosses = name in COPIES or (name in INDEXING and arguments[0].is_cuda)
    if not crosses and any(tensor.is_cuda for tensor in tensors):
        writes_to_host = operation._schema.is_mutable and is_on_host(arguments[0])
        if writes_to_host or any(is_on_host(tensor) and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{operation} got tensors on two devices, cuda:0 and cpu.")
    if (generator := options.get("generator")) is not None and generator._cdata not in device_generators:
        raise RuntimeError(f"{operation} draws on cuda:0 from a generator of the CPU.")
    if name is aten._fused_adamw_:
        for together in zip(*arguments[:4], strict=True):
            if len({(tensor.dtype, _memory_order(tensor)) for tensor in together}) > 1:
                raise RuntimeError("Fused AdamW needs one dtype and layout for a weight, its gradient and its moments.")


def _memory_order(tensor):
    return tuple(step for step, length in zip(tensor.stride(), tensor.shape, strict=True) if length != 1)


def waits(operation, arguments, options):
    name = operation.overloadpacket
    if name is aten._to_copy:
        source = arguments[0].device
        return (options.get("device") or source).type != source.type and not options.get("non_blocking")
    if name is aten.copy_:
        target, source, *non_blocking = arguments
        return target.is_cuda != source.is_cuda and not any(non_blocking)
    if name in INDEXING:
        return any(is_on_host(index) or index.dtype == torch.bool for index in arguments[1] if index is not None)
    return name in READ_BACK


@functools.cache
def launches(operation):
    """Whether it gives the device work, which views and allocations do not."""
    name = operation.overloadpacket.__name__
    return not (operation.is_view or name == "_unsafe_view" or "empty" in name)
