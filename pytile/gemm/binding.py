"""Binds the arrays and numbers that a GEMM's epilogue and its operands' functions ask for."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import attrs

from pytile import epilogue as ep
from pytile.core.dtypes import DType
from pytile.core.errors import SpecError
from pytile.epilogue.chainer import before_narrowing, narrowing_of, result_dtype_of, slice_multiple_of
from pytile.epilogue.keywords import has_own_shape
from pytile.gemm.geometry import GemmGeometry, as_result_type, bind_shaped_array, own_geometry
from pytile.kernel.arguments import Arguments, per_group_layout
from pytile.kernel.binding import ArrayLayout, View, broadcast_strides

RESULT_COLUMNS = "result_columns"  # the size's name, where an op narrows the sums
ArrayBinder = Callable[[GemmGeometry, ep.Keyword, str, ArrayLayout], View]


def names_given(keyword: ep.Keyword, given: Arguments) -> Sequence[str]:
    """The call's arrays and numbers for one keyword."""
    if keyword.name not in given:
        return []
    if keyword.use != "inputs":
        return [keyword.name]
    if not given.is_list(keyword.name):
        raise SpecError(f"the epilogue takes *{keyword.name}, so pass a list, as in {keyword.name}=[d0, d1].")
    return given.items_of(keyword.name)


def narrowed(sums: GemmGeometry, chain: ep.EpilogueChainer) -> GemmGeometry:
    """The geometry of the result, from that of the sums."""
    parts = narrowing_of(chain).parts
    if parts == 1:
        return sums
    op = chain.ops[len(before_narrowing(chain).ops)].chain_label
    rank = len(sums.result_shape)
    if [axis % rank for axis in sums.column_axes] != [rank - 1]:
        raise SpecError(
            f"{op} makes one column from {parts}, but this result has no last axis of columns; pass a matrix."
        )
    *others, columns = sums.result_shape
    if columns % parts != 0:
        raise SpecError(
            f"{op} makes one column from {parts}, but the product has {columns}; give b a multiple of {parts} columns."
        )
    return attrs.evolve(
        sums,
        sizes={**sums.sizes, RESULT_COLUMNS: columns // parts},
        result_shape=(*others, columns // parts),
        result_axes=(*sums.result_axes[:-1], RESULT_COLUMNS),
        result_strides=None,
    )


def needs_blocks(chain: ep.EpilogueChainer) -> bool:
    """Whether an op looks across the result's neighbouring elements, or has an array with a shape of its own."""
    return slice_multiple_of(chain) != (1, 1) or any(map(has_own_shape, chain.keywords().values()))


def fixed_result_type(chain: ep.EpilogueChainer, out_dtype: DType | None, given: Arguments) -> DType | None:
    """The spec's `out_dtype`, or the one that an op declares."""
    declared = as_result_type(result_dtype_of(chain))
    if declared is None:
        return out_dtype
    passed = given.array("out", any_dtype=True, wrapped=True).dtype if "out" in given else None
    for name, dtype in (("out_dtype", out_dtype), ("out", passed)):
        if dtype is not None and dtype != declared:
            raise SpecError(f"the epilogue makes the result {declared}, but {name} is {dtype}; leave {name} out.")
    if "out" in chain.keywords() and chain.keywords()["out"].use == "update":
        raise SpecError(f"the epilogue makes codes of {declared}, which cannot be combined with old ones; use 'set'.")
    return declared


def of_one_group(geometry: GemmGeometry) -> GemmGeometry:
    """What an array of a `PerGroup` is bound by, but for its first axis."""
    shape, axes = geometry.result_shape[-2:], geometry.result_axes[-2:]
    return attrs.evolve(geometry, result_shape=shape, result_axes=axes, row_axes=(0,), column_axes=(1,))


def without_first_axis(layout: ArrayLayout) -> ArrayLayout:
    return layout._replace(shape=layout.shape[1:], strides=layout.strides[1:])


def _bind_per_group(
    bind: ArrayBinder, geometry: GemmGeometry, keyword: ep.Keyword, name: str, layout: ArrayLayout
) -> View:
    assert geometry.group_ends is not None
    ends = geometry.operands[geometry.group_ends]
    if layout.shape[0] != ends.layout.shape[0]:
        raise SpecError(
            f"{name} is a pt.PerGroup of the shape {layout.shape}, but there are {ends.layout.shape[0]} groups; give "
            "its first axis that length."
        )
    if keyword.use in ("output", "update") and not keyword.reduces:
        raise SpecError(f"{name} is an output, which has the result's shape; pass it without pt.PerGroup.")
    each = bind(of_one_group(geometry), keyword, name, without_first_axis(layout))
    return View(layout, (*ends.axes, *each.axes), (layout.used_strides[0], *each.strides), each.role)


class BoundKeywords:
    """`views`, `scalars` and `sizes` grow as keywords are bound."""

    def __init__(self, given: Arguments, takes_wrappers: bool) -> None:
        self._given = given
        self._takes_wrappers = takes_wrappers
        self.views: dict[str, View] = {}
        self.scalars: list[str] = []
        self.sizes: dict[str, int] = {}

    def _arrays_of(self, keyword: ep.Keyword) -> list[str]:
        """Notes its numbers, and gives the names of its arrays."""
        arrays = []
        for name in names_given(keyword, self._given):
            if self._given.is_number(name) and keyword.use not in ("output", "update") and not has_own_shape(keyword):
                if name not in self.scalars:
                    self.scalars.append(name)
            elif name in self.views:
                raise SpecError(
                    f"the array {name} is asked for with two shapes: by an operand's function and another, or before "
                    "and after an op that narrows the result. Give each use a name of its own."
                )
            else:
                arrays.append(name)
        return arrays

    def bind_for_operand(
        self, keywords: Sequence[ep.Keyword], operand: ArrayLayout, see: Callable[[ArrayLayout], View]
    ) -> list[str]:
        """`see` binds an array of the operand's shape as the operand is. Gives the arrays' names."""
        names = [name for keyword in keywords for name in self._arrays_of(keyword)]
        for name in names:
            layout = self._given.array(name)
            strides = tuple(stride or 0 for stride in broadcast_strides(name, layout, operand.shape))
            spread = layout._replace(shape=operand.shape, strides=strides)
            self.views[name] = attrs.evolve(see(spread), layout=layout)
        return names

    def bind_for_epilogue(
        self, keywords: Mapping[str, ep.Keyword], geometry: GemmGeometry, bind: ArrayBinder
    ) -> list[str]:
        """Gives the arrays' names."""
        names = []
        for keyword in keywords.values():
            for name in self._arrays_of(keyword):
                layout = per_group_layout(self._given, name)
                if has_own_shape(keyword):
                    self.views[name] = self._bind_shaped(keyword, name, geometry)
                elif layout is not None and geometry.group_ends is not None:
                    self.views[name] = _bind_per_group(bind, geometry, keyword, name, layout)
                else:
                    layout = self._given.array(name, wrapped=self._takes_wrappers and not keyword.reduces)
                    self.views[name] = bind(geometry, keyword, name, layout)
                names.append(name)
        return names

    def _bind_shaped(self, keyword: ep.Keyword, name: str, geometry: GemmGeometry) -> View:
        if per_group_layout(self._given, name) is not None:
            raise SpecError(f"{name} has a row for each of the result's; pass it without pt.PerGroup.")
        layout = self._given.array(name, wrapped=not keyword.reduces)
        own = own_geometry(geometry, keyword, name, layout)
        self.sizes |= own.sizes
        return bind_shaped_array(own, keyword, name, layout)

    def list_in_place(self, names: Sequence[str], keywords: Mapping[str, ep.Keyword]) -> list[tuple[str, str]]:
        """Among arrays of the result's width, any input may be one of the outputs that have the result's shape."""
        shaped = [name for name, keyword in keywords.items() if has_own_shape(keyword)]
        plain = [name for name in names if per_group_layout(self._given, name) is None and name not in shaped]
        inputs = [name for name in plain if self.views[name].role == "input"]
        outputs = [name for name in plain if name not in inputs and not keywords[name].reduces]
        return list(itertools.product(inputs, ["out", *outputs]))


def keywords_by_width(chain: ep.EpilogueChainer) -> tuple[dict[str, ep.Keyword], dict[str, ep.Keyword]]:
    """Those of the ops before a narrowing one, and those of the rest."""
    wide = before_narrowing(chain)
    rest = ep.EpilogueChainer(chain.ops[len(wide.ops) :])
    if needs_blocks(wide):
        raise SpecError(
            f"the epilogue works on blocks before {rest.ops[0].chain_label}, where the sums are wider than the result; "
            "do that after it."
        )
    for name, keyword in wide.keywords().items():
        if keyword.reduces or name == "out":
            what = "stores the result" if name == "out" else f"reduces into {name}"
            raise SpecError(
                f"the epilogue {what} before {rest.ops[0].chain_label}, where the sums are wider than the result; do "
                "that after it, or keep the sums by ep.StoreOp(to=...)."
            )
    return wide.keywords(), rest.keywords()
