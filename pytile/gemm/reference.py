"""The meaning of a GEMM operator's epilogue, on whole float64 arrays."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from pytile.core.dtypes import DType, arithmetic_type
from pytile.epilogue import EpilogueChainer
from pytile.epilogue.runner import evaluate_chain
from pytile.gemm.geometry import GemmGeometry, as_broadcast, seen_shape
from pytile.kernel.binding import Binding
from pytile.kernel.names import argument_of
from pytile.lang.batches import LooksAcrossError, standing_for_a_batch
from pytile.lang.typed_arrays import typed
from pytile.lang.window import ArrayWindow


def after_epilogue(
    chain: EpilogueChainer,
    product: np.ndarray,
    operands: DType,
    geometry: GemmGeometry,
    binding: Binding,
    values: Mapping[str, np.ndarray],
) -> np.ndarray:
    shape, seen = geometry.result_shape, seen_shape(geometry)
    keywords = chain.keywords()
    windows = {}
    for name, view in binding.views.items():
        keyword = keywords.get(argument_of(name))
        if name in geometry.operands or (keyword and keyword.reduces):
            continue
        if view.role == "output":
            array = np.full(shape, np.nan)
        elif view.role == "update":
            array = values[name]
        else:
            array = values[name].reshape(as_broadcast(geometry, keywords[argument_of(name)], view.layout).shape)
        whole = np.broadcast_to(array, shape).reshape(seen)
        dtype = view.layout.dtype
        windows[name] = ArrayWindow(typed(whole, dtype) if view.role == "input" else whole.copy(), dtype)
    numbers = {name: values[name] for name in binding.scalars}

    def result_of(sums: np.ndarray, arranged: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        own = {name: ArrayWindow(arranged(window.array).copy(), window.dtype) for name, window in windows.items()}
        evaluate_chain(chain, arranged(sums).copy(), arithmetic_type(operands), own, numbers)
        return own["out"].array

    with contextlib.suppress(LooksAcrossError), standing_for_a_batch():
        return result_of(product, lambda array: array.reshape(seen)).reshape(shape)
    result = np.empty(product.size, windows["out"].array.dtype)
    for places in _matrices(geometry):
        result[places] = result_of(product, functools.partial(_elements_at, places))
    return result.reshape(shape)


def _elements_at(places: np.ndarray, array: np.ndarray) -> np.ndarray:
    return array.reshape(-1)[places]


def _matrices(geometry: GemmGeometry) -> np.ndarray:
    """For each matrix of the batch, and each of its rows and columns, the element's number in the result."""
    shape = geometry.result_shape
    rows, columns = ([axis % len(shape) for axis in axes] for axes in (geometry.row_axes, geometry.column_axes))
    groups = [axis for axis in range(len(shape)) if axis not in rows + columns], rows, columns
    numbers = np.arange(math.prod(shape)).reshape(shape).transpose([axis for group in groups for axis in group])
    return numbers.reshape([math.prod(shape[axis] for axis in group) for group in groups])
