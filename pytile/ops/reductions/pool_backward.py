"""The gradient of a pooling. For a maximum, a first launch finds which tap has won in each window."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

import pytile as pt
from pytile import lang
from pytile.ops.dtypes import is_float
from pytile.ops.reductions.pool_fields import Geometry, PoolFields, geometry_of
from pytile.ops.reductions.pool_reference import pool_gradient
from pytile.ops.reductions.pool_spreading import spread_gradient
from pytile.ops.reductions.pool_windows import WindowReduction, choose_window_fields


@attrs.frozen(repr=False)
class PoolBackward(PoolFields):
    """Gives `dx`, by `backward(dy, x, y)` for a maximum and by `backward(dy, input_shape=x.shape)` for a mean.

    Make it by `Pool.backward()`. `y` is the forward call's result. As in PyTorch, the first of equal maxima gets the
    gradient, or the last NaN. `dx` may be passed, to be written.
    """

    operand_names = ("dy", "x", "y")
    integer_names = ("input_shape",)
    kernel_name = "pool_backward"

    def __attrs_post_init__(self) -> None:
        if self.op != "max" and self.tiling is not None:
            raise pt.SpecError(f"tiling={self.tiling}, but the gradient of a mean reduces no window; leave it out.")

    def _input(self, given: pt.Arguments) -> tuple[Sequence[int], Geometry]:
        if self.op == "max":
            x = given.array("x")
            return x.shape, self.find_geometry("x", x.shape, x)
        shape = [given.integer(item) for item in given.items_of("input_shape")]
        if any(size < 0 for size in shape):
            raise pt.SpecError(f"input_shape is {tuple(shape)}; pass the shape of x, which has no negative size.")
        return shape, self.find_geometry("input_shape", shape, given.array("dx" if "dx" in given else "dy"))

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        arrays = ["dy", "x", "y"] if self.op == "max" else ["dy"]
        given.check_names(arrays if self.op == "max" else ["dy", "input_shape"], optional=["dx"])
        shape, geometry = self._input(given)
        layouts = {name: given.array(name) for name in arrays}
        dtype = layouts.get("x", layouts["dy"]).dtype
        result_shape, views = geometry.new_array(shape[0], geometry.outputs, dtype).shape, {}
        for name, layout in layouts.items():
            if not is_float(layout.dtype):
                raise pt.SpecError(f"{name} is {layout.dtype}, and only floats have gradients; convert it.")
            if name != "x" and layout.shape != result_shape:
                raise pt.SpecError(
                    f"{name} has the shape {layout.shape}, but the result of the pooling has {result_shape}."
                )
            if name == "y" and layout.dtype != dtype:
                raise pt.SpecError(f"y is {layout.dtype} and x is {dtype}; pass the forward call's result as it is.")
            views[name] = geometry.view(layout, geometry.sizes if name == "x" else geometry.outputs)
        dx = given.result("dx", geometry.new_array(shape[0], geometry.sizes, dtype))
        views["dx"] = geometry.view(dx, geometry.sizes, is_output=True)
        return geometry.binding(shape[0], views, {"dx": dx})

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        return choose_window_fields(context) if self.op == "max" and self.tiling is None else {}

    def _find_winners(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> lang.TensorView:
        geometry, y = geometry_of(symbols), symbols.views["y"]
        taps, order = geometry.taps, geometry.memory_order
        stored = program.workspace("winners", "uint8" if taps < 256 else "int32", [y.shape[axis] for axis in order])
        winners = stored.merge(*([order.index(axis)] for axis in range(len(order))))

        def score(x: lang.Tile, is_inside: lang.Tile, tap: lang.Tile | lang.Index, y: lang.Tile) -> lang.Tile:
            """A later NaN scores higher, and so does an earlier maximum."""
            return lang.where(x != x, taps + tap, lang.where((x == y) & is_inside, taps - 1 - tap, -1))

        def tap_of(best: lang.Tile) -> lang.Tile:
            return lang.where(best >= taps, best - taps, taps - 1 - best)

        search = WindowReduction("max", geometry, symbols.views["x"], winners, tap_of, (score, y))
        search.launch(program, "pool_winners", self.tiling, auxiliary=True)
        return winners

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        winners = self._find_winners(program, symbols) if self.op == "max" else None
        spread_gradient(
            program, self.kernel_name, geometry_of(symbols), symbols.views["dy"], winners, symbols.views["dx"]
        )

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        x = np.asarray(values["x"]) if self.op == "max" else None
        return pool_gradient(self._input(given)[1], np.asarray(values["dy"]), x)
