"""`Softmax` and its gradient."""

import math
from collections.abc import Mapping

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.rows.binding import RowBinder
from pytile.ops.rows.defaults import Needs
from pytile.ops.rows.launches import Finish, RowKernel, Terms, trace_rows
from pytile.ops.rows.operator import RowOperator, are_names, check_gradients, refuse_arrays
from pytile.ops.rows.piece import Piece
from pytile.ops.rows.summaries import Asking, exponentials_of, finite_peak, sums_of


def log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@attrs.frozen(kw_only=True, repr=False)
class Softmax(RowOperator):
    """`softmax(x)` gives the softmax along the last axis, or with `log` its logarithm. `out` may be `x` itself.

    As in PyTorch, a row that has only -inf, or has +inf or NaN, gives NaN throughout.
    """

    log: bool = attrs.field(default=False, converter=fields.plain, validator=fields.flag)

    operand_names = held_names = ("x",)
    kernel_name = "softmax"

    def backward(self, *arrays: object, **changes: object) -> "SoftmaxBackward":
        """The spec that gives the gradient of x from `(out, d_out)`. `changes` are its fields."""
        refuse_arrays(arrays, "y, d_out")
        return SoftmaxBackward(log=self.log, target=self.target).replace(**changes)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(["x"], optional=["out"])
        binder = RowBinder(given, "x")
        binder.result("out", binder.dtype)
        return binder.binding(in_place=[("x", "out")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        return Needs(self.count_held_bytes(symbols), registers=1)

    def _trace_piece(self, piece: Piece) -> Asking[Finish]:
        def x(chunk: Piece) -> lang.Tile:
            return chunk.padded_with(-math.inf, chunk.load("x"))

        peak, total = yield exponentials_of(piece, x)
        shift, scale = finite_peak(peak), lang.log(total) if self.log else lang.reciprocal(total)

        def finish(chunk: Piece) -> Terms:
            shifted = chunk.padded_again(-math.inf, chunk.load("x")) - shift
            return {"out": shifted - scale if self.log else lang.exp(shifted) * scale}

        return finish

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        kernel = RowKernel(self.kernel_name, self._trace_piece, self.held_names, questions=1)
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        logarithms = log_softmax(np.asarray(values["x"], np.float64))
        return logarithms if self.log else np.exp(logarithms)


@attrs.frozen(kw_only=True, repr=False)
class SoftmaxBackward(RowOperator):
    """`backward(y, d_out)` gives the gradient of x, where `y` is the forward result. Make it by `Softmax.backward()`.

    `d_x` may be passed, to be written, and may be `d_out` or `y` itself.
    """

    log: bool = attrs.field(default=False, converter=fields.plain, validator=fields.flag)
    gradients: tuple[str, ...] = attrs.field(default=("x",), converter=fields.plain, validator=are_names)

    operand_names = held_names = ("y", "d_out")
    kernel_name = "softmax_backward"

    def __attrs_post_init__(self) -> None:
        check_gradients("Softmax.backward", self.gradients, ["x"])

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(self.operand_names, optional=["d_x"])
        binder = RowBinder(given, "y")
        binder.rows("d_out")
        binder.result("d_x", binder.dtype)
        return binder.binding(in_place=[("y", "d_x"), ("d_out", "d_x")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        return Needs(self.count_held_bytes(symbols), registers=2)

    def _trace_piece(self, piece: Piece) -> Asking[Finish]:
        def terms(chunk: Piece) -> list[lang.Tile]:
            return [chunk.load("d_out") if self.log else chunk.load("d_out") * chunk.load("y")]

        (total,) = yield sums_of(piece, 1, terms)

        def finish(chunk: Piece) -> Terms:
            y, d_out = chunk.load("y"), chunk.load("d_out")
            return {"d_x": d_out - lang.exp(y) * total if self.log else (d_out - total) * y}

        return finish

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        kernel = RowKernel(self.kernel_name, self._trace_piece, self.held_names, questions=1)
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        y, d_out = (np.asarray(values[name], np.float64) for name in self.operand_names)
        if self.log:
            return d_out - np.exp(y) * d_out.sum(-1, keepdims=True)
        return (d_out - (d_out * y).sum(-1, keepdims=True)) * y
