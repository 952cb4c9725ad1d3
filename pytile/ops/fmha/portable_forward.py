"""The forward pass for every target, on `lang.pipelined`: ck_tile's "qr_ks_vs", with Q in registers."""

import pytile as pt
from pytile import lang
from pytile.ops.fmha.epilogue import Epilogue, count_store_bytes
from pytile.ops.fmha.owned import OwnedTile, has_matrix_units, is_rdna
from pytile.ops.fmha.problem import Problem
from pytile.ops.fmha.sequences import matrix_of
from pytile.ops.fmha.softmax import OnlineSoftmax
from pytile.ops.fmha.steps import Walk
from pytile.ops.fmha.tile_lists import count_list_bytes
from pytile.ops.fmha.tiling import Block

_MOST_RDNA_REGISTERS = 112  # of a thread's 256, for the queries and the sums


def _keeps_queries_in_registers(problem: Problem, target: pt.Target) -> bool:
    if not has_matrix_units(target, problem.dtype):
        return False
    if not is_rdna(target):
        return True
    size, value_size = problem.padded_sizes()
    copies = 1 if target.has("transposed_loads") else 2  # before gfx1201, both halves of a warp need each operand
    return copies * size // 4 + value_size // 2 <= _MOST_RDNA_REGISTERS


def count_portable_forward_bytes(problem: Problem, target: pt.Target, tile: tuple[int, int], stages: int) -> int:
    """The most LDS that it may take."""
    (rows, columns), sizes, itemsize = tile, problem.padded_sizes(), problem.dtype.itemsize
    padding = 16 * (columns + sizes[1]) if target.vendor == "amd" else 0
    staged = stages * (columns * sum(sizes) * itemsize + padding)
    exchanged = rows * (columns * itemsize + 16)  # where the probabilities have to change threads
    owned = 0 if _keeps_queries_in_registers(problem, target) else rows * (sizes[0] * itemsize + 16)
    return (
        owned
        + count_list_bytes(problem, target)
        + max(staged + exchanged, count_store_bytes(rows, sizes[1:], target, itemsize))
    )


def trace_portable_forward(program: pt.ProgramTrace, walk: Walk, epilogue: Epilogue, warps: int, stages: int) -> None:
    tiling = walk.tiling
    problem, rows, columns = tiling.problem, tiling.rows, tiling.columns
    size, value_size = problem.padded_sizes()
    with program.launch("fmha_forward", [tiling.count_items(program)], warps):
        item = tiling.item(lang.block_id())
        sequence, top = item.sequence, item.tile * rows
        lang.exit_if(tiling.holds_tile(sequence, item.tile) == 0)
        steps = walk.steps(item, item.head)
        p_by_v = lang.make_gemm((rows, value_size, columns), problem.dtype, block_warps=(warps, 1))
        q_matrix = matrix_of(problem.operand("q"), sequence.queries, item.head, tiling.pack)
        q_window = lang.make_tile_window(q_matrix, (rows, size), (top, 0))
        q = OwnedTile(q_window, columns, "registers" if _keeps_queries_in_registers(problem, program.target) else "lds")
        key_head = item.head // problem.constants.group
        k_matrix = matrix_of(problem.operand("k"), sequence.keys, key_head)
        v_matrix = matrix_of(problem.operand("v"), sequence.keys, key_head).mT

        def windows(step: lang.Index) -> tuple[lang.TileWindow, lang.TileWindow]:
            left = steps.at(step).tile * columns
            k_window = lang.make_tile_window(k_matrix, (columns, size), (left, 0))
            return k_window, lang.make_tile_window(v_matrix, (value_size, columns), (0, left))

        softmax, values = OnlineSoftmax(walk.mask, q.scores), p_by_v.zeros()
        for step, (k, v) in lang.pipelined(steps.length, windows, stages):
            tile, is_edge = steps.at(step)
            weights, shrink = softmax.absorb(Block(sequence, item.head, top, tile * columns), is_edge, q.times(k))
            values *= shrink
            p_by_v(values, lang.cast_tile(weights, problem.dtype), v)
        epilogue.finish(item, top, softmax.sums, values)
