"""The base of the operators that make, unpack and repack quantized matrices."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from pytile import lang
from pytile.core.index import Index
from pytile.kernel.arguments import Arguments
from pytile.kernel.call import bind
from pytile.kernel.passed import Passed
from pytile.kernel.spec import Operator
from pytile.kernel.wrappers import Wrapper
from pytile.quantization.storage import place_of
from pytile.runtime.arrays import TensorSpec, array_at

Batch: TypeAlias = tuple[int | slice, ...]

_BAND = 2**17  # elements; a few temporaries of so many stay in a CPU's cache


@attrs.frozen(kw_only=True, repr=False)
class Conversion(Operator):
    """Whole checkpoints pass through these on the host, for which the simulator is far too slow.

    So each has a second implementation in NumPy, which gives the same bits. `convert` picks between the two.
    """

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        """Fills the results, which are among the `arrays`."""
        raise NotImplementedError


@functools.lru_cache(256)
def _first_equal(spec: Conversion) -> Conversion:
    """A spec keeps its own traces."""
    return spec


def runs_as_kernel(first: object) -> bool:
    return place_of("x", first.arrays["codes"] if isinstance(first, Wrapper) else first) is not None


def convert(spec: Conversion, first: object, **others: object) -> tuple[object, ...]:
    """The results, as arrays of the first's library. `TensorSpec`s give `TensorSpec`s."""
    if runs_as_kernel(first):
        returned = _first_equal(spec)(first, **others)  # type: ignore[call-overload]  # none of them is `mode`
        return returned if isinstance(returned, tuple) else (returned,)
    passed = Passed(spec, (first,), others)
    layouts = bind(spec, passed).results
    if passed.stand_ins:
        return tuple(TensorSpec(layout.shape, layout.dtype, layout.strides) for layout in layouts.values())
    arrays = {name: array_at(each.layout, each.location.address) for name, each in passed.arrays.items()}
    like, results = next(iter(passed.arrays.values())), []
    for name, layout in layouts.items():
        result, address = like.library.empty(like.array, layout.shape, layout.strides, layout.dtype, None)
        arrays[name] = array_at(layout, address)
        results.append(result)
    if not any(layout.is_empty for layout in layouts.values()):
        with np.errstate(all="ignore"):
            spec.compute_on_host(arrays, passed.arguments)
    return tuple(results)


def list_bands(shape: Sequence[int], multiple: int) -> Iterator[tuple[Batch, int, int]]:
    """Cuts a stack of matrices for NumPy: the batch's index, the first row, which `multiple` divides, and the end."""
    *batch, rows, columns = shape
    if batch and (count := _BAND // (rows * columns)):
        for outer in np.ndindex(*batch[:-1]):
            yield from (((*outer, slice(at, at + count)), 0, rows) for at in range(0, batch[-1], count))
        return
    step = max(1, _BAND // (columns * multiple)) * multiple
    for index in np.ndindex(*batch):
        yield from ((index, top, min(top + step, rows)) for top in range(0, rows, step))


def name_batch(shape: Sequence[int]) -> dict[str, int]:
    """For a binding's sizes."""
    return {f"batch{axis}": length for axis, length in enumerate(shape[:-2])}


def _count_tiles(shape: Sequence[Index], tile: tuple[int, int]) -> list[Index]:
    return [*shape[:-2], *(lang.ceil_div(length, side) for length, side in zip(shape[-2:], tile))]


def make_grid(shape: Sequence[Index], tile: tuple[int, int]) -> list[Index]:
    """A block for each tile of a stack of matrices. Only a grid's first axis is long enough for any shape."""
    return [math.prod(_count_tiles(shape, tile))]


def locate_tile(shape: Sequence[Index], tile: tuple[int, int]) -> list[Index]:
    """This block's place in the batch, and then the row and the column of its tile, counted in tiles."""
    number, place = lang.block_id(), []
    for count in _count_tiles(shape, tile)[:0:-1]:
        place.append(number % count)
        number = number // count
    return [number, *place[::-1]]
