"""`Elementwise`, its gradients, and the general form of both."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import fields, lang
from pytile.ops.dtypes import is_float, optional_type
from pytile.ops.elementwise.binding import Roles, bind_map, broadcast_shape, dense_like, memory_order
from pytile.ops.elementwise.kernel import THREADS, arrange, length_of, trace_map

Function = Callable[..., object]
_WIDE = 256  # columns: whole cache lines, and still several rows for a tile to sum
_MANY_ARRAYS = 4  # from so many on, one vector of each keeps enough loads in flight


def _is_tile(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 2 or not all(fields.is_int(each) and each > 0 for each in value):
        return False
    return value[0] * value[1] in [THREADS << power for power in range(7)]


def _is_names(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(name, str) for name in value) and len(set(value)) == len(value)


def _inputs_named(given: pt.Arguments, names: Sequence[str]) -> dict[str, pt.ArrayLayout | None]:
    return {name: None if given.is_number(name) else given.array(name, wrapped=True) for name in names}


def _arrays_among(inputs: Mapping[str, pt.ArrayLayout | None]) -> dict[str, pt.ArrayLayout]:
    return {name: layout for name, layout in inputs.items() if layout is not None}


def _spread(value: lang.Tile | float, like: lang.Tile) -> lang.Tile:
    """A function may ignore its arrays, and give a scalar."""
    if isinstance(value, lang.Tile) and value.shape == like.shape:
        return value
    return lang.make_tile(like.distribution or (), "float32", value)


def _summed_to(values: np.ndarray, whole: Sequence[int], shape: Sequence[int]) -> np.ndarray:
    padded = (1,) * (len(whole) - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, length in enumerate(padded) if length == 1)
    return np.asarray(np.broadcast_to(np.asarray(values), whole).sum(axes)).reshape(shape)


@attrs.frozen(repr=False)
class _Map(pt.Operator):
    fn: Function = attrs.field(validator=fields.rule(callable, "a function, such as lambda x, y: x * y"))
    tile: tuple[int, int] | None = attrs.field(
        default=None,
        kw_only=True,
        converter=fields.plain,
        validator=fields.rule(
            _is_tile, f"rows and columns that are powers of two, of {THREADS} to {64 * THREADS} elements"
        ),
    )

    tuned_fields = ("tile",)

    def compute_outputs(self, inputs: Mapping[str, lang.Tile]) -> Sequence[lang.Tile | float]:
        """The elements of each output, before any sum."""
        raise NotImplementedError

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        arrangement = arrange(cast(Roles, symbols.constants))
        rows, columns = (length_of(group, symbols) for group in (arrangement.rows, arrangement.columns))
        return {"rows": pt.Bucket(lang.minimum(rows, 64)), "columns": pt.Bucket(lang.minimum(columns, _WIDE))}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterator[Mapping[str, object]]:
        has_many = len(context.symbols.views) >= _MANY_ARRAYS
        rows, columns = (1 << max(context.sizes[name] - 1, 0).bit_length() for name in ("rows", "columns"))
        for per_thread in (8, 16, 32) if has_many else (16, 8, 32):
            elements = THREADS * per_thread
            width = columns if columns < _WIDE else max(_WIDE, elements // rows)
            yield {"tile": (elements // width, width)}

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        assert self.tile
        trace_map(program, symbols, self.kernel_name, self.tile, f"{type(self).__name__}'s fn", self.compute_outputs)

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray | list[np.ndarray]:
        binding = self.bind_arguments(given)
        inputs = {name: values[name] for name in cast(Roles, binding.constants).inputs}
        whole = np.broadcast_shapes(*map(np.shape, inputs.values()), *(out.shape for out in binding.results.values()))
        outputs = self.compute_outputs(cast("Mapping[str, lang.Tile]", inputs))
        results = [
            _summed_to(np.asarray(each), whole, out.shape) for each, out in zip(outputs, binding.results.values())
        ]
        return results[0] if len(results) == 1 and not binding.returns_list else results


@attrs.frozen(repr=False)
class MapAndSum(_Map):
    """`spec(inputs, outputs)` writes `fn(*inputs)`, which gives a tile for each output.

    All the arrays broadcast against one another, and an output is summed over the axes along which it does.
    """

    operand_names = ("inputs", "outputs")
    kernel_name = "map_and_sum"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        given.check_names(self.operand_names)
        inputs = _inputs_named(given, given.items_of("inputs"))
        outputs: dict[str, pt.ArrayLayout] = {name: given.array(name) for name in given.items_of("outputs")}
        shape = broadcast_shape(self.kernel_name, {**_arrays_among(inputs), **outputs})
        return bind_map(shape, inputs, outputs, returns_list=True)

    def compute_outputs(self, inputs: Mapping[str, lang.Tile]) -> Sequence[lang.Tile | float]:
        return cast("Sequence[lang.Tile]", self.fn(*inputs.values()))


@attrs.frozen(repr=False)
class _OfParameters(_Map):
    """One whose arguments are its function's parameters."""

    def __attrs_post_init__(self) -> None:
        for keyword in self._keywords:
            if pt.Arguments.is_reserved(keyword.name) or keyword.name == "d_out":
                raise pt.SpecError(
                    f"fn has the parameter {keyword.name!r}, which {type(self).__name__} reserves; rename it, say to "
                    f"'my_{keyword.name}_value'."
                )

    @property
    def _keywords(self) -> list[ep.Keyword]:
        further = ep.function_keywords(self.fn, type(self).__name__)
        return [ep.Keyword(next(iter(inspect.signature(self.fn).parameters)), "input"), *further]

    @property
    def operand_names(self) -> Sequence[str]:
        parameters = inspect.signature(self.fn).parameters.values()
        return [each.name for each in parameters if each.kind != each.KEYWORD_ONLY]

    def _bind_inputs(
        self, given: pt.Arguments, required: Sequence[str], optional: Sequence[str]
    ) -> dict[str, pt.ArrayLayout | None]:
        keywords = self._keywords
        given.check_names(
            [*(keyword.name for keyword in keywords if not keyword.optional), *required],
            [*(keyword.name for keyword in keywords if keyword.optional), *optional],
        )
        names: list[str] = []
        for keyword in keywords:
            if keyword.name in given:
                names += given.items_of(keyword.name) if keyword.use == "inputs" else [keyword.name]
        inputs = _inputs_named(given, names)
        if not _arrays_among(inputs):
            raise pt.SpecError(f"{self.kernel_name} got only numbers; pass one of its arguments as an array.")
        return inputs

    def _call(self, inputs: Mapping[str, lang.Tile]) -> lang.Tile:
        first = inputs[self._keywords[0].name]
        return cast(lang.Tile, ep.call_with_keywords(self.fn, [first], inputs, inputs.__getitem__))


def _natural_type(arrays: Sequence[pt.ArrayLayout]) -> lang.DType:
    """As in PyTorch, floats decide before integers, and arrays with axes before those with none."""
    deciding = [array for array in arrays if is_float(array.dtype)] or arrays
    dtypes = {array.dtype for array in [array for array in deciding if array.shape] or deciding}
    if len(dtypes) == 1:
        return dtypes.pop()
    if all(map(is_float, dtypes)):
        return np.dtype("float64" if np.dtype("float64") in dtypes else "float32")
    return np.result_type(*dtypes)


@attrs.frozen(repr=False)
class Elementwise(_OfParameters):
    """`Elementwise(fn)(x, y, ...)` is `fn` of each element of its arguments, which broadcast as in NumPy.

    The arguments are the function's parameters: arrays, numbers, a `pt.Quantized` or a `pt.Gathered`. It computes in
    fp32 or int32 unless an array is wider. The result has `out_dtype`, or else that of `out`, or the arrays' own.
    """

    out_dtype: lang.DType | None = attrs.field(default=None, kw_only=True, converter=optional_type)

    kernel_name = "elementwise"

    def backward(self, *, gradients: Sequence[str] | None = None) -> "ElementwiseBackward":
        """The spec for the gradients of the arguments so named; by default, of the first."""
        names = (self._keywords[0].name,) if gradients is None else gradients
        return ElementwiseBackward(self.fn, gradients=names, target=self.target)

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        inputs = self._bind_inputs(given, [], ["out"])
        arrays = _arrays_among(inputs)
        shape = broadcast_shape(self.kernel_name, arrays)
        if "out" in given and self.out_dtype is None:
            return bind_map(shape, inputs, {"out": given.output("out", shape, wrapped=True)})
        new = pt.ArrayLayout.of(pt.TensorSpec(shape, self.out_dtype or _natural_type(list(arrays.values()))))
        out = given.result("out", dense_like(new, memory_order(shape, list(arrays.values()))))
        binding = bind_map(shape, inputs, {"out": out})
        is_open = self.out_dtype is None and not is_float(out.dtype)
        return attrs.evolve(binding, constants=cast(Roles, binding.constants)._replace(refuses_floats=is_open))

    def compute_outputs(self, inputs: Mapping[str, lang.Tile]) -> Sequence[lang.Tile | float]:
        return [self._call(inputs)]

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        def compute(inputs: Mapping[str, lang.Tile]) -> Sequence[lang.Tile | float]:
            [value] = self.compute_outputs(inputs)
            gives_floats = is_float(value.dtype) if isinstance(value, lang.Tile) else isinstance(value, float)
            if gives_floats and cast(Roles, symbols.constants).refuses_floats:
                raise pt.SpecError(
                    f"fn gives floats, but the arrays would make the result {symbols.views['out'].dtype}; give "
                    "out_dtype, as in out_dtype='float32'."
                )
            return [value]

        assert self.tile
        trace_map(program, symbols, self.kernel_name, self.tile, "Elementwise's fn", compute)


@attrs.frozen(repr=False)
class ElementwiseBackward(_OfParameters):
    """Takes the forward call's arguments, and `d_out`, the gradient of its result. It gives the `gradients` so named.

    Each has its array's shape and dtype, is summed over the axes along which that was broadcast, and repeats bit for
    bit. Pass `d_<name>=` to have one written there.
    """

    gradients: tuple[str, ...] = attrs.field(
        kw_only=True, converter=fields.plain, validator=fields.rule(_is_names, "a tuple of different names")
    )

    kernel_name = "elementwise_backward"

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        names = [keyword.name for keyword in self._keywords if keyword.use == "input"]
        if not self.gradients or not set(self.gradients) <= set(names):
            raise pt.SpecError(f"gradients={self.gradients}, but it must name some of fn's {', '.join(names)}.")
        for name in self.gradients:
            if f"d_{name}" in names:
                raise pt.SpecError(f"fn has the parameter 'd_{name}', which is also {name}'s gradient; rename it.")

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        inputs = self._bind_inputs(given, ["d_out"], [f"d_{name}" for name in self.gradients])
        shape = broadcast_shape(self.kernel_name, _arrays_among(inputs))
        d_out = given.array("d_out")
        if d_out.shape != shape:
            raise pt.SpecError(f"d_out has the shape {d_out.shape}, but the result has {shape}; make them equal.")
        outputs = {}
        for name in self.gradients:
            array = given.array(name)
            if not is_float(array.dtype):
                raise pt.SpecError(f"{name} is {array.dtype}, and only floats have gradients; leave it out of those.")
            outputs[f"d_{name}"] = given.result(f"d_{name}", dense_like(array, memory_order(array.shape, [array])))
        return bind_map(shape, {**inputs, "d_out": d_out}, outputs)

    def compute_outputs(self, inputs: Mapping[str, lang.Tile]) -> Sequence[lang.Tile | float]:
        cotangent = inputs["d_out"]

        def of_wanted(*wanted: lang.Tile) -> lang.Tile:
            value = self._call({**inputs, **dict(zip(self.gradients, wanted))})
            if isinstance(value, lang.Tile | float | int) and isinstance(cotangent, lang.Tile):
                return _spread(value, cotangent)
            return value + np.zeros(cotangent.shape)

        return lang.vjp(of_wanted, *(inputs[name] for name in self.gradients))[1](cotangent)
