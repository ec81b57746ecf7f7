"""CPU kernels in the place of CUDA's, where the two differ."""

import torch

aten = torch.ops.aten
PRODUCTS = {aten.addmm, aten.baddbmm, aten.bmm, aten.convolution, aten.convolution_backward, aten.mm}


def map_tensors(change, value):
    """torch's pytrees would take most of the stand-in's time."""
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def compute(operation, arguments, options):
    if operation.overloadpacket in PRODUCTS and arguments[0].dtype.itemsize == 2:
        return _half_product(operation.overloadpacket, arguments, options)
    if operation is aten._softmax.default:  # Only CUDA's can widen its input on the way.
        scores, axis, widens = arguments
        return operation(scores.float() if widens else scores, axis, False)
    if operation is aten._softmax_backward_data.default:
        gradient, weights, axis, dtype = arguments
        return operation(gradient, weights, axis, gradient.dtype).to(dtype)
    return operation(*arguments, **options)


def _half_product(product, arguments, options):
    """Tensor cores sum in fp32 and round once."""
    dtype, out = arguments[0].dtype, options.pop("out", None)

    def widened(factor):
        if factor.dtype != dtype:
            raise RuntimeError(f"{product} got both {dtype} and {factor.dtype}.")
        return factor.float()

    exact = product(*map_tensors(widened, arguments), **options)
    return map_tensors(lambda part: part.to(dtype), exact) if out is None else out.copy_(exact)


def fused_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """torch would ask the driver which kernel suits. This names the CPU's, after the casts that autocast makes."""
    if torch.is_autocast_enabled("cuda"):
        dtype = torch.get_autocast_dtype("cuda")
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is not None:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        attn_mask = attn_mask.to(query.dtype)
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    attended, _ = kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    return attended
