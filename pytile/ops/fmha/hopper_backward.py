"""The backward pass on Hopper. Each four warps own 64 of an item's rows.

A step starts the products for the scores and for dP together, and each later product as soon as its factor is ready,
so the arithmetic runs under them. Under `atomic`, dS also goes to LDS, where all the warps share it for their parts
of dq. Each warp then has TMA add its part to the sums.
"""

import pytile as pt
from pytile import lang
from pytile.ops.fmha.array_gradients import Collector
from pytile.ops.fmha.epilogue import count_store_bytes
from pytile.ops.fmha.gradients import BackwardPass, GradientStep
from pytile.ops.fmha.hopper_feed import (
    BARRIER_BYTES,
    PRODUCER_WARPS,
    Box,
    ItemRing,
    Notes,
    Schedule,
    Stages,
    as_producer,
    clear_beyond,
    counted,
    fill,
    share_registers,
)
from pytile.ops.fmha.query_sums import HOPPER_WARPS, QuerySums, hopper_warps
from pytile.ops.fmha.tiling import Block, Item

_BOX_WIDTH = 256  # the most that TMA takes


def count_backward_bytes(
    sizes: tuple[int, int], target: pt.Target, tile: tuple[int, int], adds_dq: bool, stages: int, items: int = 1
) -> int:
    """The LDS for a `tile` of (queries, keys), with the keys of so many `items`. The kernel for dq needs no more."""
    columns, rows = tile
    total = 2 * (items * rows + stages * columns) * sum(sizes) + stages * columns * 16
    if adds_dq:
        total += 2 * 2 * rows * columns + 4 * columns * sizes[0]
    return total + count_store_bytes(rows, sizes, target, 2) + BARRIER_BYTES


class _QueryParts:
    """The way from dS to the sums of dq."""

    def __init__(self, work: BackwardPass, sums: QuerySums) -> None:
        self._work, self._sums = work, sums
        self._lengths = keys, queries = work.tiling.rows, work.tiling.columns
        # A warp may write the next step's dS while another still multiplies this one's.
        self._d_scores = lang.allocate_lds(
            lang.make_panel_lds_descriptor((keys, queries), 2), work.problem.dtype, "ds", 2
        )
        self._box = (queries * sums.size // HOPPER_WARPS // _BOX_WIDTH, _BOX_WIDTH)
        self._parts = lang.allocate_lds(lang.make_panel_lds_descriptor(self._box, 4), "float32", "dq", HOPPER_WARPS)

    def start(self, use: lang.Index, d_scores: lang.Tile, turned_keys: lang.TileWindow) -> lang.Tile:
        keys, queries = self._lengths
        staged = self._d_scores.stage(use % 2)
        lang.store_tile(lang.make_tile_window(staged, self._lengths), d_scores)
        lang.fence_async_proxy()
        lang.block_sync_lds()
        gemm = lang.WarpgroupGemm((queries, self._sums.size, keys), d_scores.dtype, block_warps=hopper_warps(queries))
        turned = staged.with_descriptor(lang.make_panel_lds_descriptor((queries, keys), 2, contiguous=0))
        part = lang.make_tile(gemm.c_distribution, name="dq_part")
        gemm(part, lang.make_tile_window(turned, (queries, keys)), turned_keys, accumulate=False)
        return part

    def add(self, block: Block, part: lang.Tile) -> None:
        sums, (height, width) = self._sums, self._box
        self.wait()
        lang.warp_sync()
        flat = self._parts.with_descriptor(lang.make_naive_tensor_descriptor_packed([HOPPER_WARPS * height * width]))
        lang.store_tile(lang.make_tile_window(sums.as_tiles(flat), part.shape), part)
        lang.fence_async_proxy()
        lang.warp_sync()
        with lang.when(lang.lane_id() == 0):
            batches, heads, slots, _ = sums.view.shape
            lengths = [batches, heads, slots * HOPPER_WARPS * height, width]
            boxes = sums.view.with_descriptor(lang.make_naive_tensor_descriptor_packed(lengths))
            slot = sums.of_queries.slot_of(block.sequence, block.left // self._lengths[1])
            origin = (block.sequence.queries.batch, block.head, (slot * HOPPER_WARPS + lang.warp_id()) * height, 0)
            own = lang.make_tile_window(self._parts.stage(lang.warp_id()), self._box)
            lang.bulk_store(lang.make_tile_window(boxes, self._box, origin), own, op="atomic_add")
            lang.commit_group("bulk")

    def wait(self) -> None:
        """Until TMA has read the warp's last part."""
        with lang.when(lang.lane_id() == 0):
            lang.wait_group("bulk")


class _Kernel:
    def __init__(self, work: BackwardPass, schedule: Schedule, warps: int, stages: int) -> None:
        self.work, self.schedule = work, schedule
        tiling, problem, target = work.tiling, work.problem, lang.target()
        rows, columns = tiling.rows, tiling.columns
        needed = count_backward_bytes(work.sizes, target, (columns, rows), bool(work.query_sums), stages, items=2)
        items = 2 if needed <= target.lds_bytes else 1

        self.owned = [
            Stages(name, problem.views[name], (rows, size), items) for name, size in zip(work.owned_names, work.sizes)
        ]
        self.streamed = [
            Stages(name, problem.views[name], (columns, size), stages)
            for name, size in zip(work.streamed_names, work.sizes)
        ]
        self.parts = _QueryParts(work, work.query_sums) if work.query_sums else None
        if tiling.owns_keys:
            self.streamed.append(Stages("statistics", work.statistics.view, work.statistics.lengths, stages))
        self.items = ItemRing(schedule, items, warps)
        self.ring = lang.Ring("steps", stages, writers=1, readers=warps)
        self.step_notes = Notes("step_notes", stages, 2)

    # ---- The producer ----

    def _bring_step(self, use: lang.Index, item: Item, head: lang.Index, tile: lang.Index, is_edge: lang.Index) -> None:
        work, tiling = self.work, self.work.tiling
        boxes = [Box.of(tiling.column_span(item.sequence), work.streamed_head(head), tile * tiling.columns)] * 2
        if tiling.owns_keys:
            batch, _, top, _ = work.statistics.window(item.sequence, head, tile).origin
            boxes.append(Box(batch, head, top))
        self.step_notes.write(self.ring.acquire(use), [2 * tile + is_edge, head])
        fill(self.ring, use, list(zip(self.streamed, boxes)))

    def produce(self) -> None:
        work, tiling = self.work, self.work.tiling
        rounds, uses = lang.IndexVariable(0, "rounds"), lang.IndexVariable(0, "uses")
        for item in self.schedule.each_item():
            round, count = counted(rounds.get()), lang.IndexVariable(0, "count")
            for member in lang.range(tiling.item_heads, name="member"):
                count.set(count.get() + work.walk.steps(item, item.head + member).length)
            self.items.announce(round, item, count.get())
            box = Box.of(tiling.row_span(item.sequence), work.owned_head(item), item.tile * tiling.rows)
            fill(self.items.ring, round, [(stages, box) for stages in self.owned])
            for member in lang.range(tiling.item_heads, name="member"):
                steps, first = work.walk.steps(item, item.head + member), counted(uses.get())
                for step in lang.range(steps.length):
                    self._bring_step(first + step, item, item.head + member, *steps.at(step))
                uses.set(first + steps.length)
            rounds.set(round + 1)
        self.items.close(counted(rounds.get()))

    # ---- The consumers ----

    def _gemm(self, columns: int, depth: int) -> lang.WarpgroupGemm:
        return lang.WarpgroupGemm((self.work.tiling.rows, columns, depth), self.work.problem.dtype)

    def _step(
        self,
        use: lang.Index,
        item: Item,
        owned_stage: lang.Index,
        sums: dict[str, lang.Tile],
        of_rows: list[lang.Tile] | None,
        collector: Collector | None,
    ) -> None:
        work, columns = self.work, self.work.tiling.columns

        # 1. Start the scores and dP.
        stage, across = self.ring.wait(use), []
        note, head = self.step_notes.read_all(stage)
        block = Block(item.sequence, head, item.tile * work.tiling.rows, note // 2 * columns)
        if work.problem.is_ragged:
            clear_beyond(self.streamed[:2], stage, work.tiling.column_span(item.sequence).length - block.left, columns)
        for owned, streamed, size in zip(self.owned, self.streamed, work.sizes):
            gemm = self._gemm(columns, size)
            across.append(lang.make_tile(gemm.c_distribution, name="products"))
            gemm(across[-1], owned.window(owned_stage), streamed.window(stage), accumulate=False)

        def statistic(at: int) -> lang.Tile:
            return (
                of_rows[at] if of_rows else work.statistics.for_columns(self.streamed[2].window(stage), across[0], at)
            )

        def d_probabilities() -> lang.Tile:
            has_started_dv = "dv" in sums and not work.problem.score
            lang.wait_group("wgmma", 1 if has_started_dv else 0, [across[1]])
            return across[1]

        def add_to(name: str, factor: lang.Tile) -> None:
            at = 1 if name == "dv" else 0
            gemm = self._gemm(work.sizes[at], columns)
            gemm(sums[name], lang.redistribute(factor, gemm.a_distribution), self.streamed[at].transposed(stage))

        # 2. P, dS and the products that take them.
        lang.wait_group("wgmma", len(across) - 1, [across[0]])
        step = GradientStep(work, block, note % 2, statistic, collector)
        d_scores = step.run(across[0], d_probabilities, lambda weights: add_to("dv", weights))
        if d_scores is not None and self.parts:
            part = self.parts.start(use, d_scores, self.owned[0].transposed(owned_stage))
            add_to("dk", d_scores)
            lang.wait_group("wgmma", 1, [part])
            self.parts.add(block, part)
        elif d_scores is not None:
            add_to(work.results[0], d_scores)
        lang.wait_group("wgmma", 0, list(sums.values()))
        lang.warp_sync()
        self.ring.release(use)

    def consume(self) -> None:
        work, tiling = self.work, self.work.tiling
        scores = self._gemm(tiling.columns, work.sizes[0]).c_distribution
        uses, collector = lang.IndexVariable(0, "uses"), work.make_collector(scores)
        for handed in self.items.each_item():
            item, first = self.items.item_of(handed.note), counted(uses.get())
            sums = {
                name: self._gemm(work.sizes[1 if name == "dv" else 0], tiling.columns).zeros() for name in work.results
            }
            if work.problem.is_ragged:
                rows = tiling.row_span(item.sequence).length - item.tile * tiling.rows
                clear_beyond(self.owned, handed.stage, rows, tiling.rows)
            of_rows = None
            if not tiling.owns_keys:
                of_rows = work.statistics.for_rows(item.sequence, item.head, item.tile * tiling.rows, scores)
            for step in lang.range(handed.steps):
                self._step(first + step, item, handed.stage, sums, of_rows, collector)
            uses.set(first + handed.steps)
            lang.warp_sync()
            self.items.ring.release(handed.round)
            for name, total in sums.items():
                work.store(item, name, total)
        if collector:
            collector.finish()
        if self.parts:
            self.parts.wait()  # LDS must outlive the copies that read it


def trace_hopper_backward(program: pt.ProgramTrace, work: BackwardPass, warps: int, stages: int) -> None:
    schedule = Schedule.plan(program, work.tiling)
    with program.launch(work.name, schedule.grid, PRODUCER_WARPS + warps):
        kernel = _Kernel(work, schedule, warps, stages)
        with as_producer(warps):
            kernel.produce()
        with lang.role("consumer", warps, registers=share_registers(warps)[1]):
            kernel.consume()
