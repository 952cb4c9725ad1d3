"""The three directions as specs. Each has the arrays "x", "w" and "y", of which two are given and one is wanted."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import fields
from pytile.lang import Index, TensorView, Tile
from pytile.ops.conv import implicit, naive, realign
from pytile.ops.conv.direct import DirectCase, DirectKernel, Offer
from pytile.ops.conv.direct_images import ImageKernels
from pytile.ops.conv.reference import convolve
from pytile.ops.conv.shapes import (
    AXES,
    FLOAT_TYPES,
    Convolution,
    Padding,
    Sizes,
    convolution,
    in_own_order,
    is_padding,
    is_sizes,
    output_channels,
)
from pytile.ops.conv.weights import kernel as weights

_sizes = fields.rule(is_sizes, "a positive int, or one for each spatial axis")
_padding = fields.rule(
    is_padding, "'same', 'valid', an int of 0 or more, or one int or (left, right) pair for each axis"
)
_algorithm = fields.rule(
    lambda value: isinstance(value, str) and value in ("implicit_gemm", "naive"),
    "'implicit_gemm' or 'naive' (the direct kernel is direct=True)",
)
_tile = fields.rule(lambda value: isinstance(value, tuple) and is_sizes(value), "a tuple of positive ints")


class _LeftOut(str):
    """The default `algorithm`. It reads as it always has, but only one that is given rules the direct kernel out."""

    is_opaque_to_traces = True  # it never changes, so a call need not watch it


class _Direction(NamedTuple):
    operands: tuple[str, str]
    wanted: str
    # Given both operands and the result.
    gemms: Callable[[TensorView, TensorView, TensorView, Convolution], Iterator[pt.GemmMatrices]]
    # Given both operands, the group, and the result's rows and columns.
    factors: Callable[[TensorView, TensorView, Convolution, Index, Tile, Tile], naive.Pairs]
    direct_kernel: DirectKernel | None = None


def _convolution_in(constants: Hashable) -> Convolution:
    assert isinstance(constants, Convolution)
    return constants


def _shape_argument(given: pt.Arguments, name: str) -> tuple[int, ...]:
    if name in given and given.is_list(name):
        shape = tuple(given.integer(item) for item in given.items_of(name))
        if all(size >= 0 for size in shape):
            return shape
    raise pt.SpecError(f"the call needs {name}=, a tuple of sizes, as that cannot be told from the operands.")


def _specialized(role: str, shape: Sequence[int]) -> tuple[int, ...]:
    """A kernel is specialised on every size but the batch."""
    first = 0 if role == "w" else 1
    return (*shape[:first], *map(pt.Arguments.specialize, shape[first:]))


def _axes_of(role: str, shape: Sequence[int]) -> list[str | int]:
    return [*shape] if role == "w" else ["batch", *shape[1:]]


def _strides_like(first: pt.ArrayLayout, shape: Sequence[int], conv: Convolution) -> tuple[int, ...]:
    """Packed, with the channels fastest in memory if the first operand's are."""
    n, channel, *space = conv.order
    steps = [abs(first.strides[axis]) for axis in space if first.shape[axis] > 1]
    is_channels_last = 0 < abs(first.strides[channel]) <= min(steps) if steps else channel != 1
    order = [n, *space, channel] if is_channels_last else conv.order
    packed = pt.ArrayLayout.of(pt.TensorSpec([shape[axis] for axis in order], first.dtype)).strides
    return tuple(packed[order.index(axis)] for axis in range(len(shape)))


def _static(view: pt.View, conv: Convolution) -> pt.View:
    """Any stride would do for a batch of one. That of a larger batch lets one plan serve both."""
    strides = [None if stride is None else pt.Arguments.specialize(stride) for stride in view.strides]
    if strides[0] is None and any(strides[axis] for axis in conv.order[2:]):
        image = zip(strides[1:], view.axes[1:])
        strides[0] = max(abs(stride) * size for stride, size in image if stride and not isinstance(size, str))
    return attrs.evolve(view, strides=strides, is_static=True)


def _from_callers_order(matrices: pt.GemmMatrices, conv: Convolution) -> pt.GemmMatrices:
    return attrs.evolve(matrices, view_result=lambda view: matrices.view_result(in_own_order(view, conv)))


@attrs.frozen(kw_only=True, repr=False)
class _Conv(pt.GemmOperator):
    stride: Sizes = attrs.field(default=1, converter=fields.plain, validator=_sizes)
    padding: Padding = attrs.field(default=0, converter=fields.plain, validator=_padding)
    dilation: Sizes = attrs.field(default=1, converter=fields.plain, validator=_sizes)
    groups: int = attrs.field(default=1, converter=fields.plain, validator=fields.at_least(1))
    axes: str | None = attrs.field(default=None, validator=fields.one_of(*AXES))
    algorithm: str = attrs.field(default=_LeftOut("implicit_gemm"), validator=_algorithm)
    direct: bool | None = attrs.field(default=None, validator=fields.flag)
    direct_tile: tuple[int, ...] | None = attrs.field(default=None, converter=fields.plain, validator=_tile)

    tuned_fields = (*pt.GemmOperator.tuned_fields, "direct", "direct_tile")  # type: ignore[assignment]  # it is longer
    realigns_by_default = True
    _direction: ClassVar[_Direction]

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        if self.algorithm == "implicit_gemm" and not isinstance(self.algorithm, _LeftOut):
            if self._asks_for_direct:
                raise pt.SpecError("algorithm='implicit_gemm' rules out the direct kernel; leave one of the two out.")
            object.__setattr__(self, "direct", False)
        given = [name for name in self.tuned_fields if getattr(self, name) not in (None, False)]
        if self.algorithm == "naive" and given:
            raise pt.SpecError(f"algorithm='naive' has no tiles, so it takes no {' or '.join(given)}; leave that out.")
        if self._asks_for_direct and (others := self._fields_for_gemm):
            mine = "direct=True" if self.direct else "direct_tile"
            raise pt.SpecError(
                f"{mine} asks for the direct kernel, and {others[0]}={getattr(self, others[0])!r} for the GEMM kernel; "
                "leave one out."
            )

    @property
    def _asks_for_direct(self) -> bool:
        return bool(self.direct) or self.direct_tile is not None

    @property
    def _fields_for_gemm(self) -> list[str]:
        """Those given that only the GEMM kernel can obey. The direct kernel copies no operand."""
        harmless = (None, pt.TileGemmTraits(), pt.TileGemmTraits(realign=False))
        given = [name for name in pt.GemmOperator.tuned_fields if getattr(self, name) not in harmless]
        return [*given, "direct"] if self.direct is False else given

    # ---- Binding arguments ----

    @property
    def integer_names(self) -> Sequence[str]:
        return self.own_keyword_names

    def _checked_shapes(
        self, first: pt.ArrayLayout, second: pt.ArrayLayout, given: pt.Arguments
    ) -> tuple[Convolution, dict[str, tuple[int, ...]]]:
        """With the shapes of x, w and y."""
        shapes, names = {}, {}
        for role, name, layout in zip(self._direction.operands, self.operand_names, (first, second)):
            shapes[role] = _specialized(role, layout.shape)
            names[role] = f"{name}.shape"
        for keyword in self.own_keyword_names:
            role = self._direction.wanted
            shapes[role] = _specialized(role, _shape_argument(given, keyword))
            names[role] = keyword
        conv = convolution(self, (names["x"], names["w"]), shapes["x"], shapes["w"])
        batch, filters = shapes["x"][0], conv.groups * conv.filters
        y_shape = conv.output_shape(batch, output_channels(conv.channels, filters))
        if "y" not in shapes:
            return conv, {**shapes, "y": y_shape}
        if shapes["y"] not in (y_shape, conv.output_shape(batch, filters)):
            raise pt.SpecError(
                f"{names['x']} is {shapes['x']} and {names['w']} is {shapes['w']}, so dy.shape must be {y_shape}, not "
                f"{shapes['y']}; check them, and the stride, padding and dilation."
            )
        if self._direction.wanted == "x":  # more is known of an array's batch than of an integer
            shapes["x"] = (shapes["y"][0], *shapes["x"][1:])
        return conv, shapes

    def describe_geometry(self, first: pt.ArrayLayout, second: pt.ArrayLayout, given: pt.Arguments) -> pt.GemmGeometry:
        conv, shapes = self._checked_shapes(first, second, given)
        operands = {
            name: pt.View(layout, _axes_of(role, shapes[role]))
            for role, name, layout in zip(self._direction.operands, self.operand_names, (first, second))
        }
        wanted = self._direction.wanted
        shape = shapes[wanted]
        sizes = {"batch": shapes["x"][0]}
        result_axes = _axes_of(wanted, shape)
        if conv.channels == 0:  # a GEMM can be empty only in a size that is known at run time
            sizes["channels"] = 0
            result_axes[conv.order[1]] = "channels"
        # A vector runs along the weights' filters, which are the rows, or along an image's channels, the columns.
        vector_axis = 0 if wanted == "w" else conv.order[1]
        others = [axis for axis in range(len(shape)) if axis != vector_axis]
        return pt.GemmGeometry(
            sizes=sizes,
            operands=operands,
            result_shape=shape,
            result_axes=result_axes,
            result_strides=_strides_like(first, shape, conv),
            row_axes=[vector_axis] if wanted == "w" else others,
            column_axes=others if wanted == "w" else [vector_axis],
            vector_axis=vector_axis,
            constants=conv,
        )

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        binding = super().bind_arguments(given)
        dtype = binding.views[self.operand_names[0]].layout.dtype
        if self.algorithm == "naive" and dtype not in FLOAT_TYPES:
            raise pt.SpecError(f"algorithm='naive' takes float32, float16 or bfloat16, not {dtype}; leave it out.")
        conv = _convolution_in(binding.constants)
        if conv.channels == 0:
            return binding
        return attrs.evolve(binding, views={name: _static(view, conv) for name, view in binding.views.items()})

    def bind_epilogue_array(
        self, geometry: pt.GemmGeometry, keyword: ep.Keyword, name: str, layout: pt.ArrayLayout
    ) -> pt.View:
        """An output with no channels still takes a bias for each filter, and reads none of it."""
        conv = _convolution_in(geometry.constants)
        if conv.channels == 0 and self._direction.wanted == "y" and keyword.use not in ("output", "update", "scalar"):
            shape = list(layout.shape)
            channel = -1 if len(shape) == 1 else conv.order[1] - len(conv.order)
            if -channel <= len(shape) and shape[channel] == conv.groups * conv.filters:
                shape[channel] = 0
            layout = layout._replace(shape=tuple(shape))
        return super().bind_epilogue_array(geometry, keyword, name, layout)

    # ---- The kernel ----

    def _view_whole_result(self, view: TensorView, conv: Convolution) -> TensorView:
        """As one GEMM's, in any direction."""
        is_weight = self._direction.wanted == "w"
        if conv.channels != 0:
            return implicit.filters(view, conv) if is_weight else implicit.pixels(view, conv)
        space = range(2, len(view.shape))
        return view.merge([], [0], [1, *space]) if is_weight else view.merge([], [0, *space], [1])

    def view_matrices(self, views: Mapping[str, TensorView], constants: Hashable) -> Iterable[pt.GemmMatrices]:
        conv = _convolution_in(constants)
        first, second, result = (in_own_order(views[name], conv) for name in (*self.operand_names, "out"))
        # The naive kernel takes only the result from its GEMM. An empty one is traced, as its epilogue may reduce.
        if conv.channels == 0 or self.algorithm == "naive":
            gemms = [implicit.without_depth(first, second, result, lambda view: self._view_whole_result(view, conv))]
        else:
            gemms = list(self._direction.gemms(first, second, result, conv))
        return [_from_callers_order(matrices, conv) for matrices in gemms]

    def realign_arrays(self, symbols: pt.Symbols, realigner: pt.Realigner) -> pt.Symbols:
        conv = _convolution_in(symbols.constants)
        if conv.channels == 0 or self.algorithm == "naive":
            return symbols
        views = {name: in_own_order(view, conv) for name, view in symbols.views.items()}
        names = dict(zip((*self._direction.operands, self._direction.wanted), (*self.operand_names, "out")))
        arrays = {role: views[name] for role, name in names.items()}
        copies, conv = realign.BY_WANTED[self._direction.wanted](arrays, conv, realigner)
        views |= {names[role]: copy for role, copy in copies.items()}
        return attrs.evolve(symbols, views=views, constants=conv._replace(order=tuple(range(len(conv.order)))))

    def _sums_naively(self, symbols: pt.Symbols) -> bool:
        """Without channels there is nothing to sum."""
        return self.algorithm == "naive" and _convolution_in(symbols.constants).channels != 0

    def _direct_case(
        self, symbols: pt.Symbols, target: pt.Target, program: pt.ProgramTrace | None = None
    ) -> DirectCase:
        conv = _convolution_in(symbols.constants)
        first, second = (in_own_order(symbols.views[name], conv) for name in self.operand_names)
        problems, chain = self.make_problems(symbols, program), self.make_epilogue_chain()
        return DirectCase(conv, first, second, problems, chain, target, self, symbols)

    def _direct_kernel(self, symbols: pt.Symbols, target: pt.Target) -> DirectKernel | None:
        """None unless it may be chosen. If it was asked for and cannot serve, the call is refused."""
        conv, kernel = _convolution_in(symbols.constants), self._direction.direct_kernel
        is_open = self.algorithm != "naive" and not self._fields_for_gemm
        if not (self._asks_for_direct or (is_open and kernel and kernel.may_beat_gemm(conv))):
            return None
        if kernel is None:
            reason: str | None = "this direction has none"
        elif conv.channels == 0:
            reason = "there are no channels to sum"
        else:
            reason = kernel.why_not(self._direct_case(symbols, target))
        if reason and self._asks_for_direct:
            raise pt.SpecError(f"the spec asks for the direct kernel, but {reason}; leave direct and direct_tile out.")
        return None if reason else kernel

    def _direct_offers(self, context: pt.ChoiceContext, must_win: bool = False) -> Sequence[Offer]:
        """With `must_win`, there are none if the choice is open and the GEMM kernel is expected to be faster."""
        kernel = self._direct_kernel(context.symbols, context.target)
        if kernel is None:
            return []
        if self.direct_tile is not None:
            return [Offer(0.0, self.direct_tile)]
        case, batch = self._direct_case(context.symbols, context.target), max(1, context.sizes["images"])
        offers = kernel.offers(case, batch)
        if must_win and not self._asks_for_direct:
            gemm_seconds = kernel.gemm_seconds(case._replace(choice=context), batch)
            return offers if offers[0].seconds < gemm_seconds else []
        return offers

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        if self._sums_naively(symbols):
            return {}
        buckets = dict(super().size_buckets(symbols, target))
        if self._direct_kernel(symbols, target):
            buckets["images"] = pt.Bucket(symbols.sizes["batch"])
        return buckets

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        out_dtype = context.symbols.views["out"].dtype
        if self._sums_naively(context.symbols):
            return {"out_dtype": out_dtype, "precision": "exact"}
        if offers := self._direct_offers(context, must_win=True):
            kernel, tile = self._direction.direct_kernel, offers[0].tile
            assert kernel is not None
            precision = kernel.precision(self._direct_case(context.symbols, context.target), tile)
            return {"direct": True, "direct_tile": tile, "out_dtype": out_dtype, "precision": precision}
        return {"algorithm": "implicit_gemm", **super().choose_fields(context)}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterable[Mapping[str, object]]:
        """The two kernels' in turn."""
        if self.algorithm == "naive":
            return ()
        tiles = [{"direct": True, "direct_tile": offer.tile} for offer in self._direct_offers(context)]
        if self._asks_for_direct:
            return tiles
        pairs = itertools.zip_longest(tiles, super().list_candidates(context))
        return (candidate for pair in pairs for candidate in pair if candidate is not None)

    def list_refinements(self, best: Self) -> Iterable[Mapping[str, object]]:
        return () if best.direct else super().list_refinements(best)

    def list_alternatives(self) -> Iterable[Mapping[str, object]]:
        if self.direct_tile is not None:
            return [{"direct": True, "direct_tile": None}]
        return super().list_alternatives()

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        if self.direct_tile is not None:
            kernel = self._direction.direct_kernel
            assert kernel is not None
            case = self._direct_case(symbols, program.target, program)
            kernel.trace(program, self.kernel_name, case, self.direct_tile)
            return
        if self.algorithm != "naive":
            super().trace_launches(program, symbols)
            return
        conv = _convolution_in(symbols.constants)
        first, second = (in_own_order(symbols.views[name], conv) for name in self.operand_names)
        factors = functools.partial(self._direction.factors, first, second, conv)
        [problem] = self.make_problems(symbols, program)
        naive.trace(program, self.kernel_name, problem, factors, self.make_epilogue_chain())

    def name_plan(self, symbols: pt.Symbols) -> str:
        if self.algorithm == "naive":
            return f"{self.kernel_name}_naive_{self.out_dtype}_{self.target}"
        if self.direct_tile is not None:
            operands = "tf32" if self.precision == "tf32" else symbols.views[self.operand_names[0]].dtype.name
            tile = "x".join(map(str, self.direct_tile))
            return f"{self.kernel_name}_{operands}_{self.out_dtype}_direct_{tile}_{self.target}"
        return super().name_plan(symbols)

    # ---- The reference ----

    def compute_product(self, values: Mapping[str, np.ndarray], geometry: pt.GemmGeometry) -> np.ndarray:
        operands = {role: values[name] for role, name in zip(self._direction.operands, self.operand_names)}
        return convolve(_convolution_in(geometry.constants), operands, self._direction.wanted, geometry.result_shape)

    def compute_reference(
        self, values: Mapping[str, np.ndarray], given: pt.Arguments
    ) -> np.ndarray | Sequence[np.ndarray]:
        binding = self.bind_arguments(given)
        if _convolution_in(binding.constants).channels == 0:
            return np.zeros(binding.results["out"].shape)
        return super().compute_reference(values, given)


@attrs.frozen(kw_only=True, repr=False)
class ConvForward(_Conv):
    """`conv(x, w)` is PyTorch's conv1d, conv2d or conv3d, and then the epilogue."""

    operand_names = ("x", "w")
    kernel_name = "conv_forward"
    _direction = _Direction(("x", "w"), "y", implicit.forward, naive.forward, ImageKernels(is_backward=False))


@attrs.frozen(kw_only=True, repr=False)
class ConvBackwardData(_Conv):
    """`conv(dy, w, input_shape=)` is the gradient for x, and then the epilogue."""

    operand_names = ("dy", "w")
    own_keyword_names = ("input_shape",)
    kernel_name = "conv_backward_data"
    _direction = _Direction(
        ("y", "w"), "x", implicit.backward_data, naive.backward_data, ImageKernels(is_backward=True)
    )


@attrs.frozen(kw_only=True, repr=False)
class ConvBackwardWeight(_Conv):
    """`conv(x, dy, weight_shape=)` is the gradient for w, and then the epilogue."""

    operand_names = ("x", "dy")
    own_keyword_names = ("weight_shape",)
    kernel_name = "conv_backward_weight"
    _direction = _Direction(("x", "y"), "w", implicit.backward_weight, naive.backward_weight, weights)
