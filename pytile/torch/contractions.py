"""Products. They are all one op, a contraction with an optional bias, whose gradients are contractions too."""

import functools
import string
from typing import Any

import torch
from torch import Tensor

from pytile.core.errors import SpecError
from pytile.ops import BatchedContraction
from pytile.torch.tensors import add_bias, autocast, refuse_forward_mode, unexpanded


@functools.lru_cache(maxsize=1024)
def _spec(subscripts: str, has_bias: bool) -> BatchedContraction:
    return BatchedContraction(subscripts, epilogue=add_bias if has_bias else None)


def _terms(subscripts: str) -> list[str]:
    return subscripts.replace("->", ",").split(",")


def _result(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    first, second, result = _terms(subscripts)
    sizes: dict[str, Any] = {}
    for label, size in zip(first + second, (*a.shape, *b.shape)):
        sizes[label] = size if label not in sizes or sizes[label] == 1 else sizes[label]
    return a.new_empty([sizes[label] for label in result])


@torch.library.custom_op("pytile::contract", mutates_args=())
def contract(subscripts: str, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """The subscripts are explicit, with no ellipsis or repeated label. The bias runs along the result's last axis."""
    refuse_forward_mode()
    if a.element_size() == 1 and not a.is_floating_point():
        raise SpecError(f"a is {a.dtype}, whose products need a wider result; use pytile.ops.Gemm, which gives int32.")
    return _spec(subscripts, bias is not None)(unexpanded(a), unexpanded(b), bias=bias, out=_result(subscripts, a, b))


def _gradient(own: str, like: Tensor, other: str, factor: Tensor, result: str, grad: Tensor) -> Tensor:
    """An axis along which the operand was broadcast is summed, and one that only it had is filled."""
    kept = [label in other + result and like.shape[at] != 1 for at, label in enumerate(own)]
    labels = "".join(label for label, keep in zip(own, kept) if keep)
    total = contract(f"{result},{other}->{labels}", grad, factor)
    return total[tuple(slice(None) if keep else None for keep in kept)].expand(like.shape)


def sum_to_axis(grad: Tensor, axis: int) -> Tensor:
    """A bias's gradient, as a product with ones."""
    labels = string.ascii_letters[: grad.dim()]
    ones = grad.new_ones([size for at, size in enumerate(grad.shape) if at != axis])
    return contract(f"{labels.replace(labels[axis], '')},{labels}->{labels[axis]}", ones, grad)


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.subscripts, a, b, _ = inputs
    ctx.save_for_backward(a, b)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (first, second, result), (a, b), wanted = _terms(ctx.subscripts), ctx.saved_tensors, (*ctx.needs_input_grad, False)
    return (
        None,
        _gradient(first, a, second, b, result, grad) if wanted[1] else None,
        _gradient(second, b, first, a, result, grad) if wanted[2] else None,
        sum_to_axis(grad, grad.dim() - 1) if wanted[3] else None,
    )


contract.register_fake(_result)
contract.register_autograd(_backward, setup_context=_save)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. A bias for each output feature is added in the kernel."""
    input, weight, bias = autocast(input, weight, bias)
    if weight.dim() not in (1, 2) or not input.dim() or input.shape[-1] != weight.shape[-1]:
        raise SpecError(
            f"input has the shape {input.shape} and weight {weight.shape}; they must be [..., K] and [N, K]."
        )
    rows, columns = string.ascii_uppercase[: input.dim() - 1], "n" * (weight.dim() - 1)
    is_fused = bias is not None and weight.dim() == 2 and bias.shape == weight.shape[:1]
    product = contract(f"{rows}k,{columns}k->{rows}{columns}", input, weight, bias if is_fused else None)
    if is_fused or bias is None:
        return product
    if bias.dim() > product.dim() or any(
        [n not in (1, size) for n, size in zip(bias.shape[::-1], product.shape[::-1])]
    ):
        raise SpecError(f"bias has the shape {bias.shape}, which does not broadcast to the result's {product.shape}.")
    return (product + bias).to(product.dtype)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    input, other = autocast(input, other)
    if not input.dim() or not other.dim() or input.shape[-1] != other.shape[-min(2, other.dim())]:
        raise SpecError(f"input has the shape {input.shape} and other {other.shape}; their inner sizes must be equal.")
    m, n = "m" * (input.dim() > 1), "n" * (other.dim() > 1)
    return einsum(f"...{m}k,...k{n}->...{m}{n}", input, other)


def _spelt_out(term: str, rank: int, spare: str) -> str:
    count = rank - len(term.replace("...", ""))
    if count < 0 or (count and "..." not in term):
        raise SpecError(f"the subscripts {term!r} do not fit a tensor of {rank} axes.")
    return term.replace("...", spare[len(spare) - count :])


def _without_diagonals(term: str, tensor: Tensor) -> tuple[str, Tensor]:
    for label in term:
        while term.count(label) > 1:
            first, last = term.index(label), term.rindex(label)
            if tensor.shape[first] != tensor.shape[last]:
                raise SpecError(f"the axes {label!r} of a tensor of the shape {tensor.shape} differ; make them equal.")
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
            tensor = tensor.diagonal(0, first, last)
    return term, tensor


def einsum(equation: str, *operands: Any) -> Tensor:
    """As `torch.einsum` with an equation. More than two operands are contracted from the left."""
    if not isinstance(equation, str) or not operands:
        raise SpecError("einsum takes an equation and then its operands, as in einsum('ik,kj->ij', a, b).")
    tensors = autocast(*(operands[0] if isinstance(operands[0], (list, tuple)) else operands))
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(tensors):
        raise SpecError(f"{equation!r} names {len(terms)} operands, and {len(tensors)} were passed.")
    spare = "".join([letter for letter in string.ascii_letters if letter not in equation])
    broadcast = max([tensor.dim() - len(term.replace("...", "")) for term, tensor in zip(terms, tensors)])
    if not arrow:
        result = "..." + "".join([letter for letter in sorted(string.ascii_letters) if given.count(letter) == 1])
    result = result.replace("...", spare[len(spare) - broadcast :])
    named = [_without_diagonals(_spelt_out(term, t.dim(), spare), t) for term, t in zip(terms, tensors)]
    if len(named) == 1:
        named.append(("", tensors[0].new_ones(())))
    if not all([result.count(label) == 1 and any([label in term for term, _ in named]) for label in result]):
        raise SpecError(f"the result of {equation!r} must name each of its axes once, and an operand must have it.")
    term, total = named[0]
    for at in range(1, len(named)):
        other, later = named[at][0], result + "".join([rest for rest, _ in named[at + 1 :]])
        labels = term + "".join([label for label in other if label not in term])
        kept = result if at + 1 == len(named) else "".join([label for label in labels if label in later])
        term, total = kept, contract(f"{term},{other}->{kept}", total, named[at][1])
    return total
