"""The gradient of the router's weights: that of a softmax, whose unchosen experts have no gradient of their own."""

from collections.abc import Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.dtypes import is_float
from pytile.ops.moe.flat_axes import bind_flat_axes
from pytile.ops.reductions.layouts import THREADS, power_of_two, row_numbers, spread, vector_of
from pytile.ops.reductions.matrix import load_padded

_PER_THREAD = 8  # logits, as long as there are threads enough


@attrs.frozen(kw_only=True, repr=False)
class TopkSoftmaxBackward(pt.Operator):
    """`backward(logits, ids, d_weights)` gives `d_logits`, which may be passed. Make it by `TopkSoftmax.backward()`."""

    renormalize: bool = attrs.field(default=False, converter=fields.plain, validator=fields.flag)

    operand_names = ("logits", "ids", "d_weights")
    kernel_name = "topk_softmax_backward"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(self.operand_names, optional=["d_logits"])
        logits, ids, d_weights = map(given.array, self.operand_names)
        if not logits.shape or not ids.shape or ids.shape[:-1] != logits.shape[:-1] or d_weights.shape != ids.shape:
            raise pt.SpecError(
                f"logits is {logits.shape}, ids is {ids.shape} and d_weights is {d_weights.shape}; pass "
                "[..., experts], [..., k] and [..., k]."
            )
        if not is_float(logits.dtype) or ids.dtype != np.int32 or not is_float(d_weights.dtype):
            raise pt.SpecError(
                f"logits is {logits.dtype}, ids is {ids.dtype} and d_weights is {d_weights.dtype}; pass floats, int32 "
                "and floats."
            )
        d_logits = given.result("d_logits", pt.TensorSpec(logits.shape, logits.dtype))
        layouts = {"logits": logits, "ids": ids, "d_weights": d_weights, "d_logits": d_logits}
        sizes, strides = bind_flat_axes("tokens", logits.shape[:-1], list(layouts.values()))
        views = {
            name: pt.View(
                layout,
                [*sizes, given.specialize(layout.shape[-1])],
                [*own, layout.used_strides[-1]],
                "output" if name == "d_logits" else "input",
            )
            for (name, layout), own in zip(layouts.items(), strides)
        }
        return pt.Binding(sizes, views, {"d_logits": d_logits})

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        last, lanes = len(symbols.sizes), program.target.warp_size
        names = (*self.operand_names, "d_logits")
        logits, ids, d_weights, d_logits = (symbols.views[name].merge(range(last), [last]) for name in names)
        tokens, experts = logits.shape[0], max(int(logits.shape[1]), 1)
        program.require_at_most(tokens, pt.MAX_SIZE, f"there are {{}} tokens, and {pt.MAX_SIZE} may be; split them.")
        threads, vector = min(power_of_two(experts // _PER_THREAD), THREADS), vector_of(logits, 1)
        tile = spread((THREADS // threads, threads), (1, -(-experts // (threads * vector))), vector, 1, lanes)

        with program.launch(self.kernel_name, [lang.ceil_div(tokens, tile.lengths[0])], THREADS // lanes):
            origin = tile.lengths[0] * lang.block_id(), 0
            row, own_tokens = (
                load_padded("max", lang.make_tile_window(logits, tile.lengths, origin, tile)),
                row_numbers(tile),
            )
            gradient, is_chosen = lang.make_tile(tile, row.dtype, 0), lang.make_tile(tile, "bool", False)
            for rank in lang.range(ids.shape[1]):
                is_this = lang.tile_coordinates(row)[1] == lang.gather(ids, own_tokens + origin[0], rank)
                gradient.assign(lang.where(is_this, lang.gather(d_weights, own_tokens + origin[0], rank), gradient))
                is_chosen.assign(is_chosen | is_this)
            powers = lang.exp(row - lang.reduce(row, "max", 1, keepdims=True))
            if self.renormalize:
                powers = lang.where(is_chosen, powers, 0.0)
            shares = powers / lang.reduce(powers, "sum", 1, keepdims=True)
            gradient = shares * (gradient - lang.reduce(shares * gradient, "sum", 1, keepdims=True))
            lang.store_tile(lang.make_tile_window(d_logits, tile.lengths, origin), gradient)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        logits, ids = np.asarray(values["logits"], np.float64), np.asarray(values["ids"]).astype(np.int64)
        gradient, counts = np.zeros(logits.shape), np.full(logits.shape, not self.renormalize)
        np.put_along_axis(gradient, ids, np.asarray(values["d_weights"]), -1)
        np.put_along_axis(counts, ids, True, -1)
        powers = np.exp(logits - logits.max(-1, keepdims=True)) * counts
        shares = powers / powers.sum(-1, keepdims=True)
        return shares * (gradient - (shares * gradient).sum(-1, keepdims=True))
