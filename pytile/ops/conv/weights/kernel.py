"""Two launches. The first leaves each part's sums in a workspace; the second adds them in order, for the epilogue."""

import math

import pytile as pt
from pytile import lang
from pytile.lang import Index, TensorView
from pytile.ops.conv import direct
from pytile.ops.conv.direct import DirectCase, DirectTile, Offer
from pytile.ops.conv.mapping import only_if, strides_of
from pytile.ops.conv.shapes import Convolution
from pytile.ops.conv.weights import choice, cost, rules
from pytile.ops.conv.weights.block import Box, Stages, tile_corner
from pytile.ops.conv.weights.matrix_sums import MatrixSums
from pytile.ops.conv.weights.thread_sums import ThreadSums
from pytile.ops.conv.weights.tiling import Layout, Problem, Tiling, power_of_two_from
from pytile.ops.conv.weights.windows import digits

_DTYPES = ("float16", "bfloat16", "float32")
_ADDING_THREADS = 128
_LOADS_IN_FLIGHT = 16  # of each thread, as the parts are added


def _channel_vector(image: TensorView) -> int:
    """See `Problem.channel_vectors`. Strides are constants, and one channel is next to itself."""
    _, channel_step, *steps = map(abs, strides_of(image))
    steps = [step for step, length in zip(steps, image.shape[2:]) if length != 1]
    is_fastest = image.shape[1] == 1 or not steps or channel_step <= min(steps)
    return lang.vector_bytes(image, 1) if is_fastest else 0


def _problem_of(case: DirectCase) -> Problem:
    vectors = (_channel_vector(case.first), _channel_vector(case.second))
    allowed = case.operator.precision if case.target.has("tf32") else "exact"
    return Problem(case.conv, case.first.dtype, case.target, vectors, allowed)


def precision(case: DirectCase, tile: DirectTile) -> str:
    """The one that the tile's products have."""
    tiling = Tiling.from_numbers(tile, len(case.conv.space))
    return _problem_of(case).precision if tiling and tiling.on_matrix_units else "exact"


def may_beat_gemm(conv: Convolution) -> bool:
    return min(conv.channels, conv.filters) <= 32


def why_not(case: DirectCase) -> str | None:
    dtype = case.first.dtype
    return None if dtype.name in _DTYPES else f"it takes {', '.join(_DTYPES)}, and not {dtype}"


def offers(case: DirectCase, batch: int) -> list[Offer]:
    rank = len(case.conv.space)
    return [Offer(seconds, tiling.numbers(rank)) for seconds, tiling in choice.tilings(_problem_of(case), batch)]


def _with_four_axes(image: TensorView) -> TensorView:
    """And then the channels."""
    space = [[axis] for axis in range(2, len(image.shape))]
    return image.merge([0], *([] for _ in range(3 - len(space))), *space, [1])


def _sum_part(case: DirectCase, layout: Layout, workspace: TensorView, tiles: Index, parts: Index) -> None:
    """Blocks that run together take neighbouring boxes and tiles, so what they share comes from L2."""
    part, number = digits(lang.block_id(), (1, math.prod(layout.box_counts)))
    part, parts = lang.let("part", part), lang.let("parts", parts)
    steps = lang.let("steps", lang.ceil_div(tiles - part, parts))
    box = Box.numbered(number, layout)
    sums = MatrixSums(layout, box) if layout.tiling.on_matrix_units else ThreadSums(layout, box)
    count, batch = layout.tiling.stages, case.first.shape[0]
    with lang.lds_scope():
        stages = Stages(layout, box, _with_four_axes(case.first), _with_four_axes(case.second))

        def fetch(step: Index) -> None:
            with only_if(layout.loads_ahead or step < steps):  # with one stage, every step has a tile
                stages.fill(step % count, tile_corner(part + step * parts, layout))
            if layout.copies_asynchronously:
                lang.commit_group("copy")

        def wait(pending: int) -> None:
            if layout.copies_asynchronously:
                lang.wait_group("copy", pending)
            lang.block_sync_lds()

        # With several stages, the first rounds only fetch.
        for fetched in lang.range(steps + count - 1):
            wait(max(0, count - 2))
            fetch(fetched)
            if count == 1:
                wait(0)
            with lang.when(fetched >= count - 1):
                step = lang.let("step", lang.maximum(fetched - (count - 1), 0))
                x, dy = (buffer.stage(step % count) for buffer in stages.buffers)
                sums.add(x, dy, tile_corner(part + step * parts, layout), batch)
        wait(0)
    sums.store(workspace, part)


def _add_parts(program: pt.ProgramTrace, name: str, case: DirectCase, workspace: TensorView, most_parts: int) -> None:
    """A block takes a piece of one filter's row. Threads that are left over share the parts."""
    [problem] = case.problems
    groups, filters, columns = map(int, problem.out.shape)
    lanes = case.target.warp_size
    sharing = power_of_two_from(lang.ceil_div(most_parts, _LOADS_IN_FLIGHT))
    width = min(power_of_two_from(columns), max(8, _ADDING_THREADS // sharing))
    warps = max(1, min(sharing * width, 2 * _ADDING_THREADS) // lanes)
    height = min(power_of_two_from(most_parts), _LOADS_IN_FLIGHT * warps * lanes // width)
    distribution = lang.make_raked_distribution((height, width), warps, lanes, 1, "block_raked")
    counts = (groups, filters, lang.ceil_div(columns, width))
    with program.launch(name, [math.prod(counts)], warps, auxiliary=True):
        group, filter, piece = digits(lang.block_id(), counts)
        origin = (lang.let("group", group), lang.let("filter", filter), lang.let("left", piece * width))
        by_part = workspace.merge([1], [2], [0], [3])
        total = lang.make_tile(distribution, "float32", 0, "total")
        for first in lang.range(0, workspace.shape[0], height, name="part"):
            corner = (origin[0], origin[1], first, origin[2])
            total += lang.load_tile(lang.make_tile_window(by_part, (height, width), corner, distribution))
        total = lang.reduce(total, "sum", 0, keepdims=True)
        problem.run_epilogue(case.chain, total, origin, slice_lengths=(1, width))


def gemm_seconds(case: DirectCase, batch: int) -> float:
    return direct.gemm_seconds(case.conv, batch, case.target)


def trace(program: pt.ProgramTrace, name: str, case: DirectCase, tile: DirectTile) -> None:
    rank = len(case.conv.space)
    tiling = Tiling.from_numbers(tile, rank)
    advice = "Paste one from a plan's spec, or leave it out."
    if tiling is None:
        raise pt.SpecError(
            f"direct_tile={tile} has {len(tile)} numbers, but in {rank}-D it must have {13 + 2 * rank}, "
            f"and the first, its kind, must be 1 or 2. {advice}"
        )
    layout = Layout(_problem_of(case), tiling)
    if reason := rules.why_unfit(layout):
        raise pt.SpecError(f"direct_tile={tile}, but {reason}. {advice}")

    [problem] = case.problems
    batch = case.first.shape[0]
    positions = batch * math.prod(axis.outputs for axis in case.conv.space)
    program.require_at_most(positions, pt.MAX_SIZE, f"dy has {{}} positions, over {pt.MAX_SIZE}; split the batch.")
    tiles = lang.ceil_div(batch, tiling.tile[0]) * math.prod(layout.tile_counts)
    parts = lang.clip(tiles, 1, tiling.parts)
    apart = tiling.teams if tiling.on_matrix_units else 1
    workspace = program.workspace("partial_sums", "float32", (parts * apart, *problem.out.shape))
    grid = [parts * math.prod(layout.box_counts)]
    # AMD's compiler pairs multiply-adds at a cost in registers that is hard to foresee, so it is held to no count.
    together = cost.resident_blocks(layout) if case.target.vendor == "nvidia" else 1
    with program.launch(name, grid, layout.warps, blocks_per_cu=together):
        _sum_part(case, layout, workspace, tiles, parts)
    _add_parts(program, f"{name}_sum", case, workspace, tiling.parts * apart)
    problem.finish_reductions(name)
