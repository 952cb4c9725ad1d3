"""The operator that sorts a router's choices by expert."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields
from pytile.ops.moe.counting_sort import MOST_EXPERTS, sort_by_expert
from pytile.ops.moe.flat_axes import bind_flat_axes


@attrs.frozen(repr=False)
class MoeSorting(pt.Operator):
    """`sort(ids)` gives `(positions, ends)`: the flat positions of `ids`, stably by expert, and each expert's end.

    An id outside 0 to `experts - 1` belongs to no expert. Those come last, from `ends[-1]` on, so `positions` is always
    a permutation. Both results are int32; either may be passed, to be written.
    """

    experts: int = attrs.field(converter=fields.plain)

    operand_names = ("ids",)
    kernel_name = "moe_sorting"
    exports_other_sizes = True

    def __attrs_post_init__(self) -> None:
        if not fields.is_int(self.experts) or not 1 <= self.experts <= MOST_EXPERTS:
            raise pt.SpecError(f"MoeSorting: experts={self.experts!r}, but it must be an int from 1 to {MOST_EXPERTS}.")

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["ids"], optional=["positions", "ends"])
        ids = given.array("ids")
        if ids.dtype not in (np.int32, np.int64):
            raise pt.SpecError(f"ids is {ids.dtype}; convert it to int32 or int64.")
        count = math.prod(ids.shape)
        positions = given.result("positions", pt.TensorSpec((count,), "int32"))
        ends = given.result("ends", pt.TensorSpec((self.experts,), "int32"))
        sizes, (strides,) = bind_flat_axes("count", ids.shape, [ids])
        views = {
            "ids": pt.View(ids, sizes.keys(), strides),
            "positions": pt.View(positions, ["count"], role="output"),
            "ends": pt.View(ends, [self.experts], role="output"),
        }
        return pt.Binding(sizes | {"count": count}, views, {"positions": positions, "ends": ends})

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return {}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        views = symbols.views
        sort_by_expert(program, views["ids"], self.experts, views["positions"], views["ends"], name=self.kernel_name)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> tuple[np.ndarray, ...]:
        ids = np.asarray(values["ids"]).ravel()
        bins = np.where((ids >= 0) & (ids < self.experts), ids, self.experts).astype(np.int64)
        ends = np.bincount(bins, minlength=self.experts)[: self.experts].cumsum()
        return np.argsort(bins, kind="stable").astype(np.int32), ends.astype(np.int32)
