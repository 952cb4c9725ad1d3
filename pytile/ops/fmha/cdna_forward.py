"""The forward pass for CDNA: ck_tile's "qr_ks_vs", and with several stages its kin that copies straight to LDS.

Each warp owns its queries, in registers. The scores come out of the matrix units with a query in each lane, so the
softmax needs few shuffles, and the probabilities are the next operand where they lie.
"""

import pytile as pt
from pytile import lang
from pytile.ops.fmha.cdna_feeds import make_feed
from pytile.ops.fmha.cdna_layouts import LANES
from pytile.ops.fmha.cdna_products import Owned, Sums, instruction_size_for
from pytile.ops.fmha.cdna_shapes import CdnaPass, Cut
from pytile.ops.fmha.cdna_streams import Reads, Round, make_stream
from pytile.ops.fmha.epilogue import Epilogue
from pytile.ops.fmha.sequences import matrix_of
from pytile.ops.fmha.softmax import LanewiseSoftmax
from pytile.ops.fmha.steps import Walk
from pytile.ops.fmha.tiling import Block


def trace_cdna_forward(program: pt.ProgramTrace, walk: Walk, epilogue: Epilogue, warps: int, stages: int) -> None:
    tiling = walk.tiling
    problem, rows, columns = tiling.problem, tiling.rows, tiling.columns
    size, value_size = problem.padded_sizes()
    cdna = CdnaPass(problem, program.target, is_backward=False)
    blocks_per_cu = cdna.count_blocks_per_cu(Cut(rows, columns, warps), stages, owns_keys=False)
    with program.launch("fmha_forward", [tiling.count_items(program)], warps, blocks_per_cu=blocks_per_cu):
        # 1. The item, and its queries.
        item = tiling.item(lang.block_id())
        sequence, top = item.sequence, item.tile * rows
        lang.exit_if(tiling.holds_tile(sequence, item.tile) == 0)
        steps = walk.steps_with_full_first(item, item.head)
        q_matrix = matrix_of(problem.operand("q"), sequence.queries, item.head, tiling.pack)
        q = Owned(lang.make_tile_window(q_matrix, (rows, size), (top, 0)), columns)

        # 2. The keys for the first half of each step, and the values for the second.
        key_head = item.head // problem.constants.group
        k = make_stream("k", problem.operand("k"), sequence.keys, key_head, (columns, size), Reads(rows=0))
        v = make_stream("v", problem.operand("v"), sequence.keys, key_head, (columns, value_size), Reads(turned=1))
        feed = make_feed([k, v], rows, stages)

        # 3. The steps.
        softmax = LanewiseSoftmax(walk.mask, q.scores, LANES // instruction_size_for(rows, warps))
        values = Sums(rows, value_size, problem.dtype, reads_transposed=stages > 1)

        def step(now: Round, tile: lang.Index, is_edge: lang.Index) -> None:
            feed.begin(now, 0)
            products = q.times(feed.rows(k))
            weights, shrink = softmax.absorb(Block(sequence, item.head, top, tile * columns), is_edge, products)
            feed.begin(now, 1)
            values.scale(shrink)
            values.add(lang.cast_tile(weights, problem.dtype), feed.turned(v))

        feed.run(steps, step)
        epilogue.finish(item, top, softmax.whole_sums(), values.joined())
