"""The producer and the consumers of `GemmPipelineMixedInput`.

wgmma can take only its first operand from registers, where codes have to be converted. So the consumers compute the
transpose, B A^T: each warpgroup has 64 columns of the result, and the rows lie along the instruction's N.
"""

import math

import attrs

from pytile import lang
from pytile.gemm.pipelines.mixed_input_decode import Decoder
from pytile.gemm.pipelines.scales import ScaleStages
from pytile.gemm.pipelines.side_inputs import bring_side_inputs, count_warps
from pytile.gemm.pipelines.warp_specialized_kernel import PRODUCER_WARPS
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape
from pytile.gemm.work import GemmWork, WorkItem

_CHUNK = 64  # of K, which is converted while the one before is multiplied
_PARTIAL_REGISTERS = 64  # for the sums of blocks that are in flight together
_GATHERED_ROWS = 16  # at a time


def slice_of(shape: TileGemmShape, problem: GemmProblem) -> tuple[int, int]:
    m, n, _ = shape.block_tile
    return math.lcm(math.gcd(m, 32), problem.slice_multiple[0]), n // problem.column_parts


def gathers_a(shape: TileGemmShape, problem: GemmProblem) -> bool:
    return lang.why_no_bulk_copy(problem.a, shape.block_tile[::2]) is not None


@attrs.frozen
class _RowOrder:
    """A thread has the rows g and g + 8 of its warp's 16. Under a gate, those are made a gate's row and its up's."""

    problem: GemmProblem
    warps: int

    def of_lds(self, view: lang.TensorView) -> lang.TensorView:
        """A stage's rows, in the order in which the product takes them."""
        if self.problem.column_parts == 1 or view.shape[0] == 1:
            return view
        steps = (8, 8 * self.warps, 1) if self.problem.is_in_halves else (16, 1, 2)
        digits = lang.make_embed_transform((self.warps, 2, 8), steps)
        split = view.transform([digits, lang.make_pass_through_transform(view.shape[1])], [[0], [1]], [[0, 1, 2], [3]])
        return split.merge([0, 1, 2], [3])

    def undone(self, sums: lang.Tile) -> lang.Tile:
        """No element leaves its thread."""
        if self.problem.column_parts == 1:
            return sums
        rows, columns = sums.shape
        parts = lang.split(lang.reshape(sums, (self.warps, 2, 8, columns)), 2, 1)
        if self.problem.is_in_halves:
            return lang.join([lang.reshape(part, (rows // 2, columns)) for part in parts], 0)
        return lang.reshape(lang.join([lang.reshape(part, (rows // 2, 1, columns)) for part in parts], 1), sums.shape)


class MixedInputKernel:
    def __init__(self, work: GemmWork, stages: int, stream_b: bool, registers: tuple[int, int] | None) -> None:
        """`registers` are a producer's and a consumer's."""
        side = work.problem.quantization[1]
        assert side is not None and side.codes is not None
        self._work = work
        self._side, self._codes = side, side.codes
        self._stream_b = stream_b
        self._registers = registers or (None, None)
        m, n, k = work.shape.block_tile
        self._depth = work.problem.scale_depth(k)
        self._order = _RowOrder(work.problem, work.shape.num_warps)
        self._gathers = gathers_a(work.shape, work.problem)

        self._a_lengths, self._b_lengths = (m, k), (n, k // side.codes_per_byte)
        self._a = lang.allocate_lds(lang.make_panel_lds_descriptor(self._a_lengths, 2), work.a.dtype, "a", stages)
        self._b = lang.allocate_lds(lang.make_panel_lds_descriptor(self._b_lengths, 1), side.codes.dtype, "b", stages)
        self._scales = ScaleStages(work, 1, stages)
        self._zeros = ScaleStages(work, 1, stages, of_zeros=True) if side.zeros else None
        self._ring = lang.Ring("ab", stages, writers=2, readers=work.shape.num_warps)

    def trace(self) -> None:
        lang.fence_async_proxy()
        lang.cluster_sync()
        with lang.role("producer", PRODUCER_WARPS, registers=self._registers[0]):
            with lang.role("operands", 1), lang.when(lang.lane_id() == 0):
                self._produce()
            warps = count_warps(PRODUCER_WARPS - 1, self._ring.stages)
            scales = [self._scales, self._zeros] if self._zeros else [self._scales]
            bring_side_inputs(self._work, self._ring, warps, scales, self._gather_a if self._gathers else None)
        with lang.role("consumer", self._work.shape.num_warps, registers=self._registers[1]):
            self._consume()

    def _a_stage(self, stage: lang.Index) -> lang.TileWindow:
        return lang.make_tile_window(self._a.stage(stage), self._a_lengths)

    # ---- The producer ----

    def _produce(self) -> None:
        nbytes = math.prod(self._b_lengths) + (0 if self._gathers else 2 * math.prod(self._a_lengths))
        uses = lang.IndexVariable(0, "uses")
        for item in self._work.items():
            first = uses.get()
            for step in lang.range(item.steps):
                stage = self._ring.acquire(first + step)
                full = self._ring.commit(first + step, nbytes)
                codes = item.window_on(self._codes, 1, step, self._b_lengths[1])
                b_stage = lang.make_tile_window(self._b.stage(stage), self._b_lengths)
                lang.bulk_load(b_stage, codes, full, streaming=self._stream_b)
                if not self._gathers:
                    lang.bulk_load(self._a_stage(stage), item.a_window(step), full)
            uses.set(first + item.steps)

    def _gather_a(self, item: WorkItem, step: lang.Index, stage: lang.Index) -> None:
        m, k = self._a_lengths
        part = math.gcd(m, _GATHERED_ROWS), k
        # Eight lanes take a row, so that each has few rows to look up.
        spread = lang.make_tile_distribution(
            hs=[[part[0] // 4, 4], [k // 64, 8, 8]], ps=[[(1, 1), (2, 1)]], ys=[(1, 0), (2, 0), (2, 2)]
        )
        for top in lang.range(0, m, part[0], name="top"):
            source = item.a_window(step).at((top, 0), part)
            lang.async_load_tile(self._a_stage(stage).at((top, 0), part), source, spread)
        lang.commit_group("copy")
        lang.wait_group("copy")
        lang.fence_async_proxy()

    # ---- The consumers ----

    def _consume(self) -> None:
        work = self._work
        m, n, _ = work.shape.block_tile
        gemm = lang.WarpgroupGemm((n, m, math.gcd(_CHUNK, self._depth)), work.a.dtype)
        uses = lang.IndexVariable(0, "uses")
        for item in work.items():
            first = uses.get()
            accumulator = gemm.zeros()
            for step in lang.range(item.steps):
                self._multiply(gemm, accumulator, first + step)
            uses.set(first + item.steps)
            lengths = slice_of(work.shape, work.problem)
            sums = self._order.undone(accumulator).T
            work.finish(item, sums, slice_lengths=lengths, lds_is_idle=not work.has_many_items)

    def _of_rows(self, stages: ScaleStages, gemm: lang.WarpgroupGemm, stage: lang.Index, k: int) -> lang.Tile:
        return stages.read(gemm.c_distribution.transposed(), stage, k, arrange=self._order.of_lds).T

    def _decode(self, gemm: lang.WarpgroupGemm, stage: lang.Index, k: int) -> lang.Tile:
        rows, start = self._b_lengths[0], k // self._side.codes_per_byte
        codes = self._order.of_lds(self._b.stage(stage))
        zeros = self._of_rows(self._zeros, gemm, stage, k) if self._zeros else None
        return Decoder(self._side, gemm)(lambda nbytes: lang.make_tile_window(codes, (rows, nbytes), (0, start)), zeros)

    def _multiply(self, gemm: lang.WarpgroupGemm, accumulator: lang.Tile, use: lang.Index) -> None:
        """One step. Each block's sums start from 0, and are scaled into the accumulator."""
        (m, depth), chunk = self._a_lengths, gemm.a_distribution.lengths[1]
        most_in_flight = max(1, _PARTIAL_REGISTERS // gemm.c_distribution.slots)
        in_flight: list[tuple[lang.Tile, lang.Tile]] = []  # the sums of a block, and its scales

        def promote(frees_stage: bool) -> None:
            lang.wait_group("wgmma", 0, [sums for sums, _ in in_flight])
            if frees_stage:
                lang.warp_sync()
                self._ring.release(use)
            for sums, scales in in_flight:
                accumulator.assign(accumulator + sums * scales)
            in_flight.clear()

        stage = self._ring.wait(use)
        for k in range(0, depth, chunk):
            weights = self._decode(gemm, stage, k)
            starts_block = k % self._depth == 0
            if starts_block:
                if len(in_flight) == most_in_flight:
                    promote(frees_stage=False)
                sums = lang.make_tile(gemm.c_distribution, "float32", name="sums")
                in_flight.append((sums, self._of_rows(self._scales, gemm, stage, k)))
            gemm(in_flight[-1][0], weights, self._a_stage(stage).at((0, k), (m, chunk)), accumulate=not starts_block)
        promote(frees_stage=True)
