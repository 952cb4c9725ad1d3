"""The order in which a wave of CDNA finds a KiB of a weight side by side in memory, as its operand registers want it.

An [N, K] matrix is cut into bands of 16 rows, and each row into runs of 16 bytes. A band becomes one row of the stored
array, which is [N / 16, 16 K], and holds the first run of each of its rows, then the second of each, and so on:

    row 0, run 0 | row 1, run 0 | ... | row 15, run 0 | row 0, run 1 | ...

`k_axis` is -1 for that, and -2 for its transpose.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import attrs
import numpy as np

from pytile import lang
from pytile.core.errors import SpecError
from pytile.core.index import Index
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import Binding, View
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.layout.descriptor import memory_axes_of
from pytile.quantization.conversion import Conversion, convert, name_batch
from pytile.quantization.storage import transposed
from pytile.runtime.arrays import ArrayLayout, TensorSpec

Length = TypeVar("Length", int, Index)

BAND = 16  # rows
RUN_BYTES = 16


def can_preshuffle(shape: Sequence[int], bits: int) -> bool:
    """For [..., K, N]. With no padding, the stored array's shape tells the matrix's."""
    return bits <= 16 and all(shape) and shape[-1] % BAND == 0 and shape[-2] * bits % (8 * RUN_BYTES) == 0


def matrix_shape(stored: Sequence[Length], k_axis: int) -> list[Length]:
    shape = list(stored)
    shape[k_axis] //= BAND
    shape[-3 - k_axis] *= BAND
    return shape


def require_whole_runs(name: str, stored: ArrayLayout, k_axis: int) -> None:
    if stored.shape[k_axis] * stored.dtype.itemsize % (BAND * RUN_BYTES):
        raise SpecError(
            f"{name} has the shape {stored.shape}, which no prepared weight's has; prepare the weight anew."
        )


def _in_runs(view: lang.TensorView, is_stored: bool) -> lang.TensorView:
    """A matrix of [..., N, K], or its stored array, as [..., band, row, run, element]."""
    *batch, (rows, down), (columns, across) = memory_axes_of(view.descriptor)
    run = RUN_BYTES // view.dtype.itemsize
    if is_stored:
        axes = [(rows, down), (BAND, run * across), (columns // (BAND * run), BAND * run * across)]
    else:
        axes = [(rows // BAND, BAND * down), (BAND, down), (columns // run, run * across)]
    lengths, strides = zip(*batch, *axes, (run, across))
    return view.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))


def matrix_view(stored: lang.TensorView, k_axis: int) -> lang.TensorView:
    """The matrix that an argument's view holds."""
    *batch, rows, columns = memory_axes_of(stored.descriptor)
    lengths, strides = zip(*batch, *((rows, columns) if k_axis == -1 else (columns, rows)))
    runs = _in_runs(stored.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides)), is_stored=True)
    at = len(batch)
    along_n, along_k = [at, at + 1], [at + 2, at + 3]
    return runs.merge(*([axis] for axis in range(at)), *((along_n, along_k) if k_axis == -1 else (along_k, along_n)))


def matrix_array(stored: np.ndarray, k_axis: int, itemsize: int) -> np.ndarray:
    """The same in NumPy, as a copy. `itemsize` is the stored one, since a reference gets float64."""
    bands = stored.swapaxes(k_axis, -1)
    runs = bands.reshape(*bands.shape[:-1], -1, BAND, RUN_BYTES // itemsize)
    return runs.swapaxes(-2, -3).reshape(matrix_shape(bands.shape, -1)).swapaxes(k_axis, -1)


@attrs.frozen(kw_only=True, repr=False)
class _Preshuffler(Conversion):
    """From a matrix of [..., N, K] to its stored array; or with `undoes`, back."""

    undoes: bool = False

    operand_names = ("x",)
    kernel_name = "preshuffle"

    def bind_arguments(self, given: Arguments) -> Binding:
        given.check_names(["x"])
        x = given.array("x")
        batch, shape = name_batch(x.shape), matrix_shape(x.shape, -1 if self.undoes else -2)
        out = ArrayLayout.of(TensorSpec(tuple(shape), x.dtype))
        sizes = dict(batch, rows=x.shape[-2], columns=x.shape[-1], out_rows=shape[-2], out_columns=shape[-1])
        views = {
            "x": View(x, [*batch, "rows", "columns"]),
            "out": View(out, [*batch, "out_rows", "out_columns"], role="output"),
        }
        return Binding(sizes=sizes, views=views, results={"out": out})

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        x, out = arrays["x"], arrays["out"]
        if self.undoes:
            out[...] = matrix_array(x, -1, x.itemsize)
        else:
            runs = x.reshape(*out.shape[:-1], BAND, -1, RUN_BYTES // x.itemsize).swapaxes(-2, -3)
            out.reshape(runs.shape)[...] = runs

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        x, out = _in_runs(symbols.views["x"], self.undoes), _in_runs(symbols.views["out"], not self.undoes)
        lang.StridedCopy(x, out).launch(program, "preshuffle")


def preshuffled(matrix: object) -> object:
    """The stored array of a matrix of [..., K, N], so with a `k_axis` of -2."""
    return transposed(*convert(_Preshuffler(), transposed(matrix)))


def unshuffled(stored: object, k_axis: int) -> object:
    """The matrix, contiguous along K."""
    (matrix,) = convert(_Preshuffler(undoes=True), stored if k_axis == -1 else transposed(stored))
    return matrix if k_axis == -1 else transposed(matrix)
