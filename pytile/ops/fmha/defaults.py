"""The pipelines, tiles and splits that attention gets, by rule. The tuner tries the others in each list."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.cdna_shapes import CdnaPass
from pytile.ops.fmha.hopper_backward import count_backward_bytes
from pytile.ops.fmha.hopper_forward import count_forward_bytes
from pytile.ops.fmha.owned import has_matrix_units, is_rdna
from pytile.ops.fmha.portable_backward import count_portable_backward_bytes
from pytile.ops.fmha.portable_forward import count_portable_forward_bytes
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.shape import LEAST_TILE, TileFmhaShape
from pytile.ops.fmha.splitting import MOST_SPLITS, Load, choose_splits

PORTABLE, WARP_SPECIALIZED, CDNA = "portable", "warp_specialized", "cdna"
_LEAST_HOPPER_QUERIES = 64  # of a sequence; with fewer, packing the heads of a group into a tile gains more
_DECODING_ROWS = 32
_DECODING_STEP_BYTES = 8192  # of keys
# One long sequence may stand among short ones. So a block that could get more keys than the first gets the second.
_MOST_RAGGED_KEYS, _RAGGED_SPLIT_KEYS = 4096, 1024
_FITTED_KEYS = 512  # up to which a step is cut to divide the keys evenly
_MOST_RDNA_STEP_REGISTERS = 160  # for the sums, and twice for a prefetched tile, which also needs addresses
_MOST_TWO_STAGE_SIZE = 128  # of a head, on RDNA
_MOST_PORTABLE_WARPS = 8  # on a compute unit, by their registers

Tile = tuple[int, int]


class Choice(NamedTuple):
    pipeline: str
    shape: TileFmhaShape
    splits: int


def _rounded_up(size: int) -> int:
    """To four significant bits, since a wave of blocks that is just too full costs much."""
    step = 1 << max(size.bit_length() - 4, 0)
    return lang.ceil_div(size, step) * step


def size_buckets(problem: Problem) -> Mapping[str, pt.Bucket]:
    return {
        "queries": pt.Bucket(problem.queries.mean_length, _rounded_up),
        "keys": pt.Bucket(problem.keys.mean_length, _rounded_up),
        "key_heads": pt.Bucket(problem.queries.sequences * problem.key_heads, _rounded_up),
        "compute_units": pt.Bucket(problem.symbols.compute_units, None),
    }


def why_not_warp_specialized(problem: Problem, target: pt.Target) -> str | None:
    if not target.has("wgmma"):
        return f"it needs wgmma, which {target} lacks"
    if problem.dtype.itemsize != 2:
        return f"it takes 16-bit floats, not {problem.dtype}"
    for name in ("q", "k", "v", "do") if "do" in problem.views else ("q", "k", "v"):
        view = problem.operand(name)
        if not isinstance(view, lang.TensorView):
            return f"{name} is paged"
        (_, position_stride), (_, stride) = (axis[0] for axis in (lang.strided_axes(view) or [])[2:])
        if lang.contiguous_axis(view) != 1 or (isinstance(position_stride, int) and position_stride == 0):
            return f"{name} has the strides {position_stride} and {stride} for its positions and a head's elements"
        if reason := lang.why_no_bulk_copy(view, (64, 32)):
            return f"TMA cannot copy {name}, as {reason}"
    return None


def _completed(
    shape: TileFmhaShape, warps: int, most_stages: int, count_bytes: Callable[[int], int], target: pt.Target
) -> TileFmhaShape:
    stages = max((count for count in range(1, most_stages + 1) if count_bytes(count) <= target.lds_bytes), default=1)
    return attrs.evolve(shape, warps=shape.warps or warps, stages=shape.stages or stages)


def _portable_warps(rows: int, most: int) -> int:
    return next(warps for warps in range(most, 0, -1) if rows % (LEAST_TILE * warps) == 0)


def _most_amd_stages(problem: Problem, target: pt.Target) -> int:
    """With a second stage a step starts with its loads, so the wait for what a function reads leaves them in flight.

    Its addresses take registers, which large heads do not leave.
    """
    has_room = max(problem.padded_sizes()) <= _MOST_TWO_STAGE_SIZE
    return 2 if is_rdna(target) and problem.functions_read_arrays and has_room else 1


def _splits(
    problem: Problem, context: pt.ChoiceContext, blocks_per_unit: int, items: int, columns: int, rows: int
) -> int:
    band, sizes = problem.meaning.band, context.sizes
    is_triangle = (band.hides_keys or problem.mask) and 2 * sizes["queries"] > sizes["keys"]
    if band.left is not None and band.right is not None:
        share = min(1, (band.left + band.right + rows) / max(sizes["keys"], 1))
        columns, is_triangle = int(columns * share), is_triangle and share > 0.5
    room = sizes["compute_units"] * blocks_per_unit
    return choose_splits(
        Load(items, columns, rows, room, 0.5 if is_triangle else 1, 1 if blocks_per_unit == 1 else 0.6)
    )


def _portable_blocks_per_unit(shape: TileFmhaShape, nbytes: int, target: pt.Target) -> int:
    return max(1, min(target.lds_bytes // nbytes, _MOST_PORTABLE_WARPS // (shape.warps or 1)))


# ---- The forward pass ----


def why_not_hopper_forward(shape: TileFmhaShape) -> str | None:
    queries = shape.block_tile[0]
    if queries not in (64, 128, 192) or shape.warps not in (None, queries // LEAST_TILE):
        return f"it takes 64, 128 or 192 queries, with a warp for each 16, and not {shape}"
    return None


def _hopper_forward_tiles(problem: Problem, keys: int) -> list[Tile]:
    size, value_size = problem.padded_sizes()
    if size + value_size > 320 or value_size > 128:
        return [(128, 64), (64, 64)]
    if size > 128:
        return [(128, 96), (128, 64)]
    tiles = [(128, 128), (128, 96), (128, 64), *([(192, 96)] if value_size <= 64 else [])]
    if 0 < keys <= _FITTED_KEYS and not (problem.meaning.band.hides_keys or problem.mask or problem.is_ragged):
        fitted = lang.ceil_div(keys, lang.ceil_div(keys, 128) * LEAST_TILE) * LEAST_TILE
        tiles.insert(0, (128, max(fitted, 64)))
    return list(dict.fromkeys(tiles))


def _count_wanted_bytes(problem: Problem, target: pt.Target, tile: Tile, stages: int) -> int:
    """A second stage matters more than a second item's queries, and those more than a third stage."""
    return count_forward_bytes(problem, target, tile, stages, items=2 if stages > 2 else 1)


def _list_hopper_forward(problem: Problem, context: pt.ChoiceContext, given: TileFmhaShape | None) -> Iterator[Choice]:
    sizes, target = context.sizes, context.target
    for shape in [given] if given else map(TileFmhaShape, _hopper_forward_tiles(problem, sizes["keys"])):
        rows = shape.block_tile[0]
        count_bytes = functools.partial(_count_wanted_bytes, problem, target, shape.block_tile)
        shape = _completed(shape, rows // LEAST_TILE, 4, count_bytes, target)
        items = sizes["key_heads"] * problem.constants.group * lang.ceil_div(sizes["queries"], rows)
        yield Choice(WARP_SPECIALIZED, shape, _splits(problem, context, 1, items, sizes["keys"], rows))


def _rdna_forward_tiles(problem: Problem, rows: int) -> list[Tile]:
    """The best has the fewest warps that can hold the rows, and a step's keys and values beside their sums."""
    size, value_size = problem.padded_sizes()
    heights = [height for height in (16, 32) if rows <= height] + [64]
    tiles = [(height, keys) for height in heights for keys in ((32, 16) if problem.dtype.itemsize == 2 else (16,))]

    def fits(tile: Tile) -> bool:
        fetched = tile[1] * (size + value_size) * problem.dtype.itemsize // (8 * tile[0])
        return 2 * fetched + value_size // 2 <= _MOST_RDNA_STEP_REGISTERS

    return list(dict.fromkeys([*filter(fits, tiles), (64, 16), (32, 16)]))


def _portable_forward_tiles(problem: Problem, target: pt.Target, rows: int) -> list[Tile]:
    """`rows` are those of a key head in a sequence."""
    row_bytes = max(problem.padded_sizes(64)) * problem.dtype.itemsize
    if is_rdna(target):
        tiles = _rdna_forward_tiles(problem, rows)
    elif rows <= _DECODING_ROWS:
        height = LEAST_TILE if rows <= LEAST_TILE else _DECODING_ROWS
        keys = lang.clip(_DECODING_STEP_BYTES // row_bytes // LEAST_TILE * LEAST_TILE, LEAST_TILE, 64)
        tiles = [(height, keys), (height, 2 * keys)]
    elif not has_matrix_units(target, problem.dtype):
        tiles = [(64, 16), (32, 16)]
    elif row_bytes > 256 or problem.dtype.itemsize > 2:
        tiles = [(64, 32), (64, 16), (32, 32)]
    elif rows <= 64 or (target.vendor == "nvidia" and not target.has("wgmma") and row_bytes > 128):
        tiles = [(64, 64), (128, 64), (64, 32)]
    else:
        tiles = [(128, 64), (64, 64), (64, 32)]
    fitting = [tile for tile in tiles if count_portable_forward_bytes(problem, target, tile, 1) <= target.lds_bytes]
    return fitting or [(LEAST_TILE, LEAST_TILE)]


def _list_portable_forward(
    problem: Problem, context: pt.ChoiceContext, given: TileFmhaShape | None
) -> Iterator[Choice]:
    sizes, target = context.sizes, context.target
    all_rows = sizes["queries"] * problem.constants.group
    for shape in [given] if given else map(TileFmhaShape, _portable_forward_tiles(problem, target, all_rows)):
        tile = rows, _ = shape.block_tile
        count_bytes = functools.partial(count_portable_forward_bytes, problem, target, tile)
        most_stages = 3 if rows <= _DECODING_ROWS else 2
        if target.vendor == "amd":
            most_stages = _most_amd_stages(problem, target)
        shape = _completed(
            shape, _portable_warps(rows, 8 if target.has("wgmma") else 4), most_stages, count_bytes, target
        )
        blocks = _portable_blocks_per_unit(shape, count_bytes(shape.stages or 1), target)
        yield Choice(PORTABLE, shape, _packed_forward_splits(problem, context, rows, blocks))


def _packed_forward_splits(problem: Problem, context: pt.ChoiceContext, rows: int, blocks_per_unit: int) -> int:
    """Where the heads of a group share tiles of so many rows."""
    sizes = context.sizes
    all_rows = sizes["queries"] * problem.constants.group
    items = sizes["key_heads"] * lang.ceil_div(all_rows, rows)
    splits = _splits(problem, context, blocks_per_unit, items, sizes["keys"], min(rows, all_rows))
    if rows <= _DECODING_ROWS and problem.keys.is_ragged and sizes["keys"] > splits * _MOST_RAGGED_KEYS:
        return min(1 << (sizes["keys"] // _RAGGED_SPLIT_KEYS - 1).bit_length(), MOST_SPLITS)
    return splits


def _list_cdna_forward(problem: Problem, context: pt.ChoiceContext, given: TileFmhaShape | None) -> Iterator[Choice]:
    cdna = CdnaPass(problem, context.target, is_backward=False)
    rows = context.sizes["queries"] * problem.constants.group
    for shape in cdna.list_shapes(given, rows, context.sizes["key_heads"], context.sizes["compute_units"]):
        blocks = cdna.count_resident_blocks(shape)
        yield Choice(CDNA, shape, _packed_forward_splits(problem, context, shape.block_tile[0], blocks))


def list_forward(
    problem: Problem, context: pt.ChoiceContext, pipeline: str | None, shape: TileFmhaShape | None
) -> Iterator[Choice]:
    by_name = {PORTABLE: _list_portable_forward, WARP_SPECIALIZED: _list_hopper_forward, CDNA: _list_cdna_forward}
    lists = [by_name[pipeline or PORTABLE]]
    if pipeline is None and CdnaPass(problem, context.target, is_backward=False).is_default(shape):
        lists.insert(0, _list_cdna_forward)
    suits_hopper = shape is None or why_not_hopper_forward(shape) is None
    if pipeline is None and suits_hopper and why_not_warp_specialized(problem, context.target) is None:
        lists.insert(0 if context.sizes["queries"] >= _LEAST_HOPPER_QUERIES else 1, _list_hopper_forward)
    for list_choices in lists:
        yield from list_choices(problem, context, shape)


# ---- The backward pass ----


def adds_dq_atomically(problem: Problem, pipeline: str, atomic: bool) -> bool:
    """On Hopper, large heads leave no room for it."""
    return atomic and (pipeline != WARP_SPECIALIZED or max(problem.padded_sizes()) <= 128)


def backward_sizes(problem: Problem, pipeline: str, adds_dq: bool) -> tuple[int, int]:
    """Two warpgroups share the columns of dq, by whole panels."""
    if pipeline == WARP_SPECIALIZED and adds_dq:
        size, value_size = problem.padded_sizes(64)
        return max(size, value_size), value_size
    return problem.padded_sizes()


def _hopper_backward_tiles(problem: Problem, target: pt.Target, adds_dq: bool) -> list[Tile]:
    """Small heads leave registers for more queries, unless a function needs them."""
    sizes = backward_sizes(problem, WARP_SPECIALIZED, adds_dq)
    tiles = [(64, 128)] if adds_dq else [(64, 128), (48, 128), (32, 128)]
    if max(sizes) <= 64:
        is_light = not (problem.score or problem.mask or problem.meaning.dropout)
        tiles.insert(0 if is_light else 1, (128, 128))
    return [tile for tile in tiles if count_backward_bytes(sizes, target, tile, adds_dq, 2) <= target.lds_bytes]


def why_not_hopper_backward(problem: Problem, target: pt.Target, shape: TileFmhaShape, adds_dq: bool) -> str | None:
    keys = shape.block_tile[1]
    if keys not in (64, 128) or shape.warps not in (None, keys // LEAST_TILE):
        return f"it takes 64 or 128 keys, with a warp for each 16, and not {shape}"
    if adds_dq and shape.block_tile not in (tiles := _hopper_backward_tiles(problem, target, adds_dq)):
        return f"with atomics and this head size it takes the tile {' or '.join(map(str, tiles))}, and not {shape}"
    return None


def _backward_splits(problem: Problem, context: pt.ChoiceContext, shape: TileFmhaShape, blocks_per_unit: int) -> int:
    sizes, keys = context.sizes, shape.block_tile[1]
    items, columns = sizes["key_heads"] * lang.ceil_div(sizes["keys"], keys), sizes["queries"] * problem.constants.group
    most = max(1, sizes["queries"] // (2 * shape.block_tile[0]))  # each head's steps are split
    return min(_splits(problem, context, blocks_per_unit, items, columns, keys), most)


def _list_hopper_backward(
    problem: Problem, context: pt.ChoiceContext, given: TileFmhaShape | None, adds_dq: bool
) -> Iterator[Choice]:
    target, sizes = context.target, backward_sizes(problem, WARP_SPECIALIZED, adds_dq)
    for shape in [given] if given else map(TileFmhaShape, _hopper_backward_tiles(problem, target, adds_dq)):
        count_bytes = functools.partial(count_backward_bytes, sizes, target, shape.block_tile, adds_dq)
        shape = _completed(shape, shape.block_tile[1] // LEAST_TILE, 3, count_bytes, target)
        yield Choice(WARP_SPECIALIZED, shape, _backward_splits(problem, context, shape, 1))


def _portable_backward_tiles(problem: Problem, target: pt.Target, adds_dq: bool) -> list[Tile]:
    """More keys in a block make fewer atomics."""
    size, value_size = problem.padded_sizes()
    tiles = [(32, 64), (16, 64), (16, 32), (16, 16)]
    most_row_bytes = 128 if is_rdna(target) else 512
    if (size + value_size) * problem.dtype.itemsize > most_row_bytes or not has_matrix_units(target, problem.dtype):
        tiles = tiles[1:]
    elif adds_dq and target.vendor == "nvidia" and size >= 64 and problem.dtype.itemsize == 2:
        tiles.insert(0, (32, 128))
    if size % 64 and (adds_dq or not is_rdna(target)):  # four warps could not share a tile of dq
        tiles = [tile for tile in tiles if tile not in [(16, 64), (32, 128)]]
    count_bytes = functools.partial(count_portable_backward_bytes, problem, target, stages=1, adds_dq=adds_dq)
    fitting = [tile for tile in tiles if count_bytes(tile) <= target.lds_bytes]
    return fitting or tiles[-1:]


def _list_portable_backward(
    problem: Problem, context: pt.ChoiceContext, given: TileFmhaShape | None, adds_dq: bool
) -> Iterator[Choice]:
    target = context.target
    for shape in [given] if given else map(TileFmhaShape, _portable_backward_tiles(problem, target, adds_dq)):
        count_bytes = functools.partial(
            count_portable_backward_bytes, problem, target, shape.block_tile, adds_dq=adds_dq
        )
        is_amd = target.vendor == "amd"
        warps = _portable_warps(shape.block_tile[1], 4 if is_amd else 8)
        most_stages = _most_amd_stages(problem, target) if is_amd else 2
        shape = _completed(shape, warps, most_stages, count_bytes, target)
        blocks = _portable_blocks_per_unit(shape, count_bytes(shape.stages or 1), target)
        yield Choice(PORTABLE, shape, _backward_splits(problem, context, shape, blocks))


def _list_cdna_backward(cdna: CdnaPass, context: pt.ChoiceContext, given: TileFmhaShape | None) -> Iterator[Choice]:
    sizes = context.sizes
    for shape in cdna.list_shapes(given, sizes["keys"], sizes["key_heads"], sizes["compute_units"]):
        yield Choice(CDNA, shape, _backward_splits(cdna.problem, context, shape, cdna.count_resident_blocks(shape)))


def list_backward(
    problem: Problem, context: pt.ChoiceContext, pipeline: str | None, shape: TileFmhaShape | None, atomic: bool
) -> Iterator[Choice]:
    adds_dq = adds_dq_atomically(problem, WARP_SPECIALIZED, atomic)
    suits_hopper = shape is None or why_not_hopper_backward(problem, context.target, shape, adds_dq) is None
    may_be_hopper = pipeline is None and suits_hopper and why_not_warp_specialized(problem, context.target) is None
    if pipeline == WARP_SPECIALIZED or may_be_hopper:
        yield from _list_hopper_backward(problem, context, shape, adds_dq)
    cdna = CdnaPass(problem, context.target, is_backward=True, adds_dq=atomic)
    if pipeline == CDNA or (pipeline is None and cdna.is_default(shape)):
        yield from _list_cdna_backward(cdna, context, shape)
    if pipeline in (None, PORTABLE):
        yield from _list_portable_backward(problem, context, shape, atomic)
