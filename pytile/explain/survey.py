"""All that is known of a launch before any rate is applied."""

import math
from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.explain.arranging import Arranger, Spill
from pytile.explain.counting import Counting
from pytile.explain.guesses import Guesser, Guesses
from pytile.explain.occupancy import block_limits, occupancy_of
from pytile.explain.pressure import Peak, peak_of, where_it_spills
from pytile.explain.records import Occupancy
from pytile.explain.sampling import Sampler, grid_of
from pytile.explain.traffic import Extent, lost_by_l2, with_fresh_shares
from pytile.explain.work import Body
from pytile.ir import ops
from pytile.ir.program import Launch, Program
from pytile.ir.values import Tensor
from pytile.ir.walk import walk
from pytile.runtime.toolchains import Resources
from pytile.targets import Target

_OTHER_REGISTERS = 24  # for addresses and the like, where no compiler has counted them


@attrs.frozen(eq=False)
class Survey:
    launch: Launch
    target: Target
    blocks: int
    registers: int
    spills: int  # bytes of a thread
    peak: Peak
    occupancy: Occupancy
    body: Body
    skew: float  # the work of the longest block, against the mean
    guesses: Guesses

    @property
    def room(self) -> int:
        """The blocks that the card could run at once."""
        return min(block_limits(self.launch, self.target, self.registers).values()) * self.target.compute_units


def _guessed_resources(launch: Launch, target: Target, peak: Peak) -> Resources:
    """A compiler keeps only parts of many tiles, so only one that is too large by itself is sure to spill."""
    most = target.registers_per_thread(launch.warps)
    moves_registers = any(isinstance(op, ops.Role) and op.registers for op in walk(launch.body))
    spills = 0 if moves_registers else 4 * max(0, max((tile.registers for tile in peak.tiles), default=0) - most)
    return Resources(min(peak.registers + _OTHER_REGISTERS, most), spills, launch.lds_bytes)


def _survey(
    launch: Launch,
    target: Target,
    sizes: Mapping[Var, int],
    extents: Mapping[Tensor, Extent],
    used: Resources | None,
    blocks: int,
) -> Survey:
    peak = peak_of(launch)
    used = used or _guessed_resources(launch, target, peak)
    guesser = Guesser(launch, target.warp_size, sizes, {tensor: extent.elements for tensor, extent in extents.items()})
    counting = Counting(target, sizes, guesser.looked_up)
    if blocks:
        Sampler(launch, target.warp_size, sizes, guesser).run(counting)
    occupancy = occupancy_of(launch, target, used.registers, blocks)
    at_once = min(blocks, occupancy.blocks * target.compute_units)
    runs = {op: float(seen.runs.mean()) for op, seen in counting.seen.items()}
    spilt_at_once = at_once * launch.warps * target.warp_size * used.spills
    spill = Spill(where_it_spills(launch, peak, used.registers, runs), used.spills, lost_by_l2(spilt_at_once, target))
    arranger = Arranger(launch, counting.seen, spill)
    body = arranger.body(launch.body, 1, np.ones(1))
    grid = dict(zip(launch.block_ids, grid_of(launch, sizes)))
    body = with_fresh_shares(body, launch, grid, at_once, extents, target)
    return Survey(
        launch=launch,
        target=target,
        blocks=blocks,
        registers=used.registers,
        spills=used.spills,
        peak=peak,
        occupancy=occupancy,
        body=body,
        skew=float(arranger.block_work.max() / arranger.block_work.mean()) if arranger.block_work.any() else 1,
        guesses=guesser.guesses,
    )


def survey_program(
    program: Program,
    sizes: Mapping[Var, int],
    extents: Mapping[Tensor, Extent],
    used: Sequence[Resources] | None,
    is_launched: bool = True,
) -> list[Survey]:
    """`used` has the compiler's report of each launch."""
    extents = dict(extents)
    for space in program.workspaces:
        extents[space.tensor] = Extent.of((int(evaluate(space.elements, sizes)),), (1,), space.tensor.dtype.itemsize)
    surveys = []
    for number, launch in enumerate(program.launches):
        blocks = math.prod(grid_of(launch, sizes)) if is_launched else 0
        surveys.append(_survey(launch, program.target, sizes, extents, used[number] if used else None, blocks))
    return surveys
