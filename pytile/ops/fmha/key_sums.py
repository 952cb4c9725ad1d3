"""Under `split_q`, each block's part of dk and dv, and the launch that adds the parts in order."""

from collections.abc import Mapping

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.sequences import one_split
from pytile.ops.fmha.tiling import Tiling

_ROWS = 16  # for a block that adds


@attrs.frozen(eq=False)
class KeySums:
    tiling: Tiling
    parts: Mapping[str, lang.TensorView]  # for "dk" and "dv": [batch, head, position, split, size]

    def part(self, name: str, split: lang.Index) -> lang.TensorView:
        return one_split(self.parts[name], split)

    def join(self, program: pt.ProgramTrace) -> None:
        problem = self.tiling.problem
        rows = problem.keys.batches * problem.key_heads * problem.keys.positions
        program.require_at_most(rows, 2**26, f"split_q serves {2**26} keys of all heads, not {{}}; make it 1.")
        with program.launch("fmha_join_splits", [lang.ceil_div(rows, _ROWS)], warps=4, auxiliary=True):
            for name, parts in self.parts.items():
                lengths, top = (_ROWS, int(parts.shape[4])), lang.block_id() * _ROWS
                total = lang.make_tile(lengths, fill=0)
                for split in lang.range(self.tiling.splits, name="split"):
                    total += lang.load_tile(
                        lang.make_tile_window(parts.merge([3], [0, 1, 2], [4]), lengths, (split, top, 0))
                    )
                lang.store_tile(
                    lang.make_tile_window(problem.views[name].merge([0, 1, 2], [3]), lengths, (top, 0)), total
                )


def plan_key_sums(program: pt.ProgramTrace, tiling: Tiling, sizes: tuple[int, int]) -> KeySums:
    problem = tiling.problem
    leading = [problem.keys.batches, problem.key_heads, problem.keys.positions, tiling.splits]
    parts = {
        name: program.workspace(f"{name} parts", "float32", [*leading, size]) for name, size in zip(("dk", "dv"), sizes)
    }
    return KeySums(tiling, parts)
