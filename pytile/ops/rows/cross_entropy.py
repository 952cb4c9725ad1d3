"""`CrossEntropy` and its gradient."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.rows.binding import RowBinder, float_array
from pytile.ops.rows.defaults import Needs
from pytile.ops.rows.launches import Finish, RowKernel, Terms, trace_rows
from pytile.ops.rows.operator import RowOperator, are_names, as_float, check_gradients, refuse_arrays
from pytile.ops.rows.piece import Piece, Reader
from pytile.ops.rows.softmax import log_softmax
from pytile.ops.rows.summaries import Asking, exponentials_of, finite_peak

STATISTICS = 2  # a row's largest logit, and its sum of exponentials. Their log-sum-exp would lose bits to the first


class _Targets(NamedTuple):
    """Each is [rows, 1]."""

    column: lang.Tile  # -1 for a target that is no class
    is_ignored: lang.Tile

    def guard(self, value: lang.Tile) -> lang.Tile:
        """The value for a row whose target is a class, and otherwise NaN."""
        return lang.where(self.column >= 0, value, math.nan)


def _padded_logits(chunk: Piece) -> lang.Tile:
    return chunk.padded_with(-math.inf, chunk.load("logits"))


@attrs.frozen(kw_only=True, repr=False)
class _CrossEntropy(RowOperator):
    ignore_index: int = attrs.field(
        default=-100,
        converter=fields.plain,
        validator=fields.rule(lambda value: fields.is_int(value) and -(2**63) <= value < 2**63, "an int of 64 bits"),
    )
    label_smoothing: float = attrs.field(
        default=0.0,
        converter=as_float,
        validator=fields.rule(lambda value: isinstance(value, float) and 0 <= value <= 1, "a share from 0 to 1"),
    )

    held_names = ("logits",)

    def start_binding(self, given: pt.Arguments) -> RowBinder:
        binder, targets = RowBinder(given, "logits"), given.array("targets")
        if targets.dtype.kind not in "iu":
            raise pt.SpecError(f"targets is {targets.dtype}, but it holds each row's class; pass integers.")
        if targets.shape != binder.leading:
            raise pt.SpecError(
                f"targets has the shape {targets.shape}, but logits has {binder.shape}, with the classes last; pass "
                f"one target for each row, in the shape {binder.leading}."
            )
        binder.per_row("targets")
        if "d_loss" in given:
            if not given.is_number("d_loss"):
                float_array(given, "d_loss")
            binder.per_row("d_loss")
        return binder

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        targets, classes = arrays["targets"], arrays["logits"].shape[-1]
        is_bad = ((targets < 0) | (targets >= classes)) & (targets.astype(np.int64) != self.ignore_index)
        if is_bad.any():
            place = tuple(map(int, np.argwhere(is_bad)[0]))
            raise pt.SpecError(
                f"targets{list(place)} is {targets[place]}, but logits has {classes} classes; a target is from 0 to "
                f"{classes - 1}, or is ignore_index={self.ignore_index}."
            )

    def load_targets(self, piece: Piece) -> _Targets:
        wide = lang.cast_tile(piece.load_per_row("targets"), "int64")
        is_class = (wide >= 0) & (wide < piece.extent.length)
        return _Targets(lang.cast_tile(lang.where(is_class, wide, -1), "int32"), wide == self.ignore_index)

    def load_d_loss(self, symbols: pt.Symbols, piece: Piece) -> lang.Tile:
        if "d_loss" in symbols.views:
            return lang.cast_tile(piece.load_per_row("d_loss"), "float32")
        return symbols.number("d_loss") if "d_loss" in symbols.scalars else lang.make_tile((), "float32", 1.0)

    def finish_gradient(self, peak: lang.Tile, total: lang.Tile, targets: _Targets, d_loss: lang.Tile) -> Finish:
        shift, scale = finite_peak(peak), lang.where(targets.is_ignored, 0.0, targets.guard(d_loss))
        of_powers = lang.where(targets.is_ignored, 0.0, scale * lang.reciprocal(total))

        def finish(chunk: Piece) -> Terms:
            of_others = self.label_smoothing / lang.make_tile((), "float32", chunk.extent.length) * scale
            of_target = of_others + (1 - self.label_smoothing) * scale
            expected = lang.where(chunk.is_column(targets.column), of_target, of_others)
            return {"d_logits": lang.exp(chunk.load("logits") - shift) * of_powers - expected}

        return finish

    def compute_both(self, values: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The reference's losses and gradient."""
        logarithms = log_softmax(np.asarray(values["logits"], np.float64))
        targets, classes = np.asarray(values["targets"], np.int64)[..., None], logarithms.shape[-1]
        is_target, smoothing = np.arange(classes) == targets, self.label_smoothing
        loss = -(1 - smoothing) * np.where(is_target, logarithms, 0).sum(-1, keepdims=True)
        if smoothing:
            loss -= smoothing * logarithms.sum(-1, keepdims=True) / classes
        gradient = np.exp(logarithms) - (1 - smoothing) * is_target - smoothing / max(classes, 1)
        gradient *= np.asarray(values.get("d_loss", 1.0), np.float64)[..., None]
        loss, gradient = (
            np.where(targets == self.ignore_index, 0, np.where(is_target.any(-1, keepdims=True), each, np.nan))
            for each in (loss, gradient)
        )
        return loss[..., 0], gradient


@attrs.frozen(kw_only=True, repr=False)
class CrossEntropy(_CrossEntropy):
    """`loss(logits, targets)` gives a float32 loss for each row of [..., classes], and 0 where the target is ignored.

    With `d_logits=`, which may be `logits` itself, the same pass writes the gradient there. `d_loss` scales it: a
    number, or an array that broadcasts against the losses. `statistics=`, float32 of [..., 2], spares `backward()`
    its own sums. A target that is no class is refused in a host array, and gives NaN in one on the GPU.
    """

    operand_names = ("logits", "targets")
    kernel_name = "cross_entropy"

    def backward(self, *arrays: object, **changes: object) -> "CrossEntropyBackward":
        """The spec that gives the gradient of the logits from `(logits, targets, d_loss)`. `changes` are its fields."""
        refuse_arrays(arrays, "logits, targets, d_loss")
        spec = CrossEntropyBackward(
            ignore_index=self.ignore_index, label_smoothing=self.label_smoothing, target=self.target
        )
        return spec.replace(**changes)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(self.operand_names, optional=["out", "statistics", "d_logits", "d_loss"])
        if "d_loss" in given and "d_logits" not in given:
            raise pt.SpecError(
                "d_loss scales the gradient, and none is asked for; pass d_logits=, or leave d_loss out."
            )
        binder = self.start_binding(given)
        binder.per_row_result("out")
        if "statistics" in given:
            binder.per_row_floats("statistics", STATISTICS, "output")
        if "d_logits" in given:
            binder.rows("d_logits", "output")
        return binder.binding(in_place=[("logits", "d_logits")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        has_gradient = "d_logits" in symbols.views
        registers = (1.5 if has_gradient else 1) + (1 if self.label_smoothing else 0)
        return Needs(self.count_held_bytes(symbols), registers, rounds=2, rereads=has_gradient)

    def _trace_piece(self, symbols: pt.Symbols, piece: Piece) -> Asking[Finish]:
        has_gradient, smoothing = "d_logits" in symbols.views, self.label_smoothing
        targets, d_loss = self.load_targets(piece), self.load_d_loss(symbols, piece)
        summed: list[Reader] = [lambda chunk: chunk.load("logits")] if smoothing else []
        if has_gradient:  # the target's logit may be overwritten before another thread could read it from memory
            summed.append(lambda chunk: lang.where(chunk.is_column(targets.column), chunk.load("logits"), 0.0))
        peak, total, *sums = yield exponentials_of(piece, _padded_logits, *summed)

        shift = finite_peak(peak)
        chosen = sums[-1] if has_gradient else lang.gather(piece.views["logits"], 0, piece.rows(), targets.column)
        margin = shift - chosen
        if smoothing:
            mean = sums[0] / lang.make_tile((), "float32", piece.extent.length)
            margin = (1 - smoothing) * margin + smoothing * (shift - mean)
        piece.store_per_row("out", lang.where(targets.is_ignored, 0.0, targets.guard(margin + lang.log(total))))
        if "statistics" in symbols.views:
            piece.store_per_row("statistics", peak, 0)
            piece.store_per_row("statistics", total, 1)
        return self.finish_gradient(peak, total, targets, d_loss) if has_gradient else lambda chunk: {}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        body = functools.partial(self._trace_piece, symbols)
        kernel = RowKernel(
            self.kernel_name, body, self.held_names, questions=1, writes_rows="d_logits" in symbols.views
        )
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        return self.compute_both(values)[0]


@attrs.frozen(kw_only=True, repr=False)
class CrossEntropyBackward(_CrossEntropy):
    """`backward(logits, targets, d_loss)` gives the gradient of the logits. Make it by `CrossEntropy.backward()`.

    It is faster with the forward call's `statistics=`. `d_logits` may be passed, to be written, and may be `logits`.
    """

    gradients: tuple[str, ...] = attrs.field(default=("logits",), converter=fields.plain, validator=are_names)

    operand_names = ("logits", "targets", "d_loss")
    kernel_name = "cross_entropy_backward"

    def __attrs_post_init__(self) -> None:
        check_gradients("CrossEntropy.backward", self.gradients, ["logits"])

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(self.operand_names, optional=["statistics", "d_logits"])
        binder = self.start_binding(given)
        if "statistics" in given:
            binder.per_row_floats("statistics", STATISTICS, "input")
        binder.result("d_logits", binder.dtype)
        return binder.binding(in_place=[("logits", "d_logits")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        if "statistics" in symbols.views:
            return Needs(self.count_held_bytes(symbols), registers=1.5, rounds=0, rereads=False)
        return Needs(self.count_held_bytes(symbols), registers=1.5, rounds=2)

    def _trace_piece(self, symbols: pt.Symbols, piece: Piece) -> Asking[Finish]:
        targets, d_loss = self.load_targets(piece), self.load_d_loss(symbols, piece)
        if "statistics" in symbols.views:
            peak, total = (piece.load_per_row("statistics", column) for column in range(STATISTICS))
        else:
            peak, total = yield exponentials_of(piece, _padded_logits)
        return self.finish_gradient(peak, total, targets, d_loss)

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        body = functools.partial(self._trace_piece, symbols)
        kernel = RowKernel(self.kernel_name, body, self.held_names, questions=0 if "statistics" in symbols.views else 1)
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        return self.compute_both(values)[1]
