"""`linear`, `matmul` and `einsum`, as calls of `contract`. torch.compile traces these functions too."""

import string
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pytile.core.bounded_dicts import remember
from pytile.core.errors import SpecError
from pytile.ops.subscripts import spell_out
from pytile.torch.contract import contract, contract_eagerly
from pytile.torch.nested import map_rows
from pytile.torch.operands import FAILURES, LAYER_NAMES, cast_operands, check_operands
from pytile.torch.tensors import is_autocasting, needs_dispatcher

# By the input's rank, less one. The contraction merges its leading axes into one M, if they lie so that it can.
_ROWS = [string.ascii_uppercase[:count] for count in range(64)]
_BY_A_MATRIX = [f"{rows}k,nk->{rows}n" for rows in _ROWS]
_BY_A_VECTOR = [f"{rows}k,k->{rows}" for rows in _ROWS]
_MATMUL_NAMES = ("input", "other")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`. A bias for each output feature is added in the kernel."""
    return linear_in("exact", input, weight, bias)


def linear_in(precision: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    multiply = contract_eagerly
    if needs_dispatcher(input, weight, bias) or is_autocasting():
        if isinstance(input, Tensor) and input.is_nested:
            return _linear_of_nested(precision, input, weight, bias)
        input, weight, bias = cast_operands(LAYER_NAMES, (input, weight, bias))
        multiply = contract
    try:
        shape, weight_shape = input.shape, weight.shape
        if len(weight_shape) not in (1, 2) or not shape or shape[-1] != weight_shape[-1]:
            raise SpecError(f"input has the shape {shape} and weight {weight_shape}; they must be [..., K] and [N, K].")
        if len(weight_shape) == 2 and (bias is None or bias.shape == (weight_shape[0],)):
            return multiply(_BY_A_MATRIX[len(shape) - 1], input, weight, bias, precision)
        subscripts = _BY_A_MATRIX if len(weight_shape) == 2 else _BY_A_VECTOR
        product = multiply(subscripts[len(shape) - 1], input, weight, None, precision)
        return product if bias is None else _add_broadcast(product, bias)
    except FAILURES:
        if not input.is_nested:
            check_operands(LAYER_NAMES, (input, weight, bias))
            raise
    return _linear_of_nested(precision, input, weight, bias)  # a strided one is a plain Tensor, whose `shape` raises


def _linear_of_nested(precision: str, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return map_rows(lambda rows: linear_in(precision, rows, weight, bias), input)


def _add_broadcast(product: Tensor, bias: Tensor) -> Tensor:
    fits = [length in (1, wanted) for length, wanted in zip(bias.shape[::-1], product.shape[::-1])]
    if bias.dim() > product.dim() or not all(fits):
        raise SpecError(f"bias has the shape {bias.shape}, which does not broadcast to the result's {product.shape}.")
    return (product + bias).to(product.dtype)


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """As `torch.matmul`."""
    input, other = cast_operands(_MATMUL_NAMES, (input, other))
    try:
        return _matmul(input, other)
    except FAILURES:
        check_operands(_MATMUL_NAMES, (input, other))
        _check_batches(input.shape, other.shape)
        raise


def _check_batches(shape: Sequence[int], other_shape: Sequence[int]) -> None:
    for length, other_length in zip(shape[:-2][::-1], other_shape[:-2][::-1]):
        if length != other_length and 1 not in (length, other_length):
            raise SpecError(
                f"input has the shape {shape} and other {other_shape}; the axes before the last two must broadcast."
            ) from None


def _matmul(input: Tensor, other: Tensor) -> Tensor:
    shape, other_shape = input.shape, other.shape
    if not shape or not other_shape or shape[-1] != other_shape[-min(2, len(other_shape))]:
        raise SpecError(f"input has the shape {shape} and other {other_shape}; their inner sizes must be equal.")
    m = "m" if len(shape) > 1 else ""
    n = "n" if len(other_shape) > 1 else ""
    [subscripts] = _parsed(f"...{m}k,...k{n}->...{m}{n}", [shape, other_shape]).products
    return contract(subscripts, input, other)


class _Einsum(NamedTuple):
    # For each operand, the diagonals to take in turn: a label and its two axes.
    diagonals: list[list[tuple[str, int, int]]]
    # The subscripts of the product so far with each further operand. A lone operand is multiplied by 1.
    products: list[str]


_einsums: dict[tuple[object, ...], _Einsum] = {}


def _parsed(equation: str, shapes: Sequence[Sequence[int]]) -> _Einsum:
    if torch.compiler.is_compiling():
        return _parse(equation, shapes)
    key = (equation, *map(len, shapes))
    return _einsums.get(key) or remember(_einsums, key, _parse(equation, shapes))


def _parse(equation: str, shapes: Sequence[Sequence[int]]) -> _Einsum:
    """Only the shapes' lengths count."""
    if equation.count(",") + 1 != len(shapes):
        raise SpecError(f"{equation!r} names {equation.count(',') + 1} operands, and {len(shapes)} were passed.")
    spelt, result = spell_out(equation, shapes)
    reduced = [_without_diagonals(term) for term in spelt]
    terms = [term for term, _ in reduced]
    if len(terms) == 1:
        terms.append("")
    products, so_far = [], terms[0]
    for at in range(1, len(terms)):
        labels = so_far + "".join([label for label in terms[at] if label not in so_far])
        needed = result + "".join(terms[at + 1 :])
        kept = result if at + 1 == len(terms) else "".join([label for label in labels if label in needed])
        products.append(f"{so_far},{terms[at]}->{kept}")
        so_far = kept
    return _Einsum([diagonals for _, diagonals in reduced], products)


def _without_diagonals(term: str) -> tuple[str, list[tuple[str, int, int]]]:
    """`Tensor.diagonal` puts the new axis last."""
    diagonals = []
    for label in term:
        while term.count(label) > 1:
            first, last = term.index(label), term.rindex(label)
            diagonals.append((label, first, last))
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    return term, diagonals


def _take_diagonals(tensor: Tensor, diagonals: Sequence[tuple[str, int, int]]) -> Tensor:
    for label, first, last in diagonals:
        if tensor.shape[first] != tensor.shape[last]:
            raise SpecError(f"the axes {label!r} of a tensor of the shape {tensor.shape} differ; make them equal.")
        tensor = tensor.diagonal(0, first, last)
    return tensor


def einsum(equation: str, *operands: Tensor | Sequence[Tensor]) -> Tensor:
    """As `torch.einsum` with an equation. More than two operands are contracted from the left."""
    listed = operands[0] if operands and isinstance(operands[0], (list, tuple)) else operands
    if not isinstance(equation, str) or not listed:
        raise SpecError("einsum takes an equation and then its operands, as in einsum('ik,kj->ij', a, b).")
    names = [f"operands[{position}]" for position in range(len(listed))]
    tensors = cast_operands(names, listed)
    try:
        return _einsum(equation, tensors)
    except FAILURES:
        check_operands(names, tensors)
        _check_labels(equation, [tensor.shape for tensor in tensors])
        raise


def _check_labels(equation: str, shapes: Sequence[Sequence[int]]) -> None:
    if equation.count(",") + 1 != len(shapes):
        return
    lengths: dict[str, int] = {}
    for position, (term, shape) in enumerate(zip(spell_out(equation, shapes)[0], shapes)):
        for label, length in zip(term, shape):
            if length != 1 and lengths.setdefault(label, length) != length:
                axis = repr(label) if label in equation else "of '...'"
                raise SpecError(
                    f"in {equation!r}, the axis {axis} has the length {lengths[label]}, and then {length} in "
                    f"operands[{position}] of the shape {shape}; make them equal, or one of them 1."
                ) from None


def _einsum(equation: str, tensors: Sequence[Tensor]) -> Tensor:
    parsed = _parsed(equation, [tensor.shape for tensor in tensors])
    total, *others = [_take_diagonals(tensor, each) for tensor, each in zip(tensors, parsed.diagonals)]
    for subscripts, other in zip(parsed.products, others or [total.new_ones(())]):
        total = contract(subscripts, total, other)
    return total
