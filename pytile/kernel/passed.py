"""Takes apart what a caller passed: the descriptions that an operator binds, and the data that feeds the kernel."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import NamedTuple, SupportsFloat, cast

import numpy as np

from pytile.core import dtypes
from pytile.core.checks import is_int, plain
from pytile.core.errors import SpecError
from pytile.kernel.arguments import NUMBER, Arguments, Constant, Described
from pytile.kernel.binding import MAX_SIZE
from pytile.kernel.names import ListItem, part_name
from pytile.kernel.operator import OperatorBase
from pytile.kernel.wrappers import Wrapped, Wrapper
from pytile.runtime.adapters import library_owning
from pytile.runtime.arrays import ArrayLayout, Library, Location, Place, TensorSpec, is_size

_FLOAT32_LIMIT = float.fromhex("0x1.ffffffp127")  # from here on, float32 rounds to infinity
EXACT_INTEGERS = range(-(2**63), 2**64)


class PassedArray(NamedTuple):
    array: object
    library: Library[object]
    layout: ArrayLayout
    location: Location


def kernel_number(value: SupportsFloat) -> float:
    """One that can be packed as a float32."""
    number = float(value)
    return math.copysign(math.inf, number) if abs(number) >= _FLOAT32_LIMIT else number


def as_constant(value: object) -> Constant:
    value = plain(value)
    return Constant(value, repr(value))


def passed_array(name: str, array: object) -> PassedArray | None:
    library = library_owning(array)
    return PassedArray(array, library, *library.describe(name, array)) if library else None


def by_name(operator: OperatorBase, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    who, names = operator.kernel_name, operator.operand_names
    if len(args) > len(names):
        raise SpecError(f"{who} takes {', '.join(names)} by position, but got {len(args)}; pass the rest as keywords.")
    for name in names[: len(args)]:
        if name in kwargs:
            raise SpecError(f"{who} got {name!r} both by position and as a keyword; pass it once.")
    return {**dict(zip(names, args)), **kwargs}


class _Describer:
    """Subclasses say what becomes of an array and of a number."""

    def __init__(self, operator: OperatorBase, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.values = by_name(operator, args, kwargs)
        self.array_names: list[str] = []  # with those of TensorSpecs, and of the items of lists
        self.number_names: list[str] = []
        described: dict[str, Described] = {}
        constant_names, integer_names, exact_names = (
            operator.constant_names,
            operator.integer_names,
            operator.exact_names,
        )
        for name, value in self.values.items():
            if name in constant_names and not library_owning(value):
                described[name] = self._constant(name, value)
            elif value is None:  # as good as leaving it out
                continue
            elif name in integer_names:
                described[name] = self._integers(name, value)
            elif name in exact_names and is_size(value):
                described[name] = self._exact_integer(name, cast(int, value))
            else:
                described[name] = self._data(name, value)
        self.arguments = Arguments(operator.kernel_name, described)

    def _constant(self, name: str, value: object) -> Constant:
        constant = as_constant(value)
        try:
            hash(constant)
        except TypeError:
            raise SpecError(
                f"{name}={constant} is a constant, so it must be hashable; pass a number or a tuple."
            ) from None
        return constant

    def _integers(self, name: str, value: object) -> Described:
        if library_owning(value):
            raise SpecError(f"{name} is an array, but it is marked as integer; pass a Python value.")
        if isinstance(value, list | tuple):
            return [self._integers(ListItem(name, position), item) for position, item in enumerate(value)]
        return self._integer(name, value)

    def _data(self, name: str, value: object) -> Described:
        if library := library_owning(value):
            self.array_names.append(name)
            return self._array(name, value, library)
        if isinstance(value, TensorSpec):
            self.array_names.append(name)
            return self._stand_in(name, value)
        if isinstance(value, Wrapper):
            parts = {part: self._data(part_name(name, part), array) for part, array in value.arrays.items()}
            return Wrapped(value.form, cast("dict[str, ArrayLayout]", parts))
        if isinstance(value, list | tuple):
            return [self._data(ListItem(name, position), item) for position, item in enumerate(value)]
        if not self._take_number(name, value):
            raise SpecError(
                f"{name} is a {type(value).__name__}; pass a NumPy array, a tensor or a real number. Other values have "
                "to be declared, by pt.Const or in an operator's constant_names."
            )
        self.number_names.append(name)
        return NUMBER

    def _integer(self, name: str, value: object) -> int:
        if not is_int(value) or abs(int(value)) > MAX_SIZE:
            raise SpecError(f"{name}={value!r}, but it must be an int between ±{MAX_SIZE}.")
        return int(value)

    def _exact_integer(self, name: str, value: int) -> int:
        if int(value) not in EXACT_INTEGERS:
            raise SpecError(f"{name}={value}, but an int may have 64 bits at most.")
        return int(value)

    def _stand_in(self, name: str, spec: TensorSpec) -> ArrayLayout:
        return ArrayLayout.of(spec)

    def _array(self, name: str, array: object, library: Library[object]) -> ArrayLayout:
        raise NotImplementedError

    def _take_number(self, name: str, value: object) -> bool:
        raise NotImplementedError


def _is_number(value: object) -> bool:
    return isinstance(value, Real | np.bool_) or (isinstance(value, np.generic) and dtypes.is_float(value.dtype))


class Outlined(_Describer):
    """Descriptions alone. Arrays need have no memory, and sizes and numbers may be PyTorch's symbolic ones."""

    def _integer(self, name: str, value: object) -> int:
        return cast(int, value) if is_size(value) and not is_int(value) else super()._integer(name, value)

    def _exact_integer(self, name: str, value: int) -> int:
        return super()._exact_integer(name, value) if is_int(value) else value

    def _array(self, name: str, array: object, library: Library[object]) -> ArrayLayout:
        return library.outline(name, array)

    def _take_number(self, name: str, value: object) -> bool:
        return _is_number(value) or type(value).__name__ in ("SymInt", "SymFloat", "SymBool")


class Passed(_Describer):
    """Descriptions, and the arrays and numbers themselves, by name."""

    def __init__(self, operator: OperatorBase, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        self.arrays: dict[str, PassedArray] = {}
        self.numbers: dict[str, float] = {}
        self.stand_ins: dict[str, ArrayLayout] = {}
        super().__init__(operator, args, kwargs)
        self.place = self._common_place()

    @property
    def layouts(self) -> dict[str, ArrayLayout]:
        return {name: array.layout for name, array in self.arrays.items()} | self.stand_ins

    def require_data(self) -> None:
        for name in self.stand_ins:
            raise SpecError(f"{name} is a TensorSpec, which holds no data; only `plan` takes one.")

    def current_stream(self) -> int:
        return next(iter(self.arrays.values())).library.current_stream(self.place[1]) if self.place else 0

    def borrow(self, stream: int) -> None:
        """Makes the stream wait until the arrays are ready, if they are on a GPU."""
        for each in self.arrays.values():
            if self.place:
                each.library.borrow(each.array, self.place[0], stream)

    def _stand_in(self, name: str, spec: TensorSpec) -> ArrayLayout:
        shape, strides, dtype, _ = ArrayLayout.of(spec)
        self.stand_ins[name] = ArrayLayout(tuple(map(int, shape)), tuple(map(int, strides)), dtype)  # not symbolic
        return self.stand_ins[name]

    def _array(self, name: str, array: object, library: Library[object]) -> ArrayLayout:
        layout, location = library.describe(name, array)
        if not location.address and not layout.is_empty:
            raise SpecError(f"{name} has no memory, as with PyTorch's fake and lazy zero tensors; pass a real array.")
        self.arrays[name] = PassedArray(array, library, layout, location)
        return layout

    def _take_number(self, name: str, value: object) -> bool:
        if _is_number(value):
            self.numbers[name] = kernel_number(cast(SupportsFloat, value))
        return name in self.numbers

    def _common_place(self) -> Place:
        firsts: dict[Place, str] = {}
        for name, array in self.arrays.items():
            firsts.setdefault(array.location.place, name)
        if len(firsts) > 1:
            where = " and ".join(f"{name} is on {spelt_place(place)}" for place, name in firsts.items())
            raise SpecError(f"{where}; move all the arrays to one device.")
        return next(iter(firsts), None)


def spelt_place(place: Place) -> str:
    return f"GPU {place[1]}" if place else "the host"
