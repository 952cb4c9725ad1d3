"""The direct kernels whose result is an image: those of the forward direction and of backward data.

Their tiles span groups, and are no boxes of the GEMM's result. An elementwise epilogue cannot tell, and runs in the
kernel. Any other runs in a further launch, on the GEMM's own coordinates, from sums that are left in the workspace.
"""

import math
from collections.abc import Sequence

import attrs

import pytile as pt
from pytile import lang
from pytile.lang import TensorView, Tile
from pytile.ops.conv import direct_cost, direct_fma, direct_matrix, implicit
from pytile.ops.conv.direct import DirectCase, DirectTile, Offer
from pytile.ops.conv.direct_fma import FmaLayout, FmaTile
from pytile.ops.conv.direct_matrix import MatrixLayout, MatrixTile
from pytile.ops.conv.mapping import Finish, Mapping, digits, mapped_image
from pytile.ops.conv.shapes import FLOAT_TYPES, Convolution, in_callers_order, in_own_order
from pytile.ops.conv.stencil import Stencil, stencil_of

_MOST_STRIDE = 32  # backward, along the width, where a thread has a result of each phase
_MOST_SUMS = 1024  # as many as any tile gives a thread
_FEWEST_DEPTHWISE = 4  # groups
_LATE_TILE = 4096  # elements, of the epilogue's own launch
_LATE_COLUMNS = 256
_LATE_WARPS = 4


def _require(tile: DirectTile, holds: bool, rule: str) -> None:
    if not holds:
        raise pt.SpecError(f"direct_tile={tuple(tile)} does not serve: {rule}.")


def _fma_layout(stencil: Stencil, tile: FmaTile, target: pt.Target) -> FmaLayout:
    phases = stencil.lines[2].up
    summed = f"{stencil.channels} {'filters' if stencil.is_backward else 'channels'}"
    _require(tile, stencil.channels % tile.channels == 0, f"its channels must divide a group's {summed}")
    _require(tile, tile.width % phases == 0, f"its width must be a multiple of the last stride, {phases}")
    threads = tile.warps * target.warp_size
    _require(
        tile,
        tile.split == 1 or (tile.split * tile.warps).bit_count() == 1,
        f"with a split above 1, both it and the warps must be powers of two, not {tile.split} and {tile.warps}",
    )
    _require(
        tile,
        tile.split * tile.units <= threads,
        f"split x units is {tile.split * tile.units}, but with warps={tile.warps} a block has {threads} threads",
    )
    sums = tile.groups * tile.filters * tile.height * tile.width
    _require(
        tile, sums <= _MOST_SUMS, f"groups x filters x height x width is {sums}, and a thread holds {_MOST_SUMS} sums"
    )
    layout = FmaLayout(stencil, tile)
    weights, exchanged = layout.lds_bytes, layout.exchanged_bytes(target.warp_size)
    _require(
        tile,
        weights <= target.lds_bytes,
        f"the weights of groups x filters x units take {weights} bytes of LDS, and {target} has {target.lds_bytes}",
    )
    _require(
        tile,
        weights + exchanged <= target.lds_bytes,
        f"its split passes {exchanged} bytes of sums through LDS, beside {weights} of weights, and {target} has "
        f"{target.lds_bytes}; take fewer warps or a smaller patch",
    )
    return layout


def _matrix_layout(stencil: Stencil, tile: MatrixTile, target: pt.Target) -> MatrixLayout:
    layout = MatrixLayout(stencil, tile, target)
    most = target.max_threads // target.warp_size
    _require(
        tile, layout.warps <= most, f"groups x parts x row_warps is {layout.warps} warps, and {target} allows {most}"
    )
    rows, filters, _ = min(target.matrix_shapes("float16" if stencil.itemsize == 2 else "float32", stencil.precision))
    _require(tile, tile.rows % rows == 0, f"its rows, {tile.rows}, must be a multiple of {rows} on {target}")
    _require(
        tile, tile.filters % filters == 0, f"its filters, {tile.filters}, must be a multiple of {filters} on {target}"
    )
    _require(
        tile,
        tile.stages <= min(2, tile.rounds),
        f"it has {tile.stages} stages for {tile.rounds} rounds, and may have one, or two for several rounds",
    )
    has_whole_groups = tile.parts * tile.filters >= stencil.filters
    _require(
        tile,
        tile.groups == 1 or has_whole_groups,
        f"with several groups, it needs all {stencil.filters} filters of each",
    )
    _require(
        tile,
        layout.lds_bytes <= target.lds_bytes,
        f"its halo and weights take {layout.lds_bytes} bytes of LDS, and {target} has {target.lds_bytes}",
    )
    return layout


def _layout(stencil: Stencil, tile: DirectTile, target: pt.Target) -> FmaLayout | MatrixLayout:
    """Refuses a tile that cannot be obeyed."""
    if len(tile) == len(FmaTile._fields):
        return _fma_layout(stencil, FmaTile(*tile), target)
    forms = " or ".join(f"({', '.join(kind._fields)})" for kind in (FmaTile, MatrixTile))
    _require(tile, len(tile) == len(MatrixTile._fields), f"it must be {forms}")
    return _matrix_layout(stencil, MatrixTile(*tile), target)


def _trace_epilogue(
    program: pt.ProgramTrace, name: str, case: DirectCase, problem: pt.GemmProblem, sums: TensorView
) -> None:
    """`sums` are seen like the problem's result. A slice has whole rows if it can, for a function that reduces them."""
    groups, rows, columns = sums.shape
    width = min(_LATE_COLUMNS, 1 << (int(columns) - 1).bit_length())
    shape = (min(_LATE_TILE // width, _LATE_WARPS * program.target.warp_size * 4), width)
    across = lang.ceil_div(int(columns), width)
    with program.launch(name, [lang.ceil_div(rows, shape[0]) * int(groups) * across], _LATE_WARPS):
        down, group, number = digits(lang.block_id(), [int(groups), across])
        origin = (lang.let("group", group), lang.let("top", down * shape[0]), lang.let("left", number * width))
        tile = lang.load_tile(lang.make_tile_window(sums, shape, origin))
        problem.run_epilogue(case.chain, tile, origin, slice_lengths=shape, lds_is_idle=True)
    problem.finish_reductions(name)


@attrs.frozen
class ImageKernels:
    """A `DirectKernel`."""

    is_backward: bool

    def _stencil(self, case: DirectCase) -> Stencil:
        precision = case.operator.precision if case.target.has("tf32") else "exact"
        result = in_own_order(case.symbols.views["out"], case.conv)
        return stencil_of(case.conv, case.first, case.second, result, self.is_backward, precision)

    def may_beat_gemm(self, conv: Convolution) -> bool:
        """Whether a group leaves much of a matrix tile empty."""
        return min(conv.channels, conv.filters) <= 32

    def precision(self, case: DirectCase, tile: DirectTile) -> str:
        return self._stencil(case).precision if len(tile) == len(MatrixTile._fields) else "exact"

    def why_not(self, case: DirectCase) -> str | None:
        if case.first.dtype not in FLOAT_TYPES:
            return f"that takes float32, float16 or bfloat16, not {case.first.dtype}"
        stencil = self._stencil(case)
        if stencil.lines[2].up > _MOST_STRIDE:
            return f"that takes a stride of at most {_MOST_STRIDE} along the last axis"
        least = FmaLayout(stencil, FmaTile(1, 1, 1, 1, 1, 1, 1, 1, 1)).lds_bytes
        if least > case.target.lds_bytes:
            return f"a filter does not fit in {case.target}'s LDS: it needs {least} bytes of {case.target.lds_bytes}"
        return None

    def offers(self, case: DirectCase, batch: int) -> Sequence[Offer]:
        stencil = self._stencil(case)
        offers = direct_cost.offers(stencil, batch, case.target)
        more = direct_cost.crossing_seconds(stencil, batch, case.target)
        if not case.operator.has_elementwise_epilogue(case.symbols, case.target):
            more += direct_cost.late_epilogue_seconds(stencil, batch, case.target)
        return [offer._replace(seconds=offer.seconds + more) for offer in offers]

    def gemm_seconds(self, case: DirectCase, batch: int) -> float:
        """A depthwise convolution would fill one column of the GEMM's tile, and is spared its estimate."""
        if case.conv.groups >= _FEWEST_DEPTHWISE and case.conv.channels == 1 and case.conv.filters <= 2:
            return math.inf
        assert case.choice is not None
        return direct_cost.launch_seconds(case.target) + case.operator.estimate_seconds(case.choice)

    def trace(self, program: pt.ProgramTrace, name: str, case: DirectCase, tile: DirectTile) -> None:
        conv, operator, symbols = case.conv, case.operator, case.symbols
        stencil = self._stencil(case)
        layout = _layout(stencil, tile, case.target)

        def trace_sums(finish: Finish) -> None:
            if isinstance(layout, FmaLayout):
                direct_fma.trace(program, name, layout, case.first, case.second, finish)
            else:
                direct_matrix.trace(program, name, layout, case.first, case.second, finish)

        def run_epilogue(sums: Tile, slice_rows: int, place: Mapping) -> None:
            def view_result(view: TensorView) -> TensorView:
                return mapped_image(in_own_order(view, conv), sums.shape, place).merge([], [0], [1])

            matrices = implicit.without_depth(case.first, case.second, symbols.views["out"], view_result)
            [problem] = operator.make_problems(symbols, program, [matrices])
            problem.run_epilogue(case.chain, sums, (0, 0, 0), slice_lengths=(slice_rows, sums.shape[1]))

        if operator.has_elementwise_epilogue(symbols, case.target):
            trace_sums(run_epilogue)
            return

        # The workspace is in the order that the kernel writes best.
        shape = in_own_order(symbols.views["out"], conv).shape
        order = [0, *range(2, len(shape)), 1] if stencil.is_channels_last else [*range(len(shape))]
        space = program.workspace("sums", "float32", [shape[axis] for axis in order])
        left = space.merge(*([order.index(axis)] for axis in range(len(shape))))

        def leave(sums: Tile, _: int, place: Mapping) -> None:
            lang.store_tile(lang.make_tile_window(mapped_image(left, sums.shape, place), sums.shape), sums)

        trace_sums(leave)
        matrices = operator.view_matrices(symbols.views, symbols.constants)
        for number, (problem, own) in enumerate(zip(case.problems, matrices)):
            sums = own.view_result(in_callers_order(left, conv))
            _trace_epilogue(program, f"{name}_epilogue_{number}", case, problem, sums)
