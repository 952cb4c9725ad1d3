"""The producer and the consumers of Hopper's pipeline."""

import contextlib
import functools
import itertools

import attrs

from pytile import lang
from pytile.gemm.pipelines.bulk_epilogue import WARP_ROWS, BulkStoreOp, InputRing, prefetchable, slice_of
from pytile.gemm.pipelines.scales import ScaleStages, band_columns, scaled
from pytile.gemm.pipelines.side_inputs import bring_side_inputs, count_warps
from pytile.gemm.pipelines.warp_specialized_operands import StagedOperand, gathered
from pytile.gemm.pipelines.warp_specialized_taps import in_walking_order, taps_walked_first
from pytile.gemm.pipelines.warp_specialized_turning import (
    TURNED_ROWS,
    before_turning,
    turn,
)
from pytile.gemm.work import GemmWork, WorkItem

PRODUCER_WARPS = 4
_MOST_COPIES_IN_FLIGHT = 4  # of a step's tiles, beside the newest


@attrs.frozen
class Settings:
    """What the pipeline has settled."""

    stages: int
    cluster: int
    teams: int
    stream_a: bool
    stream_b: bool
    promotes: bool  # each K tile's sum is added to a second accumulator
    prefetches: bool  # the stages leave room for the epilogue's inputs
    registers: tuple[int, int]  # a producer's and a consumer's


def _unset_accumulator(gemm: lang.WarpgroupGemm) -> lang.Tile:
    return lang.make_tile(gemm.c_distribution, lang.arithmetic_type(gemm.dtype), name="acc")


def _turn(turns: lang.Turns | None, item: WorkItem) -> contextlib.AbstractContextManager[None]:
    return turns.take(item.round) if turns else contextlib.nullcontext()


class WarpSpecializedKernel:
    def __init__(self, settings: Settings, work: GemmWork) -> None:
        self.settings = settings
        self.work = work
        m, n, k = work.shape.block_tile
        warps, teams = work.shape.num_warps, settings.teams

        # 1. The operands' stages.
        gathers_a, gathers_b = map(bool, gathered(work.shape, work.a, work.b))
        self.a = StagedOperand("a", work.a, (m, k), settings.stages, 1, settings.stream_a, gathers_a)
        self.b = StagedOperand("b", work.b, (n, k), settings.stages, settings.cluster, settings.stream_b, gathers_b)
        self.turned = [operand for operand in (self.a, self.b) if operand.is_turned]
        self.ready_on_landing = [each for each in (self.a, self.b) if not (each.is_gathered or each.is_turned)]
        self.gathers = self.a.is_gathered or self.b.is_gathered
        # A stage is committed so many steps after its copies started. The consumers hold two more.
        is_async = self.a.is_async or self.b.is_async
        self.lag = min(settings.stages - 2, _MOST_COPIES_IN_FLIGHT) if is_async else None
        self.uses_tma = not (self.a.is_gathered and self.b.is_gathered)
        self.scales = [ScaleStages(work, side, settings.stages) for side in (0, 1) if work.problem.quantization[side]]

        # 2. The epilogue's inputs. A gathering producer has no warp to spare, and a partial sum would not take them.
        prefetches = settings.prefetches and not self.gathers and not work.has_partial_sums
        inputs = prefetchable(work.problem, slice_of(work.shape, work.problem)) if prefetches else {}
        self.inputs = InputRing(inputs, work) if inputs else None

        # 3. The barriers. A stage is full once each thread that gathers or turns has arrived, and the one that issues
        # TMA for an operand that needs neither, and the warp that brings scales.
        spare_warps = PRODUCER_WARPS - (2 if self.inputs else 1)
        self.turning_warps = spare_warps if self.turned else 0
        self.scale_warps = count_warps(spare_warps, settings.stages) if self.scales and not self.gathers else 0
        writers = 32 * (PRODUCER_WARPS if self.gathers else self.turning_warps)
        if self.ready_on_landing:
            writers += 1
        if self.scale_warps:
            writers += 1
        self.ring = lang.Ring("ab", settings.stages, writers, warps, settings.cluster)
        self.landed = lang.Mbarriers("landed", settings.stages, 1) if self.turned else None
        # A parity cannot tell phases that are two apart, so teams take turns on each ring that they share.
        self.multiplying = lang.Turns("multiply_turn", teams, warps) if teams > 1 else None
        self.finishing = lang.Turns("epilogue_turn", teams, warps) if teams > 1 and inputs else None

    def trace(self) -> None:
        if self.uses_tma:
            lang.fence_async_proxy()
        lang.cluster_sync()
        teams, warps = self.settings.teams, self.work.shape.num_warps
        # With one warpgroup of consumers, every thread has all the registers that it can address.
        producer_registers, consumer_registers = self.settings.registers if teams * warps > 4 else (None, None)
        with lang.role("producer", PRODUCER_WARPS, registers=producer_registers):
            if self.gathers:
                self._produce()
            else:
                with lang.role("operands", 1), lang.when(lang.lane_id() == 0):
                    self._produce()
            if self.inputs:
                with lang.role("inputs", 1), lang.when(lang.lane_id() == 0):
                    for item in self.work.items():
                        self.inputs.produce(item)
            if self.scale_warps:
                bring_side_inputs(self.work, self.ring, self.scale_warps, self.scales)
            if self.landed:
                with lang.role("turner", 1, copies=self.turning_warps) as warp:
                    self._turn_tiles(self.landed, warp)
        with lang.role("consumer", warps, copies=teams, registers=consumer_registers) as team:
            self._consume(team)

    # ---- The producer ----

    def _produce(self) -> None:
        taps = taps_walked_first(self.work.problem, self.work.shape.block_tile[2])
        uses = lang.IndexVariable(0, "uses")
        for item in self.work.items():
            first = uses.get()
            a_view, b_view = self.a.view_for_item(item.a_window(0)), self.b.view_for_item(item.b_window(0))
            for step in lang.range(item.steps):
                windows = self._within_result(item.window_on(a_view, 0, step)), item.window_on(b_view, 1, step)
                a, b = (in_walking_order(window, taps) for window in windows)
                scales = [each.fetch(item, step) for each in self.scales] if self.gathers else []
                self._fill(first + step, {self.a: a, self.b: b}, scales)
            uses.set(first + item.steps)
        if self.lag:
            lang.wait_group("copy")
            lang.fence_async_proxy()
            end = uses.get()
            for use in lang.range(lang.maximum(end - self.lag, 0), end, name="use"):
                self.ring.commit(use)
        if self.settings.cluster > 1:
            lang.comment("No block may end while another can still arrive on its barriers.")
            end = uses.get()
            for step in lang.range(self.ring.stages):
                self.ring.acquire(end + step)

    def _within_result(self, window: lang.TileWindow) -> lang.TileWindow:
        """TMA is slow to bring zeros, so a cluster's block that lies wholly below the result reads the first rows."""
        if self.settings.cluster == 1 or self.a.is_gathered:
            return window
        batch, top, left = window.origin
        top = lang.where(top < window.view.shape[1], top, 0)
        return lang.make_tile_window(window.view, window.lengths, (batch, top, left))

    def _fill(
        self, use: lang.Index, sources: dict[StagedOperand, lang.TileWindow], scales: list[lang.FetchedTile]
    ) -> None:
        stage = self.ring.acquire(use)
        if self.landed:
            self.landed.arrive(stage, sum(operand.nbytes for operand in self.turned))
            for operand in self.turned:
                destination = operand.own_share(before_turning(operand.stage(stage)))
                source = operand.own_share(sources[operand])
                landed = self.landed[stage]
                lang.bulk_load(destination, source, landed, operand.sharers > 1, operand.is_streamed, operand.is_tf32)
        if self.ready_on_landing:
            with lang.when(lang.thread_id() == 0) if self.gathers else contextlib.nullcontext():
                full = self.ring.commit(use, sum(operand.nbytes for operand in self.ready_on_landing))
                for operand in self.ready_on_landing:
                    destination = operand.own_share(operand.stage(stage))
                    source = operand.own_share(sources[operand])
                    lang.bulk_load(destination, source, full, operand.sharers > 1, operand.is_streamed, operand.is_tf32)
        if self.gathers:
            for operand, source in sources.items():
                if operand.is_gathered:
                    operand.gather(stage, source)
            for stages, fetched in zip(self.scales, scales):
                stages.write(fetched.finish(), stage)
            if self.lag is not None:
                lang.commit_group("copy")
                lang.wait_group("copy", self.lag)
            lang.fence_async_proxy()
            with lang.when(use >= self.lag) if self.lag else contextlib.nullcontext():
                self.ring.commit(lang.maximum(use - self.lag, 0) if self.lag else use)

    def _turn_tiles(self, landed: lang.Mbarriers, warp: lang.Index) -> None:
        """A's panels and then B's are dealt to the warps in turn."""
        stages, warps = self.ring.stages, self.turning_warps
        uses = lang.IndexVariable(0, "uses")
        for item in self.work.items():
            first = uses.get()
            for use in lang.range(first, first + item.steps, name="use"):
                landed.wait(use % stages, use // stages)
                dealt = 0
                for operand in self.turned:
                    turn(operand.stage(use % stages), (warp + -dealt % warps) % warps, warps)
                    dealt += operand.lengths[0] // TURNED_ROWS
                lang.fence_async_proxy()
                self.ring.commit(use)
            uses.set(first + item.steps)

    # ---- The consumers ----

    def _consume(self, team: lang.Index) -> None:
        gemm = lang.WarpgroupGemm(self.work.shape.block_tile, self.work.a.dtype, self.work.problem.precision)
        multiply = self._multiply_and_promote if self.settings.promotes else self._multiply
        if self.work.problem.scales_change_along_k:
            multiply = self._multiply_and_scale
        uses = lang.IndexVariable(0, "uses")
        for item in self.work.items():
            first = uses.get()
            with lang.when(item.round % self.settings.teams == team):
                self._finish(item, multiply(gemm, item, first))
            uses.set(first + item.steps)
        if any(isinstance(op, BulkStoreOp) for op in self.work.epilogue.ops):
            lang.comment("LDS must outlive the stores that read it.")
            with lang.when(lang.lane_id() == 0):
                lang.wait_group("bulk")

    def _finish(self, item: WorkItem, accumulator: lang.Tile) -> None:
        with _turn(self.finishing, item):
            self.work.finish(
                item,
                accumulator,
                slice_lengths=slice_of(self.work.shape, self.work.problem, self.work.epilogue),
                feed=functools.partial(self.inputs.consume, item.round) if self.inputs else None,
                # A turn starts only after every warp of the team has ended its last.
                lds_is_idle=not self.work.has_many_items or self.finishing is not None,
            )

    def _multiply(self, gemm: lang.WarpgroupGemm, item: WorkItem, first: lang.Index) -> lang.Tile:
        """One step's wgmmas stay in flight while the next step's are issued, so each stage is released a step late."""
        # ptxas keeps the registers of an unset accumulator for the whole kernel, and some epilogues need them.
        is_cleared = self.scales or self.work.problem.slice_multiple[1] > 128
        accumulator = gemm.zeros() if is_cleared else _unset_accumulator(gemm)
        with _turn(self.multiplying, item):
            for step in lang.range(item.steps):
                stage = self.ring.wait(first + step)
                gemm(accumulator, self.a.stage(stage), self.b.stage(stage), accumulate=step > 0)
                lang.wait_group("wgmma", 1)
                with lang.when(step > 0):
                    self.ring.release(lang.maximum(first + step - 1, 0))
        lang.wait_group("wgmma", 0, [accumulator])
        if (self.work.has_many_items or self.settings.cluster > 1) and not self.scales:
            with lang.when(item.steps > 0):
                self.ring.release(lang.maximum(first + item.steps - 1, 0))
        with lang.when(item.steps == 0):
            accumulator.assign(0)
        return self._scale_whole_sums(gemm, accumulator, item, first) if self.scales else accumulator

    def _multiply_and_promote(self, gemm: lang.WarpgroupGemm, item: WorkItem, first: lang.Index) -> lang.Tile:
        accumulator = gemm.zeros()
        with _turn(self.multiplying, item):
            for step in lang.range(item.steps):
                stage = self.ring.wait(first + step)
                part = _unset_accumulator(gemm)
                gemm(part, self.a.stage(stage), self.b.stage(stage), accumulate=False)
                lang.wait_group("wgmma", 0, [part])
                with lang.when(step < item.steps - 1) if self.scales else contextlib.nullcontext():
                    self.ring.release(first + step)
                accumulator += part
        return self._scale_whole_sums(gemm, accumulator, item, first) if self.scales else accumulator

    def _scale_whole_sums(
        self, gemm: lang.WarpgroupGemm, sums: lang.Tile, item: WorkItem, first: lang.Index
    ) -> lang.Tile:
        """By scales that are the same for all of K. They are read from the last stage, which is then released."""
        result = lang.cast_tile(sums, "float32")
        with lang.when(item.steps > 0):
            last = lang.maximum(first + item.steps - 1, 0)
            scales = [each.read(gemm.c_distribution, last % self.ring.stages, 0) for each in self.scales]
            result.assign(scaled(result, scales))
            lang.warp_sync()
            self.ring.release(last)
        return result

    def _multiply_and_scale(self, gemm: lang.WarpgroupGemm, item: WorkItem, first: lang.Index) -> lang.Tile:
        """Each block of K is summed from 0, a band of the tile at a time, so that few registers hold unscaled sums."""
        m, n, k = self.work.shape.block_tile
        rows, columns = WARP_ROWS * lang.num_warps(), band_columns(self.work.shape)
        depth, tops, lefts = self.work.problem.scale_depth(k), range(0, m, rows), range(0, n, columns)
        of_band = lang.WarpgroupGemm((rows, columns, depth), gemm.dtype, gemm.precision)
        corners = list(itertools.product(tops, lefts))
        bands = {corner: lang.make_tile(of_band.c_distribution, "float32", 0, "acc") for corner in corners}
        sums = of_band.zeros()  # one tile for all, or ptxas overlaps the bands and spills
        parts = list(itertools.product(range(0, k, depth), corners))
        with _turn(self.multiplying, item):
            for step in lang.range(item.steps):
                stage = self.ring.wait(first + step)
                for start, corner in parts:
                    a = self.a.stage(stage).at((corner[0], start), (rows, depth))
                    b = self.b.stage(stage).at((corner[1], start), (columns, depth))
                    of_band(sums, a, b, accumulate=False)
                    scales = [each.read(of_band.c_distribution, stage, start, corner) for each in self.scales]
                    lang.wait_group("wgmma", 0, [sums])
                    if (start, corner) == parts[-1]:
                        lang.warp_sync()
                        self.ring.release(first + step)
                    bands[corner] += scaled(sums, scales)
        return lang.join([lang.join([bands[top, left] for left in lefts], 1) for top in tops], 0)
