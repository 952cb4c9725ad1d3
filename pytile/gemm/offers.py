"""Asks the pipelines for their candidates, and keeps those that agree with the spec and can run."""

import math
from collections.abc import Sequence
from typing import Protocol

import attrs

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import variables
from pytile.gemm import answers
from pytile.gemm.case import GemmCase
from pytile.gemm.partitioners import GemmTile2DPartitioner, StreamKTilePartitioner
from pytile.gemm.pipelines.base import GemmPipeline
from pytile.gemm.pipelines.comp_v6 import GemmPipelineCompV6
from pytile.gemm.pipelines.mixed_input import GemmPipelineMixedInput
from pytile.gemm.pipelines.multistage import GemmPipelineMultistage
from pytile.gemm.pipelines.preshuffle import GemmPipelinePreshuffle, traits_for_scales
from pytile.gemm.pipelines.single_role import GemmPipelineCompV3, SingleRolePipeline
from pytile.gemm.pipelines.warp_specialized import GemmPipelineWarpSpecialized
from pytile.gemm.problem import GemmProblem
from pytile.gemm.realign import is_scattered, is_unaligned
from pytile.gemm.realigner import Liberties
from pytile.gemm.settled import GemmFields
from pytile.gemm.shape import TileGemmShape, TileGemmTraits
from pytile.gemm.splitting import sums_over_k
from pytile.gemm.ways import Realignable, Way, has_narrow_accesses, liberties_of, on_arguments, reads_by_tma
from pytile.gemm.whole_blocks import estimate_slice_bytes, holds_whole_blocks, list_larger_tiles, why_blocks_are_cut
from pytile.lang.view import tensor_of
from pytile.targets import Target, instructions

# What an open `pipeline` ranges over. The first that has a candidate is taken.
OPEN_PIPELINES = (GemmPipelineWarpSpecialized(), GemmPipelineMultistage(), GemmPipelineCompV6(), GemmPipelineCompV3())
FOR_QUANTIZED_WEIGHTS = GemmPipelineMixedInput()  # which is asked before those
FOR_WEIGHTS_ON_AMD = GemmPipelinePreshuffle()  # likewise

_ALL_PADS = TileGemmTraits(pad_m=True, pad_n=True, pad_k=True)
_PLAIN_TRAITS = TileGemmTraits(transpose_c=False, persistent=False, blocks_per_cu=1)
_SPILLING = 100  # times slower
_PAST_LDS = _SPILLING**2


class OpenFields(GemmFields, Protocol):
    """What the choice reads of a spec."""

    @property
    def realigns_by_default(self) -> bool: ...

    @property
    def kernel_name(self) -> str: ...


@attrs.frozen
class Given:
    """The same, less what is the user's own code and does not bear on the candidates."""

    shape: TileGemmShape | None
    pipeline: GemmPipeline | None
    traits: TileGemmTraits  # with what the partitioner implies
    split_k: int | None  # 1 under Stream-K, which splits by itself
    is_fused: bool
    realigns_by_default: bool
    liberties: Liberties
    is_matmul: bool  # the only operator that the first release realigned unasked

    @staticmethod
    def of(spec: OpenFields) -> "Given":
        traits = spec.traits or TileGemmTraits()
        split_k = spec.split_k
        if isinstance(spec.partitioner, StreamKTilePartitioner):
            traits = _filled(traits, TileGemmTraits(persistent=True))
            split_k = split_k or 1
        if isinstance(spec.partitioner, GemmTile2DPartitioner):
            traits = _filled(traits, TileGemmTraits(persistent=False))
        return Given(
            shape=spec.shape,
            pipeline=spec.pipeline,
            traits=traits,
            split_k=split_k,
            is_fused=spec.epilogue is not None,
            realigns_by_default=spec.realigns_by_default,
            liberties=liberties_of(spec),
            is_matmul=spec.kernel_name == "gemm",
        )


@attrs.frozen(eq=False)
class Offer:
    """A candidate that can run."""

    shape: TileGemmShape
    pipeline: GemmPipeline
    case: GemmCase
    way: Way
    split_k: int | None  # None if it is still to be chosen
    slowdown: int  # for taking more registers or LDS than there are
    chosen_blocks_per_cu: int = 1  # by the pipeline, for this shape


def agrees(part: object, given: object) -> bool:
    """Whether a shape, a pipeline or traits keep every field that the spec gives."""
    if given is None or part is given:
        return True
    if type(part) is not type(given):
        return False
    kind = type(given)
    names = [field.name for field in attrs.fields(kind)] if attrs.has(kind) else []
    wanted = {name: getattr(given, name) for name in names}
    return all(
        value is None or getattr(part, name) is value or getattr(part, name) == value for name, value in wanted.items()
    )


def _filled(traits: TileGemmTraits, *fallbacks: TileGemmTraits) -> TileGemmTraits:
    """Each open field from the first of the others that sets it."""
    values: dict[str, bool | int] = {}
    for each in reversed((traits, *fallbacks)):
        values |= {name: value for name, value in attrs.asdict(each).items() if value is not None}
    return attrs.evolve(traits, **values)  # type: ignore[arg-type]


def case_of(
    given: Given, traits: TileGemmTraits, problems: Sequence[GemmProblem], largest: int, target: Target
) -> GemmCase:
    problem = problems[largest]
    tensors = [tensor_of(problem.a), tensor_of(problem.b)]
    instruction = instructions(target, problem.a.dtype)[0]
    a_copies, b_copies = (
        operand.slots * target.warp_size // math.prod(operand.lengths) for operand in (instruction.a, instruction.b)
    )
    return GemmCase(
        problems=tuple(problems),
        problem=problem,
        target=target,
        shape=given.shape,
        traits=traits,
        pipeline_is_open=given.pipeline is None,
        is_fused=given.is_fused,
        loads_by_buffer=target.has("buffer") and not any(tensor.wide or tensor.reversed for tensor in tensors),
        fragment_copies=(a_copies, b_copies),
    )


def _slowdown(shape: TileGemmShape, pipeline: GemmPipeline, case: GemmCase) -> int:
    slowdown = 1
    if answers.estimate_spare_registers(pipeline, shape, case) < 0:
        slowdown *= _SPILLING
    lds_of_a_block = case.target.lds_bytes // (case.traits.blocks_per_cu or 1)
    slice_bytes = estimate_slice_bytes(shape, case) if isinstance(pipeline, SingleRolePipeline) else 0
    if max(answers.estimate_lds_bytes(pipeline, shape, case), slice_bytes) > lds_of_a_block:
        slowdown *= _PAST_LDS
    return slowdown


def _list_candidates(lister: GemmPipeline, case: GemmCase) -> list[tuple[TileGemmShape, GemmPipeline]]:
    """If none holds the epilogue's blocks, the pipeline is asked for larger tiles, as if the spec gave each."""
    usual = list(answers.list_candidates(lister, case))
    shapes = [shape for shape, _ in usual]
    if case.shape is not None or any(holds_whole_blocks(shape, case.problem) for shape in shapes):
        return usual
    cases = [attrs.evolve(case, shape=tile) for tile in list_larger_tiles(shapes, case.problem)]
    return [candidate for own in cases for candidate in answers.list_candidates(lister, own)] or usual


def _offers_of(lister: GemmPipeline, case: GemmCase, given: Given, way: Way) -> list[Offer]:
    """Raises why, if there are none."""
    split_k = given.split_k or (None if sums_over_k(lister) else 1)
    offers = []
    refused = []
    candidates = _list_candidates(lister, case)
    are_blocks_open = given.traits.blocks_per_cu is None and answers.choose_traits(lister).blocks_per_cu is None
    cases = {1: case}
    for shape, pipeline in candidates:
        if not (agrees(shape, given.shape) and agrees(pipeline, given.pipeline)):
            continue
        blocks = answers.choose_blocks_per_cu(pipeline, shape, case) if are_blocks_open else 1
        if blocks not in cases:
            cases[blocks] = attrs.evolve(case, traits=attrs.evolve(case.traits, blocks_per_cu=blocks))
        own = cases[blocks]
        if reasons := why_blocks_are_cut(shape, own) or answers.list_refusals(pipeline, shape, own):
            refused.append((shape, reasons))
        else:
            offers.append(Offer(shape, pipeline, own, way, split_k, _slowdown(shape, pipeline, own), blocks))
    if offers:
        return offers
    if refused:  # the nearest miss has the fewest faults, and spreads its registers most
        raise SpecError(*min(refused, key=lambda one: (len(one[1]), -one[0].num_warps))[1])
    if type(lister).list_candidates in [type(pipeline).list_candidates for pipeline in OPEN_PIPELINES]:
        raise SpecError(f"no arrangement of warps and of {case.target}'s {case.dtype} instructions fits {given.shape}.")
    method = f"{type(lister).__name__}.list_candidates"
    if not candidates:
        raise SpecError(f"{method} gave no candidate for {case.dtype} on {case.target}, but it must give one or more.")
    if any(agrees(shape, given.shape) for shape, _ in candidates):
        raise SpecError(f"{method} gave none that agrees with the spec's pipeline={given.pipeline}.")
    raise SpecError(f"{method} gave none that agrees with the spec's shape={given.shape}.")


def _always_pads(given: Given, problem: GemmProblem, target: Target) -> bool:
    if problem.is_grouped:  # groups come and go with the data
        return True
    # A pad may be left out only where it is certain what the first release chose: see pads.py. Whether TMA's box suited
    # an inner axis was judged by that axis's exact length.
    axes = [parts for view in (problem.a, problem.b) for parts in (lang.strided_axes(view) or [[]])[1:]]
    has_inner_size = any(variables(part.length) for parts in axes for part in parts[1:])
    return has_inner_size and given.pipeline is None and target.has("wgmma")


def _traits(
    given: Given, pipeline: GemmPipeline, problem: GemmProblem, realigns: bool, always_pads: bool
) -> TileGemmTraits:
    return _filled(
        attrs.evolve(given.traits, realign=realigns),
        traits_for_scales(problem) if isinstance(pipeline, GemmPipelinePreshuffle) else TileGemmTraits(),
        answers.choose_traits(pipeline),
        _ALL_PADS if always_pads else TileGemmTraits(),
        _PLAIN_TRAITS,
    )


def _may_copy_unasked(given: Given, problems: Sequence[GemmProblem], target: Target) -> bool:
    if False not in pads_of(given.traits):
        return given.realigns_by_default
    # A plan refuses what its tile does not divide, so that tile must be the first release's: see pads.py.
    operands = [view for problem in problems for view in (problem.a, problem.b)]
    return given.is_matmul and target.has("wgmma") and any(map(is_unaligned, operands))


class _Lister:
    """Each way takes the offers of the first pipeline that has some."""

    def __init__(self, given: Given, problems: Sequence[GemmProblem], largest: int, target: Target) -> None:
        self._given = given
        self._problems = problems
        self._largest = largest
        self._target = target
        self._pipelines = list(OPEN_PIPELINES if given.pipeline is None else [given.pipeline])
        if given.pipeline is None and problems[largest].quantization[1]:
            self._pipelines.insert(0, FOR_QUANTIZED_WEIGHTS)
        if given.pipeline is None and target.vendor == "amd":
            self._pipelines.insert(0, FOR_WEIGHTS_ON_AMD)
        self.refusal: SpecError | None = None  # the last pipeline's

    def _offers(
        self, pipeline: GemmPipeline, traits: TileGemmTraits, problems: Sequence[GemmProblem], way: Way
    ) -> list[Offer]:
        case = case_of(self._given, traits, problems, self._largest, self._target)
        try:
            return _offers_of(pipeline, case, self._given, way)
        except SpecError as refusal:
            self.refusal = refusal
            return []

    def on_arguments(self) -> list[Offer]:
        always_pads = _always_pads(self._given, self._problems[self._largest], self._target)
        for number, pipeline in enumerate(self._pipelines):
            # No release had this pipeline, and masks along K would add a third to the other instructions of its loop.
            pads = always_pads and pipeline is not FOR_WEIGHTS_ON_AMD
            traits = _traits(self._given, pipeline, self._problems[self._largest], realigns=False, always_pads=pads)
            if offers := self._offers(pipeline, traits, self._problems, Way()):
                del self._pipelines[number + 1 :]  # no copy is made for a slower one
                return offers
        return []

    def on_copies(self, realignable: Realignable, is_asked: bool) -> list[Offer] | None:
        """None if there is nothing to copy. Unasked, threads get copies only in place of narrow accesses."""
        has_copies = False
        for pipeline in self._pipelines:
            uses_tma = reads_by_tma(pipeline, self._target)
            if not (uses_tma or is_asked or has_narrow_accesses(self._problems[self._largest])):
                continue
            problems, way = realignable.on_copies(self._target, uses_tma, self._given.liberties, self._largest)
            has_copies = way.launches > 0  # for the last pipeline, whose refusal is the one that is raised
            if not has_copies:
                continue
            way = way._replace(is_weighed=False not in pads_of(self._given.traits))
            traits = _traits(self._given, pipeline, problems[self._largest], realigns=True, always_pads=True)
            if offers := self._offers(pipeline, traits, problems, way):
                return offers
        return [] if has_copies else None


def _beside_copies(offers: Sequence[Offer], stored: float) -> list[Offer]:
    """The offers on the arguments, to be weighed against those on copies. Which wins can change within a bucket."""
    case = offers[0].case
    way = Way() if False in pads_of(case.traits) else on_arguments(case.problem)._replace(stored=stored)
    padded = {own: attrs.evolve(own, traits=_filled(own.traits, _ALL_PADS)) for own in {offer.case for offer in offers}}
    return [attrs.evolve(offer, case=padded[offer.case], way=way) for offer in offers]


def _why_nothing_is_copied(given: Given, problem: GemmProblem) -> str:
    if is_scattered(problem.out) and not given.liberties.replaces_result:
        return (
            "realign=True finds no operand to copy. The result's stores are scattered, but it is not copied under a "
            "pipeline, partitioner or epilogue op of your own."
        )
    return "realign=True copies an array that TMA or wide accesses cannot reach, and there is none."


def list_offers(given: Given, realignable: Realignable, largest: int, target: Target) -> list[Offer]:
    """`largest` is the number of the problem that they are judged by. Raises why, if there are none."""
    problems = realignable.problems
    lister = _Lister(given, problems, largest, target)
    offers = lister.on_arguments()
    refusal = lister.refusal
    if given.traits.realign:
        on_copies = lister.on_copies(realignable, is_asked=True)
        if on_copies is None and realignable.has_lists:
            raise SpecError("realign=True is not offered for groups in lists.")
        if on_copies is None:
            raise SpecError(_why_nothing_is_copied(given, problems[largest]))
        offers, refusal = on_copies, lister.refusal
    elif given.traits.realign is None and _may_copy_unasked(given, problems, target):
        on_copies = lister.on_copies(realignable, is_asked=False)
        if on_copies:
            offers = [*(_beside_copies(offers, realignable.stored_by(largest)) if offers else []), *on_copies]
    if not offers:
        assert refusal is not None
        raise refusal
    if any(False in pads_of(offer.case.traits) for offer in offers):
        return offers  # one that spills may be the only one that divides
    least = min(offer.slowdown for offer in offers)
    return [offer for offer in offers if offer.slowdown == least]


def gathering_case(given: Given, realignable: Realignable, largest: int, target: Target) -> tuple[GemmCase, Way] | None:
    """The case on copies, for kernels that are fitted to the sizes. None unless an array is scattered."""
    problem = realignable.problems[largest]
    may_copy = given.realigns_by_default if given.traits.realign is None else given.traits.realign
    if not may_copy or given.pipeline or len(realignable.problems) > 1 or problem.is_grouped:
        return None
    views = (problem.a, problem.b, problem.out)
    if None in map(lang.strided_axes, views) or not any(map(is_scattered, views)):
        return None
    problems, way = realignable.on_copies(target, False, given.liberties, largest)
    traits = _filled(attrs.evolve(given.traits, realign=True), _ALL_PADS, _PLAIN_TRAITS)
    return (case_of(given, traits, problems, largest, target), way) if way.launches else None


def pads_of(traits: TileGemmTraits) -> tuple[bool | None, bool | None, bool | None]:
    return traits.pad_m, traits.pad_n, traits.pad_k
