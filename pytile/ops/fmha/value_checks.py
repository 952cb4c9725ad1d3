"""Refuses host arrays by their contents. On a GPU, the kernels force the same values into range."""

from collections.abc import Mapping

import numpy as np

import pytile as pt
from pytile.ops.fmha.binding import ambiguity
from pytile.ops.fmha.problem import Meaning


def _stored_lengths(arrays: Mapping[str, np.ndarray], name: str, offsets: str) -> np.ndarray:
    """Of each sequence."""
    if name not in arrays:
        table = arrays[f"{name}.table"]
        return np.full(len(table), table.shape[1] * arrays[f"{name}.pages"].shape[2])
    positions = arrays[name].shape[-2]
    if offsets not in arrays:
        return np.full(len(arrays[name]), positions)
    ends = arrays[offsets].astype(np.int64)
    lengths = np.diff(ends, prepend=0)
    for at in np.flatnonzero((lengths < 0) | (ends > positions))[:1]:
        raise pt.SpecError(
            f"{offsets}[{at}] is {ends[at]}, but each is a sequence's end, so they must rise from 0 or more to at most "
            f"the {positions} positions of {name}. Pass the cumulative sum of the lengths."
        )
    return lengths


def _check_table(arrays: Mapping[str, np.ndarray], name: str, lengths: np.ndarray) -> None:
    table, (count, _, page_size, _) = arrays[f"{name}.table"], arrays[f"{name}.pages"].shape
    is_used = np.arange(table.shape[1]) * page_size < lengths[:, None]
    for sequence, at in np.argwhere(is_used & ((table < 0) | (table >= count)))[:1]:
        raise pt.SpecError(
            f"{name}.table[{sequence}, {at}] is {table[sequence, at]}, but the pages are 0 to {count - 1}, and that "
            f"sequence has {lengths[sequence]} keys; pass a page, or key_lengths that end before it."
        )


def check_values(meaning: Meaning, arrays: Mapping[str, np.ndarray]) -> None:
    queries = _stored_lengths(arrays, "q", "q_offsets")
    keys = _stored_lengths(arrays, "k" if "k" in arrays or "v" not in arrays else "v", "kv_offsets")
    if meaning.band.hides_keys and not meaning.band.corner:
        for at in np.flatnonzero(queries != keys)[:1]:
            raise pt.SpecError(f"sequence {at} has {queries[at]} queries and {keys[at]} keys, so {ambiguity(meaning)}")
    lengths = arrays.get("key_lengths", keys)
    for at in np.flatnonzero((lengths < 0) | (lengths > keys))[:1]:
        raise pt.SpecError(f"key_lengths[{at}] is {lengths[at]}, but k holds {keys[at]} for it; pass 0 to {keys[at]}.")
    for name in ("k", "v"):
        if f"{name}.table" in arrays:
            _check_table(arrays, name, lengths)
