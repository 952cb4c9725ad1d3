"""What stands in for a `TensorView` in a reference."""

from collections.abc import Sequence

import numpy as np

from pytile.core.dtypes import DType, is_float
from pytile.core.origin import refuse
from pytile.lang.typed_arrays import type_in_reference, typed


class ArrayView:
    """It is indexed as a view is, and not as NumPy's arrays are: nothing wraps, and what lies outside reads 0."""

    def __init__(self, array: np.ndarray, dtype: DType) -> None:
        self._array = np.asarray(array)
        self.dtype = dtype
        self.shape = array.shape

    def __getitem__(self, key: object) -> np.ndarray:
        return self.gather(key if isinstance(key, tuple) else (key,), 0)

    def gather(self, indices: Sequence[object], fill: object) -> np.ndarray:
        if len(indices) != len(self.shape) or any(is_float(type_in_reference(index)) for index in indices):
            refuse(f"an array of shape {self.shape} needs an integer, or a tile of integers, for each axis.")
        coordinates = np.broadcast_arrays(*(np.asarray(index) for index in indices))
        inside = np.all([(at >= 0) & (at < length) for at, length in zip(coordinates, self.shape)], axis=0)
        values = np.array(np.broadcast_to(np.asarray(fill), inside.shape), self._array.dtype)
        values[inside] = self._array[tuple(at[inside].astype(np.int64) for at in coordinates)]
        return typed(values, self.dtype)
