"""A call's arguments as an operator sees them: layouts for arrays, and no data."""

import difflib
import enum
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from pytile.core import dtypes
from pytile.core.errors import SpecError
from pytile.kernel.names import ListItem, Part, is_reserved
from pytile.kernel.paged import PagedForm
from pytile.kernel.sizes import Size
from pytile.kernel.wrappers import PerGroupForm, Wrapped
from pytile.runtime.arrays import ArrayLayout, TensorSpec


class _Number(enum.Enum):
    NUMBER = "a number"

    def __repr__(self) -> str:
        return str(self.value)

    __str__ = __repr__


NUMBER = _Number.NUMBER  # stands for a float that only the kernel gets


def _with_nans_alike(value: Hashable) -> Hashable:
    """Something that equals itself, which a NaN does not."""
    if type(value) is tuple:
        return tuple(map(_with_nans_alike, value))
    if isinstance(value, float | np.generic) and dtypes.is_float(np.result_type(value)) and math.isnan(value):
        return "nan", math.copysign(1, value)
    return value


@attrs.frozen(repr=False)
class Constant:
    """A value that matters to the kernel."""

    value: Hashable = attrs.field(eq=_with_nans_alike)
    spelling: str  # tells 1 from 1.0, and 0.0 from -0.0

    def __repr__(self) -> str:
        return self.spelling


Described: TypeAlias = "ArrayLayout | Wrapped | _Number | Constant | int | list[Described]"


@attrs.frozen
class Arguments:
    """What `bind_arguments` is given. Each method refuses, with advice, an argument that is not what it asks for.

    `name in given` says whether an argument was passed; None counts as leaving it out. A name may be a `ListItem`.
    Sizes act as ints, but may be stand-ins that note what is asked of them: compute with them and compare them, and
    avoid `int(size)`, which is right but makes each new size a first call.
    """

    _who: str
    _described: Mapping[str, Described]

    def __contains__(self, name: str) -> bool:
        if isinstance(name, Part):
            return name.wrapper_name in wrappers_in(self)
        return name in self._described

    def __iter__(self) -> Iterator[str]:
        return iter(self._described)

    def _get(self, name: str) -> Described:
        if isinstance(name, ListItem) and isinstance(items := self._get(name.list_name), list):
            return items[name.position]
        if isinstance(name, Part) and isinstance(wrapped := self._get(name.wrapper_name), Wrapped):
            return wrapped.layouts[name.part]
        if name not in self._described:
            raise SpecError(f"{self._who} needs the argument {name!r}; pass {name}=... in the call.")
        return self._described[name]

    def check_names(self, required: Collection[str], optional: Collection[str] = ()) -> None:
        """Refuses a call that lacks a required argument, or has one of neither list."""
        known = [*required, *optional]
        missing = [name for name in required if name not in self]
        reasons = []
        for name in self:
            if name not in known:
                close = difflib.get_close_matches(name, missing, 1, 0.4) or difflib.get_close_matches(name, known, 1)
                advice = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}."
                reasons.append(f"{self._who} got the unexpected keyword {name!r}; {advice}")
        reasons += [f"{self._who} needs the argument {name!r}; pass {name}=... in the call." for name in missing]
        if reasons:
            raise SpecError(*reasons)

    def is_array(self, name: str) -> bool:
        """Whether it was passed as an array."""
        return isinstance(self._get(name), ArrayLayout)

    def is_number(self, name: str) -> bool:
        """Whether it was passed as a number, which the kernel gets as a float32."""
        return self._get(name) is NUMBER

    def is_integer(self, name: str) -> bool:
        """Whether it was passed as an int, under one of the operator's `integer_names` or `exact_names`."""
        return not isinstance(self._get(name), ArrayLayout | Wrapped | _Number | Constant | list)

    def is_quantized(self, name: str) -> bool:
        """Whether it was passed as a `pt.Quantized`, or as gathered rows of one."""
        return isinstance(value := self._get(name), Wrapped) and value.form.is_quantized

    def is_paged(self, name: str) -> bool:
        """Whether it was passed as a `pt.Paged`."""
        return isinstance(value := self._get(name), Wrapped) and isinstance(value.form, PagedForm)

    def parts_of(self, name: str) -> tuple[str, str]:
        """The names of the pages and of the table of a `pt.Paged`, which serve wherever an argument's name does."""
        if not self.is_paged(name):
            raise SpecError(f"{name} is {_spelt(self._get(name))}, but it must be a pt.Paged(pages, table).")
        return Part(name, "pages"), Part(name, "table")

    def is_list(self, name: str) -> bool:
        """Whether it was passed as a list or a tuple."""
        return isinstance(self._get(name), list)

    def items_of(self, name: str) -> list[ListItem]:
        """The names of a list's items."""
        items = self._get(name)
        if not isinstance(items, list):
            raise SpecError(f"{name} is {_spelt(items)}, but it must be a list, as in {name}=[first, second].")
        return [ListItem(name, position) for position in range(len(items))]

    def array(self, name: str, *, any_dtype: bool = False, wrapped: bool = False) -> ArrayLayout:
        """An array's layout. Its dtype is one that tiles can hold, unless `any_dtype`.

        With `wrapped`, it may be a `pt.Gathered`, or a `pt.Quantized`, which counts as float32. The strides then only
        name its axes, so a `View` may reorder and broadcast those, and `lang.load_tile` gives its elements.
        """
        layout = self._get(name)
        if isinstance(layout, Wrapped):
            if not wrapped or isinstance(layout.form, PerGroupForm | PagedForm):
                raise SpecError(f"{name} is {_spelt(layout)}, which {self._who} does not take there; {_cure(layout)}.")
            layout = layout.form.describe(layout.layouts)
        if not isinstance(layout, ArrayLayout):
            raise SpecError(f"{name} is {_spelt(layout)}, but it must be an array; pass a NumPy array or a tensor.")
        if not any_dtype and layout.dtype not in dtypes.ELEMENT_TYPES:
            raise SpecError(f"{name} has the dtype {layout.dtype}, which kernels cannot hold; convert it to float32.")
        return layout

    def output(self, name: str, shape: Sequence[int], *, any_dtype: bool = False, wrapped: bool = False) -> ArrayLayout:
        """The layout of an array that the caller passed to be written, which must have this shape."""
        layout = self.array(name, any_dtype=any_dtype, wrapped=wrapped)
        if layout.shape != tuple(shape):
            raise SpecError(
                f"{name} has the shape {layout.shape}, but the result has {tuple(shape)}; pass one of that shape."
            )
        return layout

    def result(self, name: str, spec: TensorSpec) -> ArrayLayout:
        """The layout of a result: the caller's array, with the spec's shape and dtype, or else that of a new one."""
        if name not in self:
            return ArrayLayout.of(spec)
        layout = self.output(name, spec.shape, any_dtype=True)
        if layout.dtype != spec.dtype:
            raise SpecError(f"{name} is {layout.dtype}, but the result is {spec.dtype}; pass one of that dtype.")
        return layout

    def integer(self, name: str) -> int:
        """An argument that the operator lists in `integer_names`, or an item of one."""
        value = self._get(name)
        if isinstance(value, ArrayLayout | Wrapped | _Number | Constant | list):
            advice = " The operator must list it in integer_names." if value is NUMBER else ""
            raise SpecError(f"{name} is {_spelt(value)}, but it must be an int.{advice}")
        return value

    def constant(self, name: str) -> Hashable:
        """An argument that the operator lists in `constant_names`. Lists have become tuples."""
        value = self._get(name)
        if not isinstance(value, Constant):
            raise SpecError(f"{name} is {_spelt(value)}, but it is marked as constant; pass a Python value.")
        return value.value

    @staticmethod
    def specialize(size: int) -> int:
        """A size that the kernel is specialised on. Unlike `int(size)`, it leaves PyTorch's symbolic ints symbolic."""
        return int(size) if isinstance(size, Size) else size

    @staticmethod
    def is_reserved(name: str) -> bool:
        """Whether calls use this keyword themselves, so that a function in a field may not ask for it."""
        return is_reserved(name)

    def renamed(self, names: Mapping[str, str | Sequence[str]]) -> "Arguments":
        """The arguments of a part of the call, as `{"a": ListItem("a", 2)}` gives; several names make a list."""
        described = {
            new: self._get(old) if isinstance(old, str) else [self._get(item) for item in old]
            for new, old in names.items()
        }
        return Arguments(self._who, described)


def described_in(arguments: Arguments) -> Mapping[str, Described]:
    return arguments._described


def _wrappers_among(described: Mapping[str, Described]) -> Iterator[tuple[str, Wrapped]]:
    for name, value in described.items():
        if isinstance(value, Wrapped):
            yield name, value
        elif isinstance(value, list):
            yield from _wrappers_among({ListItem(name, position): item for position, item in enumerate(value)})


def wrappers_in(arguments: Arguments) -> dict[str, Wrapped]:
    """Those in lists too."""
    return dict(_wrappers_among(arguments._described))


def per_group_layout(arguments: Arguments, name: str) -> ArrayLayout | None:
    """None unless the argument is a `PerGroup`."""
    value = arguments._get(name)
    return value.layouts[""] if isinstance(value, Wrapped) and isinstance(value.form, PerGroupForm) else None


def _cure(wrapped: Wrapped) -> str:
    if isinstance(wrapped.form, PerGroupForm):
        return "it is for the epilogue of a GroupedGemm with offsets"
    if isinstance(wrapped.form, PagedForm):
        return "pass a plain array, with each sequence's pages copied side by side"
    if wrapped.is_preshuffled:
        return "pass its unshuffle()"
    return "pass its dequantize()" if wrapped.form.is_quantized else "pass a copy, array[rows]"


def _spelt(value: Described) -> str:
    if isinstance(value, Wrapped):
        return f"a {value.form.title}"
    if isinstance(value, ArrayLayout):
        return "an array"
    return "a list" if isinstance(value, list) else str(value)
