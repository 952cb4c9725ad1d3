"""Tensor contraction: a GEMM whose batch, M, N and K each merge any number of strided axes."""

import math
import string
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import attrs
import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.axes import runs, step_of
from pytile.ops.subscripts import label_axes, split_subscripts

_LARGEST_BOX = 256  # elements along one axis of a TMA box
# The batch, M, N and K, each with the arrays that have its labels.
_ARRAYS_OF_GROUP = {"g": ("a", "b", "out"), "m": ("a", "out"), "n": ("b", "out"), "k": ("a", "b")}
_GROUPS_OF_OPERAND = {"a": "gmk", "b": "gnk"}  # any other array has those of the result
_Strides = Mapping[str, Mapping[str, int | None]]  # by array and label


class _AxisCounts(NamedTuple):
    """How many axes are left in each group after merging."""

    g: int
    m: int
    n: int
    k: int


class _MergedAxis(NamedTuple):
    axis: str | int  # as a view has it
    fastest_label: str  # whose stride it has


def _check_subscripts(spec: object, field: object, subscripts: str) -> None:
    split_subscripts(subscripts, 2)


def _label_runs(group: str, sizes: Mapping[str, int], strides: _Strides) -> list[list[str]]:
    """A group's labels as they lie in memory, in runs that all the arrays can merge."""
    arrays = _ARRAYS_OF_GROUP[group]
    labels = [label for label in sizes if arrays == tuple(name for name in ("a", "b", "out") if label in strides[name])]
    contiguous = [name for name in arrays if any(strides[name][label] == 1 for label in labels)]
    leader = strides[contiguous[0] if contiguous else arrays[-1]]
    labels.sort(key=lambda label: step_of(leader[label]), reverse=True)
    # If all have the length 1, one stays, so that the kernel can serve other lengths too.
    return runs(labels, sizes, list(strides.values())) or [[label] for label in labels[:1]]


def _operand_view(
    layout: pt.ArrayLayout, labels: Sequence[str], result: Sequence[str], sizes: Mapping[str, int]
) -> pt.View:
    """A repeated label walks a diagonal. Along a summed label that it lacks, an operand repeats."""
    strides: dict[str, int | None] = {label: 0 for label in sizes if label in labels or label not in result}
    for label, stride in zip(labels, layout.used_strides):
        if layout.is_empty or sizes[label] == 1:
            strides[label] = None
        else:
            strides[label] = (strides[label] or 0) + (stride or 0)
    return pt.View(layout, strides.keys(), strides.values())


@attrs.frozen(repr=False)
class BatchedContraction(pt.GemmOperator):
    """`contraction(a, b)` is a two-operand `numpy.einsum`, and then the epilogue."""

    subscripts: str = attrs.field(validator=_check_subscripts)

    operand_names = ("a", "b")
    kernel_name = "contraction"
    realigns_by_default = True

    @classmethod
    def from_ranks(cls, *, g: int, m: int, n: int, k: int, **fields: object) -> Self:
        """In ck_tile's order: A is [G..., M..., K...], B is [G..., N..., K...] and the result is [G..., M..., N...]."""
        ranks = (g, m, n, k)
        if not all(pt.fields.is_int(rank) and rank >= 0 for rank in ranks) or sum(ranks) > len(string.ascii_letters):
            raise pt.SpecError(
                f"from_ranks got {g=}, {m=}, {n=} and {k=}; each counts axes, and there may be 52 in all."
            )
        letters = iter(string.ascii_letters)
        gs, ms, ns, ks = ("".join(next(letters) for _ in range(rank)) for rank in ranks)
        return cls(f"{gs}{ms}{ks},{gs}{ns}{ks}->{gs}{ms}{ns}", **fields)  # type: ignore[arg-type]  # validators check

    def describe_geometry(self, first: pt.ArrayLayout, second: pt.ArrayLayout, given: pt.Arguments) -> pt.GemmGeometry:
        (a_labels, b_labels), result = label_axes(self.subscripts, self.operand_names, (first.shape, second.shape))
        if not all(label.isalpha() or label in result for label in a_labels + b_labels):
            raise pt.SpecError(
                f"the result of {self.subscripts!r} lacks the operands' '...'; add it, or name those axes."
            )
        sizes: dict[str, int] = {}
        for labels, layout in ((a_labels, first), (b_labels, second)):
            for label, size in zip(labels, layout.shape):
                known = sizes.get(label, 1)
                broadcasts = known == 1 or size == 1 or known == size
                if not broadcasts or size != layout.shape[labels.index(label)]:  # a diagonal must be square
                    raise pt.SpecError(
                        f"a has the shape {first.shape} and b has {second.shape}, so the axis {label!r} of "
                        f"{self.subscripts!r} is both {known} and {size}; make them equal."
                    )
                sizes[label] = size if known == 1 else known
        return pt.GemmGeometry(
            sizes=sizes,
            operands={
                "a": _operand_view(first, a_labels, result, sizes),
                "b": _operand_view(second, b_labels, result, sizes),
            },
            result_shape=[sizes[label] for label in result],
            result_axes=result,
            row_axes=[axis for axis, label in enumerate(result) if label not in b_labels],
            column_axes=[axis for axis, label in enumerate(result) if label not in a_labels],
        )

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        """Orders each group's axes as they lie in memory, and merges those that all the arrays can."""
        by_labels = super().bind_arguments(given)
        strides = {name: dict(zip(map(str, view.axes), view.strides)) for name, view in by_labels.views.items()}
        sizes, divisors = {}, {}
        merged: dict[str, list[_MergedAxis]] = {}
        for group in _ARRAYS_OF_GROUP:
            merged[group] = []
            for position, run in enumerate(_label_runs(group, by_labels.sizes, strides)):
                size = math.prod(by_labels.sizes[label] for label in run)
                # TMA's box may span a short inner axis, or lie within a long one, if the kernel knows which.
                is_inner = position > 0 and group != "g"
                if is_inner and size != 0 and _LARGEST_BOX % size == 0:
                    merged[group].append(_MergedAxis(given.specialize(size), run[-1]))
                    continue
                name = f"{group}{position}"
                sizes[name] = size
                divisors[name] = _LARGEST_BOX if is_inner else 1
                merged[group].append(_MergedAxis(name, run[-1]))
        views = {}
        for name, view in by_labels.views.items():
            axes = [axis for group in _GROUPS_OF_OPERAND.get(name, "gmn") for axis in merged[group]]
            own_strides = [strides[name].get(each.fastest_label) for each in axes]
            views[name] = pt.View(view.layout, [each.axis for each in axes], own_strides, view.role)
        counts = _AxisCounts(*(len(merged[group]) for group in "gmnk"))
        return attrs.evolve(by_labels, sizes=sizes, views=views, divisors=divisors, constants=counts)

    def view_matrices(self, views: Mapping[str, lang.TensorView], constants: Hashable) -> Iterable[pt.GemmMatrices]:
        assert isinstance(constants, _AxisCounts)
        counts = constants

        def merged(view: lang.TensorView, row_axes: int) -> lang.TensorView:
            first_column = counts.g + row_axes
            return view.merge(range(counts.g), range(counts.g, first_column), range(first_column, len(view.shape)))

        a, b = merged(views["a"], counts.m), merged(views["b"], counts.n)
        return [pt.GemmMatrices(a, b, lambda view: merged(view, counts.m))]

    def compute_product(self, values: Mapping[str, np.ndarray], geometry: pt.GemmGeometry) -> np.ndarray:
        return np.asarray(np.einsum(self.subscripts, values["a"], values["b"], optimize=True))
