"""The chain that Hopper's pipeline runs for a spec's epilogue, and the LDS that it takes beside the stages."""

from collections.abc import Callable, Sequence

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.gemm.pipelines.bulk_epilogue import BOX_COLUMNS, SLOTS, WARP_ROWS, BulkStoreOp, prefetchable, slice_of
from pytile.gemm.pipelines.scales import scale_bytes
from pytile.gemm.pipelines.single_role_cost import stage_bytes
from pytile.gemm.pipelines.warp_specialized_operands import gathered
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape

_WANTED_STAGES = 4
_FEWEST_GOOD_STAGES = 3
_CROSSING = (ep.CastAndStoreToLdsOp, ep.LoadFromLdsOp)


def whole_stage_bytes(shape: TileGemmShape, problem: GemmProblem) -> int:
    return stage_bytes(shape, problem.a.dtype) + scale_bytes(shape, problem)


def _chain_bytes(chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem) -> int:
    types = problem.out.dtype, problem.sum_dtype
    return chain.lds_bytes(ep.SliceShape(slice_of(shape, problem, chain), shape.num_warps, *types))


def _list_stores(shape: TileGemmShape, problem: GemmProblem, is_fused: bool) -> list[BulkStoreOp]:
    """The fastest first. With two boxes, a warp fills one while TMA stores the other."""
    # Boxes of 32-bit elements are large enough already, and inputs that are matrices need the room for their slots.
    has_matrices = any(wanted.is_matrix for wanted in prefetchable(problem, slice_of(shape, problem)).values())
    counts = [1] if problem.out.dtype.itemsize > 2 or has_matrices else [2, 1]
    # A function would hold a whole row of each of its inputs.
    is_worth_whole_rows = not is_fused and shape.block_tile[1] % BOX_COLUMNS and lang.contiguous_axis(problem.out) == 1
    may_take_whole_rows = is_worth_whole_rows and not lang.why_no_bulk_copy(problem.out, (WARP_ROWS, BOX_COLUMNS))
    ways = [True, False] if may_take_whole_rows else [False]
    return [BulkStoreOp(count, way, problem.has_groups_of_rows) for way in ways for count in counts]


def _is_stored_in_bulk(view: lang.TensorView, shape: TileGemmShape, problem: GemmProblem) -> bool:
    if lang.why_no_bulk_copy(view, (WARP_ROWS, slice_of(shape, problem)[1])):
        return False
    axes = lang.strided_axes(view)
    may_start_on_any_row = axes is not None and len(axes[1]) == 1 and lang.contiguous_axis(view) == 1
    return may_start_on_any_row or not problem.has_groups_of_rows


@attrs.frozen
class Room:
    """The LDS that the stages and the teams' chains share. `stages` is None where the spec leaves them open."""

    nbytes: int
    teams: int
    stages: int | None

    def fits(self, chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem) -> bool:
        """The given stages of operands come first, or else a fourth, where a smaller store leaves room for them."""
        free_bytes = self.nbytes - (self.stages or _WANTED_STAGES) * whole_stage_bytes(shape, problem)
        return self.teams * _chain_bytes(chain, shape, problem) <= free_bytes

    def pick(
        self, chains: Sequence[ep.EpilogueChainer], shape: TileGemmShape, problem: GemmProblem
    ) -> ep.EpilogueChainer:
        fitting = (chain for chain in chains if self.fits(chain, shape, problem))
        return next(fitting, chains[-1] if self.stages else chains[0])


def bulk_chain(
    function: Callable[..., object] | None, shape: TileGemmShape, problem: GemmProblem, room: Room
) -> ep.EpilogueChainer | None:
    """The function, then a store by TMA; None if TMA cannot store the result."""
    if not _is_stored_in_bulk(problem.out, shape, problem):
        return None
    stores = [op >> ep.MoveWindowsOp() for op in _list_stores(shape, problem, function is not None)]
    store = room.pick(stores, shape, problem)
    return store if function is None else ep.ElementwiseOp(function) >> store


@attrs.frozen
class _InRegisters(ep.EpilogueOp):
    """What is left of an op that takes the slice through LDS, where TMA stores it anyway: a cast's rounding."""

    stands_for: ep.EpilogueOp

    @property
    def chain_label(self) -> str:
        return self.stands_for.chain_label

    def declare_lds(self, shape: ep.SliceShape) -> dict[str, int]:
        return {}

    def __call__(self, ctx: ep.EpilogueContext) -> None:
        if isinstance(self.stands_for, ep.CastAndStoreToLdsOp):
            ctx.lds_dtype = self.stands_for.dtype
            ctx.tile = lang.cast_tile(ctx.tile, ctx.lds_dtype, self.stands_for.rounding)


def _could_tell(chain: ep.EpilogueChainer) -> bool:
    """Whether an op might notice that the slice stays in its threads, or that a store is still under way."""
    kinds = [type(op) for op in chain.ops]
    is_known = [
        kind in (*_CROSSING, ep.StoreOp, ep.MoveWindowsOp) or any(op is known for known in chain.value_ops)
        for kind, op in zip(kinds, chain.ops)
    ]
    casts, loads = ([at for at, kind in enumerate(kinds) if kind is wanted] for wanted in _CROSSING)
    if [at + 1 for at in casts] != loads or ep.StoreOp not in kinds:
        return True
    return not all(is_known if casts else is_known[kinds.index(ep.StoreOp) :])


def with_bulk_stores(
    chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem, room: Room
) -> ep.EpilogueChainer | None:
    """A whole chain of the user's, with its plain stores made by TMA; None if the result's cannot be."""
    outputs = {"out": problem.out, **problem.arrays, **problem.wide_arrays}
    views = {
        at: outputs[op.to or "out"]
        for at, op in enumerate(chain.ops)
        if type(op) is ep.StoreOp and op.op == "set" and not op.by_threads
    }
    views = {at: view for at, view in views.items() if _is_stored_in_bulk(view, shape, problem)}
    is_updated = any(keyword.use == "update" and not keyword.reduces for keyword in chain.keywords().values())
    if is_updated or not any(view is problem.out for view in views.values()) or _could_tell(chain):
        return None

    def replaced(store: BulkStoreOp) -> ep.EpilogueChainer:
        ops = [_InRegisters(op) if type(op) in _CROSSING else op for op in chain.ops]
        for at, view in views.items():
            own = attrs.evolve(store, box_dtype=view.dtype, is_by_columns=lang.contiguous_axis(view) == 0)
            ops[at] = attrs.evolve(own, stands_for=ops[at], has_others=len(views) > 1)
        return ep.EpilogueChainer(ops)

    picked = room.pick([*map(replaced, _list_stores(shape, problem, is_fused=True))], shape, problem)
    takes_more = _chain_bytes(picked, shape, problem) > _chain_bytes(chain, shape, problem)
    needed = attrs.evolve(room, stages=room.stages or _FEWEST_GOOD_STAGES)
    return None if takes_more and not needed.fits(picked, shape, problem) else picked


def epilogue_lds_bytes(chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem, teams: int) -> int:
    # 1. Each team has its own copy of what the ops declare.
    total = teams * _chain_bytes(chain, shape, problem)

    # 2. The teams share one ring of prefetched inputs, unless the producer is busy gathering operands.
    if problem.inputs and not any(gathered(shape, problem.a, problem.b)):
        total += SLOTS * sum(wanted.pitch for wanted in prefetchable(problem, slice_of(shape, problem)).values())
    return total
