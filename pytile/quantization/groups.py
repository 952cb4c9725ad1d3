"""Which positions along K share a scale, from what a checkpoint says of it."""

from typing import NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int
from pytile.core.errors import SpecError
from pytile.kernel.wrappers import outline_of
from pytile.quantization.storage import copy_to_host
from pytile.runtime.arrays import TensorSpec


class Groups(NamedTuple):
    size: int
    order: np.ndarray | None = None  # the positions, sorted by group; None if they are so already


def read_group_indices(who: str, name: str, g_idx: object) -> np.ndarray | None:
    """The one vector that all the matrices of a stack share."""
    if g_idx is None:
        return None
    layout = outline_of(f"{who}: {name}", g_idx)
    if isinstance(g_idx, TensorSpec):
        raise SpecError(f"{who}: {name} is a TensorSpec, but its values decide the kernel; pass an array, or None.")
    if layout.dtype not in dtypes.INTEGERS or not layout.shape or layout.is_empty:
        raise SpecError(f"{who}: {name} is {layout.dtype} of the shape {layout.shape}; pass an integer for each k.")
    vectors = copy_to_host(name, g_idx).astype(np.int64).reshape(-1, layout.shape[-1])
    if np.any(vectors != vectors[0]):
        raise SpecError(
            f"{who}: {name} differs between the matrices of the stack, which must share one order of K; load each "
            "matrix by itself."
        )
    return vectors[0]


def _size_by_shapes(who: str, k: int, count: int) -> int:
    """Sizes are powers of two but for rare exceptions, and the last group may be short, so k / count can mislead."""
    if count == 1:
        return k
    usual = [1 << bit for bit in range(31) if -(-k // (1 << bit)) == count]
    if k % count == 0 and usual in ([], [k // count]):
        return k // count
    likely = f", which is probably {usual[0]}" if usual else ""
    raise SpecError(
        f"{who}: the shapes give K = {k} and {count} groups, which does not tell how long a group is; pass group_size= "
        f"from the checkpoint's configuration{likely}."
    )


def _groups_by_indices(who: str, name: str, k: int, count: int, indices: np.ndarray) -> Groups:
    if len(indices) != k:
        raise SpecError(f"{who}: {name} has {len(indices)} entries, but the codes have K = {k}; pass that layer's own.")
    if len(outside := np.flatnonzero((indices < 0) | (indices >= count))):
        raise SpecError(
            f"{who}: {name}[{outside[0]}] is {indices[outside[0]]}, but the scales have the groups 0 to {count - 1}; "
            "pass that layer's own."
        )
    members = np.bincount(indices, minlength=count)
    wanted = np.clip(k - members[0] * np.arange(count), 1, max(1, members[0]))
    if len(uneven := np.flatnonzero(members != wanted)):
        raise SpecError(
            f"{who}: {name} gives group {uneven[0]} {members[uneven[0]]} of the {k} positions and group 0 "
            f"{members[0]}, but all must be as long, except that the last may be shorter. A shuffled layer that was "
            "cut along K is like this; load it whole."
        )
    is_sorted = np.all(indices[1:] >= indices[:-1])
    return Groups(int(members[0]), None if is_sorted else np.argsort(indices, kind="stable").astype(np.int32))


def find_groups(who: str, name: str, k: int, count: int, indices: np.ndarray | None, size: int | None) -> Groups:
    """`name` is the checkpoint's for the `indices`. A `size` of -1 means all of K, as in its configuration."""
    if size is not None:
        if not is_int(size) or (size < 1 and size != -1):
            raise SpecError(f"{who} has group_size={size!r}; give a positive int, -1 for all of K, or leave it out.")
        size = k if size == -1 else min(int(size), k)
        if -(-k // size) != count:
            raise SpecError(
                f"{who}: groups of {size} cut K = {k} into {-(-k // size)}, but the scales have {count}; correct "
                "group_size, or leave it out."
            )
    if indices is None:
        return Groups(size or _size_by_shapes(who, k, count))
    groups = _groups_by_indices(who, name, k, count, indices)
    if size not in (None, groups.size):
        raise SpecError(f"{who}: {name} has groups of {groups.size}, but group_size is {size}; leave that out.")
    return groups
