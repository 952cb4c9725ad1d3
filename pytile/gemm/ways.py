"""The two ways to run a call, on its own arrays or on copies, and what the choice between them has to know."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.index import same
from pytile.gemm.copy_hints import FOLLOWING_HINT, Typical
from pytile.gemm.elementwise import ELEMENTWISE_OPS
from pytile.gemm.partitioners import (
    GemmSpatiallyLocalTilePartitioner,
    GemmTile1DPartitioner,
    GemmTile2DPartitioner,
    StreamKTilePartitioner,
)
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.builtin import is_built_in
from pytile.gemm.pipelines.mixed_input import GemmPipelineMixedInput
from pytile.gemm.pipelines.warp_specialized import GemmPipelineWarpSpecialized
from pytile.gemm.problem import GemmProblem
from pytile.gemm.realign import is_scattered, load_bytes, run_bytes
from pytile.gemm.realigner import Liberties, Realigner, count_copied, count_launches
from pytile.gemm.settled import Epilogue, GemmFields
from pytile.gemm.shape import TileGemmTraits
from pytile.kernel.names import ListItem, argument_of
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import tensor_of
from pytile.targets import Target

_BUILT_IN_PARTITIONERS = (
    GemmSpatiallyLocalTilePartitioner,
    GemmTile1DPartitioner,
    GemmTile2DPartitioner,
    StreamKTilePartitioner,
)
_USUAL_STEP = 64  # elements of K
_WIDE_ENOUGH = 8  # bytes of a load, from which on a copy is not worth weighing for threads


def has_own_partitioner(spec: GemmFields) -> bool:
    return spec.partitioner is not None and type(spec.partitioner) not in _BUILT_IN_PARTITIONERS


def liberties_of(spec: GemmFields) -> Liberties:
    """A part of the user's may see coordinates or leave elements as they were, and a pad may promise a multiple."""
    if spec.pipeline is not None and not is_built_in(spec.pipeline):
        return Liberties(frozenset(), replaces_result=False)
    axes = "k" if has_own_partitioner(spec) or spec.epilogue is not None else "mnk"
    traits = spec.traits or TileGemmTraits()
    return Liberties(
        frozenset(axis for axis in axes if getattr(traits, f"pad_{axis}") is not False),
        replaces_result=not has_own_partitioner(spec) and _stores_everything(spec.epilogue),
    )


def _stores_everything(epilogue: Epilogue) -> bool:
    if not isinstance(epilogue, ep.EpilogueChainer):
        return True
    return all(type(op) in (*ELEMENTWISE_OPS, ep.ReduceOp) for op in epilogue.ops)


def reads_by_tma(pipeline: GemmPipeline | None, target: Target) -> bool:
    """A user's pipeline may, wherever there is TMA."""
    is_hoppers = isinstance(pipeline, GemmPipelineWarpSpecialized | GemmPipelineMixedInput)
    return target.has("tma") and (is_hoppers or not is_built_in(pipeline))


class Way(NamedTuple):
    """How the largest problem reaches its arrays. The names are "a", "b" and "out"."""

    copied: tuple[str, ...] = ()
    growth: tuple[float, ...] = ()  # of each of those: the elements of its copies, over those that this problem has
    launches: int = 0  # of copies
    share: float = 1  # of their cost, which the call's problems share
    n: int | None = None  # on the copies, where it is a constant
    k: int | None = None
    is_weighed: bool = False  # against another way
    # On the arguments, for A and B: the bytes of each load if it is narrow, and 0 if it is scattered.
    narrow_loads: tuple[int | None, int | None] = (None, None)
    result_run: float = math.inf  # bytes, if its stores are scattered
    # How many times its own stores count. It bears its `share` of all the call's, and a phase with no taps only stores.
    stored: float = 1


def _views(problem: GemmProblem) -> dict[str, lang.TensorView]:
    return {"a": problem.a, "b": problem.b, "out": problem.out}


def _count_distinct(view: lang.TensorView, typical: Typical) -> int:
    """Of its elements, as `GemmSizes` counts them."""
    axes = lang.strided_axes(view)
    if axes is None:
        return min(math.prod(map(typical, view.shape)), abs(typical(view.descriptor.element_space_size)))
    return math.prod(typical(length) for parts in axes for length, stride in parts if not same(stride, 0))


def _narrow_load(view: lang.TensorView) -> int | None:
    if lang.contiguous_axis(view) is None:
        return 0
    return load_bytes(view) if load_bytes(view) < _WIDE_ENOUGH else None


def on_arguments(problem: GemmProblem) -> Way:
    """With all that copies would spare it."""
    loads = (_narrow_load(problem.a), _narrow_load(problem.b))
    run = run_bytes(problem.out) if is_scattered(problem.out) else math.inf
    return Way(is_weighed=True, narrow_loads=loads, result_run=run)


def has_narrow_accesses(problem: GemmProblem) -> bool:
    return on_arguments(problem) != Way(is_weighed=True)


@attrs.frozen
class Realignable:
    """An operator's call, which can give its problems on copies."""

    symbols: Symbols
    problems: Sequence[GemmProblem]  # on the arguments
    make_problems: Callable[[Realigner], Sequence[GemmProblem]]
    key: Hashable  # all that the problems on copies depend on, beside those on the arguments
    follows_result: bool = False  # an operand's copy takes the result's order, in place of a copy of the result

    @property
    def has_lists(self) -> bool:
        return any(isinstance(name, ListItem) for name in self.symbols.views if argument_of(name) == "out")

    def share_of(self, number: int) -> float:
        """One problem's, of the call's work. Storing a result counts as a step along K."""
        typical = Typical(None, self.symbols)
        sizes = [map(typical, problem.sizes) for problem in self.problems]
        work = [max(1, batch * m * n * (k + _USUAL_STEP)) for batch, m, n, k in sizes]
        return work[number] / sum(work)

    def stored_by(self, number: int) -> float:
        """See `Way.stored`."""
        typical = Typical(None, self.symbols)
        results = [max(1, math.prod(map(typical, problem.out.shape))) for problem in self.problems]
        return self.share_of(number) * sum(results) / results[number]

    def on_copies(
        self, target: Target, uses_tma: bool, liberties: Liberties, largest: int
    ) -> tuple[Sequence[GemmProblem], Way]:
        typical = Typical((FOLLOWING_HINT,) if self.follows_result else None, self.symbols)
        realigner = Realigner(ProgramTrace(target, typical.lengths), uses_tma, liberties, typical)
        problems = self.make_problems(realigner)
        problem = problems[largest]
        given = {name: tensor_of(view).name for name, view in _views(self.problems[largest]).items()}
        tensors = {name: tensor_of(view) for name, view in _views(problem).items()}
        copied = tuple(name for name, own in tensors.items() if own.role == "workspace" and own.name != given[name])
        _, _, n, k = (size if isinstance(size, int) else None for size in problem.sizes)
        growth = tuple(
            count_copied(realigner, view) / max(1, _count_distinct(view, typical))
            for name, view in _views(self.problems[largest]).items()
            if name in copied
        )
        return problems, Way(copied, growth, count_launches(realigner), self.share_of(largest), n, k)
