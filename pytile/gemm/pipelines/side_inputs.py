"""Hopper's producer warps that bring what TMA cannot: they take the steps in turn, so that their loads overlap."""

from collections.abc import Callable, Sequence

from pytile import lang
from pytile.gemm.pipelines.scales import ScaleStages
from pytile.gemm.work import GemmWork, WorkItem

Copy = Callable[[WorkItem, lang.Index, lang.Index], None]  # of an item's step, to a stage


def count_warps(spare: int, stages: int) -> int:
    """A warp that skipped a whole round of the ring could not tell its phase from the one two before."""
    return min(spare, stages)


def bring_side_inputs(
    work: GemmWork, ring: lang.Ring, warps: int, scales: Sequence[ScaleStages], copy: Copy | None = None
) -> None:
    """Traces their role. One of them commits each use of the ring, beside its other writers."""
    with lang.role("side_inputs", 1, copies=warps) as warp:
        uses = lang.IndexVariable(0, "uses")
        for item in work.items():
            first = uses.get()
            for step in lang.range((warp - first) % warps, item.steps, warps):
                fetched = [each.fetch(item, step) for each in scales]
                stage = ring.acquire(first + step)
                if copy:
                    copy(item, step, stage)
                for each, tile in zip(scales, fetched):
                    each.write(tile.finish(), stage)
                lang.warp_sync()
                with lang.when(lang.lane_id() == 0):
                    ring.commit(first + step)
            uses.set(first + item.steps)
