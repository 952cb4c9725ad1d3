"""ck_tile's pipelines that stage operands through registers.

For K tile i, G(i) loads global memory, W(i) writes LDS, R(i) reads LDS and X(i) multiplies; | is a barrier.
"""

import attrs

from pytile import lang
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.hints import interleave
from pytile.gemm.pipelines.staging import Operands, assign, block_gemm
from pytile.gemm.work import GemmWork, WorkItem


class SingleRolePipeline(GemmPipeline):
    """Every warp both copies and multiplies, and the epilogue reuses the main loop's LDS."""

    def __call__(self, work: GemmWork) -> None:
        gemm = block_gemm(work)
        for item in work.items():
            accumulator = gemm.zeros()
            with lang.lds_scope(), lang.when(item.steps > 0):
                self._main_loop(work, item, gemm, accumulator)
            work.finish(item, accumulator)

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: lang.BlockGemm, accumulator: lang.Tile) -> None:
        raise NotImplementedError


def reclaim_lds(work: GemmWork) -> None:
    """Goes before an item's first LDS write, when the item before may still be reading."""
    if work.has_many_items:
        lang.block_sync_lds()


@attrs.frozen
class GemmPipelineCompV3(SingleRolePipeline):
    """Two tiles in flight with one LDS buffer, which is enough because tile i is in registers when i + 1 overwrites it.

    G(0) W(0) G(1) | R(0), then | W(i+1) G(i+2) X(i) | R(i+1) for each i but the last, which is just X.
    """

    def _main_loop(self, work: GemmWork, item: WorkItem, gemm: lang.BlockGemm, accumulator: lang.Tile) -> None:
        operands = Operands(work, item)
        fetched = operands.load(0)
        reclaim_lds(work)
        operands.write(fetched)
        assign(fetched, operands.load(1))
        lang.block_sync_lds()
        fragments = operands.read(gemm)
        lang.schedule_hint("sched_barrier", [0])
        for step in lang.range(item.steps - 1):
            lang.block_sync_lds()
            operands.write(fetched)
            assign(fetched, operands.load(step + 2))
            gemm(accumulator, *fragments)
            lang.block_sync_lds()
            assign(fragments, operands.read(gemm))
            interleave(gemm, fetched, fragments)
        gemm(accumulator, *fragments)
