"""PyTorch's way to do the work of each timed case.

A peer takes the case's spec and its arguments, with tensors for the arrays, and returns the function to time.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pytile import ops
from pytile.runtime.driver import Device

Work = Callable[[], object]


def sees(device: Device) -> bool:
    """Whether PyTorch's first GPU is this one."""
    if not torch.cuda.is_available() or (torch.version.hip is not None) != (device.target.vendor == "amd"):
        return False
    return bool(torch.cuda.get_device_properties(0).multi_processor_count == device.compute_units)


def as_tensor(value: object, place: str) -> object:
    """An array keeps its strides, and anything else stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    bits = torch.from_numpy(value.view(f"int{8 * value.itemsize}"))  # PyTorch takes none of ml_dtypes' types
    return bits.to(place).view(getattr(torch, value.dtype.name))


def _gradients(forward: Callable[[], Tensor], leaves: list[Tensor], d_out: Tensor) -> Work:
    """The backward pass alone."""
    for leaf in leaves:
        leaf.requires_grad_()
    result = forward()
    return lambda: torch.autograd.grad(result, leaves, d_out, retain_graph=True)


# ---- Products ----


def matmul(spec: ops.Gemm, a: Tensor, b: Tensor) -> Work:
    return lambda: a @ b


def int8_matmul(spec: ops.Gemm, a: Tensor, b: Tensor) -> Work:
    return lambda: torch._int_mm(a, b)


def float8_matmul(spec: ops.Gemm, a: Tensor, b: Tensor) -> Work:
    one = torch.ones((), device=a.device)
    return lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


def matmul_bias_gelu(spec: ops.Gemm, a: Tensor, b: Tensor, bias: Tensor) -> Work:
    return lambda: functional.gelu(torch.addmm(bias, a, b))


def grouped_matmul(spec: ops.GroupedGemm, a: Tensor, b: Tensor, offsets: Tensor) -> Work:
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    out = a.new_empty(len(a), b.shape[-1])

    def work() -> Tensor:
        for rows, weight in zip(groups, b):
            torch.mm(a[rows], weight, out=out[rows])
        return out

    return work


def einsum(spec: ops.BatchedContraction, a: Tensor, b: Tensor) -> Work:
    return lambda: torch.einsum(spec.subscripts, a, b)


def conv_forward(spec: ops.ConvForward, x: Tensor, w: Tensor) -> Work:
    return lambda: functional.conv2d(x, w, padding=1)


def _conv_gradient(x: Tensor, w: Tensor, dy: Tensor, which: int) -> Work:
    wanted = [index == which for index in range(3)]
    same = [1, 1]  # the stride, the padding and the dilation
    backward = torch.ops.aten.convolution_backward
    return lambda: backward(dy, x, w, None, same, same, same, False, [0, 0], 1, wanted)[which]


def _channels_last(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape).contiguous(memory_format=torch.channels_last)


def conv_backward_data(spec: ops.ConvBackwardData, dy: Tensor, w: Tensor, input_shape: tuple[int, ...]) -> Work:
    return _conv_gradient(_channels_last(dy, input_shape), w, dy, 0)


def conv_backward_weight(spec: ops.ConvBackwardWeight, x: Tensor, dy: Tensor, weight_shape: tuple[int, ...]) -> Work:
    return _conv_gradient(x, _channels_last(x, weight_shape), dy, 1)


# ---- Attention and experts ----


def attention(spec: ops.FmhaForward | ops.FmhaBackward, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    is_grouped = q.shape[1] != k.shape[1]
    return lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=bool(spec.causal), enable_gqa=is_grouped)


def attention_backward(
    spec: ops.FmhaBackward, q: Tensor, k: Tensor, v: Tensor, o: Tensor, lse: Tensor, do: Tensor
) -> Work:
    return _gradients(attention(spec, q, k, v), [q, k, v], do)


def topk_softmax(spec: ops.TopkSoftmax, logits: Tensor) -> Work:
    return lambda: logits.softmax(-1).topk(spec.k)


def sort_by_expert(spec: ops.MoeSorting, ids: Tensor) -> Work:
    experts = torch.arange(spec.experts, dtype=ids.dtype, device=ids.device)

    def work() -> tuple[Tensor, Tensor]:
        in_order, positions = ids.flatten().sort(stable=True)
        return positions, torch.searchsorted(in_order, experts, right=True)

    return work


def experts(spec: ops.FusedMoe, x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Work:
    """A loop over the experts. Their tokens are found beforehand, which spares PyTorch a wait for the GPU."""
    choices = [torch.where(ids == expert) for expert in range(len(w_up))]
    weights = weights.to(x.dtype)

    def work() -> Tensor:
        out = torch.zeros_like(x)
        for (tokens, slots), up_matrix, down_matrix in zip(choices, w_up, w_down):
            gate, up = functional.linear(x[tokens], up_matrix).chunk(2, -1)
            rows = functional.linear(functional.silu(gate) * up, down_matrix)
            out.index_add_(0, tokens, rows * weights[tokens, slots, None])
        return out

    return work


# ---- Rows ----


def rms_norm(spec: object, x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    return lambda: functional.rms_norm(x, weight.shape, weight, eps=1e-5)


def layer_norm(spec: object, x: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    return lambda: functional.layer_norm(x, weight.shape, weight)


def rms_norm_backward(spec: object, x: Tensor, weight: Tensor, d_out: Tensor) -> Work:
    return _gradients(rms_norm(spec, x, weight), [x, weight], d_out)


def layer_norm_backward(spec: object, x: Tensor, weight: Tensor, d_out: Tensor) -> Work:
    return _gradients(layer_norm(spec, x, weight), [x, weight], d_out)


def softmax(spec: ops.Softmax, x: Tensor) -> Work:
    return lambda: x.softmax(-1)


def softmax_backward(spec: object, y: Tensor, d_out: Tensor) -> Work:
    return lambda: torch.ops.aten._softmax_backward_data(d_out, y, -1, y.dtype)


def cross_entropy(spec: object, logits: Tensor, targets: Tensor) -> Callable[[], Tensor]:
    return lambda: functional.cross_entropy(logits, targets, reduction="none")


def cross_entropy_backward(spec: object, logits: Tensor, targets: Tensor, d_loss: Tensor) -> Work:
    return _gradients(cross_entropy(spec, logits, targets), [logits], d_loss.to(logits.dtype))


# ---- Arrays ----


def sum_of_rows(spec: ops.Reduce, x: Tensor) -> Work:
    return lambda: x.sum(-1)


def max_backward(spec: object, x: Tensor, dy: Tensor) -> Work:
    return _gradients(lambda: x.amax(-1), [x], dy)


def topk(spec: ops.TopK, x: Tensor) -> Work:
    return lambda: x.topk(spec.k)


def topk_backward(spec: object, indices: Tensor, d_values: Tensor, length: int) -> Work:
    indices = indices.long()
    return lambda: d_values.new_zeros(len(indices), length).scatter_(-1, indices, d_values)


def max_pool(spec: object, x: Tensor) -> Callable[[], Tensor]:
    return lambda: functional.max_pool2d(x, 3, stride=2, padding=1)


def max_pool_backward(spec: object, dy: Tensor, x: Tensor, y: Tensor) -> Work:
    return _gradients(max_pool(spec, x), [x], dy)


def scaled_silu(spec: object, x: Tensor, scale: Tensor) -> Callable[[], Tensor]:
    return lambda: functional.silu(x) * scale


def scaled_silu_backward(spec: object, x: Tensor, scale: Tensor, d_out: Tensor) -> Work:
    return _gradients(scaled_silu(spec, x, scale), [x, scale], d_out)


def permute(spec: ops.Permute, x: Tensor) -> Work:
    return lambda: x.permute(0, 2, 3, 1).contiguous()
