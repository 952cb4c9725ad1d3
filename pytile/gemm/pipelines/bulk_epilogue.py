"""Hopper's fast way out, by TMA: a producer prefetches the epilogue's inputs, and each warp stores its own rows."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.index import Index, same
from pytile.epilogue.runner import ChainArguments, slice_curve
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import WorkItem
from pytile.ir import ops
from pytile.lang.tile import view_as
from pytile.lang.trace import emit
from pytile.lang.window import window_access
from pytile.layout.descriptor import strided_axes
from pytile.layout.distribution import TileDistribution, digits_of

WARP_ROWS = 16
SLOTS = 2  # four are no faster
MOST_PREFETCHED_BYTES = 32 * 1024  # in a slot


def slice_of(shape: TileGemmShape) -> tuple[int, int]:
    return WARP_ROWS * shape.num_warps, math.gcd(64, shape.block_tile[1])


@attrs.frozen
class BulkStoreOp(ep.EpilogueOp):
    """Rounds the slice into LDS for TMA to store. Each warp has its own `buffers` boxes, so none waits for another."""

    buffers: int

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        out, warps = ctx.out_window, lang.num_warps()
        box = (WARP_ROWS, out.lengths[1])
        if "boxes" not in ctx._lds:
            layout = lang.make_panel_lds_descriptor(box, out.dtype.itemsize, lang.contiguous_axis(out.view) or 0)
            ctx._lds["boxes"] = lang.allocate_lds(layout, out.dtype, "e", warps * self.buffers)
        own = lang.make_tile_window(ctx._lds["boxes"].stage(ctx.access % self.buffers * warps + lang.warp_id()), box)
        rounded = lang.cast_tile(ctx.tile, out.dtype)
        if ctx.access >= self.buffers or not ctx._is_only_tile:
            # A tile's first slice follows the last one's last, which had this box unless the boxes went round evenly.
            uneven = ctx.access == 0 and ctx.num_access % self.buffers
            with lang.when(lang.lane_id() == 0):
                lang.wait_group("bulk", 0 if uneven else self.buffers - 1)
            lang.warp_sync()
        _, lane, slot = digits_of(rounded.distribution)
        rows = view_as(
            rounded,
            TileDistribution(
                box, [digit._replace(axis=None, stride=0) for digit in digits_of(rounded.distribution)[0]], lane, slot
            ),
        )
        store_own_copy(own, rows)
        lang.fence_async_proxy()
        lang.warp_sync()
        with lang.when(lang.lane_id() == 0):
            lang.bulk_store(out.at((lang.warp_id() * WARP_ROWS, 0), box), own)
            if ctx.access + 1 == ctx.num_access or ctx.num_access > self.buffers or not ctx._is_only_tile:
                lang.commit_group("bulk")
        out._history.append(("store", out.origin))
        ctx.tile = rounded


def store_own_copy(window: lang.TileWindow, tile: Any) -> None:
    """Like `store_tile`, but every warp writes, since each has a window of its own."""
    emit(ops.Store, tile._register, window_access(window, tile.distribution))


@attrs.frozen
class _Input:
    view: lang.TensorView  # as TMA sees it: an axis along which the input repeats has length 1
    box: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.box) * self.view.dtype.itemsize

    @property
    def pitch(self) -> int:
        return lang.ceil_div(self.nbytes, 128) * 128


def prefetchable(result: ChainArguments, lengths: tuple[int, int]) -> dict[str, _Input]:
    """The inputs that TMA can bring, for as long as they fit in a slot."""
    found: dict[str, _Input] = {}
    for name, view in result.arrays.items():
        axes = strided_axes(view.descriptor)
        if axes is None or view._memory.role != "input":  # type: ignore[union-attr]
            continue
        rows, columns = (1 if all(same(part.stride, 0) for part in axis) else n for axis, n in zip(axes[1:], lengths))
        wanted = _Input(view, (rows, columns))
        fits = (
            wanted.nbytes + sum(other.nbytes for other in found.values() if min(other.box) > 1) <= MOST_PREFETCHED_BYTES
        )
        if (fits or min(wanted.box) == 1) and lang.why_no_bulk_copy(view, wanted.box) is None:
            found[name] = wanted
    return found


class InputRing:
    """The slices of the epilogue's inputs, in the order in which the consumers take them."""

    def __init__(self, inputs: dict[str, _Input], shape: TileGemmShape, many_tiles: bool) -> None:
        self._many_tiles = many_tiles
        self._inputs, self._curve = inputs, slice_curve(shape.block_tile[:2], slice_of(shape))
        self._lds = {}
        for name, wanted in sorted(inputs.items(), key=lambda pair: -pair[1].nbytes):
            view = wanted.view
            layout = lang.make_panel_lds_descriptor(wanted.box, view.dtype.itemsize, lang.contiguous_axis(view) or 0)
            self._lds[name] = lang.allocate_lds(layout, view.dtype, name, SLOTS)
        self._ring = lang.Ring("inputs", SLOTS, writers=1, readers=shape.num_warps)

    def produce(self, item: WorkItem) -> None:
        batch, top, left = item.origin
        count, across = self._curve.num_access, self._curve.lengths[1] // self._curve.scalars_per_access[1]
        for access in lang.range(count, name="access"):
            use = item.round * count + access
            row, forwards = access // across, access % across
            column = lang.where(row % 2 == 0, forwards, across - 1 - forwards)
            height, width = self._curve.scalars_per_access
            slot = self._ring.acquire(use) if self._many_tiles or count > SLOTS else use
            full = self._ring.commit(use, sum(wanted.nbytes for wanted in self._inputs.values()))
            for name, wanted in self._inputs.items():
                source = lang.make_tile_window(
                    wanted.view, wanted.box, (batch, top + row * height, left + column * width)
                )
                destination = lang.make_tile_window(self._lds[name].stage(slot), wanted.box)
                lang.bulk_load(destination, source, full, streaming=min(wanted.box) > 1)

    @contextlib.contextmanager
    def consume(self, round: Index, access: int) -> Iterator[dict[str, lang.TileWindow]]:
        use, lengths = round * self._curve.num_access + access, self._curve.scalars_per_access
        slot, windows = self._ring.wait(use), {}
        for name, wanted in self._inputs.items():
            steps = [lang.make_embed_transform([n], [int(have > 1)]) for n, have in zip(lengths, wanted.box)]
            windows[name] = lang.make_tile_window(
                self._lds[name].stage(slot).transform(steps, [[0], [1]], [[0], [1]]), lengths
            )
        yield windows
        if self._many_tiles or access + SLOTS < self._curve.num_access:
            lang.warp_sync()
            self._ring.release(use)
