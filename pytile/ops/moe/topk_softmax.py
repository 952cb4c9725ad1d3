"""The router's choice: a softmax over the experts, and its k largest."""

from collections.abc import Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.dtypes import is_float
from pytile.ops.moe.flat_axes import bind_flat_axes
from pytile.ops.moe.topk_softmax_backward import TopkSoftmaxBackward

_MOST_EXPERTS = 8192  # a row stays in registers
_THREADS = 256
_PER_THREAD = 8  # logits, where that leaves a row inside a warp. More would save shuffles, and lengthen each round
_MOST_PER_LANE = 16  # logits, beyond which the whole block shares a row, at the price of barriers
_TAKEN = _MOST_EXPERTS  # stands for the number of an expert that is chosen already, and so loses every tie


def _threads_per_row(experts: int, lanes: int) -> int:
    if experts > lanes * _MOST_PER_LANE:
        return _THREADS
    return min(lanes, 1 << ((experts - 1) // _PER_THREAD).bit_length())


def _row_distribution(length: int, threads: int, vector: int, lanes: int) -> lang.TileDistribution:
    """Rows of `length` or more, each shared by `threads` neighbours. Those hold the same row whatever its length."""
    row_lanes = min(threads, lanes)
    row_warps = threads // row_lanes
    down = [_THREADS // lanes // row_warps, lanes // row_lanes]
    along = [-(-length // (threads * vector)), row_warps, row_lanes, vector]
    return lang.make_tile_distribution([down, along], [[(1, 0), (2, 1)], [(1, 1), (2, 2)]], [(2, 0), (2, 3)])


def _choose_largest(logits: lang.Tile, k: int, ranked: lang.TileDistribution) -> tuple[lang.Tile, lang.Tile]:
    """Each row's k largest logits, followed by -inf, and their columns."""
    remaining = +logits
    candidates = +lang.tile_coordinates(logits)[1]
    largest, ids = lang.make_tile(ranked, logits.dtype, -np.inf), lang.make_tile(ranked, "int32", 0)
    _, ranks = lang.tile_coordinates(ids)
    for rank in lang.range(k):
        best = lang.reduce(remaining, "max", 1, keepdims=True)
        # `argmax` would find a chosen expert again once only -inf is left. The padding loses by its higher numbers.
        is_best = (remaining == best) | (remaining != remaining)
        expert = lang.reduce(lang.where(is_best, candidates, _TAKEN), "min", 1, keepdims=True)
        largest.assign(lang.where(ranks == rank, best, largest))
        ids.assign(lang.where(ranks == rank, expert, ids))
        is_chosen = candidates == expert
        remaining.assign(lang.where(is_chosen, -np.inf, remaining))
        candidates.assign(lang.where(is_chosen, _TAKEN, candidates))
    return largest, ids


@attrs.frozen(repr=False)
class TopkSoftmax(pt.Operator):
    """`route(logits)` gives `(weights, ids)`: the `k` largest of the softmax along the last axis, largest first.

    Experts are ranked by their logits. The lowest of equals comes first, and NaN is largest. `renormalize` divides a
    token's weights by their sum. The weights are float32 and the ids int32; either may be passed, to be written.
    """

    k: int = attrs.field(converter=fields.plain, validator=fields.at_least(1))
    renormalize: bool = attrs.field(default=False, converter=fields.plain, validator=fields.flag)

    operand_names = ("logits",)
    kernel_name = "topk_softmax"
    exports_other_sizes = True

    def backward(self) -> TopkSoftmaxBackward:
        """The spec for the gradient of the logits."""
        return TopkSoftmaxBackward(renormalize=self.renormalize, target=self.target)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["logits"], optional=["weights", "ids"])
        logits = given.array("logits")
        if not is_float(logits.dtype):
            raise pt.SpecError(f"logits is {logits.dtype}; convert it to a float type, such as float32.")
        if not logits.shape:
            raise pt.SpecError("logits has no axes; pass [..., experts].")
        leading, experts = logits.shape[:-1], given.specialize(logits.shape[-1])
        if self.k > experts:
            raise pt.SpecError(
                f"k={self.k}, but logits has the shape {logits.shape}, whose last axis holds {experts} experts; "
                "k may be no more than that."
            )
        if experts > _MOST_EXPERTS:
            raise pt.SpecError(
                f"logits has the shape {logits.shape}, whose last axis holds {experts} experts; "
                f"there may be {_MOST_EXPERTS} at most."
            )
        weights = given.result("weights", pt.TensorSpec((*leading, self.k), "float32"))
        ids = given.result("ids", pt.TensorSpec((*leading, self.k), "int32"))
        sizes, strides = bind_flat_axes("tokens", leading, [logits, weights, ids])
        views = {
            "logits": pt.View(logits, [*sizes, experts], [*strides[0], logits.used_strides[-1]]),
            "weights": pt.View(weights, [*sizes, self.k], [*strides[1], weights.used_strides[-1]], "output"),
            "ids": pt.View(ids, [*sizes, self.k], [*strides[2], ids.used_strides[-1]], "output"),
        }
        return pt.Binding(sizes, views, {"weights": weights, "ids": ids})

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        return {}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        last = len(symbols.sizes)
        logits, weights, ids = (symbols.views[name].merge(range(last), [last]) for name in ("logits", "weights", "ids"))
        tokens, experts = logits.shape
        assert isinstance(experts, int)
        program.require_at_most(tokens, pt.MAX_SIZE, f"there are {{}} tokens, and {pt.MAX_SIZE} may be; split them.")
        lanes = program.target.warp_size
        threads = _threads_per_row(experts, lanes)
        vector = min(lang.vector_bytes(logits, 1) // logits.dtype.itemsize, _PER_THREAD)
        loaded = _row_distribution(experts, threads, vector, lanes)
        ranked = _row_distribution(self.k, threads, 1, lanes)
        rows = _THREADS // threads

        with program.launch(self.kernel_name, [lang.ceil_div(tokens, rows)], _THREADS // lanes):
            origin = (rows * lang.block_id(), 0)
            narrow = lang.load_tile(lang.make_tile_window(logits, loaded.lengths, origin, loaded))
            # Not by `fill`, since some floats of 8 bits have no -inf.
            row = lang.where(lang.tile_coordinates(narrow)[1] < experts, +narrow, -np.inf)
            largest, chosen = _choose_largest(row, self.k, ranked)
            peak = lang.reduce(largest, "max", 1, keepdims=True)
            powers = lang.exp(largest - peak)
            total = lang.reduce(powers if self.renormalize else lang.exp(row - peak), "sum", 1, keepdims=True)
            lang.store_tile(lang.make_tile_window(weights, ranked.lengths, origin), powers / total)
            lang.store_tile(lang.make_tile_window(ids, ranked.lengths, origin), chosen)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> tuple[np.ndarray, ...]:
        logits = np.asarray(values["logits"], np.float64)
        ids = np.lexsort((-logits, ~np.isnan(logits)))[..., : self.k]
        with np.errstate(invalid="ignore"):
            powers = np.exp(logits - logits.max(-1, keepdims=True))
            chosen = np.take_along_axis(powers, ids, -1)
            weights = chosen / (chosen if self.renormalize else powers).sum(-1, keepdims=True)
        return weights, ids.astype(np.int32)
