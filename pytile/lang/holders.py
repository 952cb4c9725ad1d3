"""Which of the threads that hold the same element store it once between them, and which act for themselves.

A tile that is smaller than its block, and every scalar, has copies in several threads, and only the first stores it.
But threads that have been given different places mean different stores. The simulator checks the cases that cannot be
told here.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Expr, Index, Var, variables
from pytile.core.origin import refuse
from pytile.ir import ops
from pytile.ir.values import Register, Slot, lane_variable, warp_variable
from pytile.ir.walk import walk
from pytile.lang.control import conditions_here
from pytile.lang.registers import TileBase, register_of
from pytile.lang.trace import kernel
from pytile.layout.distribution import Digit, TileDistribution, digits_of

# For each [warp, lane] a number, which is equal in threads that are sure to have the same value.
_Signature: TypeAlias = np.ndarray
_Signatures: TypeAlias = Mapping[Var | Register, _Signature]
_ANY_SIZE = 1_000_003  # stands for what all threads share: a prime, and more than there are threads


def _thread_numbers() -> dict[Var, np.ndarray]:
    warps, lanes = kernel().warps, kernel().target.warp_size
    return dict(zip((warp_variable(warps), lane_variable(lanes)), np.indices((warps, lanes))))


def _signature(value: object, known: _Signatures) -> _Signature | None:
    """None for a value that no thread number has gone into."""
    if isinstance(value, TileBase):
        return known.get(register_of(value))
    if isinstance(value, Slot):
        return known.get(value.register)
    if not isinstance(value, Expr) or known.keys().isdisjoint(value.variables):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(evaluate(value, {each: known.get(each, min(each.hi, _ANY_SIZE)) for each in value.variables}))


def _of_several(signatures: Iterable[_Signature | None]) -> _Signature | None:
    found = [signature for signature in signatures if signature is not None]
    if not found:
        return None
    by_thread = np.stack(np.broadcast_arrays(*found), -1).reshape(-1, len(found))
    _, numbers = np.unique(by_thread, return_inverse=True, axis=0)
    return numbers.reshape(found[0].shape)


def _ops_so_far() -> Iterator[ops.Op]:
    for scope in kernel().scopes:
        yield from [scope.header] if scope.header else ()
        yield from walk(scope.body)


def _signatures() -> _Signatures:
    """Of the indices and the scalar tiles that have been made from thread numbers."""
    known: dict[Var | Register, _Signature] = dict(_thread_numbers().items())
    scalars, shape = kernel().scalars, (kernel().warps, kernel().target.warp_size)
    known |= {register: each for register, each in kernel().fetched_scalars.items() if each.shape == shape}

    def note(result: Var | Register, signature: _Signature | None) -> None:
        if signature is not None and (isinstance(result, Var) or result in scalars):
            known[result] = signature

    for op in _ops_so_far():
        if isinstance(op, ops.Let | ops.Assign):
            note(op.variable, _signature(op.value, known))
        elif isinstance(op, ops.For):
            note(op.variable, _signature(op.start, known))
        elif isinstance(op, ops.ReadIndex):
            note(op.variable, known.get(op.source))
        elif isinstance(op, ops.Load) and op.register in scalars:
            note(op.register, _signature(op.access.offset, known))
        elif isinstance(op, ops.Compute):
            for step in (step for step in op.steps if step.result.register in scalars):
                note(step.result.register, _of_several(_signature(operand, known) for operand in step.operands))
    return known


def note_scalar(tile: TileBase, holders: TileDistribution) -> None:
    """For a scalar that has one value in each set of threads that hold copies."""
    warps, lanes = _thread_numbers().values()
    signature = _of_several(np.broadcast_to(at, warps.shape) for at in holders.coordinates(warps, lanes, 0))
    assert signature is not None
    kernel().fetched_scalars[register_of(tile)] = signature


def _signature_of_place(place: Iterable[object]) -> _Signature:
    shared = {*kernel().host_variables, *kernel().block_ids}
    doubtful = [
        each
        for each in place
        if (isinstance(each, Expr) and not each.variables <= shared)
        or (isinstance(each, TileBase) and each.distribution is None)
    ]
    known = _signatures() if doubtful else {}
    signature = _of_several(_signature(each, known) for each in doubtful)
    return np.zeros((kernel().warps, kernel().target.warp_size), int) if signature is None else signature


def differs_between_threads(indices: Iterable[Index]) -> bool:
    """Whether thread numbers have gone into them."""
    return bool(_signature_of_place(indices).any())


def _may_be_running() -> np.ndarray:
    """For each [warp, lane], whether the branches and exits on thread numbers let it reach this line."""
    numbers = _thread_numbers()
    running = np.ones((kernel().warps, kernel().target.warp_size), bool)
    for condition in conditions_here():
        if variables(condition) <= numbers.keys():
            running &= evaluate(condition, numbers) != 0
    return running


def has_copies(distribution: TileDistribution) -> bool:
    warps, lanes, _ = digits_of(distribution)
    return any(digit.axis is None and digit.size > 1 for digit in (*warps, *lanes))


def holders_of(
    distribution: TileDistribution | None, place: Iterable[object], is_atomic: bool, counts_warps: bool = False
) -> TileDistribution:
    """A distribution in which the threads that make one store between them hold copies.

    Threads are told apart by the indices in `place`, and by a branch that lets in only one warp, or one lane of each.
    With `counts_warps`, those lanes of different warps are told apart too.
    """
    source = distribution or TileDistribution((1,), [Digit(kernel().warps)], [Digit(kernel().target.warp_size)], [])
    if not has_copies(source):
        return source
    running, signature = _may_be_running(), _signature_of_place(place)
    are_lanes_apart = running.sum(1).max() <= 1
    are_warps_apart = running.any(1).sum() <= 1 or (are_lanes_apart and counts_warps)
    names_lanes = bool((signature != signature[:, :1]).any())
    are_warps_apart |= is_atomic and names_lanes  # `thread_id() % 4` names no warp, and yet each thread is meant
    may_mean_lanes = distribution is None and not (names_lanes or are_lanes_apart or kernel().has_asked_for_warp)
    if is_atomic and may_mean_lanes and signature.any():
        refuse(
            "these coordinates come from the thread's number, but are the same throughout a warp of "
            f"{kernel().target}. For an update in each thread, pass a tile with an element for each; for one in each "
            "warp, use lang.warp_id()."
        )

    # Each digit that tells no copies apart any more gets an axis of its own.
    lengths = list(source.lengths)
    warps, lanes, slots = map(list, digits_of(source))
    for axis, (digits, are_apart) in enumerate([(warps, are_warps_apart), (lanes, are_lanes_apart)]):
        by_digits = np.moveaxis(signature, axis, 0).reshape(*(digit.size for digit in digits), -1)
        for at, digit in enumerate(digits):
            if digit.axis is None and (are_apart or (by_digits != by_digits.take([0], at)).any()):
                digits[at] = Digit(digit.size, len(lengths), 1)
                lengths.append(digit.size)
    return TileDistribution(lengths, warps, lanes, slots)
