"""The meaning of a GEMM operator's epilogue, on whole float64 arrays."""

from collections.abc import Mapping

import numpy as np

from pytile.core.dtypes import DType, arithmetic_type
from pytile.epilogue import EpilogueChainer
from pytile.epilogue.runner import evaluate_chain
from pytile.gemm.geometry import GemmGeometry, as_broadcast, seen_shape
from pytile.kernel.binding import Binding
from pytile.kernel.names import argument_of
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
    evaluate_chain(chain, product.reshape(seen), arithmetic_type(operands), windows, numbers)
    return windows["out"].array.reshape(shape)
