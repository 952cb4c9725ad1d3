"""What `GemmPipelinePreshuffle` makes of a problem: which instruction it takes, and in what parts it cuts a tile."""

import functools
import math
from typing import NamedTuple

from pytile import lang
from pytile.gemm.pipelines.single_role_cost import accumulator_registers
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.targets import Target

Triple = tuple[int, int, int]

BLOCK = 32  # elements along K that share an exponent
VECTOR_BYTES = 16
BAND = 16  # rows of a preshuffled weight whose vectors lie side by side
SCALED_AT_ONCE = 16  # of a thread's sums, or a part's if those are more
_MOST_SUMS_BESIDE_TWO_ROWS = 64  # of a thread
# Of a warp's share of a part.
_LEAST_WORK = 8 * 16 * 16 * 64  # rows x columns x bytes of A; eight MFMAs last as long as a read from LDS takes
_MOST_READ_AHEAD = 4096  # bytes of A, which take 16 registers


@functools.lru_cache(maxsize=32)  # each candidate asks
def vector_bytes(view: lang.TensorView, axis: int) -> int:
    return lang.vector_bytes(view, axis)


def has_whole_vectors(view: lang.TensorView | None) -> bool:
    return view is not None and vector_bytes(view, 2) == VECTOR_BYTES


def is_preshuffled(view: lang.TensorView) -> bool:
    axes = lang.strided_axes(view)
    row = axes[1][-1] if axes else (None, None)
    return all(isinstance(each, int) for each in row) and row == (BAND, VECTOR_BYTES // view.dtype.itemsize)


def microscaled_shapes(problem: GemmProblem, target: Target) -> tuple[Triple, ...]:
    """Of the instructions that can take both operands' codes and exponents as they lie."""
    is_microscaled = all(side and side.exponents and has_whole_vectors(side.codes) for side in problem.quantization)
    return target.matrix_shapes("float8_e4m3fn", "microscaled") if is_microscaled else ()


def is_microscaled(problem: GemmProblem, shape: TileGemmShape, target: Target) -> bool:
    """Under a shallower warp tile, the codes are converted and the sums are scaled, as on other targets."""
    assert shape.warp_tile is not None
    natives = microscaled_shapes(problem, target)
    return any(all(length % part == 0 for length, part in zip(shape.warp_tile, native)) for native in natives)


def scales_each_step(problem: GemmProblem) -> bool:
    """Scales that cover all of K could wait for the end. But where codes are converted, only scaling in the loop keeps
    the compiler from converting them all at once, and spilling.
    """
    return problem.scales_change_along_k or (problem.is_scaled and lang.is_computed(problem.b))


def reads_ahead(problem: GemmProblem, shape: TileGemmShape, target: Target) -> bool:
    """Whether a wave reads a row of parts from LDS while it multiplies the row before.

    With many sums to scale it has no registers for that, and reads while it scales the row before.
    """
    has_many_sums = accumulator_registers(shape, target) > _MOST_SUMS_BESIDE_TWO_ROWS
    return not (has_many_sums and scales_each_step(problem)) or is_microscaled(problem, shape, target)


def a_bytes(problem: GemmProblem, uses_exponents: bool) -> float:
    """Of an element in LDS."""
    of_a = problem.quantization[0]
    return 1 / of_a.codes_per_byte if of_a and uses_exponents else problem.a.dtype.itemsize


def _columns_of_a_part(problem: GemmProblem, whole: int, least: int) -> int:
    """Each load brings one zero, or one run of scales. To pack it beside another's, a thread would wait for it."""
    of_b = problem.quantization[1]
    if of_b is None or not (of_b.zeros or scales_each_step(problem)):
        return whole
    sharing = [n for n in range(least, whole + 1, least) if whole % n == 0 and problem.shares_one_scale(1, whole, n)]
    return least if of_b.zeros else max(sharing, default=least)


class Parts(NamedTuple):
    """A block tile is `down` x `across` x `blocks` of `tile`."""

    block_tile: Triple
    tile: Triple

    @staticmethod
    def of(shape: TileGemmShape, problem: GemmProblem, uses_exponents: bool) -> "Parts":
        assert shape.block_warps is not None and shape.warp_tile is not None
        (m, n, k), (m_warps, n_warps, _), (rows, columns, depth) = shape.block_tile, shape.block_warps, shape.warp_tile

        # 1. A part lies within a block of the scales that multiply its sums.
        width = n if uses_exponents else _columns_of_a_part(problem, n, n_warps * columns)
        if scales_each_step(problem) and not uses_exponents:
            depth = problem.scale_depth(k)
        elif not problem.is_scaled:
            depth = math.gcd(k, 2 * depth)

        # 2. A row of them is high enough to hide the next one's reads, if the registers allow.
        row_bytes = depth * a_bytes(problem, uses_exponents)
        while m % (2 * rows * m_warps) == 0 and 2 * rows * row_bytes <= _MOST_READ_AHEAD:
            if rows * row_bytes * n / n_warps >= _LEAST_WORK:
                break
            rows *= 2
        return Parts(shape.block_tile, (m_warps * rows, width, depth))

    @property
    def down(self) -> int:
        return self.block_tile[0] // self.tile[0]

    @property
    def across(self) -> int:
        return self.block_tile[1] // self.tile[1]

    @property
    def blocks(self) -> int:
        return self.block_tile[2] // self.tile[2]


def joins_scales(problem: GemmProblem, parts: Parts) -> bool:
    """Whether A's scales take B's before they enter LDS. Otherwise every warp along N multiplies the same pairs."""
    (_, n, k), (_, width, _) = parts
    has_both = all(problem.quantization) and scales_each_step(problem)
    return has_both and parts.blocks == 1 and k % parts.across == 0 and problem.shares_one_scale(1, n, width)


def staged_scale_lengths(problem: GemmProblem, parts: Parts, threads: int, masks_rows: bool) -> tuple[int, int]:
    """Of a step's scales of A in LDS. Unless every thread has one to write, the loop branches round the writes.

    So each scale is repeated in several columns, and a tile of 192 rows takes 256, if those past M's end are masked.
    """
    (rows, _, _), (_, width, depth) = parts
    if masks_rows:
        rows = 1 << (rows - 1).bit_length()
    wanted = lang.ceil_div(threads, rows * parts.blocks)
    if joins_scales(problem, parts):
        return rows, math.lcm(parts.across, math.gcd(wanted, depth, width))
    return rows, parts.blocks * math.gcd(wanted, depth)
