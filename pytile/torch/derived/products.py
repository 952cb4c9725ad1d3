"""The gradient of a product by either operand, which is a product too."""

import functools
from collections.abc import Callable

from torch import Tensor

import pytile as pt
from pytile import ops
from pytile.ops.subscripts import spell_out
from pytile.torch.contract import contraction_spec, plan_gradient
from pytile.torch.derived.copies import copy_into, new_like
from pytile.torch.derived.rule import Arguments, Run
from pytile.torch.tensors import precision_for

# It takes the operand's position, the operand, of which only the layout counts, the other operand, and the gradient of
# the sums; and then the call's arguments.
Gradient = Callable[[Run, int, Tensor, Tensor, Tensor, Arguments], Tensor]

# A convolution's direction is named by what it gives: the output y, or a gradient like the input x or the weight w.
_DIRECTIONS = {"y": ops.ConvForward, "x": ops.ConvBackwardData, "w": ops.ConvBackwardWeight}
_OPERANDS = {"y": "xw", "x": "yw", "w": "xy"}
_GEOMETRY = ("stride", "padding", "dilation", "groups", "axes")
_zero = ops.Elementwise(lambda x: 0)


# ---- Contractions ----


@functools.lru_cache(maxsize=1024)
def _terms(subscripts: str, a_rank: int, b_rank: int) -> tuple[str, str, str]:
    (first, second), result = spell_out(subscripts, [(1,) * a_rank, (1,) * b_rank])
    return first, second, result


def _diagonal(tensor: Tensor, term: str) -> tuple[Tensor, str]:
    """With each label once."""
    labels = "".join(dict.fromkeys(term))
    if labels == term:
        return tensor, term
    strides = [sum(stride for own, stride in zip(term, tensor.stride()) if own == label) for label in labels]
    return tensor.as_strided([tensor.shape[term.index(label)] for label in labels], strides), labels


def _of_contraction(
    subscripts: str, precision: str, run: Run, position: int, own: Tensor, other: Tensor, grad: Tensor
) -> Tensor:
    ranks = (other.dim(), own.dim()) if position else (own.dim(), other.dim())
    *terms, result = _terms(subscripts, *ranks)
    own_term = terms[position]
    walked, terms[position] = _diagonal(own, own_term)
    other, terms[1 - position] = _diagonal(other, terms[1 - position])
    plan = plan_gradient(f"{terms[0]},{terms[1]}->{result}", position, walked.shape, walked.stride())
    operands = (grad, other) if plan.grad_is_first else (other, grad)
    total = run(contraction_spec(plan.subscripts, False, precision_for(grad, precision)), *operands)
    if plan.is_transposed:
        total = total.T
    for axis in plan.missing_axes:
        total = total.unsqueeze(axis)
    if walked is own:
        return total if total.shape == own.shape else total.expand(own.shape)
    gradient = own.new_empty(own.shape)
    run(_zero, gradient, out=gradient)
    copy_into(run, total, _diagonal(gradient, own_term)[0])
    return gradient


def _of_matmul(precision: str, run: Run, position: int, own: Tensor, other: Tensor, grad: Tensor) -> Tensor:
    a, b = (other, own) if position else (own, other)
    m, n = "m" if a.dim() > 1 else "", "n" if b.dim() > 1 else ""
    return _of_contraction(f"...{m}k,...k{n}->...{m}{n}", precision, run, position, own, other, grad)


# ---- Groups ----


@functools.cache
def _grouped(precision: str, position: int) -> ops.GroupedGemm:
    """Each operand has a spec of its own, whose latest entry then serves it."""
    return ops.GroupedGemm(precision=precision)


def _of_groups(
    precision: str, run: Run, position: int, own: Tensor, other: Tensor, grad: Tensor, offsets: Tensor
) -> Tensor:
    spec = _grouped(precision_for(grad, precision), position)
    if grad.dim() == 3:  # groups along K, which are the rows of a.T and of b
        gradient = run(spec, other.T, grad, offsets=offsets) if position else run(spec, other, grad.mT, offsets=offsets)
        return gradient if position else gradient.T
    if position == 0:
        return run(spec, grad, other.mT, offsets=offsets)
    if own.stride(1) == 1 and own.stride(2) != 1:  # autograd would copy a gradient that lies otherwise than its weight
        return run(spec, grad.T, other, offsets=offsets).mT
    return run(spec, other.T, grad, offsets=offsets)


# ---- Convolutions ----


class _OfConvolution:
    def __init__(self, spec: pt.GemmOperator, role: str) -> None:
        geometry = {name: getattr(spec, name) for name in _GEOMETRY}
        self._role = role
        self._precision = spec.precision
        self._specs = {
            (name, precision): kind(**geometry, precision=precision)
            for name, kind in _DIRECTIONS.items()
            for precision in {"exact", spec.precision}
        }

    def __call__(self, run: Run, position: int, own: Tensor, other: Tensor, grad: Tensor, _: Arguments) -> Tensor:
        wanted, its_partner = _OPERANDS[self._role][position], _OPERANDS[self._role][1 - position]
        tensors = {self._role: grad, its_partner: other}
        spec = self._specs[wanted, precision_for(grad, self._precision)]
        keywords: dict[str, object] = dict.fromkeys(spec.own_keyword_names, tuple(own.shape))
        if wanted == "w":  # autograd would copy a gradient that lies otherwise than its weight
            keywords["out"] = new_like(own, own.shape, own.dtype)
        return run(spec, *(tensors[name] for name in _OPERANDS[wanted]), **keywords)


def gradient_for(spec: pt.GemmOperator) -> Gradient:
    for role, kind in _DIRECTIONS.items():
        if isinstance(spec, kind):
            return _OfConvolution(spec, role)

    def gradient(run: Run, position: int, own: Tensor, other: Tensor, grad: Tensor, arguments: Arguments) -> Tensor:
        if isinstance(spec, ops.BatchedContraction):
            return _of_contraction(spec.subscripts, spec.precision, run, position, own, other, grad)
        if isinstance(spec, ops.GroupedGemm) and "offsets" in arguments:
            return _of_groups(spec.precision, run, position, own, other, grad, arguments["offsets"])
        return _of_matmul(spec.precision, run, position, own, other, grad)

    return gradient
