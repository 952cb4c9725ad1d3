"""Folds batch axes into M where they all meet one B, so that a tile can span several short matrices.

    a [64, 197, 768] by b [768, 3072]    is seen as    a [1, 12608, 768] by b [768, 3072]

Strides are run-time values, so the fold is one too: the lengths become host expressions, which fold only where each
array's batches follow one another as its rows do. The kernel is the same either way, and accepts every stride.
Where the batches share A instead, they fold into N.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import attrs

from pytile import lang
from pytile.core.index import Index, all_of, same
from pytile.gemm.partitioners import GemmTile2DPartitioner
from pytile.gemm.pipelines.builtin import is_built_in
from pytile.gemm.settled import GemmFields
from pytile.gemm.ways import has_own_partitioner
from pytile.kernel.binding import MAX_SIZE
from pytile.kernel.symbols import Symbols
from pytile.lang.view import tensor_of
from pytile.layout.descriptor import StridedAxis, memory_axes_of


class Fold(NamedTuple):
    symbols: Symbols
    axis: str  # "m" or "n"
    length: Index  # of that axis, before
    batches: Index  # that are folded into it; 1 where the strides do not allow it


def _may_continue(batch_stride: Index, stride: Index) -> bool:
    """Whether the kind lets a batch start where the one before would have had its next row."""
    if isinstance(batch_stride, int) or same(stride, 0):
        return same(batch_stride, 0) and same(stride, 0)
    return True


def _folded(symbols: Symbols, shared: Collection[str], axis: str, positions: Mapping[str, int]) -> Fold | None:
    """`positions` says where the axis is in each view but the `shared` ones."""
    axes = {name: memory_axes_of(view.descriptor) for name, view in symbols.views.items()}
    before = axes["out"][positions["out"]].length
    length = before
    folds: Index = 1
    counts = []
    for batch in reversed(range(len(axes["out"]) - 2)):
        strides = {name: (axes[name][batch].stride, axes[name][at].stride) for name, at in positions.items()}
        is_shared = all(same(axes[name][batch].stride, 0) for name in shared)
        if not is_shared or not all(_may_continue(*pair) for pair in strides.values()):
            break

        # 1. Whether this batch axis folds, as those inside it have. Lone rows take the batch's stride for their own.
        count = axes["out"][batch].length
        fixed = all_of(outer == length * inner for outer, inner in strides.values() if isinstance(inner, int))
        free = all_of(outer == length * inner for outer, inner in strides.values() if not isinstance(inner, int))
        continues = fixed & (free | (length == 1))
        folds = folds & (continues | (count == 1) if batch > 0 else continues)
        steps = {
            name: inner if isinstance(inner, int) else lang.where(length == 1, outer, inner)
            for name, (outer, inner) in strides.items()
        }
        if tensor_of(symbols.views["out"]).wide:  # only then can there be too many rows
            folds = folds & (count <= MAX_SIZE // lang.maximum(length, 1))

        # 2. The new lengths.
        counts.append(lang.where(folds, count, 1))
        length = lang.minimum(length * counts[-1], MAX_SIZE)
        for name, own in axes.items():
            own[batch] = own[batch]._replace(length=lang.where(folds, 1, count))
            if name not in shared:
                own[positions[name]] = StridedAxis(length, steps[name])
    if not counts:
        return None
    views = {
        name: view.with_descriptor(lang.make_naive_tensor_descriptor(*zip(*axes[name])))
        for name, view in symbols.views.items()
    }
    sizes = {**symbols.sizes, "folded length": length}
    return Fold(attrs.evolve(symbols, views=views, sizes=sizes), axis, before, math.prod(counts))


def may_fold(spec: GemmFields) -> bool:
    """A user's pipeline or partitioner would see other tiles, and a 2-D grid is documented to have the batches."""
    has_own_pipeline = spec.pipeline is not None and not is_built_in(spec.pipeline)
    return not (has_own_pipeline or has_own_partitioner(spec) or isinstance(spec.partitioner, GemmTile2DPartitioner))


def fold_batches(symbols: Symbols, a: Collection[str], b: Collection[str], keeps_columns: bool) -> Fold | None:
    """The views named in `a` are [..., m, k], those in `b` [..., n, k], and the others [..., m, n].

    None if no call can fold.
    """
    batch = symbols.views["out"].shape[:-2]
    for view in symbols.views.values():
        if len(view.shape) != len(batch) + 2 or not all(map(same, view.shape, batch)):
            return None
    into_m = {name: -2 for name in symbols.views if name not in b}
    into_n = {name: -2 if name in b else -1 for name in symbols.views if name not in a}
    return _folded(symbols, b, "m", into_m) or (None if keeps_columns else _folded(symbols, a, "n", into_n))
