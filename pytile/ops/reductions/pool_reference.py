"""Pooling and its gradient in NumPy, a tap at a time. Arrays are in the caller's order."""

import itertools
from collections.abc import Iterator

import numpy as np

from pytile.ops.reductions.pool_fields import Geometry

_Box = tuple[slice, ...]


def _taps(geometry: Geometry) -> Iterator[tuple[_Box, _Box]]:
    """For each tap in turn, the windows in which it lies inside the image, and its elements there."""
    for taps in itertools.product(*(range(axis.taps) for axis in geometry.space)):
        windows, elements = [slice(None)] * 2, [slice(None)] * 2
        for axis, tap in zip(geometry.space, taps):
            offset = tap * axis.dilation - axis.left
            first = max(-(offset // axis.stride), 0)
            stop = max(min((axis.size - 1 - offset) // axis.stride + 1, axis.outputs), first)
            windows.append(slice(first, stop))
            elements.append(slice(first * axis.stride + offset, stop * axis.stride + offset, axis.stride))
        yield tuple(windows), tuple(elements)


def pool(op: str, geometry: Geometry, x: np.ndarray) -> np.ndarray:
    x = x.transpose(geometry.order)
    shape = (*x.shape[:2], *geometry.outputs)
    y = np.zeros(shape, x.dtype)
    is_begun = np.zeros(shape, bool)
    for windows, elements in _taps(geometry):
        if op == "max":
            y[windows] = np.where(is_begun[windows], np.maximum(y[windows], x[elements]), x[elements])
            is_begun[windows] = True
        else:
            y[windows] += x[elements] / geometry.taps
    return y.transpose(np.argsort(geometry.order))


def pool_gradient(geometry: Geometry, dy: np.ndarray, x: np.ndarray | None) -> np.ndarray:
    """Of a maximum if there is an `x`, and else of a mean."""
    dy = dy.transpose(geometry.order)
    winners = np.full(dy.shape, -1)
    if x is not None:
        x, best = x.transpose(geometry.order), np.zeros(dy.shape)
        for tap, (windows, elements) in enumerate(_taps(geometry)):
            wins = (winners[windows] < 0) | (x[elements] > best[windows]) | np.isnan(x[elements])
            best[windows] = np.where(wins, x[elements], best[windows])
            winners[windows] = np.where(wins, tap, winners[windows])
    dx = np.zeros((*dy.shape[:2], *geometry.sizes))
    for tap, (windows, elements) in enumerate(_taps(geometry)):
        dx[elements] += dy[windows] / geometry.taps if x is None else np.where(winners[windows] == tap, dy[windows], 0)
    return dx.transpose(np.argsort(geometry.order))
