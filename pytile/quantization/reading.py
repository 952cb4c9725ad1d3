"""How threads load the elements of a quantized matrix."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from pytile import lang
from pytile.core.dtypes import BF16, F16, F32, I4, I32, U4, DType
from pytile.core.index import Index, multiple_of, variables
from pytile.lang.placement import own_slot
from pytile.lang.registers import view_as
from pytile.lang.slicing import only_slots, pick_slots
from pytile.lang.sources import Computation, Elements, Fetch, Later, derived_view, in_runs, place_in_run, tags_like
from pytile.lang.view import access_at, tensor_of
from pytile.quantization.encoding import WORD, Encoding
from pytile.quantization.integer_codes import codes_less_zeros, is_exact_in_16_bits, nibbles_less_zeros
from pytile.quantization.preshuffling import matrix_view

# What a view gives for each element. "unscaled" is `codes - zeros`, and "elements" that times the scale.
Gives: TypeAlias = Literal["elements", "unscaled", "scales", "zeros"]


def _are_runs(position: Index, others: list[Index], slots: int, run: int) -> bool:
    """Whether each `run` of slots holds as many neighbouring codes in order, from a multiple of that on."""
    if slots % run:
        return False
    within = place_in_run(run)
    first, *rest = (in_runs(index, slots, run, within) for index in (position, *others))
    return multiple_of(first - within) % run == 0 and not any(within in variables(x) for x in (first - within, *rest))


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
    def _has_exact_differences(self) -> bool:
        """Whether integer_codes.py can give `codes - zeros`."""
        is_exact = is_exact_in_16_bits(self.encoding, self.zeros.dtype if self.zeros else None)
        return is_exact and self.gives == "unscaled" and self.dtype in (F16, BF16) and lang.target().vendor == "amd"

    @property
    def keeps_zeros(self) -> bool:
        if self.gives == "unscaled":
            return self._has_exact_differences or (self.encoding.decode is None and self.encoding.zero == 0)
        return self.gives != "elements"

    def _in_bytes(self, elements: Elements, place: Index) -> Elements:
        """The bytes that hold the packed codes at this place along their axis."""
        coordinates = list(elements.coordinates)
        coordinates[self.encoding.packed_axis or 0] = place // 2
        return elements._replace(coordinates=tuple(coordinates))

    def _load_bytes(self, fetch: Fetch, elements: Elements) -> lang.Tile | None:
        """A byte for each two slots, if a thread needs all of those that hold its codes. They stay in their order."""
        encoding, others, slots = self.encoding, list(elements.coordinates), elements.distribution.slots
        if encoding.packed_axis is None:
            return None
        position = others.pop(encoding.packed_axis)
        place, run = (position, WORD) if encoding.has_pairs_in_halves else (encoding.place_of(position), 2)
        if not _are_runs(place, [*others, elements.wanted], slots, run):
            return None
        coordinates = self._in_bytes(elements, place).coordinates
        return fetch.load_runs(access_at(_unmasked(self.codes), coordinates, slots, elements.wanted), 2)

    def _fetch_codes(self, fetch: Fetch, elements: Elements, loaded: lang.Tile | None) -> Later:
        encoding, distribution = self.encoding, elements.distribution
        code_dtype = encoding.code_dtype
        if encoding.packed_axis is None:
            return fetch.read(_unmasked(self.codes), elements)
        if loaded is not None and encoding.has_pairs_in_halves:
            slot = encoding.place_of(own_slot(distribution))
            return lambda: pick_slots(lang.unpack(loaded, code_dtype), distribution, slot)
        if loaded is not None:
            return lambda: view_as(lang.unpack(loaded, code_dtype), distribution)
        place = encoding.place_of(elements.coordinates[encoding.packed_axis])
        own_byte = fetch.read(_unmasked(self.codes), self._in_bytes(elements, place))
        shift = fetch.index(place % 2 * 4, I32)
        return lambda: lang.bitcast(lang.cast_tile((own_byte() >> shift()) & 15, U4), code_dtype)

    def _fetch_exact_differences(self, fetch: Fetch, elements: Elements) -> Later:
        """Where a code is masked its zero is too, so that their difference is 0."""
        encoding, distribution = self.encoding, elements.distribution
        loaded = self._load_bytes(fetch, elements)
        codes = self._fetch_codes(fetch, elements, loaded)
        if self.zeros:
            zeros = self._fetch_of_blocks(fetch, _unmasked(self.zeros), elements, elements.wanted)
        else:
            zeros = fetch.index(elements.wanted * int(encoding.zero), F32)

        def compute() -> lang.Tile:
            slots = only_slots(distribution, distribution.slots)
            if loaded is None or distribution.slots % WORD:
                differences = codes_less_zeros(view_as(codes(), slots), view_as(zeros(), slots), self.dtype)
            else:
                differences = nibbles_less_zeros(loaded, view_as(zeros(), slots), encoding, self.dtype)
            return view_as(differences, distribution)

        return compute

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
        if self._has_exact_differences:
            return self._fetch_exact_differences(fetch, elements)
        codes = self._fetch_codes(fetch, elements, self._load_bytes(fetch, elements))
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
    shape = encoding.shape_of(codes.shape)
    if encoding.preshuffled_axis is not None:
        codes = matrix_view(codes, encoding.preshuffled_axis)
    tags = tags_like(codes)
    source = QuantizedSource(tags=tags, encoding=encoding, codes=codes, scales=scales, zeros=zeros, tables=tables)
    stand_in = attrs.evolve(tensor_of(codes), name=name, dtype=F32, alignment=16)
    return derived_view(source, shape, stand_in)
