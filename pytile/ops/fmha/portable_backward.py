"""The backward pass for every target, on `lang.pipelined`."""

import pytile as pt
from pytile import lang
from pytile.ops.fmha.gradients import BackwardPass, GradientStep
from pytile.ops.fmha.owned import OwnedTile, Place, is_rdna
from pytile.ops.fmha.portable_sums import PortableSums
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import matrix_of
from pytile.ops.fmha.tile_lists import count_list_bytes
from pytile.ops.fmha.tiling import Block, Item

_MOST_RDNA_SIZES_BOTH_WAYS = 320  # of a key and a value together
_STATISTICS_BYTES = 48  # for each query of a stage, with its share of the stage's padding
_SUMMED_TOGETHER = 256  # the most elements of dk and dv that a key may have in the registers of 32 lanes


def _keeps_owned_in_registers(target: pt.Target) -> bool:
    """CDNA has twice the registers, twice the lanes to share a tile, and little LDS."""
    return target.warp_size == 64


def _stages_both_ways(problem: Problem, target: pt.Target) -> bool:
    """Each streamed tile is a factor both as it is and transposed, and AMD reads a transpose from LDS slowly.

    With large heads, RDNA has neither the registers to fetch a second copy nor the LDS to keep it.
    """
    if is_rdna(target) and sum(problem.padded_sizes()) > _MOST_RDNA_SIZES_BOTH_WAYS:
        return False
    return not target.has("ldmatrix") and problem.dtype.itemsize == 2


def sums_dk_with_dv(problem: Problem, target: pt.Target) -> bool:
    """Otherwise each has a kernel of its own."""
    most = _SUMMED_TOGETHER // 2 if is_rdna(target) else _SUMMED_TOGETHER * target.warp_size // 32
    return sum(problem.padded_sizes()) <= most


def count_portable_backward_bytes(
    problem: Problem, target: pt.Target, tile: tuple[int, int], stages: int, adds_dq: bool
) -> int:
    """The most LDS that it may take."""
    (queries, keys), itemsize = tile, problem.dtype.itemsize
    row_bytes = sum(problem.padded_sizes()) * itemsize + 32
    owned = 0 if _keeps_owned_in_registers(target) else keys * row_bytes
    turned_bytes = row_bytes if _stages_both_ways(problem, target) else 0
    listed = count_list_bytes(problem, target)

    # RDNA needs all its LDS, so there the count is closer. Only dq's part and an array's gradient change threads.
    if is_rdna(target) and itemsize == 2 and not (adds_dq or problem.has_array_gradients):
        if turned_bytes and not sums_dk_with_dv(problem, target):
            turned_bytes = max(problem.padded_sizes()) * itemsize + 16
        return owned + listed + stages * queries * (row_bytes + turned_bytes + _STATISTICS_BYTES)

    exchanged = 2 * (queries + 8) * (keys + 8) * itemsize
    if target.has("wgmma"):  # which takes the keys, for dq, from a buffer of its own
        exchanged += keys * problem.padded_sizes()[0] * itemsize
    return owned + listed + stages * queries * (row_bytes + turned_bytes) + exchanged + 2048


def _transposed(window: lang.TileWindow) -> lang.TileWindow:
    return lang.make_tile_window(window.view.mT, window.lengths[::-1], window.origin[::-1])


def _place_of_owned(work: BackwardPass) -> Place:
    target, tile = lang.target(), (work.tiling.columns, work.tiling.rows)
    if _keeps_owned_in_registers(target):
        return "registers"
    nbytes = count_portable_backward_bytes(work.problem, target, tile, 1, adds_dq=work.query_sums is not None)
    return "lds" if nbytes <= target.lds_bytes else "memory"


class _Kernel:
    def __init__(self, work: BackwardPass, item: Item) -> None:
        self.work, self.item = work, item
        tiling, dtype = work.tiling, work.problem.dtype
        rows, columns = tiling.rows, tiling.columns
        self.top = item.tile * rows

        # 1. The factors of the scores and of dP that the item owns.
        windows = work.owned_windows(item)
        self.owned = [OwnedTile(window, columns, _place_of_owned(work)) for window in windows]

        # 2. The products that give the results. Each takes the transpose of one streamed tile.
        self.sums = {name: PortableSums(rows, work.sizes[at], columns, dtype) for name, at in work.factors.items()}
        if work.query_sums:
            self.dq_gemm = lang.make_gemm((columns, work.sizes[0], rows), dtype)
            keys = self.owned[0].operand
            if isinstance(keys, lang.TileWindow):
                self.turned_keys: lang.Tile | lang.TileWindow = _transposed(keys)
            else:
                self.turned_keys = lang.load_tile(_transposed(windows[0]), distribution=self.dq_gemm.b_distribution)

        scores = self.owned[0].scores
        self.collector = work.make_collector(scores)
        if not tiling.owns_keys:
            self.of_rows = work.statistics.for_rows(item.sequence, item.head, self.top, scores)

    def _windows(self, matrices: list[lang.TensorView], left: lang.Index) -> list[lang.TileWindow]:
        """Those that a step reads as they lie, and then any that it needs turned."""
        work = self.work
        found = [
            lang.make_tile_window(matrix, (work.tiling.columns, size), (left, 0))
            for matrix, size in zip(matrices, work.sizes)
        ]
        if not _stages_both_ways(work.problem, lang.target()):
            return found
        return [*found[: len(self.owned)], *(_transposed(found[at]) for at in work.factors.values())]

    def _step(self, block: Block, is_edge: lang.Index, stages: tuple[lang.TileWindow, ...]) -> None:
        work, streamed = self.work, stages[:2]
        if _stages_both_ways(work.problem, lang.target()):
            turned = dict(zip(work.results, stages[len(self.owned) :]))
        else:
            turned = {name: _transposed(streamed[at]) for name, at in work.factors.items()}

        def multiply_across(at: int) -> lang.Tile:
            return self.owned[at].times(streamed[at])

        def add_to(name: str, factor: lang.Tile) -> None:
            self.sums[name].add(factor, turned[name])

        def statistic(at: int) -> lang.Tile:
            return work.statistics.for_columns(stages[-1], products, at) if work.tiling.owns_keys else self.of_rows[at]

        products = multiply_across(0)
        step = GradientStep(work, block, is_edge, statistic, self.collector)
        d_scores = step.run(products, lambda: multiply_across(1), lambda weights: add_to("dv", weights))
        if d_scores is None:
            return
        add_to(work.results[0], d_scores)
        if sums := work.query_sums:
            part = self.dq_gemm.zeros()
            self.dq_gemm(part, d_scores.T, self.turned_keys)
            slot = sums.of_queries.slot_of(block.sequence, block.left // work.tiling.columns)
            origin = (block.sequence.queries.batch, block.head, slot, 0, 0)
            lang.update_tile(lang.make_tile_window(sums.as_tiles(sums.view), part.shape, origin), part, "atomic_add")

    def walk_heads(self, first_head: lang.Index, count: int, stages: int) -> None:
        """The heads share their steps, and take turns at each."""
        work, sequence, columns = self.work, self.item.sequence, self.work.tiling.columns
        steps, span = work.walk.steps(self.item, first_head), work.tiling.column_span(sequence)

        def windows(turn: lang.Index) -> list[lang.TileWindow]:
            tile, head = steps.at(turn // count).tile, first_head + turn % count
            arrays = (work.problem.views[name] for name in work.streamed_names)
            found = self._windows(
                [matrix_of(array, span, work.streamed_head(head)) for array in arrays], tile * columns
            )
            if work.tiling.owns_keys:
                # A mask on a workspace is a branch, after which AMD's compilers wait for all loads.
                is_unmasked = lang.target().vendor == "amd" and work.walk.lists is None
                found.append(work.statistics.window(sequence, head, tile, is_unmasked))
            return found

        for turn, staged in lang.pipelined(steps.length * count, windows, stages):
            tile, is_edge = steps.at(turn // count)
            self._step(Block(sequence, first_head + turn % count, self.top, tile * columns), is_edge, staged)


def trace_portable_backward(program: pt.ProgramTrace, work: BackwardPass, warps: int, stages: int) -> None:
    tiling = work.tiling
    with program.launch(work.name, [tiling.count_items(program)], warps):
        item = tiling.item(lang.block_id())
        lang.exit_if(tiling.holds_tile(item.sequence, item.tile) == 0)
        with lang.lds_scope():
            kernel = _Kernel(work, item)
            # Across a loop of loops, ROCm 6 keeps two copies of the sums, for which RDNA has no room.
            if is_rdna(program.target) and work.walk.is_alike_for_all_heads:
                kernel.walk_heads(item.head, tiling.item_heads, stages)
            else:
                for member in work.members():
                    kernel.walk_heads(item.head + member, 1, stages)
        for name, sums in kernel.sums.items():
            work.store(item, name, sums.joined())
        if kernel.collector:
            kernel.collector.finish()
