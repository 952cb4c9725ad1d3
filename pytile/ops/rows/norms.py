"""`RmsNorm`, `LayerNorm` and their gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

import pytile as pt
from pytile import fields, lang
from pytile.ops.rows.binding import RowBinder, float_array
from pytile.ops.rows.defaults import Needs
from pytile.ops.rows.gradient_sums import sums_across_rows
from pytile.ops.rows.launches import RowKernel, trace_rows
from pytile.ops.rows.norm_epilogue import NormEpilogue
from pytile.ops.rows.norm_kernels import NormKernels
from pytile.ops.rows.norm_reference import NormReference
from pytile.ops.rows.operator import RowOperator, are_names, as_float, check_gradients, refuse_arrays
from pytile.ops.rows.quantizing import reference_codes, require_code_type

_OPTIONAL = ("weight", "bias", "residual")


def _as_dtype(value: lang.DTypeLike | None) -> lang.DType | None:
    return None if value is None else lang.element_type(value)


@attrs.frozen(kw_only=True, repr=False)
class _Norm(RowOperator):
    epsilon: float = attrs.field(
        default=1e-5,
        converter=as_float,
        validator=fields.rule(
            lambda value: isinstance(value, float) and 0 <= value < math.inf, "finite, and 0 or more"
        ),
    )
    epilogue: Callable[..., object] | None = None

    held_names = ("x", "residual", "d_out", "d_total")
    subtracts_mean: ClassVar[bool]

    def __attrs_post_init__(self) -> None:
        if self._epilogue:
            self._epilogue.check_keywords()

    @property
    def _who(self) -> str:
        return "LayerNorm" if self.subtracts_mean else "RmsNorm"

    @property
    def _epilogue(self) -> NormEpilogue | None:
        return None if self.epilogue is None else NormEpilogue(self._who, self.epilogue)

    @property
    def _epilogue_names(self) -> list[str]:
        return [keyword.name for keyword in self._epilogue.keywords] if self._epilogue else []

    def _start_binding(self, given: pt.Arguments, required: Sequence[str], optional: Sequence[str]) -> RowBinder:
        keywords = self._epilogue.keywords if self._epilogue else []
        given.check_names(
            [*required, *(keyword.name for keyword in keywords if not keyword.optional)],
            [*_OPTIONAL, *optional, *(keyword.name for keyword in keywords if keyword.optional)],
        )
        binder = RowBinder(given, "x")
        if "residual" in given:
            binder.rows("residual")
        for name in ("weight", "bias"):
            if name in given and (shape := float_array(given, name).shape) != binder.shape[-1:]:
                raise pt.SpecError(
                    f"{name} has the shape {shape}, but the rows of x have {binder.shape[-1]} elements; pass a vector "
                    "of that length, or let an epilogue apply an array that broadcasts in another way."
                )
        for name in ("weight", "bias", *self._epilogue_names):
            if name in given:
                binder.broadcast(name)
        return binder

    def _needs(self, symbols: pt.Symbols, registers: float) -> Needs:
        registers += sum(name in symbols.views for name in (*self._epilogue_names, "scales"))
        rounds = 2 if self.subtracts_mean else 1
        return Needs(self.count_held_bytes(symbols), registers, rounds=rounds, has_function=self.epilogue is not None)

    def _kernels(self, symbols: pt.Symbols) -> NormKernels:
        return NormKernels(symbols, self.subtracts_mean, self.epsilon, self._epilogue)

    def _reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> NormReference:
        return NormReference(values, given, self.subtracts_mean, self.epsilon, self._epilogue)


@attrs.frozen(kw_only=True, repr=False)
class NormBackward(_Norm):
    """`backward(x, weight, d_out)` gives the `gradients`, in their order. Make it by a norm's `backward()`.

    It takes the forward call's inputs, and finds the rows' statistics again. Where that call kept a `total`, it may
    stand for `x` and `residual`, and its gradient `d_total` is added to theirs. `d_<name>` may be passed, to be
    written.
    """

    gradients: tuple[str, ...] = attrs.field(default=("x", "weight"), converter=fields.plain, validator=are_names)

    operand_names = ("x", "weight", "d_out")

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        check_gradients(f"{self._who}.backward", self.gradients, ["x", *_OPTIONAL, *self._epilogue_names])

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        binder = self._start_binding(given, ["x", "d_out"], ["d_total", *(f"d_{name}" for name in self.gradients)])
        binder.rows("d_out")
        if "d_total" in given:
            if not {"x", "residual"} & set(self.gradients):
                raise pt.SpecError(
                    "d_total is added to the gradient of x, which gradients does not name; leave it out."
                )
            binder.rows("d_total")
        for name in self.gradients:
            binder.gradient(name)
        return binder.binding(in_place=[("d_out", "d_x"), ("d_total", "d_x")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        carried = sums_across_rows(symbols)
        registers = (2.5 if "d_total" in symbols.views or not carried else 2) + (2 if self.epilogue else 0)
        column_bytes = sum(symbols.views[name].dtype.itemsize for name in self._list_columns(symbols))
        return self._needs(symbols, registers)._replace(carried=carried, column_bytes=column_bytes)

    def _list_columns(self, symbols: pt.Symbols) -> list[str]:
        """Only an epilogue's slope depends on the bias."""
        return [name for name in (("weight", "bias") if self.epilogue else ("weight",)) if name in symbols.views]

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        kernels = self._kernels(symbols)
        kernel = RowKernel(
            self.kernel_name,
            kernels.backward,
            self.list_held(symbols),
            kernels.backward_questions,
            columns=self._list_columns(symbols),
        )
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(
        self, values: Mapping[str, np.ndarray], given: pt.Arguments
    ) -> np.ndarray | tuple[np.ndarray, ...]:
        gradients = self._reference(values, given).backward(self.gradients)
        return gradients[0] if len(gradients) == 1 else tuple(gradients)


class RmsNormBackward(NormBackward):
    kernel_name = "rms_norm_backward"
    subtracts_mean = False


class LayerNormBackward(NormBackward):
    kernel_name = "layer_norm_backward"
    subtracts_mean = True


@attrs.frozen(kw_only=True, repr=False)
class NormForward(_Norm):
    out_dtype: lang.DType | None = attrs.field(default=None, converter=_as_dtype)

    operand_names = ("x", "weight")

    def backward(self, *arrays: object, **changes: object) -> NormBackward:
        """The spec for the gradients of this one's result. `changes` are its fields, such as `gradients=("x",)`."""
        refuse_arrays(arrays, "x, weight, d_out")
        kind = LayerNormBackward if self.subtracts_mean else RmsNormBackward
        return kind(epsilon=self.epsilon, epilogue=self.epilogue, target=self.target).replace(**changes)

    def _result_dtype(self, given: pt.Arguments) -> lang.DType:
        return given.array("out" if "out" in given else "x").dtype if self.out_dtype is None else self.out_dtype

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        binder = self._start_binding(given, ["x"], ["out", "total", "scales"])
        if "total" in given:
            if "residual" not in given:
                raise pt.SpecError("total keeps x + residual, and there is no residual; pass one, or leave total out.")
            binder.rows("total", "output")
        binder.result("out", self._result_dtype(given))
        if "scales" in given:
            require_code_type(self._result_dtype(given))
            binder.per_row_floats("scales", 1, "output")
        return binder.binding(in_place=[(read, written) for read in ("x", "residual") for written in ("out", "total")])

    def describe_needs(self, symbols: pt.Symbols) -> Needs:
        registers = 1.0
        if "residual" in symbols.views:
            registers = 1.5 if self.count_held_bytes(symbols) <= 4 and not self.subtracts_mean else 2.5
        return self._needs(symbols, registers + (0.5 if "scales" in symbols.views else 0))

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        questions = 2 if "scales" in symbols.views else 1
        kernel = RowKernel(self.kernel_name, self._kernels(symbols).forward, self.list_held(symbols), questions)
        trace_rows(program, symbols, self.settle_tiling(program, symbols), kernel)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        result = self._reference(values, given).forward()
        return reference_codes(result, self._result_dtype(given)) if "scales" in given else result


class RmsNorm(NormForward):
    """`norm(x, weight, bias=)` gives `x / sqrt(mean(x ** 2) + epsilon) * weight + bias`, along the last axis.

    `weight` and `bias` are optional. `residual=` is added to x first, and `total=` keeps that sum. `epilogue(y, ...)`
    changes each element of the result; its further parameters are keywords of the call, which take numbers or arrays
    that broadcast against the result. With `scales=` and an `out_dtype` of 8 bits, each row is quantized.
    docs/rows.md has the rules.
    """

    kernel_name = "rms_norm"
    subtracts_mean = False


class LayerNorm(NormForward):
    """As `RmsNorm`, after each row's mean has been subtracted from it."""

    kernel_name = "layer_norm"
    subtracts_mean = True
