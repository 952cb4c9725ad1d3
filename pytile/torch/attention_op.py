"""Attention as two custom ops, one for each direction, and as a quicker Function. Tensors have the operator's axes."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol, cast

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.kernel.entry import NO_ENTRY
from pytile.kernel.spec import run_if_warm
from pytile.ops import FmhaBackward
from pytile.runtime.arrays import TensorSpec
from pytile.torch.attention_specs import Kind, backward_spec, forward_spec
from pytile.torch.first_calls import SpecCall, run_first_call
from pytile.torch.tensors import Context, bare_apply, is_plain, refuse_forward_mode

_TMA_ALIGNMENT = 16  # bytes


class Inputs(NamedTuple):
    """Those that both ops start with. `attention_masks.Mask` describes the mask's three."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    mask_batches: Tensor | None
    seed: Tensor | None
    mask_axes: str
    corner: str | None
    scale: float | None
    dropout: float


_SHARED_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? mask_batches, Tensor? seed, str mask_axes, str? corner, "
    "float? scale, float dropout"
)
_SHARED = len(Inputs._fields)
_TENSORS = Inputs._fields.index("mask_axes")
_MASK = Inputs._fields.index("mask")


def _kind(inputs: Inputs) -> Kind:
    if inputs.mask is None:
        return Kind(None, False, inputs.corner, inputs.scale, inputs.dropout)
    return Kind(inputs.mask_axes, inputs.mask.is_floating_point(), inputs.corner, inputs.scale, inputs.dropout)


def _keywords(inputs: Inputs) -> dict[str, Tensor]:
    named = {"attn_mask": inputs.mask, "batches": inputs.mask_batches, "seed": inputs.seed}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def _is_empty(inputs: Inputs) -> bool:
    """Then every result is zeros, as PyTorch's are. The operator refuses some such calls, as with no heads."""
    return bool(inputs.q.numel() == 0 or inputs.v.numel() == 0)


def _new_tensor(like: Tensor, layout: TensorSpec) -> Tensor:
    return like.new_empty_strided(layout.shape, layout.strides)


# ---- Forward ----


def _new_lse(q: Tensor, records: bool) -> Tensor:
    """An op must return a tensor, so it is an empty one where no gradient is foreseen."""
    return q.new_empty(q.shape[:-1] if records else (0,), dtype=torch.float32)


def _out_layout(inputs: Inputs) -> TensorSpec:
    return cast(TensorSpec, forward_spec(_kind(inputs)).outputs(inputs.q, inputs.k, inputs.v, **_keywords(inputs)))


def _new_out(inputs: Inputs) -> Tensor:
    if _is_empty(inputs):
        return inputs.q.new_zeros((*inputs.q.shape[:-1], inputs.v.shape[-1]))
    return _new_tensor(inputs.q, _out_layout(inputs))


def _run_forward(inputs: Inputs, lse: Tensor | None) -> Tensor:
    if _is_empty(inputs):
        if lse is not None:
            lse.fill_(-torch.inf)
        return _new_out(inputs)
    spec, operands, keywords = forward_spec(_kind(inputs)), inputs[:3], _keywords(inputs)
    if lse is not None:
        keywords["lse"] = lse
    out = run_if_warm(spec, operands, keywords)
    if out is not NO_ENTRY:
        return out
    foreseen = []
    if lse is not None:
        layout, wants_mask = _out_layout(inputs), inputs.mask is not None and inputs.mask.requires_grad
        foreseen = [SpecCall(_backward_spec(inputs, wants_mask), (*operands, layout, lse, layout), _keywords(inputs))]
    return run_first_call(SpecCall(spec, operands, keywords), foreseen)


def _forward(*args: object) -> tuple[Tensor, Tensor]:
    refuse_forward_mode()
    inputs, records = Inputs._make(args[:_SHARED]), bool(args[_SHARED])
    lse = _new_lse(inputs.q, records)
    return _run_forward(inputs, lse if records else None), lse


def _new_results(*args: object) -> tuple[Tensor, Tensor]:
    inputs, records = Inputs._make(args[:_SHARED]), bool(args[_SHARED])
    return _new_out(inputs), _new_lse(inputs.q, records)


attention_op = torch.library.custom_op(
    "pytile::attention", _forward, mutates_args=(), schema=f"({_SHARED_SCHEMA}, bool records) -> (Tensor, Tensor)"
)
attention_op.register_fake(_new_results)


# ---- Backward ----


def _backward_spec(inputs: Inputs, wants_mask: bool) -> FmhaBackward:
    """It is chosen as the op runs, so a compiled graph holds no choice."""
    return backward_spec(_kind(inputs), not torch.are_deterministic_algorithms_enabled(), wants_mask)


def has_tma_strides(grad: Tensor) -> bool:
    """Any other, such as the gradient of a sum, would need a slower kernel of its own."""
    *strides, last_stride = grad.stride()
    if last_stride != 1:
        return False
    multiple = _TMA_ALIGNMENT // grad.element_size()
    return all(length == 1 or (stride and stride % multiple == 0) for length, stride in zip(grad.shape, strides))


def _new_gradients(*args: Tensor) -> list[Tensor]:
    inputs, (out, lse, grad, wants_mask) = Inputs._make(args[:_SHARED]), args[_SHARED:]
    differentiated = args[: _MASK + 1] if wants_mask else args[:_MASK]
    if _is_empty(inputs):
        return [tensor.new_zeros(tensor.shape) for tensor in differentiated]
    layouts = _backward_spec(inputs, wants_mask).outputs(*inputs[:3], out, lse, grad, **_keywords(inputs))
    return list(map(_new_tensor, differentiated, cast(Sequence[TensorSpec], layouts)))


def _gradients(*args: Tensor) -> list[Tensor]:
    inputs, (out, lse, grad, wants_mask) = Inputs._make(args[:_SHARED]), args[_SHARED:]
    if _is_empty(inputs):
        return _new_gradients(*args)
    if not has_tma_strides(grad) or grad.data_ptr() % _TMA_ALIGNMENT:
        grad = torch.empty_like(out).copy_(grad)
    call = SpecCall(_backward_spec(inputs, wants_mask), (*inputs[:3], out, lse, grad), _keywords(inputs))
    gradients = run_if_warm(*call)
    return list(run_first_call(call, []) if gradients is NO_ENTRY else cast(Sequence[Tensor], gradients))


def _refuse_second_gradients(*_: object) -> NoReturn:
    raise SpecError(
        "pytile.torch.scaled_dot_product_attention has no second gradients; detach its gradients before you "
        "differentiate again."
    )


attention_backward_op = torch.library.custom_op(
    "pytile::attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor out, Tensor lse, Tensor grad, bool wants_mask) -> Tensor[]",
)
attention_backward_op.register_fake(_new_gradients)
attention_backward_op.register_autograd(_refuse_second_gradients)


# ---- Autograd ----


class _Context(Context, Protocol):
    constants: Sequence[object]
    has_lse: bool

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


def _save(ctx: _Context, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
    ctx.constants, ctx.has_lse = inputs[_TENSORS:_SHARED], bool(inputs[_SHARED])
    ctx.save_for_backward(*inputs[:_TENSORS], *output)


def _backward(ctx: _Context, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, out, lse = ctx.saved_tensors
    if not ctx.has_lse:  # vmap hides that a tensor requires a gradient, and a graph may be exported without any
        lse = attention_op(*tensors, *ctx.constants, True)[1]
    is_direct = not torch.is_grad_enabled() and all(map(is_plain, [grad, out, *tensors]))
    differentiate = _gradients if is_direct else attention_backward_op
    gradients = differentiate(*tensors, *ctx.constants, out, lse, grad, ctx.needs_input_grad[_MASK])
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _save_for_op(ctx: _Context, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


attention_op.register_autograd(_backward, setup_context=_save_for_op)


class Attention(torch.autograd.Function):
    """For calls that PyTorch need not see."""

    @staticmethod
    def forward(ctx: _Context, *args: object) -> Tensor:
        output = _forward(*args)
        _save(ctx, args, output)
        return output[0]

    backward = staticmethod(_backward)


_record = bare_apply(Attention)


def attend(inputs: Inputs) -> Tensor:
    """By the quickest way that PyTorch allows. torch.compile traces this function."""
    tensors = [tensor for tensor in (inputs.q, inputs.k, inputs.v, inputs.mask, inputs.seed) if tensor is not None]
    records = torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])
    if not all([is_plain(tensor) for tensor in tensors]):
        return attention_op(*inputs, records)[0]
    return _record(*inputs, True) if records else _run_forward(inputs, None)
