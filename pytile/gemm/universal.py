"""The one GEMM kernel: a partitioner's work items, through a pipeline, into a chain."""

from collections.abc import Iterator

import attrs

from pytile import epilogue as ep
from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index, multiple_of, same
from pytile.gemm import answers
from pytile.gemm.operands import with_whole_k
from pytile.gemm.partial_sums import PartialSums
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.problem import GemmProblem, groups_of, with_results_seen
from pytile.gemm.quantization import GemmQuantization
from pytile.gemm.schedule import make_schedule
from pytile.gemm.settled import GemmFields, SettledGemm, settled
from pytile.gemm.work import GemmWork, is_finished
from pytile.ir.program import Limit
from pytile.kernel.binding import size_limit
from pytile.lang.trace import ProgramTrace, add_limits, let_overlap
from pytile.lang.view import in_epilogue, is_input, repeats_along, start_of


def _promises(gemm: SettledGemm, problem: GemmProblem) -> Iterator[Limit]:
    groups = groups_of(problem)
    pads = (gemm.traits.pad_m, gemm.traits.pad_n, gemm.traits.pad_k)
    for sizes in groups.each if groups else [problem.sizes[1:]]:
        for axis, size, tile, is_padded in zip("mnk", sizes, gemm.shape.block_tile, pads):
            if size is not None:
                yield size_limit(axis.upper(), size)
            if is_padded:
                continue
            promise = f"pad_{axis}=False promises that {axis.upper()} is a multiple of {tile}"
            advice = f"Pass pad_{axis}=True, or leave it out and call the spec."
            if size is None:
                raise SpecError(f"{promise}, but only the device knows the groups' sizes. {advice}")
            yield Limit(size % tile, 0, f"{promise}, but {{}} are left over. {advice}")


def require_promises(program: ProgramTrace, spec: GemmFields, problem: GemmProblem) -> None:
    """Refuses each call whose sizes are too large, or break a pad's promise."""
    add_limits(program, _promises(settled(spec), problem))


def _unmasked(
    view: lang.TensorView, has_whole_batches: bool, has_whole_rows: bool, has_whole_columns: bool
) -> lang.TensorView:
    """An axis that is whole tiles needs no mask, and rows that repeat do no harm."""
    is_of_a_group = not same(start_of(view), 0)  # the rows after the last group have none
    axes = [0] if has_whole_batches and not is_of_a_group else []
    if has_whole_rows or (is_input(view) and repeats_along(view)[1] == {True}):
        axes.append(1)
    if has_whole_columns:
        axes.append(2)
    return view.in_bounds(*axes)


def _side_inputs_with_whole_k(problem: GemmProblem) -> GemmProblem:
    """Their masks then stay the same along K, so a buffer's loads need no instruction for them."""

    def unmasked(side: GemmQuantization) -> GemmQuantization:
        codes, exponents = (view and view.in_bounds(2) for view in (side.codes, side.exponents))
        return attrs.evolve(side, scales=with_whole_k(side.scales), codes=codes, exponents=exponents)

    of_a, of_b = (side and unmasked(side) for side in problem.quantization)
    return attrs.evolve(problem, quantization=(of_a, of_b))


def _without_needless_masks(gemm: SettledGemm, problem: GemmProblem) -> GemmProblem:
    # A cluster's last blocks may lie wholly below the result.
    whole_m = not gemm.traits.pad_m and gemm.dealing.cluster == 1
    whole_n = not gemm.traits.pad_n
    whole_k = not gemm.traits.pad_k
    whole_batch = gemm.dealing.batches == 1
    problem = with_results_seen(problem, lambda view: in_epilogue(_unmasked(view, whole_batch, whole_m, whole_n)))
    a = _unmasked(problem.a, whole_batch, whole_m, whole_k)
    b = _unmasked(problem.b, whole_batch, whole_n, whole_k)
    return attrs.evolve(problem, a=a, b=b)


def _main_chain(gemm: SettledGemm, problem: GemmProblem) -> ep.EpilogueChainer:
    if not isinstance(gemm.epilogue, ep.EpilogueChainer):
        return answers.default_epilogue(gemm.pipeline, gemm.epilogue, gemm.shape, problem)
    return answers.choose_sink(gemm.pipeline, gemm.epilogue, gemm.shape, problem)


def _summing_chain(gemm: SettledGemm, problem: GemmProblem) -> ep.EpilogueChainer:
    """For the launch that adds partial sums. Its threads hold runs along N, so only a result along M needs LDS."""
    if isinstance(gemm.epilogue, ep.EpilogueChainer):
        return gemm.epilogue.with_sink(ep.Default2DEpilogue())
    if lang.contiguous_axis(problem.out) == 0:
        return GemmPipeline().default_epilogue(gemm.epilogue, gemm.shape, problem)
    return ep.Default2DEpilogue(gemm.epilogue)


def _may_overlap(problem: GemmProblem, previous: GemmProblem | None) -> bool:
    """An operator's problems write different elements. But only a launch with blocks waits for earlier work."""
    if previous is None or previous.is_grouped or problem.is_grouped:
        return False

    def is_empty_only_with(earlier: Index, own: Index) -> bool:
        return not same(earlier, 0) and same(earlier * multiple_of(own), own * multiple_of(earlier))

    return all(map(is_empty_only_with, previous.out.shape, problem.out.shape))


def trace_gemm(
    program: ProgramTrace,
    spec: GemmFields,
    problem: GemmProblem,
    compute_units: Index,
    name: str,
    previous: GemmProblem | None = None,
) -> None:
    """`spec` has every field filled in. `previous` is the same call's problem that was traced last."""
    gemm = settled(spec)
    overlaps = _may_overlap(problem, previous)
    require_promises(program, spec, problem)
    problem = answers.pad_problem(gemm.pipeline, problem, gemm.shape, gemm.traits, gemm.epilogue is not None)
    schedule = make_schedule(gemm.dealing, problem, compute_units)
    add_limits(program, schedule.limits)

    # 1. The main launch.
    if program.target.has("buffer") and not gemm.traits.pad_k:
        problem = _side_inputs_with_whole_k(problem)
    problem = _without_needless_masks(gemm, problem.in_tile_order(gemm.shape.block_tile[1]))
    sums = None if schedule.slots is None else PartialSums(program, problem, schedule, gemm.shape.block_tile)
    work = GemmWork(problem, gemm.shape, gemm.traits, schedule, _main_chain(gemm, problem), sums)
    warps = answers.launch_warps(gemm.pipeline, gemm.shape)
    with program.launch(name, schedule.grid, warps, gemm.dealing.cluster, gemm.dealing.blocks_per_cu):
        gemm.pipeline(work)
    if overlaps:
        let_overlap(program)
    if not is_finished(work):
        raise SpecError(
            f"{type(gemm.pipeline).__name__} never stores its result; call work.finish(item, accumulator) for each "
            "item."
        )

    # 2. Launches that add the partial sums, and join the reductions' shares.
    if sums is not None:
        sums.finish(f"{name}_sum", _summing_chain(gemm, problem))
    problem.finish_reductions(name)
