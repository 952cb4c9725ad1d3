"""A call's arguments as they are written on the command line, and arrays to go with them."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

import pytile as pt
from pytile.core.dtypes import BOOL, E8M0, ELEMENT_TYPES, is_float
from pytile.kernel.decorator import Kernel
from pytile.layout.transforms import packed_strides

HELP = (
    "as NAME=VALUE. An array is a dtype and sizes, as in 'a=float16[4096,1024]'; after them, .T makes it column-major, "
    "@1024,1 gives strides and ~0:10 the range of its random values. It may also be a file, as in a=a.npy. Repeat "
    "'ds[]=...' for a list. Anything else is a Python literal"
)
_ARRAY = re.compile(
    r"(?P<dtype>\w+)\[(?P<shape>[\d, ]*)\](?:(?P<transposed>\.T)|@(?P<strides>[-\d, ]+))?(?:~(?P<low>.+):(?P<high>.+))?"
)
# These count bits. To NumPy, f16 and i8 would count bytes.
_SHORT_DTYPES = {
    **{prefix + bits: f"float{bits}" for prefix in ("f", "fp") for bits in ("16", "32", "64")},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "bf16": "bfloat16",
}


class _RandomArray(NamedTuple):
    spec: pt.TensorSpec
    bounds: tuple[float, float] | None  # of its values, the upper one excluded


# ---- Reading ----


def _integers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number.strip()]


def _last_two_swapped(numbers: Sequence[int]) -> list[int]:
    return [*numbers[:-2], *reversed(numbers[-2:])]


def _random_array(written: re.Match[str]) -> _RandomArray:
    shape, strides = _integers(written["shape"]), _integers(written["strides"] or "")
    if written["transposed"]:
        strides = _last_two_swapped(packed_strides(_last_two_swapped(shape)))
    spec = pt.TensorSpec(shape, _SHORT_DTYPES.get(written["dtype"], written["dtype"]), strides or None)
    if written["low"] is None:
        return _RandomArray(spec, None)
    number: type[int | float] = float if is_float(spec.dtype) else int
    low, high = number(written["low"]), number(written["high"])
    if is_float(spec.dtype):
        most = float(ml_dtypes.finfo(spec.dtype).max)
        least = -most
    elif spec.dtype == BOOL:
        least, most = 0, 2
    else:
        least, most = int(ml_dtypes.iinfo(spec.dtype).min), int(ml_dtypes.iinfo(spec.dtype).max) + 1
    if not least <= low < high <= most:
        raise pt.SpecError(f"{written[0]!r} has no values; give a range LOW:HIGH that lies within {least}:{most}.")
    return _RandomArray(spec, (low, high))


def _stored_array(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise pt.SpecError(f"{path} cannot be read as an array: {error}. Write it with numpy.save.") from None


def _value(text: str, is_constant: bool) -> object:
    if text.endswith(".npy"):
        return _stored_array(text)
    try:
        array = _ARRAY.fullmatch(text)
        return _random_array(array) if array else ast.literal_eval(text)
    except pt.SpecError:
        raise
    except (ValueError, TypeError, SyntaxError):
        if is_constant and text.isidentifier():  # a shell takes the quotes from op="sum"
            return {"true": True, "false": False, "none": None}.get(text.lower(), text)
        raise pt.SpecError(f"{text!r} is no value; pass arguments {HELP}.") from None


def parsed(spec: pt.KernelSpec, texts: Sequence[str]) -> dict[str, object]:
    """The call's keywords, with no random array made yet."""
    found: dict[str, object] = {}
    for name, equals, text in (text.partition("=") for text in texts):
        if not equals:
            raise pt.SpecError(f"{name!r} has no value; pass arguments {HELP}.")
        is_item = name.endswith("[]")
        keyword = name.removesuffix("[]")
        value = _value(text, keyword in spec.constant_names)
        if keyword not in found:
            found[keyword] = [value] if is_item else value
        elif is_item and isinstance(items := found[keyword], list):
            items.append(value)
        else:
            raise pt.SpecError(f"{keyword!r} is given twice; pass it once, or repeat 'NAME[]=...'.")
    return found


def _with_arrays(keywords: Mapping[str, object], make: Callable[[_RandomArray], object]) -> dict[str, object]:
    def made(value: object) -> object:
        if isinstance(value, list):
            return [*map(made, value)]
        return make(value) if isinstance(value, _RandomArray) else value

    return {name: made(value) for name, value in keywords.items()}


def for_a_plan(spec: pt.KernelSpec, texts: Sequence[str]) -> dict[str, object]:
    return _with_arrays(parsed(spec, texts), lambda array: array.spec)


# ---- Making arrays ----


def _shortest_axis(keywords: Mapping[str, object]) -> int:
    """Of those that are longer than 1, or 2 if there is none."""
    values = [item for value in keywords.values() for item in (value if isinstance(value, list) else [value])]
    shapes = [value.spec.shape if isinstance(value, _RandomArray) else getattr(value, "shape", ()) for value in values]
    return min((length for shape in shapes for length in shape if length > 1), default=2)


def _random_elements(count: int, array: _RandomArray, index_limit: int, random: np.random.Generator) -> np.ndarray:
    """Random, since a GPU runs faster on zeros. Other integers than int8 may be indices, so they have a limit."""
    dtype, bounds = array.spec.dtype, array.bounds
    if dtype not in ELEMENT_TYPES:  # only a copy takes it
        return np.zeros(count, dtype)
    if is_float(dtype):
        values = random.uniform(*bounds, count) if bounds else random.standard_normal(count, np.float32)
        return (np.abs(values) if dtype == E8M0 else values).astype(dtype)  # that type has no sign
    if bounds:
        low, high = map(int, bounds)
        return random.integers(low, high, count, np.int64 if low < 0 else np.uint64).astype(dtype)
    if dtype == np.int8:
        return (30 * random.standard_normal(count, np.float32)).astype(dtype)
    most = 1 if dtype == BOOL else int(ml_dtypes.iinfo(dtype).max)
    return random.integers(0, min(index_limit, most + 1), count).astype(dtype)


def filled(spec: pt.KernelSpec, keywords: Mapping[str, object]) -> dict[str, object]:
    """With each random array made. An operator's indices may have to be in order, as offsets do, so they are all 0."""
    random = np.random.default_rng(0)
    index_limit = _shortest_axis(keywords) if isinstance(spec, Kernel) else 1

    def make(array: _RandomArray) -> np.ndarray:
        shape, dtype = array.spec.shape, array.spec.dtype
        strides = array.spec.strides or packed_strides(shape)
        reaches = [max(length - 1, 0) * stride for length, stride in zip(shape, strides)]
        memory = _random_elements(1 + sum(map(abs, reaches)), array, index_limit, random)
        first = -sum(reach for reach in reaches if reach < 0)
        return np.ndarray(shape, dtype, memory, first * dtype.itemsize, [stride * dtype.itemsize for stride in strides])

    return _with_arrays(keywords, make)
