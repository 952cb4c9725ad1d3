"""Max and average pooling."""

from collections.abc import Mapping

import attrs
import numpy as np

import pytile as pt
from pytile.ops.dtypes import is_float
from pytile.ops.reductions.pool_backward import PoolBackward
from pytile.ops.reductions.pool_fields import PoolFields, geometry_of
from pytile.ops.reductions.pool_reference import pool
from pytile.ops.reductions.pool_windows import WindowReduction, choose_window_fields


@attrs.frozen(repr=False)
class Pool(PoolFields):
    """`pool(x)` is the "max" or the "mean" (or "avg") of each `window` of `x[N, C, *space]`, in 1-D to 3-D.

    `padding`, `dilation` and `axes` are the convolutions', and `stride` is by default the window. As in PyTorch,
    padding never wins a maximum, and counts as zeros in a mean. The result is channels-last in memory if `x` is.
    """

    operand_names = ("x",)
    kernel_name = "pool"

    def backward(self) -> PoolBackward:
        """The spec for the gradient of `x`."""
        shared = {name: getattr(self, name) for name in ("stride", "padding", "dilation", "axes", "target")}
        return PoolBackward(self.op, self.window, **shared)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["x"], optional=["out"])
        x = given.array("x")
        if self.op != "max" and not is_float(x.dtype):
            raise pt.SpecError(f"x is {x.dtype}, and a mean takes floats; convert it, as to float32.")
        geometry = self.find_geometry("x", x.shape, x)
        out = given.result("out", geometry.new_array(x.shape[0], geometry.outputs, x.dtype))
        views = {"x": geometry.view(x, geometry.sizes), "out": geometry.view(out, geometry.outputs, is_output=True)}
        return geometry.binding(x.shape[0], views, {"out": out})

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        return choose_window_fields(context) if self.tiling is None else {}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        geometry = geometry_of(symbols)
        reduction = WindowReduction("max", geometry, symbols.views["x"], symbols.views["out"])
        if self.op != "max":
            reduction = reduction._replace(op="sum", finish=lambda total: total * (1 / geometry.taps))
        reduction.launch(program, self.kernel_name, self.tiling)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        x = given.array("x")
        return pool(self.op, self.find_geometry("x", x.shape, x), np.asarray(values["x"]))
