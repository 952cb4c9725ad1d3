"""Hopper's fast way out, by TMA: a producer prefetches the epilogue's inputs, and each warp stores its own rows."""

import contextlib
import math
from collections.abc import Iterator

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import WorkItem

WARP_ROWS = 16
BOX_COLUMNS = 64
SLOTS = 2  # four are no faster
MOST_PREFETCHED_BYTES = 32 * 1024  # in a slot


def slice_of(shape: TileGemmShape, chain: ep.EpilogueChainer | None = None) -> tuple[int, int]:
    columns = shape.block_tile[1]
    ops = chain.ops if chain else ()
    takes_whole_rows = any(isinstance(op, BulkStoreOp) and op.takes_whole_rows for op in ops)
    return WARP_ROWS * shape.num_warps, columns if takes_whole_rows else math.gcd(BOX_COLUMNS, columns)


def _panels(box: tuple[int, int], view: lang.TensorView) -> lang.TensorDescriptor:
    """The layout in which TMA copies a box of the view."""
    return lang.make_panel_lds_descriptor(box, view.dtype.itemsize, lang.contiguous_axis(view) or 0)


@attrs.frozen
class BulkStoreOp(ep.EpilogueOp):
    """Rounds the slice into LDS for TMA to store. Each warp has its own `buffers` boxes, so none waits for another.

    With `takes_whole_rows` a slice is as wide as the tile, and is cut into wide boxes whether or not they divide it.
    TMA knows no group's end. So with `is_grouped`, a warp whose rows pass that end stores them from its registers.
    """

    buffers: int
    takes_whole_rows: bool = False
    is_grouped: bool = False

    def declare_lds(self, shape: ep.SliceShape) -> dict[str, int]:
        rows, columns = shape.lengths
        return {"boxes": self.buffers * rows * min(BOX_COLUMNS, columns) * shape.out_dtype.itemsize}

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        rows, columns = ctx.out_window.lengths
        lefts = range(0, columns, BOX_COLUMNS)
        count = ctx.num_access * len(lefts)
        for number, left in enumerate(lefts, ctx.access * len(lefts)):
            lengths = (rows, min(BOX_COLUMNS, columns - left))
            part = ctx.tile if len(lefts) == 1 else lang.slice_tile(ctx.tile, (0, left), lengths)
            self._store(ctx, ctx.out_window.at((0, left), lengths), part, number, count)
        ctx.note_store()

    def _store(self, ctx: ep.EpilogueContext, out: lang.TileWindow, part: lang.Tile, number: int, count: int) -> None:
        """One of the tile's `count` parts, of which each warp has a box."""
        warps = lang.num_warps()
        box, widest = (WARP_ROWS, out.lengths[1]), (WARP_ROWS, min(BOX_COLUMNS, ctx.out_window.lengths[1]))
        boxes = ctx.allocate_lds(_panels(widest, out.view), out.dtype, "e", warps * self.buffers)
        stage = boxes.stage(number % self.buffers * warps + lang.warp_id())
        own = lang.make_tile_window(stage.with_descriptor(_panels(box, out.view)), box)
        rounded = lang.cast_tile(part, out.dtype)
        if number >= self.buffers or not ctx.is_only_tile:
            # A tile's first part follows the last one's last, which had this box unless the boxes went round evenly.
            was_used_last = number == 0 and count % self.buffers != 0
            with lang.when(lang.lane_id() == 0):
                lang.wait_group("bulk", 0 if was_used_last else self.buffers - 1)
            lang.warp_sync()
        lang.store_warp_boxes(own, rounded)
        lang.fence_async_proxy()
        lang.warp_sync()
        own_rows = out.at((lang.warp_id() * WARP_ROWS, 0), box)
        rows_left = out.view.shape[1] - own_rows.origin[1]
        with lang.when(lang.lane_id() == 0):
            with lang.when(rows_left >= WARP_ROWS) if self.is_grouped else contextlib.nullcontext():
                lang.bulk_store(own_rows, own)
            if count > self.buffers or not ctx.is_only_tile or number + 1 == count:
                lang.commit_group("bulk")
        if self.is_grouped:
            with lang.when((rows_left > 0) & (rows_left < WARP_ROWS)):
                lang.store_tile(out, rounded)


@attrs.frozen
class Prefetched:
    """An input of the epilogue that TMA brings."""

    view: lang.TensorView
    box: tuple[int, int]  # a slice, but of length 1 along an axis on which the input repeats

    @property
    def is_matrix(self) -> bool:
        return min(self.box) > 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.box) * self.view.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Its bytes in a slot."""
        return lang.ceil_div(self.nbytes, 128) * 128


def _box(view: lang.TensorView, lengths: tuple[int, int]) -> tuple[int, int] | None:
    """What a slice needs of an input; None if TMA cannot bring that."""
    axes = lang.strided_axes(view)
    if axes is None:
        return None
    repeats = [all(isinstance(stride, int) and stride == 0 for _, stride in axis) for axis in axes]
    box = (1 if repeats[1] else lengths[0], 1 if repeats[2] else lengths[1])
    return None if lang.why_no_bulk_copy(view, box) else box


def prefetchable(problem: GemmProblem, lengths: tuple[int, int]) -> dict[str, Prefetched]:
    """The inputs that TMA can bring: all such vectors, and matrices for as long as they fit in a slot."""
    found = {}
    free_bytes = MOST_PREFETCHED_BYTES
    for name, view in problem.inputs.items():
        box = _box(view, lengths)
        if box is None:
            continue
        wanted = Prefetched(view, box)
        if not wanted.is_matrix:
            found[name] = wanted
        elif wanted.nbytes <= free_bytes:
            found[name] = wanted
            free_bytes -= wanted.nbytes
    return found


class InputRing:
    """The slices of the epilogue's inputs, in the order in which the consumers take them."""

    def __init__(self, inputs: dict[str, Prefetched], shape: TileGemmShape, has_many_items: bool) -> None:
        self._inputs = inputs
        self._has_many_items = has_many_items
        self._lengths = slice_of(shape)
        self._across = shape.block_tile[1] // self._lengths[1]
        self._count = shape.block_tile[0] // self._lengths[0] * self._across
        self._lds = {}
        # The largest first, which loses the least to alignment.
        for name, wanted in sorted(inputs.items(), key=lambda pair: -pair[1].nbytes):
            self._lds[name] = lang.allocate_lds(_panels(wanted.box, wanted.view), wanted.view.dtype, name, SLOTS)
        self._ring = lang.Ring("inputs", SLOTS, writers=1, readers=shape.num_warps)

    def produce(self, item: WorkItem) -> None:
        batch, top, left = item.origin
        height, width = self._lengths
        reuses_slots = self._has_many_items or self._count > SLOTS
        for access in lang.range(self._count, name="access"):
            use = item.round * self._count + access
            row, forwards = access // self._across, access % self._across
            column = lang.where(row % 2 == 0, forwards, self._across - 1 - forwards)
            slot = self._ring.acquire(use) if reuses_slots else use
            full = self._ring.commit(use, sum(wanted.nbytes for wanted in self._inputs.values()))
            origin = (batch, top + row * height, left + column * width)
            for name, wanted in self._inputs.items():
                source = lang.make_tile_window(wanted.view, wanted.box, origin)
                destination = lang.make_tile_window(self._lds[name].stage(slot), wanted.box)
                lang.bulk_load(destination, source, full, streaming=wanted.is_matrix)

    def _window(self, name: str, slot: lang.Index) -> lang.TileWindow:
        """A whole slice, in which a vector repeats."""
        steps = [
            lang.make_embed_transform([length], [1 if held > 1 else 0])
            for length, held in zip(self._lengths, self._inputs[name].box)
        ]
        view = self._lds[name].stage(slot).transform(steps, [[0], [1]], [[0], [1]])
        return lang.make_tile_window(view, self._lengths)

    @contextlib.contextmanager
    def consume(self, round: lang.Index, access: int) -> Iterator[dict[str, lang.TileWindow]]:
        use = round * self._count + access
        slot = self._ring.wait(use)
        yield {name: self._window(name, slot) for name in self._inputs}
        if self._has_many_items or access + SLOTS < self._count:
            lang.warp_sync()
            self._ring.release(use)
