"""What `GemmPipelinePreshuffle` makes of a problem: which instruction it takes, and in what parts it cuts a tile."""

import functools
import math
from typing import NamedTuple

from pytile import lang
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.targets import Target

Triple = tuple[int, int, int]

BLOCK = 32  # elements along K that share an exponent
VECTOR_BYTES = 16
BAND = 16  # rows of a preshuffled weight whose vectors lie side by side
SCALED_AT_ONCE = 8  # of a thread's sums, or a part's if those are more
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
