"""A call's arguments as an op takes them: lists of tensors and of numbers, and a form that says how to put them back.

torch.compile traces `take_apart`.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple, TypeAlias, cast

from torch import SymFloat, SymInt, Tensor

from pytile.core.errors import SpecError
from pytile.kernel.names import ListItem, Part
from pytile.kernel.paged import Paged
from pytile.kernel.wrappers import Gathered, PerGroup, Wrapper, outline_of
from pytile.quantization.form import SpeltForm, form_spelt

# A kind, such as "tensor" or "list", and then whatever that kind needs. It holds only strings, so it can be spelt out.
Form: TypeAlias = "tuple[str, *tuple[Form | str, ...]]"
Forms: TypeAlias = "tuple[tuple[str, Form], ...]"  # by the arguments' names


class Flat(NamedTuple):
    tensors: list[Tensor]
    floats: list[float]
    integers: list[int]


def _form_of(name: str, value: object, flat: Flat) -> Form:
    if isinstance(value, Tensor):
        flat.tensors.append(value)
        return ("tensor",)
    if isinstance(value, bool):
        return ("true",) if value else ("false",)
    if isinstance(value, (int, SymInt, Integral)):
        flat.integers.append(value if isinstance(value, (int, SymInt)) else int(value))
        return ("integer",)
    if isinstance(value, (float, SymFloat, Real)):
        flat.floats.append(value if isinstance(value, (float, SymFloat)) else float(value))
        return ("float",)
    if isinstance(value, (list, tuple)):
        return ("list", *[_form_of(name, item, flat) for item in value])
    if isinstance(value, Gathered):
        return "gathered", _form_of(name, value.array, flat), _form_of(name, value.rows, flat)
    if isinstance(value, PerGroup):
        return "per group", _form_of(name, value.array, flat)
    if isinstance(value, Paged):
        return "paged", _form_of(name, value.pages, flat), _form_of(name, value.table, flat)
    if isinstance(value, Wrapper) and isinstance(value.form, SpeltForm):
        for array in value.arrays.values():
            _form_of(name, array, flat)
        return ("quantized", *[value.form.spelling, *value.arrays])
    raise SpecError(f"pytile.torch takes tensors, not {type(value).__name__}; convert {name} with torch.as_tensor.")


def take_apart(arguments: Mapping[str, object]) -> tuple[Forms, Flat]:
    flat = Flat([], [], [])
    return tuple([(name, _form_of(name, value, flat)) for name, value in arguments.items()]), flat


def _value_of(form: Form, tensors: Iterator[Tensor], floats: Iterator[float], integers: Iterator[int]) -> object:
    kind, *rest = form
    if kind == "tensor":
        return next(tensors)
    if kind in ("true", "false"):
        return kind == "true"
    if kind in ("float", "integer"):
        return next(floats if kind == "float" else integers)
    if kind == "quantized":
        spelling, *parts = cast(list[str], rest)
        matrix = Wrapper()
        matrix.form, matrix.arrays = form_spelt(spelling), {part: next(tensors) for part in parts}
        return matrix
    items = [_value_of(cast(Form, each), tensors, floats, integers) for each in rest]
    if kind == "list":
        return items
    return {"gathered": Gathered, "per group": PerGroup, "paged": Paged}[kind](*items)


def put_together(forms: Forms, flat: Flat) -> dict[str, Tensor]:
    tensors, floats, integers = iter(flat.tensors), iter(flat.floats), iter(flat.integers)
    return {name: _value_of(form, tensors, floats, integers) for name, form in forms}


def _tensor_names(name: str, form: Form) -> list[str]:
    kind, *rest = form
    inner = cast(list[Form], rest)
    if kind == "list":
        return [each for at, item in enumerate(inner) for each in _tensor_names(ListItem(name, at), item)]
    if kind == "gathered":
        return [*_tensor_names(name, inner[0]), Part(name, "rows")]
    if kind == "paged":
        return [Part(name, "pages"), Part(name, "table")]
    if kind == "quantized":
        return [Part(name, cast(str, part)) for part in rest[1:]]
    return [name] if kind in ("tensor", "per group") else []


@functools.lru_cache(maxsize=1024)
def name_tensors(forms: Forms) -> tuple[str, ...]:
    """The array in a `Gathered` or a `PerGroup` has the argument's own name. A wrapper's others are `Part`s."""
    return tuple(each for name, form in forms for each in _tensor_names(name, form))


def by_item(arguments: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With each list's items in its place, under their own names."""
    items: dict[str, Tensor] = {}
    for name, value in arguments.items():
        if isinstance(value, Sequence):
            items |= by_item({ListItem(name, position): item for position, item in enumerate(value)})
        else:
            items[name] = value
    return items


def shape_of(array: Tensor | Wrapper) -> Sequence[int]:
    if isinstance(array, Tensor):
        return array.shape
    return array.form.describe({part: outline_of(part, each) for part, each in array.arrays.items()}).shape
