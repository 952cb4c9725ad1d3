"""The forward pass on Hopper. Each team of four warps owns 64 of an item's queries.

A step starts two products, Q K^T for its own keys and P V for those of the step before, and computes its softmax while
the second runs. The teams take turns at starting theirs, so one's softmax also runs under another's products. That
overlap goes on from item to item: an item's last P V, and its epilogue, fall into the first step of the next.
"""

import contextlib

import pytile as pt
from pytile import lang
from pytile.ops.fmha.epilogue import Epilogue, count_store_bytes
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
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.softmax import OnlineSoftmax, RowSums
from pytile.ops.fmha.steps import Walk
from pytile.ops.fmha.tiling import Block

TEAM_ROWS = 64
_TEAM_WARPS = 4


def count_forward_bytes(problem: Problem, target: pt.Target, tile: tuple[int, int], stages: int, items: int = 1) -> int:
    """The LDS for the queries of so many `items`, and `stages` of keys and values."""
    (rows, columns), (size, value_size) = tile, problem.padded_sizes()
    tiles = items * rows * size + stages * columns * (size + value_size)
    return 2 * tiles + count_store_bytes(rows, [value_size], target, 2) + BARRIER_BYTES


class _Kernel:
    def __init__(self, walk: Walk, schedule: Schedule, epilogue: Epilogue, stages: int) -> None:
        self.walk, self.schedule, self.epilogue = walk, schedule, epilogue
        tiling, target = walk.tiling, lang.target()
        problem, rows, columns = tiling.problem, tiling.rows, tiling.columns
        size, value_size = problem.padded_sizes()
        self.teams = rows // TEAM_ROWS
        warps = self.teams * _TEAM_WARPS
        items = 2 if count_forward_bytes(problem, target, (rows, columns), stages, items=2) <= target.lds_bytes else 1

        self.q = Stages("q", problem.views["q"], (rows, size), items)
        self.k = Stages("k", problem.views["k"], (columns, size), stages)
        self.v = Stages("v", problem.views["v"], (columns, value_size), stages)
        self.items = ItemRing(schedule, items, warps)
        self.k_ring, self.v_ring = (lang.Ring(name, stages, writers=1, readers=warps) for name in "kv")
        self.step_notes = Notes("step_notes", stages, 1)
        self.turns = lang.Turns("turn", self.teams, _TEAM_WARPS) if self.teams > 1 else None

        # TMA cannot read an array of no keys at all, not even for its zeros.
        self.has_keys = problem.keys.positions > 0
        for stage in lang.range(lang.where(self.has_keys, 0, stages), name="stage"):
            for array in (self.k, self.v):
                array.clear(stage)

    def _bring(self, ring: lang.Ring, use: lang.Index, array: Stages, box: Box) -> None:
        with lang.when(self.has_keys):
            fill(ring, use, [(array, box)])
        with lang.when(self.has_keys == 0):
            ring.commit(use)

    def produce(self) -> None:
        tiling = self.walk.tiling
        rounds, uses = lang.IndexVariable(0, "rounds"), lang.IndexVariable(0, "uses")
        # The values are a step behind the keys. The first step gets zeros, from beyond the array.
        values = [lang.IndexVariable(at, "v_box") for at in Box(0, 0, tiling.problem.keys.positions)]

        def bring_values(use: lang.Index) -> None:
            self.v_ring.acquire(use)
            self._bring(self.v_ring, use, self.v, Box(*(counted(at.get()) for at in values)))

        for item in self.schedule.each_item():
            steps, keys = self.walk.steps(item, item.head), item.sequence.keys
            count = lang.maximum(steps.length, 1)  # an item that sees nothing takes a tile beyond the keys
            round, first = counted(rounds.get()), counted(uses.get())
            self.items.announce(round, item, count)
            fill(self.items.ring, round, [(self.q, Box.of(item.sequence.queries, item.head, item.tile * tiling.rows))])
            for step in lang.range(count):
                tile, is_edge = steps.at(step)
                tile = lang.where(steps.length > 0, tile, lang.ceil_div(keys.length, tiling.columns))
                box = Box.of(keys, item.head // tiling.problem.constants.group, tile * tiling.columns)
                note = 2 * tile + lang.where(steps.length > 0, is_edge, 1)
                self.step_notes.write(self.k_ring.acquire(first + step), [note])
                self._bring(self.k_ring, first + step, self.k, box)
                bring_values(first + step)
                for variable, at in zip(values, box):
                    variable.set(at)
            rounds.set(round + 1)
            uses.set(first + count)
        self.items.close(counted(rounds.get()))
        bring_values(counted(uses.get()))

    def _turn(self, use: lang.Index, team: lang.Index) -> contextlib.AbstractContextManager[None]:
        return self.turns.take(use * self.teams + team) if self.turns else contextlib.nullcontext()

    def consume(self, team: lang.Index) -> None:
        tiling = self.walk.tiling
        dtype, columns, (size, value_size) = tiling.problem.dtype, tiling.columns, tiling.problem.padded_sizes()
        q_by_k = lang.WarpgroupGemm((TEAM_ROWS, columns, size), dtype)
        p_by_v = lang.WarpgroupGemm((TEAM_ROWS, value_size, columns), dtype)
        softmax, values = OnlineSoftmax(self.walk.mask, q_by_k.c_distribution), p_by_v.zeros()
        weights = lang.make_tile(p_by_v.a_distribution, dtype, 0, "weights")
        uses = lang.IndexVariable(0, "uses")
        earlier_note = [lang.IndexVariable(0, "earlier") for _ in range(4)]

        value_rows = lang.IndexVariable(columns, "value_rows")  # that the sequence has in the next tile of values

        def wait_for_values(use: lang.Index) -> lang.Index:
            stage = self.v_ring.wait(use)
            if tiling.problem.is_ragged:  # the turns order the first team's stores before the others' products
                clear_beyond([self.v], stage, lang.where(team == 0, value_rows.get(), columns), columns)
            return stage

        def finish_earlier(sums: RowSums) -> None:
            item = self.items.item_of([counted(at.get()) for at in earlier_note])
            self.epilogue.finish(item, item.tile * tiling.rows + team * TEAM_ROWS, sums, values)

        for handed in self.items.each_item():
            item, first, earlier_sums = self.items.item_of(handed.note), counted(uses.get()), softmax.restart()
            q = self.q.window(handed.stage).at((team * TEAM_ROWS, 0), (TEAM_ROWS, size))
            for step in lang.range(handed.steps):
                # 1. Start both products.
                use = first + step
                k_stage, v_stage = self.k_ring.wait(use), wait_for_values(use)
                products = lang.make_tile(q_by_k.c_distribution, name="products")
                with self._turn(use, team):
                    q_by_k(products, q, self.k.window(k_stage), accumulate=False)
                    p_by_v(values, weights, self.v.transposed(v_stage))
                (note,) = self.step_notes.read_all(k_stage)

                # 2. The softmax.
                lang.wait_group("wgmma", 1, [products])
                lang.warp_sync()
                self.k_ring.release(use)
                with lang.when(step == handed.steps - 1):
                    self.items.ring.release(handed.round)
                block = Block(item.sequence, item.head, item.tile * tiling.rows + team * TEAM_ROWS, note // 2 * columns)
                value_rows.set(item.sequence.keys.length - block.left)
                powers, shrink = softmax.absorb(block, note % 2, products)

                # 3. The sums of values. Without a branch before it, ptxas moves the wait above the whole softmax.
                with lang.when((step == 0) & (handed.round > 0)):
                    lang.wait_group("wgmma", 0, [values])
                    finish_earlier(earlier_sums)
                    values.assign(0)
                lang.wait_group("wgmma", 0, [values])
                self.v_ring.release(use)
                weights.assign(lang.redistribute(lang.cast_tile(powers, dtype), p_by_v.a_distribution))
                values *= shrink
            uses.set(first + handed.steps)
            for variable, at in zip(earlier_note, handed.note):
                variable.set(at)

        last = counted(uses.get())
        v_stage = wait_for_values(last)
        with self._turn(last, team):
            p_by_v(values, weights, self.v.transposed(v_stage))
        lang.wait_group("wgmma", 0, [values])
        with lang.when(last > 0):
            finish_earlier(softmax.sums)


def trace_hopper_forward(program: pt.ProgramTrace, walk: Walk, epilogue: Epilogue, warps: int, stages: int) -> None:
    schedule = Schedule.plan(program, walk.tiling)
    with program.launch("fmha_forward", schedule.grid, PRODUCER_WARPS + warps):
        kernel = _Kernel(walk, schedule, epilogue, stages)
        with as_producer(warps):
            kernel.produce()
        with lang.role("consumer", _TEAM_WARPS, copies=kernel.teams, registers=share_registers(warps)[1]) as team:
            kernel.consume(team)
