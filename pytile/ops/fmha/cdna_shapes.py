"""Which calls and tiles CDNA's pipeline takes, what they cost, and which tiles it prefers."""

from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.cdna_layouts import LANES, PIECE, padded_width
from pytile.ops.fmha.cdna_products import instruction_size_for
from pytile.ops.fmha.cdna_streams import can_be_copied_straight, count_statistics_rows
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import PagedView
from pytile.ops.fmha.shape import LEAST_TILE, TileFmhaShape
from pytile.ops.fmha.statistics import StatisticsArray
from pytile.ops.fmha.tile_lists import count_list_bytes

_STEPS = (32, 64, 128, 256)
_WARPS = (1, 2, 4, 8)
_LEAST_PATCH = 4  # elements of a step's tile, for each thread
_MOST_WIDTHS_TOGETHER = 256 + 128
_SIMDS = 4  # of a compute unit

# A thread's registers.
_SHARED_REGISTERS = 256  # where two warps share a SIMD, so that one can multiply while the other computes
_LONE_REGISTERS = 432  # that the compilers manage to use, of the 512 of a warp that is alone
_OTHER_REGISTERS = 32  # for addresses and the like
_FETCHING_REGISTERS = 16  # for the addresses of tiles that pass through registers
_PADDING_REGISTERS = 40  # for masked addresses, where a head is narrower than its rows in LDS
_LEAST_OPERAND_REGISTERS = 32  # for what is on its way from LDS
_FUNCTION_REGISTERS = 2  # for each score, where a function or dropout needs its position


class Cut(NamedTuple):
    """A kernel's tile. It owns the `rows`, and meets so many `columns` in each step."""

    rows: int
    columns: int
    warps: int


# In the order of preference. A block of 256 rows loads each tile once for eight warps.
_LARGE = [Cut(256, 128, 8), Cut(256, 64, 8), Cut(256, 32, 8)]
_MIDDLE = [Cut(128, 64, 4), Cut(128, 32, 4), Cut(128, 64, 8), Cut(128, 32, 8)]
_SMALL = [Cut(64, 64, 4), Cut(64, 32, 4)]


@attrs.frozen(eq=False)
class CdnaPass:
    """The forward pass or the backward pass of a problem."""

    problem: Problem
    target: pt.Target
    is_backward: bool
    adds_dq: bool = False

    @property
    def _widths(self) -> list[int]:
        return [padded_width(size) for size in self.problem.padded_sizes()]

    @property
    def _streamed(self) -> list[lang.TensorView | PagedView]:
        return [self.problem.operand(name) for name in (("q", "do", "k", "v") if self.is_backward else ("k", "v"))]

    @property
    def sums_dk_with_dv(self) -> bool:
        """Otherwise each has a kernel of its own, since the largest heads leave LDS no room for all four copies."""
        return sum(self._widths) <= _MOST_WIDTHS_TOGETHER

    def _cut_of(self, shape: TileFmhaShape) -> Cut:
        """Unless the warps are given, each has 32 rows, if that makes four or more, and else 16."""
        queries, keys = shape.block_tile
        rows, columns = (keys, queries) if self.is_backward else (queries, keys)
        return Cut(rows, columns, shape.warps or max(rows // 32, min(_SIMDS, rows // LEAST_TILE)))

    def _shape_of(self, cut: Cut) -> TileFmhaShape:
        return TileFmhaShape((cut.columns, cut.rows) if self.is_backward else (cut.rows, cut.columns), cut.warps)

    # ---- What it takes ----

    def why_not(self, shape: TileFmhaShape | None) -> str | None:
        if self.target.warp_size != LANES:
            return f"it needs the matrix instructions of CDNA, which {self.target} lacks"
        if self.problem.dtype.itemsize != 2:
            return f"it takes 16-bit floats, not {self.problem.dtype}"
        if self.adds_dq:
            return "it has a kernel of its own for dq; leave out atomic=True, or the pipeline"
        return self._why_not_shape(shape) if shape else None

    def _why_not_shape(self, shape: TileFmhaShape) -> str | None:
        cut = rows, columns, warps = self._cut_of(shape)
        if columns not in _STEPS or warps not in _WARPS or rows % (LEAST_TILE * warps):
            return (
                "it takes steps of 32, 64, 128 or 256 positions, and 1, 2, 4 or 8 warps that each own a multiple of "
                f"16, and not {shape}"
            )
        if self._count_thread_elements(cut) < _LEAST_PATCH:
            return f"a step of {shape} is too small to share among {warps} warps; take fewer, or longer steps"
        if (shape.stages or 1) > 1 and not self._can_copy_straight(cut):
            return (
                f"it has stages={shape.stages} only where gfx950 can copy 16 bytes for each thread straight to LDS, "
                "from aligned arrays of up to 1 GiB that are not paged; leave stages out"
            )
        return None

    def _count_thread_elements(self, cut: Cut) -> int:
        return cut.columns * min(self._widths) // (cut.warps * LANES)

    def _can_copy_straight(self, cut: Cut) -> bool:
        are_suited = all(can_be_copied_straight(array, self.target) for array in self._streamed)
        return are_suited and self._count_thread_elements(cut) >= PIECE

    def is_default(self, shape: TileFmhaShape | None) -> bool:
        """Not with narrow loads: each takes a register of its own, which the preferred tiles have no room for."""
        if self.why_not(shape):
            return False
        if shape and self._count_bytes(self._cut_of(shape), shape.stages or 1) > self.target.lds_bytes:
            return False
        views = [array.pages if isinstance(array, PagedView) else array for array in self._streamed]
        return all(lang.vector_bytes(view, 3) >= 8 for view in views)

    # ---- What a tile costs ----

    def _count_bytes(self, cut: Cut, stages: int) -> int:
        """Of LDS, in the kernel that takes most."""
        row_bytes = [width * self.problem.dtype.itemsize for width in self._widths]
        listed = count_list_bytes(self.problem, self.target)
        if not self.is_backward:
            return listed + stages * cut.columns * sum(row_bytes)
        turned = 0 if stages > 1 else sum(row_bytes) if self.sums_dk_with_dv else row_bytes[0]
        statistics = 4 * count_statistics_rows(StatisticsArray.height_for(self.problem), cut.columns, cut.warps)
        return listed + stages * cut.columns * (sum(row_bytes) + turned + statistics)

    def _count_registers(self, cut: Cut, stages: int, owns_keys: bool) -> int:
        """Of a thread, roughly."""
        problem, threads = self.problem, cut.warps * LANES
        size, value_size = problem.padded_sizes()

        # 1. What each row has, in elements.
        owned, sums, scores = size, [value_size], cut.columns
        if self.is_backward:
            owned, sums, scores = size + value_size, [size], 2 * cut.columns
        if owns_keys:
            sums = [size, value_size] if self.sums_dk_with_dv else [max(size, value_size)]
            scores += cut.columns  # for a statistic of each query
        if problem.score or problem.mask or problem.meaning.dropout:
            scores += _FUNCTION_REGISTERS * cut.columns
        if problem.functions_read_arrays:  # whose elements are read before the products
            scores += cut.columns
        of_rows = cut.rows * (owned // 2 + sum(sums) + scores) // threads

        # 2. What is on its way: fetched tiles and their addresses, or transposed reads for two steps of a whole sum.
        if stages == 1:
            fetched = cut.columns * sum(self._widths) // 2 // threads
            on_its_way = _LEAST_OPERAND_REGISTERS + _FETCHING_REGISTERS + fetched * 3 // 2
        else:
            on_its_way = max(_LEAST_OPERAND_REGISTERS, 8 * max(sums) // instruction_size_for(cut.rows, cut.warps))
        is_padded = [problem.constants.size, problem.constants.value_size] != self._widths
        return of_rows + on_its_way + _OTHER_REGISTERS + (_PADDING_REGISTERS if is_padded else 0)

    def count_blocks_per_cu(self, cut: Cut, stages: int, owns_keys: bool) -> int:
        """For which the compiler leaves registers. With two warps on a SIMD it keeps the sums in ordinary ones."""
        if self._count_registers(cut, stages, owns_keys) > _SHARED_REGISTERS:
            return 1
        return 2 * _SIMDS // cut.warps

    def count_resident_blocks(self, shape: TileFmhaShape) -> int:
        cut, stages = self._cut_of(shape), shape.stages or 1
        by_registers = max(self.count_blocks_per_cu(cut, stages, self.is_backward), _SIMDS // cut.warps)
        return max(1, min(by_registers, self.target.lds_bytes // self._count_bytes(cut, stages)))

    def cut_for_dq(self, shape: TileFmhaShape) -> Cut:
        """It has fewer sums. If twice the warps then fit a compute unit, they form one block and share its loads."""
        cut, stages = self._cut_of(shape), shape.stages or 1
        doubled = Cut(2 * cut.rows, cut.columns, 2 * cut.warps)
        if doubled.warps not in _WARPS or self._count_thread_elements(doubled) < (
            PIECE if stages > 1 else _LEAST_PATCH
        ):
            return cut
        was_alone = self._count_registers(cut, stages, owns_keys=True) > _SHARED_REGISTERS
        can_share = self._count_registers(doubled, stages, owns_keys=False) <= _SHARED_REGISTERS
        return doubled if was_alone and can_share else cut

    # ---- The preferred tiles ----

    def _completed(self, shape: TileFmhaShape) -> TileFmhaShape:
        """For a wait to leave a copy in flight it takes two stages; backward, with one wait in a step, three."""
        cut, enough = self._cut_of(shape), 3 if self.is_backward else 2
        copies = self._can_copy_straight(cut) and self._count_bytes(cut, enough) <= self.target.lds_bytes
        return attrs.evolve(shape, warps=cut.warps, stages=shape.stages or (enough if copies else 1))

    def _fits(self, shape: TileFmhaShape) -> bool:
        """ROCm 6 keeps a lone warp's sums in other registers, and the forward pass would copy them to scale them."""
        cut, stages = self._cut_of(shape), shape.stages or 1
        may_be_alone = cut.warps < _SIMDS or (cut.warps == _SIMDS and (self.is_backward or stages > 1))
        most_registers = _LONE_REGISTERS if may_be_alone else _SHARED_REGISTERS
        return (
            self._why_not_shape(shape) is None
            and self._count_bytes(cut, stages) <= self.target.lds_bytes
            and self._count_registers(cut, stages, self.is_backward) <= most_registers
        )

    def _list_cuts(self, rows: int, fills_the_card: bool) -> list[Cut]:
        if rows <= 2 * LEAST_TILE and not self.is_backward:  # decoding, where many small blocks keep the memory busy
            warps = 1 if rows <= LEAST_TILE and sum(self._widths) <= 256 else 2
            steps = (32, 64) if max(self._widths) > 64 else (64, 32)
            return [Cut(warps * LEAST_TILE, columns, warps) for columns in steps]
        if rows <= 64:
            return [*_SMALL, *_MIDDLE]
        return [*_LARGE, *_MIDDLE, *_SMALL] if fills_the_card and rows > 128 else [*_MIDDLE, *_SMALL, *_LARGE]

    def list_shapes(
        self, given: TileFmhaShape | None, rows: int, key_heads: int, compute_units: int
    ) -> list[TileFmhaShape]:
        """The best first, for so many key heads of all sequences, each with so many `rows` to own."""
        if given:
            return [self._completed(given)]
        fills_the_card = key_heads * lang.ceil_div(rows, _LARGE[0].rows) >= compute_units
        shapes = [self._completed(self._shape_of(cut)) for cut in self._list_cuts(rows, fills_the_card)]
        return [shape for shape in shapes if self._fits(shape)] or [self._completed(self._shape_of(_SMALL[-1]))]
