"""The pipelines and tiles that attention gets, by rule. The tuner tries the others in each list."""

from collections.abc import Iterator, Mapping, Sequence

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.epilogue import count_store_bytes
from pytile.ops.fmha.hopper_backward import count_backward_bytes
from pytile.ops.fmha.hopper_forward import count_forward_bytes
from pytile.ops.fmha.portable_backward import keeps_owned_in_registers, stages_both_ways
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.shape import LEAST_TILE, TileFmhaShape

PORTABLE, WARP_SPECIALIZED = "portable", "warp_specialized"
MOST_SPLITS = 128
_LEAST_HOPPER_QUERIES = 64  # of a sequence; with fewer, packing the heads of a group into a tile gains more
_LEAST_SPLIT_KEYS = 256
_MOST_RAGGED_KEYS = 4096  # for a block that decodes, since one long sequence may stand among short ones
_MOST_STAGES = 4
_SUMMED_TOGETHER = 256  # the most elements of dk and dv that a key may have in registers


def size_buckets(problem: Problem) -> Mapping[str, pt.Bucket]:
    """Packed sequences count by their mean length."""
    count = lang.maximum(problem.queries.sequences, 1)
    queries, keys = (
        side.positions if side.ends is None else lang.ceil_div(side.positions, count)
        for side in (problem.queries, problem.keys)
    )
    return {
        "queries": pt.Bucket(queries),
        "keys": pt.Bucket(keys),
        "key_heads": pt.Bucket(problem.queries.sequences * problem.key_heads),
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
        reason = lang.why_no_bulk_copy(view, (64, 32)) if lang.contiguous_axis(view) == 1 else "its heads are strided"
        if reason:
            return f"TMA cannot copy {name}, as {reason}"
    return None


def _most_stages(count_bytes: Sequence[int], target: pt.Target) -> int:
    """`count_bytes` are for 1, 2 and more stages."""
    return max(1, sum(nbytes <= target.lds_bytes for nbytes in count_bytes))


def _portable_warps(rows: int, target: pt.Target) -> int:
    """Each takes 16 rows, or 32 of a large tile."""
    most = 8 if target.has("wgmma") else 4
    return next(warps for warps in range(most, 0, -1) if rows % (LEAST_TILE * warps) == 0)


# ---- The forward pass ----


def _count_portable_forward_bytes(problem: Problem, target: pt.Target, tile: tuple[int, int], stages: int) -> int:
    (rows, columns), itemsize = tile, problem.dtype.itemsize
    exchanged = rows * (columns * itemsize + 16)  # where the probabilities have to change threads
    staged = stages * columns * (sum(problem.padded_sizes()) * itemsize + 16)
    return max(staged + exchanged + 4096, count_store_bytes(rows, problem.padded_sizes(), target, itemsize))


def complete_forward(problem: Problem, target: pt.Target, pipeline: str, shape: TileFmhaShape) -> TileFmhaShape:
    tile = shape.block_tile
    if pipeline == WARP_SPECIALIZED:
        counts = [count_forward_bytes(problem, target, tile, stages, 2) for stages in range(1, _MOST_STAGES + 1)]
        warps, stages = tile[0] // LEAST_TILE, max(2, _most_stages(counts, target))
    else:
        wanted = 1 if target.vendor == "amd" else 3 if tile[0] < 64 else 2
        counts = [_count_portable_forward_bytes(problem, target, tile, stages) for stages in range(1, wanted + 1)]
        warps, stages = _portable_warps(tile[0], target), _most_stages(counts, target)
    return attrs.evolve(shape, warps=shape.warps or warps, stages=shape.stages or stages)


def _hopper_forward_tiles(problem: Problem) -> list[tuple[int, int]]:
    size, value_size = problem.padded_sizes()
    if size + value_size > 320 or value_size > 128:
        return [(128, 64), (64, 64)]
    if size > 128:
        return [(128, 96), (128, 64)]
    if problem.meaning.dropout:
        return [(128, 64), (128, 128)]
    return [(128, 128), (128, 96), (128, 64), *([(192, 128)] if value_size <= 64 else [])]


def _portable_forward_tiles(problem: Problem, target: pt.Target, rows: int) -> list[tuple[int, int]]:
    """`rows` are those of a key head in a sequence."""
    row_bytes = max(problem.padded_sizes()) * problem.dtype.itemsize
    if rows <= 32:
        return [(max(rows, LEAST_TILE), 64 if row_bytes <= 128 else 32), (LEAST_TILE, 64), (LEAST_TILE, 16)]
    is_rdna = target.vendor == "amd" and target.warp_size == 32
    is_light = row_bytes <= 256 and problem.dtype.itemsize == 2 and not is_rdna
    tiles = [(128, 64), (64, 64), (64, 32)] if is_light else [(64, 32), (64, 16), (32, 32)]
    if is_light and (rows <= 64 or (target.vendor == "nvidia" and not target.has("wgmma") and row_bytes > 128)):
        tiles = [tiles[1], tiles[0], tiles[2]]
    return [tile for tile in tiles if _count_portable_forward_bytes(problem, target, tile, 1) <= target.lds_bytes]


def _count_splits(problem: Problem, sizes: Mapping[str, int], pipeline: str, rows: int) -> int:
    """A power of two, so that a growing cache needs few kernels."""
    group = problem.constants.group
    tiles = (
        lang.ceil_div(sizes["queries"] * group, rows)
        if pipeline == PORTABLE
        else group * lang.ceil_div(sizes["queries"], rows)
    )
    room = sizes["compute_units"] * (4 if rows <= 32 else 1)
    wanted = room // max(sizes["key_heads"] * tiles, 1)
    if rows <= 32 and problem.keys.is_ragged:
        wanted = max(wanted, sizes["keys"] // _MOST_RAGGED_KEYS)
    wanted = max(1, min(wanted, sizes["keys"] // _LEAST_SPLIT_KEYS, MOST_SPLITS))
    return 1 << (wanted.bit_length() - 1)


def list_forward(
    problem: Problem, context: pt.ChoiceContext, pipeline: str | None, shape: TileFmhaShape | None
) -> Iterator[Mapping[str, object]]:
    sizes, target = context.sizes, context.target
    pipelines = [pipeline or PORTABLE]
    suits_hopper = shape is None or why_not_hopper_forward(shape) is None
    if pipeline is None and suits_hopper and why_not_warp_specialized(problem, target) is None:
        pipelines.insert(0 if sizes["queries"] >= _LEAST_HOPPER_QUERIES else 1, WARP_SPECIALIZED)
    for each in pipelines:
        rows = 1 << max(sizes["queries"] * problem.constants.group - 1, 0).bit_length()
        tiles = (
            _hopper_forward_tiles(problem)
            if each == WARP_SPECIALIZED
            else _portable_forward_tiles(problem, target, rows)
        )
        for open_shape in [shape] if shape else map(TileFmhaShape, tiles):
            splits = _count_splits(problem, sizes, each, open_shape.block_tile[0])
            yield {"pipeline": each, "shape": complete_forward(problem, target, each, open_shape), "split_kv": splits}


def why_not_hopper_forward(shape: TileFmhaShape) -> str | None:
    queries = shape.block_tile[0]
    if queries not in (64, 128, 192) or shape.warps not in (None, queries // LEAST_TILE):
        return f"it takes 64, 128 or 192 queries, with a warp for each 16, and not {shape}"
    return None


# ---- The backward pass ----


def sums_dk_with_dv(problem: Problem, target: pt.Target) -> bool:
    """Otherwise each has a kernel of its own."""
    return sum(problem.padded_sizes()) <= _SUMMED_TOGETHER * target.warp_size // 32


def adds_dq_atomically(problem: Problem, target: pt.Target, pipeline: str, atomic: bool) -> bool:
    """On Hopper, large heads leave no room for it."""
    return atomic and (pipeline == PORTABLE or max(problem.padded_sizes()) <= 128)


def backward_sizes(problem: Problem, pipeline: str, adds_dq: bool) -> tuple[int, int]:
    """Two warpgroups share the columns of dq, by whole panels."""
    size, value_size = problem.padded_sizes()
    return (problem.padded_sizes(64)[0], value_size) if pipeline == WARP_SPECIALIZED and adds_dq else (size, value_size)


def why_not_hopper_backward(problem: Problem, shape: TileFmhaShape, adds_dq: bool) -> str | None:
    keys = shape.block_tile[1]
    if keys not in (64, 128) or shape.warps not in (None, keys // LEAST_TILE):
        return f"it takes 64 or 128 keys, with a warp for each 16, and not {shape}"
    needed = (64 if problem.padded_sizes(64)[0] == 128 else 128, 128)
    if adds_dq and shape.block_tile != needed:
        return f"with atomics and this head size it takes the tile {needed}, and not {shape.block_tile}"
    return None


def _count_portable_backward_bytes(problem: Problem, target: pt.Target, tile: tuple[int, int], stages: int) -> int:
    (queries, keys), itemsize = tile, problem.dtype.itemsize
    row_bytes = sum(problem.padded_sizes()) * itemsize + 32
    owned = 0 if keeps_owned_in_registers(target) else keys * row_bytes
    copies = 2 if stages_both_ways(target, problem.dtype) else 1
    exchanged = 2 * (queries + 8) * (keys + 8) * itemsize
    if target.has("wgmma"):  # which takes the keys, for dq, from a buffer of its own
        exchanged += keys * problem.padded_sizes()[0] * itemsize
    return owned + stages * copies * queries * row_bytes + exchanged + 2048


def complete_backward(
    problem: Problem, target: pt.Target, pipeline: str, shape: TileFmhaShape, adds_dq: bool
) -> TileFmhaShape:
    queries, keys = tile = shape.block_tile
    if pipeline == WARP_SPECIALIZED:
        sizes = backward_sizes(problem, pipeline, adds_dq)
        counts = [count_backward_bytes(sizes, target, (keys, queries), stages, adds_dq) for stages in (1, 2, 3)]
        warps, stages = keys // LEAST_TILE, _most_stages(counts, target)
    else:
        wanted = 1 if target.vendor == "amd" else 2
        counts = [_count_portable_backward_bytes(problem, target, tile, stages) for stages in range(1, wanted + 1)]
        warps, stages = _portable_warps(keys, target), _most_stages(counts, target)
    return attrs.evolve(shape, warps=shape.warps or warps, stages=shape.stages or stages)


def _hopper_backward_tiles(problem: Problem, target: pt.Target, adds_dq: bool) -> list[tuple[int, int]]:
    sizes = backward_sizes(problem, WARP_SPECIALIZED, adds_dq)
    if adds_dq:
        return [(64 if sizes[0] == 128 else 128, 128)]
    tiles = [(64, 128), (48, 128), (32, 128)]
    if sum(sizes) <= 128:
        tiles.insert(0, (128, 128))
    return [tile for tile in tiles if count_backward_bytes(sizes, target, tile[::-1], 2, False) <= target.lds_bytes]


def _portable_backward_tiles(problem: Problem, target: pt.Target) -> list[tuple[int, int]]:
    tiles = [(32, 64), (16, 64), (16, 32), (16, 16)]
    if sum(problem.padded_sizes()) * problem.dtype.itemsize > 512:
        tiles = tiles[1:]
    if problem.padded_sizes()[0] < 64:  # the warps could not share so small a tile of dq
        tiles = [tile for tile in tiles if tile != (16, 64)]
    fitting = [tile for tile in tiles if _count_portable_backward_bytes(problem, target, tile, 1) <= target.lds_bytes]
    return fitting or tiles[-1:]


def list_backward(
    problem: Problem, target: pt.Target, pipeline: str | None, shape: TileFmhaShape | None, atomic: bool
) -> Iterator[Mapping[str, object]]:
    pipelines = [pipeline or PORTABLE]
    if pipeline is None and why_not_warp_specialized(problem, target) is None:
        adds_dq = adds_dq_atomically(problem, target, WARP_SPECIALIZED, atomic)
        if shape is None or why_not_hopper_backward(problem, shape, adds_dq) is None:
            pipelines.insert(0, WARP_SPECIALIZED)
    for each in pipelines:
        adds_dq = adds_dq_atomically(problem, target, each, atomic)
        is_hopper = each == WARP_SPECIALIZED
        tiles = (
            _hopper_backward_tiles(problem, target, adds_dq) if is_hopper else _portable_backward_tiles(problem, target)
        )
        for open_shape in [shape] if shape else map(TileFmhaShape, tiles):
            yield {"pipeline": each, "shape": complete_backward(problem, target, each, open_shape, adds_dq)}
