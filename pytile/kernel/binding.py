"""What an operator makes of a call's arguments: named sizes, and a strided view of each array."""

import difflib
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from pytile.core import dtypes
from pytile.core.errors import SpecError
from pytile.ir.program import Limit
from pytile.runtime.arrays import Layout as Layout
from pytile.runtime.arrays import TensorSpec as TensorSpec
from pytile.runtime.arrays import spec_layout as spec_layout

NUMBER = "a number"  # describes an argument that is a run-time scalar
RESERVED = ("out", "mode", "stream", "workspace", "options", "blocks", "at", "budget", "records")
# Sizes leave room below 2 ** 31 for a last tile that hangs over the edge.
MAX_SIZE = 2**31 - 2**20


@attrs.frozen
class View:
    layout: Layout
    axes: tuple[str | int, ...]  # the name of a size, or a length that the kernel is specialised on
    strides: tuple[int | None, ...]  # None where any stride would do
    role: str = "input"
    is_static: bool = False  # the kernel is specialised on the strides


@attrs.frozen
class Binding:
    sizes: Mapping[str, int]
    views: Mapping[str, View]
    results: Sequence[str]  # the arrays that the call returns; those that it was not given, it makes
    scalars: Sequence[str] = ()
    constants: Hashable = ()  # whatever else the trace depends on
    in_place: Collection[tuple[str, str]] = ()  # an input and an output that may be the very same view
    returns_list: bool = False
    signed: Sequence[str] = ()  # the sizes that are a caller's integers, and may be negative
    multiples: Mapping[str, int] = attrs.Factory(dict)  # of sizes, beyond what vectors need
    made: Mapping[str, Layout] = attrs.Factory(dict)  # results that the kernel sees as other elements
    details: Any = None  # for the operator itself

    def __attrs_post_init__(self) -> None:
        for name, size in self.sizes.items():
            if size > MAX_SIZE:
                raise SpecError(
                    f"the size {name} is {size}, and an axis may have {MAX_SIZE} at most; split the problem."
                )


def size_limit(name: str, size: Any) -> Limit:
    """For an axis that merges several."""
    return Limit(size, MAX_SIZE, f"there are {{}} along {name} in all, and {MAX_SIZE} may be; split the problem.")


def own_strides(layout: Layout) -> tuple[int | None, ...]:
    return tuple(None if n == 1 or 0 in layout.shape else stride for n, stride in zip(layout.shape, layout.strides))


def broadcast_strides(name: str, layout: Layout, shape: Sequence[int], advice: str = "") -> tuple[int | None, ...]:
    """The strides of the array when it is broadcast to `shape`, as in NumPy."""
    missing = len(shape) - len(layout.shape)
    if missing < 0 or any(n not in (1, wanted) for n, wanted in zip(layout.shape, shape[missing:])):
        raise SpecError(
            f"{name} has the shape {layout.shape}, which does not broadcast to {tuple(shape)}. {advice}".strip()
        )
    own = zip(layout.shape, shape[missing:], own_strides(layout))
    return (0,) * missing + tuple(stride if n == wanted else 0 for n, wanted, stride in own)


def need_array(name: str, value: Any) -> Layout:
    if not isinstance(value, Layout):
        given = "a list" if isinstance(value, tuple) else value
        raise SpecError(f"{name} is {given}, but it must be an array; pass a NumPy array or a tensor.")
    if value.dtype not in dtypes.ELEMENT_TYPES:
        wanted = "int32" if value.dtype.kind in "iu" else "float32"
        raise SpecError(f"{name} has the dtype {value.dtype}, which kernels cannot hold; convert it to {wanted}.")
    return value


def check_output(name: str, layout: Layout, shape: Sequence[int]) -> None:
    if layout.shape != tuple(shape):
        raise SpecError(
            f"{name} has the shape {layout.shape}, but the result has {tuple(shape)}; pass one of that shape."
        )
    if not layout.writable:
        raise SpecError(f"{name} is read-only; pass a writable array, such as {name}.copy().")
    reach = 1
    for step, n in sorted((abs(stride), n) for stride, n in zip(layout.strides, layout.shape) if n > 1):
        if step < reach and 0 not in shape:
            raise SpecError(
                f"{name} has the shape {layout.shape} and the strides {layout.strides}, so its own elements overlap or "
                "interleave; pass an array whose elements are distinct, such as a contiguous copy."
            )
        reach += step * (n - 1)


def check_keywords(who: str, given: Iterable[str], required: Collection[str], optional: Collection[str]) -> None:
    known = [*required, *optional]
    missing = [name for name in required if name not in given]
    reasons = []
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, missing, 1, 0.4) or difflib.get_close_matches(name, known, 1)
            advice = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}."
            reasons.append(f"{who} got the unexpected keyword {name!r}; {advice}")
    reasons += [f"{who} needs the argument {name!r}; pass {name}=... in the call." for name in missing]
    if reasons:
        raise SpecError(*reasons)


def is_reserved(name: str) -> bool:
    return name in RESERVED or name.endswith("_shape") or name.startswith("pt_")
