"""Moves whole vectors, each held as one opaque NumPy element. Where `used` is None, every one is used."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from pytile.core.dtypes import arithmetic_type, convert

Combine: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]


def gather(vectors: np.ndarray, where: np.ndarray, used: np.ndarray | None) -> np.ndarray:
    """Those that are not used read as zero."""
    found = vectors.take(where)
    if used is not None:
        found[~used] = np.zeros((), found.dtype)
    return found


def scatter(vectors: np.ndarray, where: np.ndarray, used: np.ndarray | None, values: np.ndarray) -> None:
    values = np.ascontiguousarray(values).view(vectors.dtype)
    if used is None:
        vectors[where] = values
    else:
        vectors[where[used]] = values[used]


def take_turns(
    elements: np.ndarray, where: np.ndarray, used: np.ndarray, values: np.ndarray, combine: Combine
) -> np.ndarray:
    """Atomic updates. Those that meet at an element take turns, each rounding as the hardware does.

    Returns what each found there, and zero where it is not used.
    """
    wide = arithmetic_type(values.dtype)
    places, given = where[used], convert(values[used], wide)
    by_place = np.argsort(places, kind="stable")
    turns = np.arange(len(places)) - np.searchsorted(places[by_place], places[by_place])
    found = np.zeros(len(places), values.dtype)
    for updates in np.split(by_place[np.argsort(turns, kind="stable")], np.bincount(turns).cumsum()[:-1]):
        found[updates] = elements[places[updates]]
        elements[places[updates]] = convert(combine(convert(found[updates], wide), given[updates]), values.dtype)
    old = np.zeros(values.shape, values.dtype)
    old[used] = found
    return old
