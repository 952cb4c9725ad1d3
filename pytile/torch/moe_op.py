"""A layer of experts as two custom ops, one for each direction, and as a quicker Function. Tokens have one axis."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.ops import FusedMoe
from pytile.torch.moe_backward import DIFFERENTIABLE, Saved, compute_gradients, new_gradient
from pytile.torch.moe_layers import Layer, layer_named
from pytile.torch.moe_weights import put_together
from pytile.torch.tensors import Context, bare_apply, is_plain, refuse_forward_mode, refuse_mixed_devices


class Inputs(NamedTuple):
    """Those that both ops start with. A quantized weight is its codes, its other arrays and its format."""

    x: Tensor
    w_up: Tensor
    w_down: Tensor
    ids: Tensor
    weights: Tensor
    bias_up: Tensor | None
    bias_down: Tensor | None
    up_arrays: Sequence[Tensor]
    down_arrays: Sequence[Tensor]
    up_format: str
    down_format: str
    layer: str
    number_names: str
    numbers: Sequence[float]

    @property
    def operands(self) -> tuple[Tensor, ...]:
        w_up = put_together(self.w_up, self.up_arrays, self.up_format)
        w_down = put_together(self.w_down, self.down_arrays, self.down_format)
        return self.x, w_up, w_down, self.ids, self.weights

    @property
    def named_numbers(self) -> dict[str, float]:
        return dict(zip(self.number_names.split(), self.numbers))

    @property
    def keywords(self) -> dict[str, object]:
        return {"bias_up": self.bias_up, "bias_down": self.bias_down, **self.named_numbers}

    def saved_with(self, kept: Sequence[Tensor]) -> Saved:
        return Saved._make([*self.operands, self.bias_up, self.bias_down, *kept])


_SHARED_SCHEMA = (
    "Tensor w_up, Tensor w_down, Tensor ids, Tensor weights, Tensor? bias_up, Tensor? bias_down, Tensor[] up_arrays, "
    "Tensor[] down_arrays, str up_format, str down_format, str layer, str number_names, float[] numbers"
)
_SHARED = len(Inputs._fields)


# ---- Forward ----


def _forward_call(args: Sequence[object]) -> tuple[FusedMoe, Inputs]:
    inputs = Inputs._make(args[:_SHARED])
    layer = layer_named(inputs.layer)
    return layer.recording if args[_SHARED] else layer.forward, inputs


def _new_results(*args: object) -> list[Tensor]:
    spec, inputs = _forward_call(args)
    for tensor in (*inputs[1:7], *inputs.up_arrays, *inputs.down_arrays):
        refuse_mixed_devices(inputs.x, tensor, None)
    outputs = spec.outputs(*inputs.operands, **inputs.keywords)
    listed = outputs if isinstance(outputs, Sequence) else [outputs]
    return [inputs.x.new_empty(each.shape, dtype=getattr(torch, each.dtype.name)) for each in listed]


def _forward(*args: object) -> list[Tensor]:
    refuse_forward_mode()
    spec, inputs = _forward_call(args)
    if not len(inputs.x):
        return [result.zero_() for result in _new_results(*args)]
    results = spec(*inputs.operands, mode=None, **inputs.keywords)
    return list(results) if isinstance(results, tuple) else [results]


moe_op = torch.library.custom_op(
    "pytile::moe", _forward, mutates_args=(), schema=f"(Tensor x, {_SHARED_SCHEMA}, bool records) -> Tensor[]"
)
moe_op.register_fake(_new_results)


# ---- Backward ----


def _backward_call(args: Sequence[Tensor]) -> tuple[list[str], Tensor, Saved, Inputs]:
    inputs, (grad, kept, wanted) = Inputs._make(args[:_SHARED]), args[_SHARED:]
    return wanted.split(), grad, inputs.saved_with(kept), inputs


def _new_gradients(*args: object) -> list[Tensor]:
    wanted, grad, saved, _ = _backward_call(args)
    return [new_gradient(name, grad, saved) for name in wanted]


def _gradients(*args: object) -> list[Tensor]:
    wanted, grad, saved, inputs = _backward_call(args)
    return compute_gradients(wanted, grad, saved, layer_named(inputs.layer).gate_gradients, inputs.named_numbers)


def _refuse_second_gradients(*_: object) -> NoReturn:
    raise SpecError("pytile.torch.moe has no second gradients; detach its gradients before you differentiate again.")


moe_backward_op = torch.library.custom_op(
    "pytile::moe_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor x, {_SHARED_SCHEMA}, Tensor grad, Tensor[] kept, str wanted) -> Tensor[]",
)
moe_backward_op.register_fake(_new_gradients)
moe_backward_op.register_autograd(_refuse_second_gradients)


# ---- Autograd ----


class _Context(Context, Protocol):
    layer: Layer  # which keeps its name alive
    version: int  # of what the layer's activation reads
    list_lengths: tuple[int, int]
    constants: Sequence[object]

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _save(ctx: _Context, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
    given, kept = Inputs._make(inputs[:_SHARED]), output[1:]
    if not kept:
        raise SpecError("this graph was traced with no gradients for pytile.torch.moe; trace it again with them.")
    if any(array.requires_grad for array in (*given.up_arrays, *given.down_arrays)):
        raise SpecError("a pt.Quantized weight gets no gradient, but its scales require one; detach them.")
    ctx.layer = layer_named(given.layer)
    ctx.version = ctx.layer.find_version()
    ctx.list_lengths = len(given.up_arrays), len(given.down_arrays)
    ctx.constants = given[Inputs._fields.index("up_format") :]
    ctx.set_materialize_grads(False)  # or autograd would clear a gradient for each array that is kept
    # x is saved even if no gradient reads it, so that a second gradient by x reaches the op that refuses it.
    ctx.save_for_backward(*given[:7], *given.up_arrays, *given.down_arrays, *kept)


def _backward(ctx: _Context, grads: Sequence[Tensor | None]) -> tuple[object, ...]:
    needs = dict(zip([*Inputs._fields, "records"], ctx.needs_input_grad))
    wanted = [name for name in DIFFERENTIABLE if needs[name]]
    found = {}
    if ctx.layer.find_version() != ctx.version:
        raise SpecError(
            "something that the activation of pytile.torch.moe reads has changed since the forward pass, so its "
            "gradients would be wrong; pass a number that changes as a keyword, or change it after the backward pass."
        )
    if grads[0] is not None:
        saved = iter(ctx.saved_tensors)
        tensors, up_arrays, down_arrays = ([next(saved) for _ in range(count)] for count in (7, *ctx.list_lengths))
        kept = list(saved)
        arguments = *tensors, up_arrays, down_arrays, *ctx.constants, grads[0], kept, " ".join(wanted)
        is_direct = not torch.is_grad_enabled() and all(map(is_plain, [grads[0], *tensors, *kept]))
        found = dict(zip(wanted, (_gradients if is_direct else moe_backward_op)(*arguments)))
    return tuple([None] * len(need) if isinstance(need, list) else found.get(name) for name, need in needs.items())


def _save_for_op(ctx: _Context, inputs: Sequence[object], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1])


moe_op.register_autograd(_backward, setup_context=_save_for_op)


class Moe(torch.autograd.Function):
    """For calls that PyTorch need not see. The custom ops take the host longer than a small layer takes the GPU."""

    @staticmethod
    def forward(ctx: _Context, *args: object) -> Tensor:
        output = _forward(*args)
        _save(ctx, args, output)
        return output[0]

    @staticmethod
    def backward(ctx: _Context, *grads: Tensor | None) -> tuple[object, ...]:
        return _backward(ctx, grads)


record = bare_apply(Moe)
