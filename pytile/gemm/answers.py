"""Asks a pipeline, which may be a user's, and refuses an answer of the wrong kind."""

import inspect
import numbers
from collections.abc import Iterable
from typing import NoReturn

import numpy as np

from pytile import epilogue as ep
from pytile.core.checks import is_int
from pytile.core.errors import SpecError
from pytile.gemm.case import Floats, GemmCase, GemmSizes
from pytile.gemm.pipelines.base import EpilogueFunction, GemmPipeline
from pytile.gemm.problem import GemmProblem
from pytile.gemm.shape import TileGemmShape, TileGemmTraits

_OF_A_TRACED_INDEX = " is known only when the kernel runs"  # how an index refuses `if` and `int`


def _refuse(pipeline: GemmPipeline, member: str, answer: object, wanted: str) -> NoReturn:
    raise SpecError(f"{type(pipeline).__name__}.{member} gave {answer!r}, but {wanted}.")


def _ask(pipeline: GemmPipeline, method: str, *arguments: object) -> object:
    """Of a method that runs before any kernel is traced."""
    try:
        answer = getattr(pipeline, method)(*arguments)
        return list(answer) if inspect.isgenerator(answer) else answer
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:  # it comes from the method's body
            raise
        parameters = ", ".join(inspect.signature(getattr(GemmPipeline, method)).parameters)
        raise SpecError(
            f"{type(pipeline).__name__}.{method} cannot be called: {error}. Write `def {method}({parameters})`."
        ) from None
    except SpecError as error:
        place_and_index, is_of_an_index, _ = str(error).partition(_OF_A_TRACED_INDEX)
        if not is_of_an_index:
            raise
        raise SpecError(
            f"{place_and_index} has no value in {type(pipeline).__name__}.{method}, whose answer serves many sizes. "
            "List the candidates for all sizes, and rank them in estimate_cycles, whose `sizes` are numbers."
        ) from None


def _ask_list(pipeline: GemmPipeline, method: str, *arguments: object, example: str) -> list[object]:
    answer = _ask(pipeline, method, *arguments)
    if not isinstance(answer, Iterable) or isinstance(answer, str):
        _refuse(pipeline, method, answer, f"it must give a list, such as {example}")
    return list(answer)


def _as_number(pipeline: GemmPipeline, method: str, answer: object) -> float:
    number = answer.item() if isinstance(answer, np.ndarray) and answer.size == 1 else answer
    if not isinstance(number, numbers.Real) or number != number:
        _refuse(pipeline, method, answer, "it must give a number")
    return float(number)


def _as_count(pipeline: GemmPipeline, member: str, answer: object) -> int:
    if not is_int(answer) or answer < 1:
        _refuse(pipeline, member, answer, "it must give an integer of 1 or more")
    return int(answer)


def _is_whole(shape: TileGemmShape) -> bool:
    return shape.block_warps is not None and shape.warp_tile is not None


# ---- A pipeline's attributes ----


def _count_of(pipeline: GemmPipeline, attribute: str) -> int:
    answer: object = getattr(pipeline, attribute)
    if callable(answer):
        raise SpecError(f"{type(pipeline).__name__}.{attribute} is a method; make it a @property, or an integer.")
    return _as_count(pipeline, attribute, answer)


def cluster_size(pipeline: GemmPipeline) -> int:
    return _count_of(pipeline, "cluster_size")


def batches_per_block(pipeline: GemmPipeline) -> int:
    return _count_of(pipeline, "batches_per_block")


def promise_to_sum(pipeline: GemmPipeline) -> bool | None:
    """`sums_over_k` as it is set. A method would count as True, whatever it returned."""
    answer: object = pipeline.sums_over_k
    if callable(answer):
        raise SpecError(f"{type(pipeline).__name__}.sums_over_k is a method; write `sums_over_k = True`, or False.")
    if answer not in (True, False, None):
        _refuse(pipeline, "sums_over_k", answer, "it must be True, False or None")
    return None if answer is None else bool(answer)


# ---- A pipeline's methods, in the order of asking ----


def choose_traits(pipeline: GemmPipeline) -> TileGemmTraits:
    answer = _ask(pipeline, "choose_traits")
    if not isinstance(answer, TileGemmTraits):
        _refuse(pipeline, "choose_traits", answer, "it must give traits, such as TileGemmTraits(transpose_c=True)")
    return answer


def list_candidates(pipeline: GemmPipeline, case: GemmCase) -> list[tuple[TileGemmShape, GemmPipeline]]:
    example = "(TileGemmShape((64, 64, 32), (2, 2, 1), (32, 32, 16)), self)"
    candidates = []
    for answer in _ask_list(pipeline, "list_candidates", case, example=f"[{example}]"):
        match answer:
            case (TileGemmShape() as shape, GemmPipeline() as copy) if _is_whole(shape) and type(copy) is type(
                pipeline
            ):
                candidates.append((shape, copy))
            case _:
                wanted = f"a pair of a TileGemmShape with all three parts and a {type(pipeline).__name__}"
                _refuse(pipeline, "list_candidates", answer, f"each must be {wanted}, such as {example}")
    return candidates


def list_refusals(pipeline: GemmPipeline, shape: TileGemmShape, case: GemmCase) -> list[str]:
    answer = _ask(pipeline, "list_refusals", shape, case)
    if answer is None:  # the method returns only where it has a reason
        return []
    if not isinstance(answer, list | tuple) or not all(isinstance(reason, str) for reason in answer):
        wanted = "it must give a list of sentences, such as ['it needs 16-bit operands.'], or [] if it can run"
        _refuse(pipeline, "list_refusals", answer, wanted)
    return list(answer)


def choose_blocks_per_cu(pipeline: GemmPipeline, shape: TileGemmShape, case: GemmCase) -> int:
    return _as_count(pipeline, "choose_blocks_per_cu", _ask(pipeline, "choose_blocks_per_cu", shape, case))


def estimate_spare_registers(pipeline: GemmPipeline, shape: TileGemmShape, case: GemmCase) -> float:
    return _as_number(pipeline, "estimate_spare_registers", _ask(pipeline, "estimate_spare_registers", shape, case))


def estimate_lds_bytes(pipeline: GemmPipeline, shape: TileGemmShape, case: GemmCase) -> float:
    return _as_number(pipeline, "estimate_lds_bytes", _ask(pipeline, "estimate_lds_bytes", shape, case))


def estimate_cycles(
    pipeline: GemmPipeline, shape: TileGemmShape, case: GemmCase, sizes: GemmSizes, into: Floats
) -> None:
    """Fills `into`, which is [way to split K, M]. Its values are checked later, for all candidates at once."""
    try:
        answer = _ask(pipeline, "estimate_cycles", shape, case, sizes)
    except ValueError as error:
        if "truth value of an array" not in str(error):
            raise
        raise SpecError(
            f"{type(pipeline).__name__}.estimate_cycles branches on an array. Many sizes are judged at once, so write "
            "np.where for `if`, and np.minimum and np.maximum for `min` and `max`."
        ) from error
    wanted = "it must give a number, or an array that is made from `sizes`"
    if answer is None:  # which NumPy would take for NaN
        _refuse(pipeline, "estimate_cycles", answer, wanted)
    try:
        into[...] = np.asarray(answer)
    except (TypeError, ValueError):
        _refuse(pipeline, "estimate_cycles", answer, wanted)


def choose_band_rows(pipeline: GemmPipeline, case: GemmCase, sizes: GemmSizes) -> int:
    return _as_count(pipeline, "choose_band_rows", _ask(pipeline, "choose_band_rows", case, sizes))


def fill_open_fields(
    pipeline: GemmPipeline,
    shape: TileGemmShape,
    case: GemmCase,
    sizes: GemmSizes,
    epilogue: ep.EpilogueChainer | EpilogueFunction | None,
) -> GemmPipeline:
    try:
        answer = _ask(pipeline, "fill_open_fields", shape, case, sizes, epilogue)
    except AttributeError:
        # Hopper's pipeline sizes its stages by its own `default_epilogue`, whose answer may be what is at fault.
        if not isinstance(epilogue, ep.EpilogueChainer):
            default_epilogue(pipeline, epilogue, shape, case.problem)
        raise
    if not isinstance(answer, type(pipeline)):
        wanted = f"it must give a {type(pipeline).__name__}: `self`, or a copy with its open fields filled in"
        _refuse(pipeline, "fill_open_fields", answer, wanted)
    return answer


def default_epilogue(
    pipeline: GemmPipeline, function: EpilogueFunction | None, shape: TileGemmShape, problem: GemmProblem
) -> ep.EpilogueChainer:
    answer = _ask(pipeline, "default_epilogue", function, shape, problem)
    if not isinstance(answer, ep.EpilogueChainer):
        _refuse(pipeline, "default_epilogue", answer, "it must give a chain, such as ep.Default2DEpilogue(function)")
    return answer


def choose_sink(
    pipeline: GemmPipeline, chain: ep.EpilogueChainer, shape: TileGemmShape, problem: GemmProblem
) -> ep.EpilogueChainer:
    answer = _ask(pipeline, "choose_sink", chain, shape, problem)
    if not isinstance(answer, ep.EpilogueChainer):
        _refuse(pipeline, "choose_sink", answer, "it must give a chain, such as chain.with_sink(ep.CShuffleEpilogue())")
    return answer


def pad_problem(
    pipeline: GemmPipeline, problem: GemmProblem, shape: TileGemmShape, traits: TileGemmTraits, is_fused: bool
) -> GemmProblem:
    answer = _ask(pipeline, "pad_problem", problem, shape, traits, is_fused)
    if not isinstance(answer, GemmProblem):
        _refuse(pipeline, "pad_problem", answer, "it must give the problem, or one from its with_padded_runs")
    return answer


def launch_warps(pipeline: GemmPipeline, shape: TileGemmShape) -> int:
    return _as_count(pipeline, "launch_warps", _ask(pipeline, "launch_warps", shape))


def list_refinements(
    pipeline: GemmPipeline, shape: TileGemmShape, traits: TileGemmTraits
) -> list[tuple[TileGemmShape, GemmPipeline, TileGemmTraits]]:
    refinements = []
    for answer in _ask_list(pipeline, "list_refinements", shape, traits, example="[(shape, self, traits)]"):
        match answer:
            case (TileGemmShape() as new_shape, GemmPipeline() as new_pipeline, TileGemmTraits() as new_traits):
                refinements.append((new_shape, new_pipeline, new_traits))
            case _:
                _refuse(pipeline, "list_refinements", answer, "each must be a triple, such as (shape, self, traits)")
    return refinements
