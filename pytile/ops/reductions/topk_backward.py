"""The gradient of a top-k: zeros, but at the chosen indices."""

from collections.abc import Iterable, Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.dtypes import is_float
from pytile.ops.moe.flat_axes import bind_flat_axes
from pytile.ops.reductions.layouts import THREADS, power_of_two, spread, vector_of

_TILE = 32 * THREADS  # elements of dx that a block writes


@attrs.frozen(kw_only=True, repr=False)
class TopKBackward(pt.Operator):
    """`backward(indices, d_values, length=n)` gives `dx`, whose rows have `n` elements. Make it by `TopK.backward()`.

    `dx` may be passed instead of `length`, to be written. A block writes `width` columns.
    """

    width: int | None = attrs.field(
        default=None, validator=fields.one_of(*(1 << bit for bit in range(_TILE.bit_length())))
    )

    operand_names = ("indices", "d_values")
    integer_names = ("length",)
    kernel_name = "topk_backward"
    tuned_fields = ("width",)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        has_dx = "dx" in given
        given.check_names([*self.operand_names, "dx" if has_dx else "length"], optional=["length", "dx"])
        indices, d_values = given.array("indices"), given.array("d_values")
        if not indices.shape or indices.shape != d_values.shape:
            raise pt.SpecError(f"indices is {indices.shape} and d_values is {d_values.shape}; pass [..., k] for both.")
        if indices.dtype not in (np.int32, np.int64) or not is_float(d_values.dtype):
            raise pt.SpecError(
                f"indices is {indices.dtype} and d_values is {d_values.dtype}; pass int32 or int64, and floats."
            )
        *leading, k = indices.shape
        length = given.integer("length") if "length" in given else (0, *given.array("dx").shape)[-1]
        if length < k:
            raise pt.SpecError(f"rows of {length} elements cannot hold {k} indices; pass the length of x's last axis.")
        dx = given.result("dx", pt.TensorSpec((*leading, length), d_values.dtype))
        sizes, strides = bind_flat_axes("rows", leading, [indices, d_values, dx])
        views = {
            "indices": pt.View(indices, [*sizes, "k"], [*strides[0], indices.used_strides[-1]]),
            "d_values": pt.View(d_values, [*sizes, "k"], [*strides[1], d_values.used_strides[-1]]),
            "dx": pt.View(dx, [*sizes, "columns"], [*strides[2], dx.used_strides[-1]], "output"),
        }
        return pt.Binding(sizes | {"k": k, "columns": length}, views, {"dx": dx})

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return {"columns": pt.Bucket(lang.minimum(symbols.sizes["columns"], _TILE))}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterable[Mapping[str, object]]:
        return [{"width": power_of_two(context.sizes["columns"])}]

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.width
        last, lanes = len(symbols.views["dx"].shape) - 1, program.target.warp_size
        indices, d_values, dx = (symbols.views[name].merge(range(last), [last]) for name in (*self.operand_names, "dx"))
        program.require_at_most(dx.shape[0], pt.MAX_SIZE, f"there are {{}} rows, and {pt.MAX_SIZE} may be; split them.")
        vector = min(vector_of(dx, 1), self.width)
        row_threads = min(self.width // vector, THREADS)
        threads = THREADS // row_threads, row_threads
        row_repeats = min(_TILE // self.width // threads[0], 4)
        zeros = spread(threads, (row_repeats, self.width // vector // row_threads), vector, 1, lanes)
        chosen = spread(threads, (row_repeats, 1), 1, 1, lanes)
        strips = lang.maximum(lang.ceil_div(dx.shape[1], self.width), 1)

        with program.launch(
            self.kernel_name, [lang.ceil_div(dx.shape[0], zeros.lengths[0]) * strips], THREADS // lanes
        ):
            top = lang.bounded(lang.block_id() // strips, 0, pt.MAX_SIZE // zeros.lengths[0]) * zeros.lengths[0]
            left = lang.block_id() % strips * self.width
            lang.store_tile(lang.make_tile_window(dx, zeros.lengths, (top, left), zeros), 0)
            lang.block_sync_lds()
            for first in lang.range(0, indices.shape[1], row_threads):
                windows = [
                    lang.make_tile_window(each, chosen.lengths, (top, first), chosen) for each in (indices, d_values)
                ]
                columns = lang.load_tile(windows[0], fill=-1)
                columns = lang.where((columns >= left) & (columns < left + self.width), columns, -1)
                lang.scatter(dx, lang.load_tile(windows[1]), lang.tile_coordinates(windows[0])[0], columns)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        dx = np.zeros(self.bind_arguments(given).results["dx"].shape)
        np.put_along_axis(dx, np.asarray(values["indices"]).astype(np.int64), np.asarray(values["d_values"]), -1)
        return dx
