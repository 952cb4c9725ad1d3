"""The operator behind `pt.quantize`."""

import math
from collections.abc import Callable, Mapping, Sequence

import attrs
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import E2M1, E8M0, F32, U8, UNSIGNED, DType
from pytile.core.index import Index
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import Binding, View
from pytile.kernel.symbols import Symbols
from pytile.lang.trace import ProgramTrace
from pytile.lang.view import cut_short
from pytile.quantization import scaling
from pytile.quantization.conversion import Conversion, list_bands, locate_tile, make_grid, name_batch
from pytile.quantization.encoding import WHOLE_AXIS
from pytile.quantization.scaling import Values
from pytile.runtime.arrays import ArrayLayout, TensorSpec

_MOST_THREADS = 256
# Of a tile, in elements.
_USUAL_SIZE, _LOOPED_SIZE, _LARGEST_SIZE = 2**12, 2**13, 2**14


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def kernels_length(block: int, axis: int) -> int:
    """A block that covers its axis is lengthened, so that few kernels serve all lengths."""
    if block < axis or (block <= 256 and block == _power_of_two(block)):
        return block
    return _power_of_two(axis) if axis <= _LARGEST_SIZE else WHOLE_AXIS


@attrs.frozen(kw_only=True, repr=False)
class Quantizer(Conversion):
    """Gives the codes, the scales and perhaps the zeros. It is quickest if x's rows are contiguous.

    Where a tile can hold whole blocks, x is read once. Along an axis where it cannot, a block of threads takes one
    block of elements, and walks it twice: for its extremes, and then for its codes.
    """

    dtype: DType
    block: tuple[int, int]
    stored_dtype: DType
    packed_axis: int | None

    operand_names = ("x",)
    kernel_name = "quantize"

    @property
    def _has_zeros(self) -> bool:
        return self.dtype in UNSIGNED

    @property
    def _codes_in_byte(self) -> tuple[int, int]:
        return 2 if self.packed_axis == -2 else 1, 2 if self.packed_axis == -1 else 1

    def bind_arguments(self, given: Arguments) -> Binding:
        given.check_names(["x"])
        x = given.array("x")
        batch, (rows, columns) = name_batch(x.shape), x.shape[-2:]
        sizes = {**batch, "rows": rows, "columns": columns}
        views, results = {"x": View(x, list(sizes))}, {}
        made = {"codes": (self.stored_dtype, self._codes_in_byte)}
        made["scales"] = E8M0 if self.dtype == E2M1 else F32, self.block
        if self._has_zeros:
            made["zeros"] = U8, self.block
        for name, (dtype, (down, across)) in made.items():
            own = {f"{name}_rows": lang.ceil_div(rows, down), f"{name}_columns": lang.ceil_div(columns, across)}
            sizes |= own
            results[name] = ArrayLayout.of(TensorSpec((*batch.values(), *own.values()), dtype))
            views[name] = View(results[name], [*batch, *own], role="output")
        return Binding(sizes=sizes, views=views, results=results)

    # ---- The arithmetic, for tiles and arrays alike ----

    def _magnitudes(self, x: Values) -> list[Values]:
        """The greatest of each, within a block, decide its scale."""
        return [x, -x] if self._has_zeros else [abs(x)]

    def _scale_and_zero(self, greatest: Sequence[Values]) -> dict[str, Values]:
        if not self._has_zeros:
            rule = scaling.power_of_two_scale if self.dtype == E2M1 else scaling.symmetric_scale
            return {"scales": rule(greatest[0], self.dtype)}
        above, below = (lang.maximum(each, 0.0) for each in greatest)
        scales = scaling.asymmetric_scale(above, below, self.dtype)
        return {"scales": scales, "zeros": lang.rint(scaling.scaled(below, scales))}

    def _unrounded_codes(self, x: Values, of_blocks: Mapping[str, Values]) -> Values:
        codes = scaling.scaled(x, of_blocks["scales"])
        # Rounding first also keeps a compiler from fusing the product and the sum, which would change the bits.
        return lang.rint(codes) + of_blocks["zeros"] if self._has_zeros else codes

    # ---- On the host ----

    def _stored_on_host(self, unrounded: np.ndarray) -> np.ndarray:
        if dtypes.is_float(self.dtype):
            codes = dtypes.convert(unrounded, self.dtype)
        else:  # several times quicker than `convert`, which has to expect any number
            codes = np.rint(unrounded).clip(*dtypes.integer_range(self.dtype)).astype(np.int16)
        if self.packed_axis is None:
            return codes.astype(self.stored_dtype, copy=False)
        nibbles = (codes.view(U8) if self.dtype == E2M1 else codes.astype(U8)).swapaxes(self.packed_axis, -1)
        return (nibbles[..., ::2] & 15 | nibbles[..., 1::2] << 4).swapaxes(self.packed_axis, -1)

    def compute_on_host(self, arrays: Mapping[str, np.ndarray], given: Arguments) -> None:
        shape, in_byte = arrays["x"].shape, self._codes_in_byte[0]
        down, across = (min(size, length) for size, length in zip(self.block, shape[-2:]))
        for batch, top, bottom in list_bands(shape, math.lcm(down, in_byte)):
            x = dtypes.convert(arrays["x"][*batch, top:bottom], F32)
            *others, rows, columns = x.shape
            if rows % down or columns % across:
                x = np.pad(x, [*((0, 0) for _ in others), (0, -rows % down), (0, -columns % across)])
            blocks = x.reshape(*others, -1, down, x.shape[-1] // across, across)
            greatest = [each.max(-3, keepdims=True).max(-1, keepdims=True) for each in self._magnitudes(blocks)]
            of_blocks = self._scale_and_zero(greatest)
            for name, values in of_blocks.items():
                own_rows = slice(top // down, top // down + blocks.shape[-4])
                arrays[name][*batch, own_rows] = dtypes.convert(values[..., 0, :, 0], arrays[name].dtype)
            codes = self._unrounded_codes(blocks, of_blocks).reshape(x.shape)[..., :rows, :columns]
            arrays["codes"][*batch, top // in_byte : bottom // in_byte] = self._stored_on_host(codes)

    # ---- The kernel ----

    def _choose_tile(self) -> tuple[int, int]:
        """Along each axis it holds whole blocks, or else lies within one."""
        down, across = self.block
        rows, columns = _power_of_two(down), _power_of_two(across)
        if columns == across:  # under tall blocks, narrow tiles leave more of them to share out
            columns = max(across, 128 if down <= 64 else 64 if down <= 256 else 32)
        if rows == down:
            rows = max(down, _USUAL_SIZE // columns, self._codes_in_byte[0])
        if rows * columns > _LARGEST_SIZE:
            columns = min(columns, _LOOPED_SIZE // self._codes_in_byte[0])
            rows = min(rows, _LOOPED_SIZE // columns)
        return rows, columns

    def _store_codes(self, view: lang.TensorView, unrounded: lang.Tile, origin: Sequence[Index]) -> None:
        codes = lang.cast_tile(unrounded, self.dtype)
        if self.packed_axis:
            codes = lang.pack(codes, U8) if self.packed_axis == -1 else lang.pack(codes.T, U8).T
        lang.store_tile_along(lang.make_tile_window(view, codes.shape, origin), codes, 1)

    def _in_bytes(self, place: Sequence[Index]) -> list[Index]:
        return [*place[:-2], *(at // count for at, count in zip(place[-2:], self._codes_in_byte))]

    def trace_launches(self, program: ProgramTrace, symbols: Symbols) -> None:
        x, tile, lanes = symbols.views["x"], self._choose_tile(), program.target.warp_size
        # A region is what one block of threads takes.
        down, across = (size if side % size else side for side, size in zip(tile, self.block))
        region = down, across
        counts = [size // block for size, block in zip(region, self.block)]
        in_blocks = (counts[0], tile[0] // counts[0], counts[1], tile[1] // counts[1])
        # Threads that share a block each work out its scale, so under tall blocks they get more rows and fewer columns.
        for_thread = 16 if self.block[0] == 1 else 64
        vector = 4 if self.block[0] > self.block[1] else 8  # elements
        warps = max(1, min(math.prod(tile) // for_thread, _MOST_THREADS) // lanes)
        distribution = lang.make_raked_distribution(tile, warps, lanes, vector)

        with program.launch("quantize", make_grid(x.shape, region), warps):
            *batch, row, column = locate_tile(x.shape, region)
            starts = row * region[0], column * region[1]
            ends = [
                length if size == side else lang.minimum(length, start + size)
                for length, start, size, side in zip(x.shape[-2:], starts, region, tile)
            ]
            source = cut_short(x, [*x.shape[:-2], *ends])
            codes = cut_short(symbols.views["codes"], self._in_bytes(source.shape))

            def load(corner: Sequence[Index]) -> lang.Tile:
                window = lang.make_tile_window(source, tile, (*batch, *corner), distribution)
                return lang.reshape(lang.cast_tile(lang.load_tile(window), F32), in_blocks)

            def walk(visit: Callable[[Sequence[Index]], None]) -> None:
                for top in lang.range(starts[0], ends[0], tile[0]) if region[0] > tile[0] else starts[:1]:
                    for left in lang.range(starts[1], ends[1], tile[1]) if region[1] > tile[1] else starts[1:]:
                        visit((top, left))

            # 1. The scales.
            is_one_tile = region[0] <= tile[0] and region[1] <= tile[1]
            if is_one_tile:
                held = load(starts)
                greatest = self._magnitudes(held)
            else:
                nothing = lang.reshape(lang.make_tile(distribution, F32, 0), in_blocks)
                greatest = [+each for each in self._magnitudes(nothing)]

                def include(corner: Sequence[Index]) -> None:
                    for so_far, each in zip(greatest, self._magnitudes(load(corner))):
                        so_far.assign(lang.maximum(so_far, each))

                walk(include)
            of_blocks = self._scale_and_zero([lang.reduce(each, "max", (1, 3), keepdims=True) for each in greatest])
            for name, values in of_blocks.items():
                origin = (*batch, row * counts[0], column * counts[1])
                lang.store_tile(
                    lang.make_tile_window(symbols.views[name], counts, origin), lang.reshape(values, counts)
                )

            # 2. The codes.
            def encode(corner: Sequence[Index]) -> None:
                unrounded = self._unrounded_codes(held if is_one_tile else load(corner), of_blocks)
                self._store_codes(codes, lang.reshape(unrounded, tile), self._in_bytes((*batch, *corner)))

            walk(encode)
