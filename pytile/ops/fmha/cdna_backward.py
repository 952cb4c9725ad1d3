"""The backward pass for CDNA. A kernel owns keys and sums dk and dv, or it owns queries and sums dq.

The first half of a step finds the scores' gradient, and on the way adds to dv. The second multiplies by that gradient.
"""

import pytile as pt
from pytile import lang
from pytile.ops.fmha.cdna_feeds import make_feed
from pytile.ops.fmha.cdna_products import Owned, Sums
from pytile.ops.fmha.cdna_shapes import CdnaPass, Cut
from pytile.ops.fmha.cdna_streams import Reads, Round, StatisticsStream, make_stream
from pytile.ops.fmha.gradients import BackwardPass, GradientStep
from pytile.ops.fmha.statistics import DELTA
from pytile.ops.fmha.tiling import Block, Item

# By a kernel's results: how it reads the streamed factor of the scores, and that of dP.
_READS = {
    ("dk", "dv"): (Reads(rows=0, turned=1), Reads(rows=0, turned=0)),
    ("dk",): (Reads(rows=0, turned=1), Reads(rows=0)),
    ("dv",): (Reads(rows=0), Reads(turned=1)),
    ("dq",): (Reads(rows=0, turned=1), Reads(rows=0)),
}


class _Kernel:
    def __init__(self, work: BackwardPass, item: Item, stages: int) -> None:
        self.work, self.item, self.stages = work, item, stages
        tiling = work.tiling
        self.top = item.tile * tiling.rows
        self.owned = [Owned(window, tiling.columns) for window in work.owned_windows(item)]
        self.sums = {
            name: Sums(tiling.rows, work.sizes[at], work.problem.dtype, reads_transposed=stages > 1)
            for name, at in work.factors.items()
        }
        scores = self.owned[0].scores
        self.collector = work.make_collector(scores)
        if not tiling.owns_keys:
            self.of_rows = work.statistics.for_rows(item.sequence, item.head, self.top, scores)

    def walk_head(self, head: lang.Index) -> None:
        work, sequence, columns = self.work, self.item.sequence, self.work.tiling.columns
        span = work.tiling.column_span(sequence)
        streams = [
            make_stream(name, work.problem.views[name], span, work.streamed_head(head), (columns, size), reads)
            for name, size, reads in zip(work.streamed_names, work.sizes, _READS[work.results])
        ]
        if work.tiling.owns_keys:
            streams.append(StatisticsStream(work.statistics, sequence, head))
        feed = make_feed(streams, work.tiling.rows, self.stages)
        is_centred = work.tiling.owns_keys and not work.problem.meaning.dropout  # which comes between dP and delta

        def add_to(name: str, weights: lang.Tile) -> None:
            self.sums[name].add(weights, feed.turned(streams[work.factors[name]]))

        def step(now: Round, tile: lang.Index, is_edge: lang.Index) -> None:
            def statistic(at: int) -> lang.Tile:
                if not work.tiling.owns_keys:
                    return self.of_rows[at]
                staged = lang.make_tile_window(feed.rows(streams[-1]), work.statistics.lengths)
                return work.statistics.for_columns(staged, products[0], at)

            def use_weights(weights: lang.Tile) -> None:
                if not work.needs_score_gradients:  # then the second half has nothing else to do
                    feed.begin(now, 1)
                add_to("dv", weights)

            feed.begin(now, 0)
            products = [self.owned[0].times(feed.rows(streams[0]))]
            if work.needs_score_gradients:  # dP comes early, so that its last products run beside the probabilities
                products.append(self.owned[1].times(feed.rows(streams[1]), statistic(DELTA) if is_centred else None))
            block = Block(sequence, head, self.top, tile * columns)
            gradients = GradientStep(work, block, is_edge, statistic, self.collector, is_centred)
            d_scores = gradients.run(products[0], lambda: products[1], use_weights)
            if d_scores is not None:
                feed.begin(now, 1)
                add_to(work.results[0], d_scores)

        feed.run(work.walk.steps_with_full_first(self.item, head), step)


def trace_cdna_backward(program: pt.ProgramTrace, work: BackwardPass, warps: int, stages: int) -> None:
    tiling = work.tiling
    cdna = CdnaPass(work.problem, program.target, is_backward=True)
    blocks_per_cu = cdna.count_blocks_per_cu(Cut(tiling.rows, tiling.columns, warps), stages, tiling.owns_keys)
    with program.launch(work.name, [tiling.count_items(program)], warps, blocks_per_cu=blocks_per_cu):
        item = tiling.item(lang.block_id())
        lang.exit_if(tiling.holds_tile(item.sequence, item.tile) == 0)
        kernel = _Kernel(work, item, stages)
        for member in work.members():
            kernel.walk_head(item.head + member)
        for name, sums in kernel.sums.items():
            work.store(item, name, sums.joined())
        if kernel.collector:
            kernel.collector.finish()
