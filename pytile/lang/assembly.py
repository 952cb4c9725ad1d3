"""Instructions that the language lacks, given as text for the compiler and as a function for the simulator."""

import re
from collections.abc import Callable, Mapping
from typing import overload

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DTypeLike
from pytile.core.origin import here, refuse
from pytile.ir import ops
from pytile.ir.steps import AssemblyStep, apply_meaning
from pytile.ir.values import Slot, counted, slot_variable
from pytile.lang.promotion import type_of
from pytile.lang.recording import recorded
from pytile.lang.registers import own_element, register_of
from pytile.lang.tile import Tile, Value, ValueOrArray, as_value, largest_distribution, with_dtype
from pytile.lang.trace import emit, kernel
from pytile.lang.typed_arrays import are_arrays, as_result, elements_of
from pytile.targets.target import FAMILY_OF

_KEYS = ("amd", "nvidia", *FAMILY_OF)


def _check_texts(texts: object, operands: int) -> None:
    if not isinstance(texts, Mapping) or not texts:
        refuse(f"lang.inline_asm has texts={texts!r}; give a dict, as in {{'nvidia': 'popc.b32 %0, %1;'}}.")
    for key, text in texts.items():
        if key not in _KEYS:
            refuse(f"lang.inline_asm has a text for {key!r}, which is none of {', '.join(_KEYS)}.")
        if not isinstance(text, str) or not re.fullmatch(r"[ -~\t\n]*", text):
            refuse(f"the text for {key} is {text!r}, but it must be a string of printable ASCII.")
        named = {int(number) for number in re.findall(r"%%|%(\d+)", text) if number}
        if 0 not in named or max(named) > operands:
            refuse(
                f"the text for {key} is {text!r}, but it must name the result as %0, and its {operands} operands from "
                "%1 on."
            )


def _text_for_target(texts: Mapping[str, str]) -> str:
    target = kernel().target
    text = texts.get(target.name) or texts.get(target.vendor)
    if text is None:
        refuse(
            f"lang.inline_asm has texts for {', '.join(texts)}, but none for {target.name}; add one under "
            f"{target.name!r} or {target.vendor!r}, or choose another way by lang.target()."
        )
    return text


@overload
def inline_asm(  # type: ignore[overload-overlap]  # numbers alone give a tile in a kernel, and an array outside
    texts: Mapping[str, str], meaning: Callable[..., object], *tiles: Value, dtype: DTypeLike
) -> Tile: ...
@overload
def inline_asm(
    texts: Mapping[str, str], meaning: Callable[..., object], *tiles: np.ndarray | float, dtype: DTypeLike
) -> np.ndarray: ...
@recorded
def inline_asm(
    texts: Mapping[str, str], meaning: Callable[..., object], *tiles: ValueOrArray, dtype: DTypeLike
) -> ValueOrArray:
    """A tile of `dtype`, each element of which some assembly computes from the elements of `tiles`.

    `texts` maps "amd", "nvidia" or an architecture to its text, in which %0 is the result and %1 the first tile.
    `meaning` computes the same from NumPy arrays of the tiles' dtypes, for the simulator and the reference.
    """
    _check_texts(texts, len(tiles))
    if not callable(meaning) or not tiles:
        refuse("lang.inline_asm takes the texts, then the NumPy function that means the same, then one or more tiles.")
    dtype = dtypes.element_type(dtype)
    if are_arrays(*tiles):
        return as_result(apply_meaning(meaning, [elements_of(tile) for tile in tiles], dtype, here()))
    text = _text_for_target(texts)
    given = [with_dtype(as_value(tile), type_of(tile)) for tile in tiles]
    result = Tile(dtype, largest_distribution(given), "asm")
    register = register_of(result)
    operands = tuple(own_element(tile, result.distribution) for tile in given)
    own = Slot(register, counted(slot_variable(register.slots)))
    emit(ops.Compute, register.slots, (AssemblyStep(own, "inline_asm", operands, here(kernel().part), text, meaning),))
    return result
