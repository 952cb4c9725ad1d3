"""The meaning of a GEMM operator's epilogue, on whole float64 arrays."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from pytile.core.dtypes import DType, arithmetic_type
from pytile.epilogue import EpilogueChainer, Keyword, StoreOp
from pytile.epilogue.chainer import before_narrowing
from pytile.epilogue.keywords import has_own_shape
from pytile.epilogue.runner import evaluate_chain
from pytile.gemm.binding import narrowed, of_one_group, without_first_axis
from pytile.gemm.geometry import GemmGeometry, as_broadcast, own_geometry, seen_shape
from pytile.kernel.arguments import Arguments, per_group_layout
from pytile.kernel.binding import ArrayLayout, Binding
from pytile.kernel.names import Part, argument_of
from pytile.lang.batches import LooksAcrossError, standing_for_a_batch
from pytile.lang.typed_arrays import typed
from pytile.lang.window import ArrayWindow

_Arranger = Callable[[GemmGeometry, np.ndarray], np.ndarray]  # for an array that has the shape of that result


def _of_each_row(array: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """From [group, m, n], each row of its own group; and zeros for those after the last."""
    rows = np.arange(array.shape[1])
    groups = np.searchsorted(np.maximum.accumulate(ends), rows, side="right")
    chosen = np.zeros(array.shape[1:], array.dtype)
    chosen[groups < len(ends)] = array[groups[groups < len(ends)], rows[groups < len(ends)]]
    return chosen


def _per_group_input(
    array: np.ndarray, layout: ArrayLayout, keyword: Keyword, geometry: GemmGeometry, values: Mapping[str, np.ndarray]
) -> np.ndarray:
    assert geometry.group_ends is not None
    each = as_broadcast(of_one_group(geometry), keyword, without_first_axis(layout)).shape
    stacked = array.reshape(len(array), *(1,) * (2 - len(each)), *each)
    if len(geometry.result_shape) == 3:  # groups along K
        return stacked
    return _of_each_row(np.broadcast_to(stacked, (len(array), *geometry.result_shape)), values[geometry.group_ends])


def _scattered(chain: EpilogueChainer, result: np.ndarray, values: Mapping[str, np.ndarray], role: str) -> np.ndarray:
    """The whole array of a gathered `out`. Its rows may repeat under an atomic store."""
    whole, rows = values[Part("out", "array")].copy(), values[Part("out", "rows")].astype(np.int64)
    is_inside = (rows >= 0) & (rows < len(whole))
    rows, result = rows[is_inside], result[is_inside]
    if role == "output" or len(np.unique(rows)) == len(rows):
        whole[rows] = result
    elif any(isinstance(op, StoreOp) and op.op == "atomic_max" and op.to in (None, "out") for op in chain.ops):
        np.maximum.at(whole, rows, result)
    else:
        np.add.at(whole, rows, result - whole[rows])
    return whole


def after_epilogue(
    chain: EpilogueChainer,
    product: np.ndarray,
    operands: DType,
    sums: GemmGeometry,
    binding: Binding,
    given: Arguments,
    values: Mapping[str, np.ndarray],
) -> np.ndarray:
    keywords, of_result = chain.keywords(), narrowed(sums, chain)
    wide = before_narrowing(chain).keywords()
    windows, geometries = {}, {}
    for name, view in binding.views.items():
        keyword = keywords.get(argument_of(name))
        if name in sums.operands or (keyword and keyword.reduces):
            continue
        geometry = sums if argument_of(name) in wide else of_result
        if keyword and has_own_shape(keyword):
            geometry = own_geometry(geometry, keyword, name, view.layout)
        geometries[name] = geometry
        if view.role == "output":
            array = np.full(geometry.result_shape, np.nan)
        elif view.role == "update":
            array = values[name]
        elif per_group_layout(given, name):
            array = _per_group_input(values[name], view.layout, keywords[argument_of(name)], geometry, values)
        else:
            array = values[name].reshape(as_broadcast(geometry, keywords[argument_of(name)], view.layout).shape)
        whole = np.broadcast_to(array, geometry.result_shape).reshape(seen_shape(geometry))
        dtype = view.layout.dtype
        windows[name] = ArrayWindow(typed(whole, dtype) if view.role == "input" else whole.copy(), dtype)
    numbers = {name: values[name] for name in binding.scalars}

    def result_of(arrange: _Arranger) -> np.ndarray:
        own = {}
        for name, window in windows.items():
            own[name] = ArrayWindow(arrange(geometries[name], window.array).copy(), window.dtype)
        evaluate_chain(chain, arrange(sums, product).copy(), arithmetic_type(operands), own, numbers)
        return own["out"].array

    result = _all_matrices(result_of, of_result, windows["out"].array.dtype).reshape(of_result.result_shape)
    return _scattered(chain, result, values, binding.views["out"].role) if Part("out", "rows") in values else result


def _all_matrices(result_of: Callable[[_Arranger], np.ndarray], of_result: GemmGeometry, dtype: DType) -> np.ndarray:
    """At once, or one by one if the epilogue looks across elements."""
    with contextlib.suppress(LooksAcrossError), standing_for_a_batch():
        return result_of(lambda geometry, array: array.reshape(seen_shape(geometry)))
    places_by_shape: dict[tuple[int, ...], np.ndarray] = {}

    def one_matrix(number: int, geometry: GemmGeometry, array: np.ndarray) -> np.ndarray:
        if geometry.result_shape not in places_by_shape:
            places_by_shape[geometry.result_shape] = _matrices(geometry)
        return np.asanyarray(array.reshape(-1)[places_by_shape[geometry.result_shape][number]])

    result = np.empty(math.prod(of_result.result_shape), dtype)
    for number, places in enumerate(_matrices(of_result)):
        result[places] = result_of(functools.partial(one_matrix, number))
    return result


def _matrices(geometry: GemmGeometry) -> np.ndarray:
    """For each matrix of the batch, and each of its rows and columns, the element's number in the result."""
    shape = geometry.result_shape
    rows, columns = ([axis % len(shape) for axis in axes] for axes in (geometry.row_axes, geometry.column_axes))
    groups = [axis for axis in range(len(shape)) if axis not in rows + columns], rows, columns
    numbers = np.arange(math.prod(shape)).reshape(shape).transpose([axis for group in groups for axis in group])
    return numbers.reshape([math.prod(shape[axis] for axis in group) for group in groups])
