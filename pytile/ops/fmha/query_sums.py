"""Under `atomic`, the float32 sums to which every tile of keys adds its part of dq, and the launch that rounds them."""

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.epilogue import store_rows
from pytile.ops.fmha.sequences import matrix_of, whole
from pytile.ops.fmha.softmax import Boost
from pytile.ops.fmha.tiling import Tiling

HOPPER_WARPS = 8
_WARP_ROWS = 16


def hopper_warps(queries: int) -> tuple[int, int]:
    """How they share a tile of dq."""
    down = queries // _WARP_ROWS
    return down, HOPPER_WARPS // down


@attrs.frozen(eq=False)
class QuerySums:
    of_queries: Tiling
    size: int  # of a head, padded
    view: lang.TensorView  # [batch, head, slot, the elements of a tile]
    is_in_register_order: bool

    def as_tiles(self, view: lang.TensorView) -> lang.TensorView:
        """With the last axis as [query, size].

        On Hopper a tile lies as wgmma's sums do in their registers, a warp after another, so that each thread moves 16
        bytes at a time and each warp one piece. Elsewhere it is transposed, as neighbouring lanes hold neighbouring
        rows, and their atomics should fill whole sectors.
        """
        *leading, _ = view.shape
        queries, rank = self.of_queries.rows, len(leading)
        digits, of_rows, of_columns = [self.size, queries], [1], [0]
        if self.is_in_register_order:
            down, across = hopper_warps(queries)
            digits, of_rows, of_columns = [across, down, self.size // across // 8, 8, 4, 2, 2], [1, 5, 3], [0, 2, 4, 6]
        kept = [[axis] for axis in range(rank)]
        transforms = [*map(lang.make_pass_through_transform, leading), lang.make_unmerge_transform(digits)]
        split = view.transform(transforms, [*kept, [rank]], [*kept, range(rank, rank + len(digits))])
        return split.merge(*kept, [rank + at for at in of_rows], [rank + at for at in of_columns])

    def convert(self, program: pt.ProgramTrace) -> None:
        tiling = self.of_queries
        problem, lengths = tiling.problem, (tiling.rows, self.size)
        warps = HOPPER_WARPS if self.is_in_register_order else 4
        with program.launch("fmha_convert_dq", [tiling.count_items(program)], warps, auxiliary=True):
            item = tiling.item(lang.block_id())
            lang.exit_if(tiling.holds_tile(item.sequence, item.tile) == 0)
            span, slot = whole(item.sequence.queries), tiling.slot_of(item.sequence, item.tile)
            window = lang.make_tile_window(self.as_tiles(self.view), lengths, (span.batch, item.head, slot, 0, 0))
            scale = problem.scale / Boost.of(problem).d_scores
            dq, top = matrix_of(problem.views["dq"], span, item.head), item.tile * tiling.rows
            if self.is_in_register_order:
                gemm = lang.WarpgroupGemm((*lengths, 16), problem.dtype, block_warps=hopper_warps(tiling.rows))
                store_rows(dq, top, lang.load_tile(window, distribution=gemm.c_distribution) * scale, self.size)
            else:
                by_columns = lang.default_distribution(lengths[::-1]).transposed()
                part = lang.cast_tile(lang.load_tile(window, distribution=by_columns) * scale, dq.dtype)
                part = lang.redistribute(part, lang.default_distribution(lengths))
                lang.store_tile(lang.make_tile_window(dq, lengths, (top, 0)), part)


def plan_query_sums(program: pt.ProgramTrace, of_keys: Tiling, size: int, is_in_register_order: bool) -> QuerySums:
    problem = of_keys.problem
    of_queries = Tiling(problem, owns_keys=False, rows=of_keys.columns, columns=of_keys.rows)
    lengths = [problem.queries.batches, problem.heads, of_queries.slots, of_queries.rows * size]
    return QuerySums(of_queries, size, program.workspace("dq sums", "float32", lengths), is_in_register_order)
