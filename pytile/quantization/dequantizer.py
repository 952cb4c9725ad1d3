"""The operator behind `Quantized.dequantize`."""

from collections.abc import Mapping

import attrs
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import F32
from pytile.kernel.arguments import Arguments, wrappers_in
from pytile.kernel.binding import Binding, View
from pytile.kernel.parts import parts_of
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.quantization.conversion import Batch, Conversion, list_bands, locate_tile, make_grid, name_batch
from pytile.quantization.encoding import INTERLEAVED_RUN
from pytile.quantization.form import QuantizedForm
from pytile.quantization.repacker import Packing
from pytile.runtime.arrays import ArrayLayout, TensorSpec

_WARPS = 4
_RUN = 32  # elements that a thread takes from a column, which are 16 bytes of 4-bit codes


def _for_each_element(
    of_blocks: np.ndarray, block: tuple[int, int], batch: Batch, rows: range, columns: int
) -> np.ndarray:
    """Or something that broadcasts to that."""
    first, last = rows[0] // block[0], rows[-1] // block[0]
    values = dtypes.convert(of_blocks[*batch, first : last + 1], F32)
    if block[1] > 1 and values.shape[-1] > 1:
        values = values.repeat(block[1], -1)[..., :columns]
    return values if first == last else values.take(np.asarray(rows) // block[0] - first, -2)


@attrs.frozen(kw_only=True, repr=False)
class Dequantizer(Conversion):
    operand_names = ("x",)
    kernel_name = "dequantize"

    def bind_arguments(self, given: Arguments) -> Binding:
        given.check_names(["x"])
        x = given.array("x", wrapped=True)
        sizes = {**name_batch(x.shape), "rows": x.shape[-2], "columns": x.shape[-1]}
        out = ArrayLayout.of(TensorSpec(x.shape, F32))
        views = {"x": View(x, list(sizes)), "out": View(out, list(sizes), role="output")}
        return Binding(sizes=sizes, views=views, results={"out": out})

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        form, parts, out = wrappers_in(given)["x"].form, parts_of("x", arrays), arrays["out"]
        assert isinstance(form, QuantizedForm)
        encoding, packing = form.encoding, Packing.of(form.encoding)
        table = form.decode_every_code(parts) - np.float32(encoding.zero)
        codes = encoding.in_plain_order(parts["codes"])
        for batch, top, bottom in list_bands(out.shape, INTERLEAVED_RUN):
            values = table.take(packing.unpack(codes[batch], top, bottom))
            band = encoding.block, batch, range(top, bottom), out.shape[-1]
            if form.has_zeros:
                values -= _for_each_element(parts["zeros"], *band)
            values *= _for_each_element(parts["scales"], *band)
            if form.shuffled_axis == -1:
                values = values.take(parts["positions"], -1)
            out[batch][..., parts["order"][top:bottom] if form.shuffled_axis == -2 else slice(top, bottom), :] = values

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        x, out, lanes = symbols.views["x"], symbols.views["out"], program.target.warp_size
        if lang.contiguous_axis(x) == 0:  # each thread reads along a column, and the lanes write along a row
            distribution = lang.make_tile_distribution([[_WARPS, _RUN], [lanes]], [[(1, 0)], [(2, 0)]], [(1, 1)])
        else:
            distribution = lang.make_raked_distribution((16, 128), _WARPS, lanes, vector=4)
        rows, columns = distribution.lengths
        with program.launch("dequantize", make_grid(out.shape, (rows, columns)), _WARPS):
            *batch, row, column = locate_tile(out.shape, (rows, columns))
            origin = (*batch, row * rows, column * columns)
            source, result = (lang.make_tile_window(view, (rows, columns), origin, distribution) for view in (x, out))
            lang.store_tile(result, lang.load_tile(source))
