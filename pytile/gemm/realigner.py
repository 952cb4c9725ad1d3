"""The copies that stand in for a GEMM's operands and result, and the launches that make them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index, Var, bounds, multiple_of, same
from pytile.gemm.copy_hints import Typical
from pytile.kernel.kind import NARROW_BYTES
from pytile.lang.trace import ProgramTrace, add_workspace
from pytile.lang.view import as_input, is_computed, simplified, start_of, tensor_of
from pytile.layout.affine import affine_form
from pytile.layout.transforms import packed_strides


class Liberties(NamedTuple):
    """What copies may change, as no part of the spec can tell."""

    axes: frozenset[str]  # those of "m", "n" and "k" that they may lengthen or reorder
    replaces_result: bool  # every element of it is sure to be stored


class Realigner:
    """What `GemmOperator.realign_arrays` asks for copies. They are launched before and after the products.

    `uses_tma` says that TMA will read the operands, and not the threads. `may_lengthen` has those of "m", "n" and "k"
    that a copy may fill up with zeros, as no part of the spec can tell.
    """

    def __init__(self, program: ProgramTrace, uses_tma: bool, liberties: Liberties, typical: Typical) -> None:
        self.uses_tma = uses_tma
        self.may_lengthen = liberties.axes
        self._replaces_result = liberties.replaces_result
        self._program = program
        self._typical = typical
        self._origins: dict[str, str] = {}  # the argument that each workspace stands in for
        self._of_arguments: list[lang.StridedCopy] = []
        self._of_copies: list[lang.StridedCopy] = []
        self._of_results: list[lang.StridedCopy] = []

    def copy_operand(self, view: lang.TensorView, lengths: Sequence[Index]) -> lang.TensorView:
        """A row-major array of these `lengths`, which holds the view, and zeros past its ends."""
        space = workspace_for(self, view, lengths)
        copy_before(self, view, space)
        return as_input(space)

    def copy_result(self, view: lang.TensorView, lengths: Sequence[Index]) -> lang.TensorView:
        """A row-major array of these `lengths`, whose first elements along each axis go to the view in the end."""
        if not self.is_overwritten(view):
            raise SpecError(f"copy_result got {view}, whose old contents count; ask is_overwritten(view) first.")
        space = workspace_for(self, view, lengths)
        written = lang.make_naive_tensor_descriptor(view.shape, packed_strides(lengths))
        copy_after(self, space.with_descriptor(written), view)
        return space

    def is_overwritten(self, view: lang.TensorView) -> bool:
        """Whether it is an output whose old contents do not count, so that a copy may stand in for it."""
        return self._replaces_result and tensor_of(view).role == "output"

    @staticmethod
    def is_aligned(view: lang.TensorView) -> bool:
        """Whether a strided view starts on a multiple of 16 bytes, and each of its strides is one too, or is 1."""
        axes = [part for parts in lang.strided_axes(view) or [] for part in parts]
        strides = [stride for length, stride in axes if not same(length, 1) and not same(stride, 1)]
        offsets = [offset for offset in (start_of(view), *strides) if not same(offset, 0)]
        is_off = any(multiple_of(offset) * view.dtype.itemsize % 16 for offset in offsets)
        return tensor_of(view).alignment % 16 == 0 and not is_off


def _origin(realigner: Realigner, view: lang.TensorView) -> str:
    return realigner._origins.get(tensor_of(view).name, tensor_of(view).name)


def workspace_for(
    realigner: Realigner, view: lang.TensorView, lengths: Sequence[Index], is_narrow: bool = False
) -> lang.TensorView:
    program, name = realigner._program, f"aligned_{_origin(realigner, view)}"
    if is_narrow:
        reason = f"the copy of {_origin(realigner, view)} takes {{}} bytes, and this kernel's must be under 1 GiB"
        nbytes = math.prod(lengths) * view.dtype.itemsize
        program.require_at_most(nbytes, NARROW_BYTES - 1, f"{reason}; make a plan for these sizes.")
    space = add_workspace(program, name, view.dtype, lengths, wide=not is_narrow)
    realigner._origins[tensor_of(space).name] = _origin(realigner, view)
    return space


def fits_a_buffer(realigner: Realigner, view: lang.TensorView, lengths: Sequence[Index]) -> bool:
    """Whether a copy of these `lengths`, which is the view with padded rows, can be reached through AMD's buffers."""
    if not realigner._program.target.has("buffer"):
        return False
    if bounds(math.prod(lengths) * view.dtype.itemsize)[1] < NARROW_BYTES:
        return True
    # A call whose copy might be too large has a hint for that. Any hints may be another call's, kept in a plan's spec.
    has_arguments_rows = (
        tensor_of(view).role != "workspace" and not is_computed(view) and isinstance(view.shape[-1], Var)
    )
    return has_arguments_rows and not realigner._typical.has_hints


def _slowest_first(view: lang.TensorView, typical: Typical) -> list[int] | None:
    """A view's axes as they lie in memory; None if that cannot be told."""
    form = affine_form(view.descriptor)
    if form is None:
        return None
    steps = [0 if axis is None else typical(step * form.strides[axis]) for *_, (_, axis, step) in form.dimensions]
    return sorted(range(len(steps)), key=lambda axis: -(abs(steps[axis]) or math.inf))


def _joined(source: lang.TensorView, destination: lang.TensorView) -> tuple[lang.TensorView, lang.TensorView]:
    """Neighbouring axes become one where both views run through them evenly, which proves wider accesses."""

    def join(view: lang.TensorView, groups: Sequence[Sequence[int]]) -> lang.TensorView:
        return simplified(view.merge(*groups))

    def are_one(axes: Sequence[int]) -> bool:
        if not all(same(source.shape[axis], destination.shape[axis]) for axis in axes):
            return False
        others = [axis for axis in range(len(source.shape)) if axis not in axes]
        found = [lang.strided_axes(join(view, [axes, others])) for view in (source, destination)]
        return all(each is not None and len(each[0]) == 1 for each in found)

    moving = [at for at, pair in enumerate(zip(source.shape, destination.shape)) if not all(same(n, 1) for n in pair)]
    groups: list[list[int]] = []
    for axis in moving:
        if groups and are_one([*groups[-1], axis]):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    groups = groups or [[]]
    groups[0] = [axis for axis in range(len(source.shape)) if axis not in moving] + groups[0]
    return join(source, groups), join(destination, groups)


def _strided_copy(source: lang.TensorView, destination: lang.TensorView, typical: Typical) -> lang.StridedCopy:
    source, destination = _joined(source, destination)
    shape = [typical(length) for length in destination.shape]
    orders = (_slowest_first(view, typical) for view in (source, destination))
    copy = lang.StridedCopy(source, destination, shape, *orders)

    # A tile that is fitted to a very long axis would lie mostly outside one of a few hundred elements.
    shortest = [typical.at_least(length) for length in destination.shape]
    if any(least < min(side, length) for least, side, length in zip(shortest, copy.choose_tile(), shape)):
        return attrs.evolve(copy, tile=attrs.evolve(copy, typical_shape=shortest).choose_tile())
    return copy


def _copies_from(realigner: Realigner, source: lang.TensorView) -> list[lang.StridedCopy]:
    return realigner._of_copies if tensor_of(source).role == "workspace" else realigner._of_arguments


def copy_before(realigner: Realigner, source: lang.TensorView, destination: lang.TensorView) -> None:
    _copies_from(realigner, source).append(_strided_copy(source, destination, realigner._typical))


def clear_before(realigner: Realigner, operand: lang.TensorView, ends: lang.TensorView) -> None:
    """Fills the `ends` of an operand's copy, a matrix of less than a vector in each row, with zeros."""
    nothing = operand.with_descriptor(lang.make_naive_tensor_descriptor((ends.shape[0], 0), (0, 1)))
    shape = (realigner._typical(ends.shape[0]), 16 // ends.dtype.itemsize)
    _copies_from(realigner, operand).append(lang.StridedCopy(nothing, ends, shape))


def copy_after(realigner: Realigner, source: lang.TensorView, destination: lang.TensorView) -> None:
    realigner._of_results.append(_strided_copy(source, destination, realigner._typical))


def typical_of(realigner: Realigner) -> Typical:
    return realigner._typical


def count_launches(realigner: Realigner) -> int:
    return len([copies for copies in (realigner._of_arguments, realigner._of_copies, realigner._of_results) if copies])


def count_copied(realigner: Realigner, view: lang.TensorView) -> int:
    """The elements that typically are written in all the copies of the view's argument."""
    copies = (*realigner._of_arguments, *realigner._of_copies, *realigner._of_results)
    own = [copy for copy in copies if _origin(realigner, copy.destination) == _origin(realigner, view)]
    return sum(math.prod(map(realigner._typical, copy.destination.shape)) for copy in own)


def _launch(realigner: Realigner, copies: Sequence[lang.StridedCopy], name: str) -> None:
    if copies:
        copies[0].launch(realigner._program, name, *copies[1:], auxiliary=True)


def launch_before(realigner: Realigner, name: str) -> None:
    _launch(realigner, realigner._of_arguments, f"{name}_realign")
    _launch(realigner, realigner._of_copies, f"{name}_realign_again")


def launch_after(realigner: Realigner, name: str) -> None:
    _launch(realigner, realigner._of_results, f"{name}_copy_back")
