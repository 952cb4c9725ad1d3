"""What a kernel knows of a quantized matrix, and what its arrays mean."""

import functools
from collections.abc import Callable, Iterable, Mapping

import attrs
import numpy as np

from pytile import lang
from pytile.core import dtypes
from pytile.core.dtypes import F32, FLOAT64_IN_REFERENCE, U8, DType
from pytile.core.errors import SpecError
from pytile.ir.program import Limit
from pytile.kernel.wrappers import Form, tagged_like
from pytile.lang.array_view import ArrayView
from pytile.lang.sources import gathered_along
from pytile.lang.trace import reference_mode
from pytile.lang.typed_arrays import typed
from pytile.quantization.encoding import Encoding
from pytile.quantization.reading import quantized_view
from pytile.runtime.arrays import ArrayLayout

_by_spelling: dict[str, "SpeltForm"] = {}


@attrs.frozen(kw_only=True, slots=False)  # PyTorch 2.6's compiler cannot read an inherited slot
class SpeltForm(Form):
    """A weight's form, with a string that stands for it in PyTorch's ops, which take only plain values."""

    spelling: str = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        decode = self.users_code
        spelling = repr(self) if decode is None else f"{self!r} {id(getattr(decode, '__self__', decode))}"
        object.__setattr__(self, "spelling", spelling)
        _by_spelling.setdefault(spelling, self)

    def __reduce__(self) -> tuple[Callable[[], "SpeltForm"], tuple[()]]:
        """Through the constructor, so that another process knows its spelling too."""
        given = {field.name: getattr(self, field.name) for field in attrs.fields(type(self)) if field.init}
        return functools.partial(type(self), **given), ()


class _Table(ArrayView):
    """On the host, a code that a user's table lacks is refused, where a view would give 0."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        super().__init__(array, array.dtype)
        self._name = name

    def __getitem__(self, key: object) -> np.ndarray:
        for index, length in zip(map(np.asarray, key if isinstance(key, tuple) else (key,)), self.shape):
            if len(outside := index[(index < 0) | (index >= length)]):
                raise SpecError(
                    f"a format's decode reads {self._name} at {int(outside[0])}, but it has the entries 0 to "
                    f"{length - 1}; pass a longer table or an unsigned code_dtype, or clip the index. On a GPU, that "
                    "would read 0."
                )
        return super().__getitem__(key)


@attrs.frozen(kw_only=True, cache_hash=True)
class QuantizedForm(SpeltForm):
    """Its parts are "codes", "scales", perhaps "zeros", a user's `tables`, and perhaps "positions" and "order".

    Those two are for a matrix whose `shuffled_axis` is stored in another order, so that its blocks are contiguous:
    element i lies at `positions[i]`, and place j holds element `order[j]`.
    """

    encoding: Encoding
    has_zeros: bool = False
    tables: tuple[str, ...] = ()
    shuffled_axis: int | None = None  # -1 or -2

    @property
    def title(self) -> str:
        return "pt.Quantized"

    @property
    def is_quantized(self) -> bool:
        return True

    @property
    def users_code(self) -> Callable[..., object] | None:
        return self.encoding.decode

    def describe(self, layouts: Mapping[str, ArrayLayout]) -> ArrayLayout:
        return tagged_like(self.encoding.shape_of(layouts["codes"].shape), F32, layouts["codes"])

    def _stored_type(self) -> DType:
        return U8 if self.encoding.packed_axis else self.encoding.code_dtype

    def as_stored(self, part: str, layout: ArrayLayout) -> ArrayLayout:
        return layout._replace(dtype=self._stored_type()) if part == "codes" else layout

    def make_view(self, name: str, views: Mapping[str, lang.TensorView]) -> lang.TensorView:
        zeros = views["zeros"] if self.has_zeros else None
        tables = {table: views[table] for table in self.tables}
        view = quantized_view(name, self.encoding, views["codes"], views["scales"], zeros, tables)
        if self.shuffled_axis is None:
            return view
        return gathered_along(view, views["positions"], self.shuffled_axis % len(view.shape), views["order"])

    def list_limits(self, name: str, views: Mapping[str, lang.TensorView]) -> Iterable[Limit]:
        shape = self.encoding.shape_of(views["codes"].shape)
        blocks = (*shape[:-2], *(lang.ceil_div(length, size) for length, size in zip(shape[-2:], self.encoding.block)))
        for part in ("scales", "zeros") if self.has_zeros else ("scales",):
            for needed, length in zip(blocks, views[part].shape):
                yield Limit(needed - length, 0, f"{name}.{part} is {{}} too short for its codes; set its lengths too.")
        if self.shuffled_axis is not None:
            missing = shape[self.shuffled_axis] - views["order"].shape[0]
            yield Limit(missing, 0, f"{name}.order is {{}} too short for its codes; set its length too.")

    # ---- Its meaning ----

    def codes_of(self, stored: np.ndarray) -> np.ndarray:
        """One for each element, in their own dtype. A reference gets bytes as float64."""
        encoding = self.encoding
        stored = encoding.in_plain_order(stored)
        if encoding.packed_axis is None:
            is_bytes = encoding.is_stored_as_bytes
            return stored.astype(U8).view(encoding.code_dtype) if is_bytes else stored.astype(encoding.code_dtype)
        packed = np.moveaxis(stored.astype(U8), encoding.packed_axis, -1)
        nibbles = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
        if encoding.is_interleaved or encoding.has_pairs_in_halves:
            nibbles = nibbles[..., encoding.place_of(np.arange(nibbles.shape[-1]))]
        return np.moveaxis(nibbles, -1, encoding.packed_axis).view(encoding.code_dtype)

    def _for_each_element(self, per_block: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = (np.arange(length) // size for length, size in zip(shape[-2:], self.encoding.block))
        return per_block.astype(np.float64)[..., rows, :][..., columns]

    def _decoded(self, codes: np.ndarray, values: Mapping[str, np.ndarray]) -> np.ndarray:
        plain = dtypes.convert(codes, F32)
        if self.encoding.decode is None:
            return plain
        tables = {name: _Table(name, values[name]) for name in self.tables}
        return self.encoding.decoded(typed(plain, self.encoding.code_dtype), tables)

    def decode_every_code(self, parts: Mapping[str, np.ndarray]) -> np.ndarray:
        """By their bits. A format decodes element by element, so this can stand in for it."""
        dtype = self.encoding.code_dtype
        codes = np.arange(2 ** dtypes.bit_count(dtype), dtype=U8).view(dtype)[None]
        tables = {name: parts[name] for name in self.tables}
        tables |= {
            name: table.astype(np.float64) for name, table in tables.items() if table.dtype in FLOAT64_IN_REFERENCE
        }
        with reference_mode():
            return np.asarray(self._decoded(codes, tables), F32)[0]

    def check_values(self, name: str, arrays: Mapping[str, np.ndarray], is_written: bool) -> None:
        if self.tables:
            self.decode_every_code(arrays)

    def compute(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        encoding, codes = self.encoding, self.codes_of(values["codes"])
        decoded = self._decoded(codes, values)
        matrix = np.broadcast_to(np.asarray(decoded, np.float64), codes.shape) - encoding.zero
        if self.has_zeros:
            matrix -= self._for_each_element(values["zeros"], codes.shape)
        matrix *= self._for_each_element(values["scales"], codes.shape)
        if self.shuffled_axis is not None:
            matrix = matrix.take(values["positions"].astype(np.int64), self.shuffled_axis)
        return matrix


def form_spelt(spelling: str) -> SpeltForm:
    if spelling not in _by_spelling:
        raise SpecError(f"no pt.Quantized of this process has the format {spelling}; load such a weight first.")
    return _by_spelling[spelling]
