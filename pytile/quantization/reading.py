"""How threads load the elements of a quantized matrix."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from pytile import lang
from pytile.core.dtypes import BF16, F16, F32, I4, I32, U4, DType
from pytile.core.index import Index, multiple_of, variables
from pytile.lang.registers import view_as
from pytile.lang.sources import Computation, Elements, Fetch, Later, derived_view, in_runs, place_in_run, tags_like
from pytile.lang.view import access_at, tensor_of
from pytile.quantization.encoding import Encoding, stored_position

# What a view gives for each element. "unscaled" is `codes - zeros`, and "elements" that times the scale.
Gives: TypeAlias = Literal["elements", "unscaled", "scales", "zeros"]


def _are_pairs(position: Index, others: list[Index], slots: int) -> bool:
    """Whether neighbouring slots hold the two codes of one byte, in order."""
    if slots % 2:
        return False
    within = place_in_run(2)
    first, *rest = (in_runs(index, slots, 2, within) for index in (position, *others))
    return multiple_of(first - within) % 2 == 0 and not any(within in variables(x) for x in (first - within, *rest))


def _unmasked(view: lang.TensorView) -> lang.TensorView:
    return view.in_bounds(*range(len(view.shape)))


@attrs.frozen(eq=False, kw_only=True)
class QuantizedSource(Computation):
    encoding: Encoding
    codes: lang.TensorView
    scales: lang.TensorView
    zeros: lang.TensorView | None
    tables: Mapping[str, lang.TensorView]
    gives: Gives = "elements"
    dtype: DType = F32  # that its view has

    @property
    def nature(self) -> str:
        return "is quantized"

    @property
    def keeps_zeros(self) -> bool:
        if self.gives == "unscaled":
            return self.encoding.decode is None and self.encoding.zero == 0
        return self.gives != "elements"

    def _fetch_codes(self, fetch: Fetch, elements: Elements) -> Later:
        encoding, codes, distribution = self.encoding, _unmasked(self.codes), elements.distribution
        if encoding.packed_axis is None:
            return fetch.read(codes, elements)
        coordinates = list(elements.coordinates)
        position = coordinates.pop(encoding.packed_axis)
        if encoding.is_interleaved:
            position = stored_position(position)
        are_pairs = _are_pairs(position, [*coordinates, elements.wanted], distribution.slots)
        coordinates = list(elements.coordinates)
        coordinates[encoding.packed_axis] = position // 2
        if are_pairs:
            pairs = fetch.load_runs(access_at(codes, coordinates, distribution.slots, elements.wanted), 2)
            return lambda: view_as(lang.unpack(pairs, encoding.code_dtype), distribution)
        own_byte = fetch.read(codes, elements._replace(coordinates=tuple(coordinates)))
        shift = fetch.index(position % 2 * 4, I32)
        return lambda: lang.bitcast(lang.cast_tile((own_byte() >> shift()) & 15, U4), encoding.code_dtype)

    def _fetch_of_blocks(self, fetch: Fetch, view: lang.TensorView, elements: Elements, wanted: Index) -> Later:
        *batch, row, column = elements.coordinates
        coordinates = (*batch, row // self.encoding.block[0], column // self.encoding.block[1])
        return fetch.read(view, Elements(coordinates, wanted, elements.distribution), F32)

    def fetch(self, fetch: Fetch, elements: Elements) -> Later:
        # A scale is masked only by its own array's ends, so that all the slots of a block share one load.
        if self.gives in ("scales", "zeros"):
            of_blocks = self.scales if self.gives == "scales" else self.zeros
            assert of_blocks is not None
            return self._fetch_of_blocks(fetch, of_blocks, elements, 1)
        codes = self._fetch_codes(fetch, elements)
        zeros = self.zeros and self._fetch_of_blocks(fetch, _unmasked(self.zeros), elements, elements.wanted)
        scales = self._fetch_of_blocks(fetch, self.scales, elements, 1) if self.gives == "elements" else None

        def compute() -> lang.Tile:
            encoding = self.encoding
            is_bare = not (zeros or scales or encoding.zero or encoding.decode)
            if is_bare and encoding.code_dtype in (I4, U4) and self.dtype in (F16, BF16):
                return codes()  # which are widened in pairs
            value = encoding.decoded(codes(), self.tables)
            if zeros or encoding.zero:
                value = value - (zeros() if zeros else encoding.zero)
            return value * scales() if scales else value

        return compute


def quantized_view(
    name: str,
    encoding: Encoding,
    codes: lang.TensorView,
    scales: lang.TensorView,
    zeros: lang.TensorView | None,
    tables: Mapping[str, lang.TensorView],
) -> lang.TensorView:
    tags = tags_like(codes)
    source = QuantizedSource(tags=tags, encoding=encoding, codes=codes, scales=scales, zeros=zeros, tables=tables)
    stand_in = attrs.evolve(tensor_of(codes), name=name, dtype=F32, alignment=16)
    return derived_view(source, encoding.shape_of(codes.shape), stand_in)
