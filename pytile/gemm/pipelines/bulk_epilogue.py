"""Hopper's fast way out, by TMA: a producer prefetches the epilogue's inputs, and each warp stores its own rows."""

import contextlib
import math
from collections.abc import Iterator

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import GemmWork, WorkItem

WARP_ROWS = 16
BOX_COLUMNS = 64
_NARROW_COLUMNS = 16
SLOTS = 2  # four are no faster
MOST_PREFETCHED_BYTES = 32 * 1024  # in a slot


def slice_of(shape: TileGemmShape, problem: GemmProblem, chain: ep.EpilogueChainer | None = None) -> tuple[int, int]:
    columns = shape.block_tile[1] // problem.column_parts
    ops = chain.ops if chain else ()
    takes_whole_rows = any(isinstance(op, BulkStoreOp) and op.takes_whole_rows for op in ops)
    crosses_lds = problem.column_parts > 2 and not problem.is_in_halves  # with all its parts, as fp32
    widest = _NARROW_COLUMNS if crosses_lds else BOX_COLUMNS
    width = columns if takes_whole_rows else math.gcd(widest, columns)
    down, across = problem.slice_multiple
    if width % across:
        width = math.lcm(across, math.gcd(_NARROW_COLUMNS, columns))
    return math.lcm(WARP_ROWS * shape.num_warps, down), width


def _panels(box: tuple[int, int], view: lang.TensorView) -> lang.TensorDescriptor:
    """The layout in which TMA copies a box of the view."""
    return lang.make_panel_lds_descriptor(box, view.dtype.itemsize, lang.contiguous_axis(view) or 0)


def _lies_in_boxes(held: lang.TileDistribution) -> bool:
    """Whether each warp holds its own 16 rows, and each element once, as wgmma leaves them."""
    rows = held.table()[..., 0]
    is_held_once = rows.size == math.prod(held.lengths)
    return is_held_once and all((rows[warp] // WARP_ROWS == warp).all() for warp in range(held.warps))


@attrs.frozen
class BulkStoreOp(ep.EpilogueOp):
    """Rounds the slice into LDS for TMA to store. Each warp has its own `buffers` boxes, so none waits for another.

    With `takes_whole_rows` a slice is as wide as the tile, and is cut into wide boxes whether or not they divide it.
    TMA knows no group's end. So with `is_grouped`, a warp whose rows pass that end stores them from its registers.
    `stands_for` is the store of the user's chain that it replaces, and `box_dtype` that of its array. Where the chain
    `has_others`, they take the boxes in turn.
    """

    buffers: int
    takes_whole_rows: bool = False
    is_grouped: bool = False
    stands_for: ep.EpilogueOp | None = None
    box_dtype: lang.DType | None = None
    is_by_columns: bool = False  # such boxes are laid out in another way, and so are shared only with their like
    has_others: bool = False

    @property
    def chain_label(self) -> str:
        return self.stands_for.chain_label if self.stands_for else super().chain_label

    @property
    def _name(self) -> str:
        return self.stands_for.declare_keywords()[0].name if self.stands_for else "out"

    def declare_keywords(self) -> list[ep.Keyword]:
        return list(self.stands_for.declare_keywords()) if self.stands_for else []

    def declare_lds(self, shape: ep.SliceShape) -> dict[str, int]:
        rows, columns = shape.lengths
        dtype, width = self.box_dtype or shape.out_dtype, min(BOX_COLUMNS, columns)
        name = f"boxes of {width} {dtype}{' by columns' if self.is_by_columns else ''}"
        return {name: self.buffers * rows * width * dtype.itemsize}

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        window = ctx.out_window if self._name == "out" else ctx.aux_windows[self._name]
        assert ctx.tile.distribution is not None
        if not _lies_in_boxes(ctx.tile.distribution):  # an op has moved the elements
            lang.store_tile(window, ctx.tile)
            return
        rows, columns = window.lengths
        lefts = range(0, columns, BOX_COLUMNS)
        count = None if self.has_others else ctx.num_access * len(lefts)
        for left in lefts:
            lengths = (rows, min(BOX_COLUMNS, columns - left))
            part = ctx.tile if len(lefts) == 1 else lang.slice_tile(ctx.tile, (0, left), lengths)
            self._store(ctx, window.at((0, left), lengths), part, min(BOX_COLUMNS, columns), count)
        ctx.note_store(self._name)

    def _store(
        self, ctx: ep.EpilogueContext, out: lang.TileWindow, part: lang.Tile, widest: int, count: int | None
    ) -> None:
        """One of the tile's parts, of which each warp has a box. `count` is their number, if that is known."""
        warps, number = lang.num_warps(), ctx.take_turn("bulk store")
        box = WARP_ROWS, out.lengths[1]
        name = f"e_{widest}_{out.dtype}{'_by_columns' if self.is_by_columns else ''}" if self.has_others else "e"
        boxes = ctx.allocate_lds(_panels((WARP_ROWS, widest), out.view), out.dtype, name, warps * self.buffers)
        stage = boxes.stage(number % self.buffers * warps + lang.warp_id())
        own = lang.make_tile_window(stage.with_descriptor(_panels(box, out.view)), box)
        rounded = lang.cast_tile(part, out.dtype)
        if number >= self.buffers or not ctx.is_only_tile:
            # A tile's first part follows the last one's last, which had this box unless the boxes went round evenly.
            was_used_last = number == 0 and (count is None or count % self.buffers != 0)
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
            if count is None or count > self.buffers or not ctx.is_only_tile or number + 1 == count:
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

    def __init__(self, inputs: dict[str, Prefetched], work: GemmWork) -> None:
        shape = work.shape
        self._inputs = inputs
        self._has_many_items = work.has_many_items
        self._parts = work.problem.column_parts
        self._lengths = slice_of(shape, work.problem)
        self._across = shape.block_tile[1] // self._parts // self._lengths[1]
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
            origin = (batch, top + row * height, left // self._parts + column * width)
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
