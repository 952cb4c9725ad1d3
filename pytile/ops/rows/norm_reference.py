"""The norms and their gradients in float64 NumPy."""

from collections.abc import Mapping, Sequence

import numpy as np

import pytile as pt
from pytile.ops.rows.norm_epilogue import NormEpilogue


def _mean(values: np.ndarray) -> np.ndarray:
    """Unlike NumPy's, it does not warn of an empty row."""
    return values.sum(-1, keepdims=True) / values.shape[-1]


def _summed_to(shape: tuple[int, ...], terms: np.ndarray) -> np.ndarray:
    padded = (1,) * (terms.ndim - len(shape)) + shape
    return terms.sum(tuple(axis for axis, length in enumerate(padded) if length == 1)).reshape(shape)


class NormReference:
    def __init__(
        self,
        values: Mapping[str, np.ndarray],
        given: pt.Arguments,
        subtracts_mean: bool,
        epsilon: float,
        epilogue: NormEpilogue | None,
    ) -> None:
        self._values, self._subtracts_mean, self._epilogue = values, subtracts_mean, epilogue
        self._arguments = epilogue.pick_arguments(values, given) if epilogue else {}
        total = self._array("x") + self._array("residual")
        if subtracts_mean:
            total = total - _mean(total)
        self._scale = 1 / np.sqrt(_mean(total * total) + epsilon)
        self._normalized = total * self._scale
        self._y = self._normalized * self._array("weight", 1.0) + self._array("bias")

    def _array(self, name: str, absent: float = 0.0) -> np.ndarray:
        return np.asarray(self._values.get(name, absent), np.float64)

    def forward(self) -> np.ndarray:
        if self._epilogue is None:
            return self._y
        result = self._epilogue.apply(self._y, self._arguments)
        return np.broadcast_to(np.asarray(result, np.float64), self._y.shape).copy()

    def backward(self, gradients: Sequence[str]) -> list[np.ndarray]:
        d_y, terms = self._array("d_out"), dict[str, np.ndarray]()
        if self._epilogue:
            names = [name for name in gradients if name in self._arguments]
            d_y, terms = self._epilogue.pull_back(self._y, self._arguments, names, d_y)
        g = np.asarray(d_y) * self._array("weight", 1.0)
        d_x = g - self._normalized * _mean(g * self._normalized)
        if self._subtracts_mean:
            d_x -= _mean(g)
        d_x = d_x * self._scale + self._array("d_total")
        terms |= {"x": d_x, "residual": d_x, "weight": d_y * self._normalized, "bias": d_y}
        return [_summed_to(self._values[name].shape, np.asarray(terms[name], np.float64)) for name in gradients]
