"""Checks the arguments of a layer of experts, and says how its kernels see them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops.moe.flat_axes import bind_flat_axes

OPERANDS = ("x", "w_up", "w_down", "ids", "weights")
BIASES = ("bias_up", "bias_down")
_DTYPES = (np.dtype("float32"), np.dtype("float16"), np.dtype(pt.bfloat16))


class Widths(NamedTuple):
    """The sizes that the kernels are specialised on."""

    experts: int
    hidden: int
    intermediate: int
    top_k: int


def _require_float(name: str, layout: pt.ArrayLayout) -> None:
    if lang.arithmetic_type(layout.dtype).kind != "f":
        raise pt.SpecError(f"{name} is {layout.dtype}; convert it to a float type, such as float32.")


def _check_dtypes(given: pt.Arguments, arrays: Mapping[str, pt.ArrayLayout]) -> None:
    dtype = arrays["x"].dtype
    if dtype not in _DTYPES:
        raise pt.SpecError(f"x is {dtype}; convert it to float32, float16 or bfloat16.")
    for name in ("w_up", "w_down"):
        if not given.is_quantized(name) and arrays[name].dtype != dtype:
            raise pt.SpecError(
                f"x is {dtype} and {name} is {arrays[name].dtype}; convert one, or pass codes as a pt.Quantized."
            )
    if arrays["ids"].dtype not in (np.int32, np.int64):
        raise pt.SpecError(f"ids is {arrays['ids'].dtype}; pass int32 or int64, and the weights after the ids.")
    _require_float("weights", arrays["weights"])


def _check_routing(x: pt.ArrayLayout, ids: pt.ArrayLayout, weights: pt.ArrayLayout) -> None:
    if not x.shape or len(ids.shape) != len(x.shape) or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise pt.SpecError(
            f"x has the shape {x.shape}, ids {ids.shape} and weights {weights.shape}; they must be [..., H], [..., k] "
            "and [..., k], with the same leading axes."
        )


def _check_weights(hidden: int, up: Sequence[int], down: Sequence[int]) -> None:
    def agree(up: Sequence[int], down: Sequence[int]) -> bool:
        return up[0] == down[0] and up[1] == 2 * down[2] and up[2] == hidden and down[1] == hidden

    def turned(shape: Sequence[int]) -> Sequence[int]:
        return shape[0], shape[2], shape[1]

    advice = ""
    if len(up) == 3 and len(down) == 3:
        if agree(up, down):
            return
        if agree(turned(up), down):
            advice = " w_up seems to be transposed; pass w_up.mT."
        elif agree(up, turned(down)):
            advice = " w_down seems to be transposed; pass w_down.mT."
        elif agree(turned(up), turned(down)):
            advice = " Both seem to be transposed; pass w_up.mT and w_down.mT."
    raise pt.SpecError(
        f"w_up has the shape {up} and w_down {down}, but they must be [E, 2I, H] and [E, H, I], where x gives "
        f"H = {hidden}.{advice}"
    )


def _bind_bias(given: pt.Arguments, name: str, shape: tuple[int, int]) -> pt.View:
    bias = given.array(name)
    _require_float(name, bias)
    if bias.shape != shape:
        raise pt.SpecError(f"{name} has the shape {bias.shape}; pass {shape}, a row for each expert.")
    return pt.View(bias, shape)


def bind_numbers(given: pt.Arguments, keywords: Sequence[ep.Keyword]) -> list[str]:
    """The names of the activation's further parameters that the call gives."""
    names = [keyword.name for keyword in keywords if keyword.name in given]
    for name in names:
        if not given.is_number(name):
            raise pt.SpecError(f"{name} is a parameter of the activation, and those are numbers; pass float({name}).")
    return names


def bind_layer(given: pt.Arguments, keywords: Sequence[ep.Keyword]) -> pt.Binding:
    """`keywords` are the activation's. The binding's constants are its `Widths`."""
    # 1. Names, dtypes and shapes.
    required = [keyword.name for keyword in keywords if not keyword.optional]
    given.check_names([*OPERANDS, *required], ["out", *BIASES, *(each.name for each in keywords if each.optional)])
    arrays = {name: given.array(name, wrapped=name.startswith("w_")) for name in OPERANDS}
    _check_dtypes(given, arrays)
    x, w_up, w_down, ids, weights = arrays.values()
    _check_routing(x, ids, weights)
    _check_weights(x.shape[-1], w_up.shape, w_down.shape)
    widths = Widths(*map(given.specialize, (*w_down.shape, ids.shape[-1])))
    if 0 in widths:
        raise pt.SpecError(f"w_down has the shape {w_down.shape} and ids {ids.shape}; only the tokens may be none.")
    experts, hidden, intermediate, top_k = widths

    # 2. The arrays that have a row for each token.
    out = given.result("out", pt.TensorSpec(x.shape, x.dtype))
    by_token = {"x": (x, hidden), "ids": (ids, top_k), "weights": (weights, top_k), "out": (out, hidden)}
    sizes, strides = bind_flat_axes("tokens", x.shape[:-1], [layout for layout, _ in by_token.values()])
    views = {
        name: pt.View(layout, [*sizes, width], [*own, layout.used_strides[-1]], "output" if name == "out" else "input")
        for (name, (layout, width)), own in zip(by_token.items(), strides)
    }

    # 3. The experts' own.
    views["w_up"] = pt.View(w_up, [experts, 2 * intermediate, hidden])
    views["w_down"] = pt.View(w_down, [experts, hidden, intermediate])
    for name, width in zip(BIASES, (2 * intermediate, hidden)):
        if name in given:
            views[name] = _bind_bias(given, name, (experts, width))
    return pt.Binding(sizes, views, {"out": out}, bind_numbers(given, keywords), widths, in_place=[("x", "out")])
