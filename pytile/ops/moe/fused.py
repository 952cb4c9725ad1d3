"""A whole layer of experts: the sort, two grouped products with a gate between them, and each token's sum."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar, cast

import attrs
import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import fields, lang
from pytile.ops.grouped_gemm import GroupedGemm
from pytile.ops.moe.counting_sort import sort_by_expert
from pytile.ops.moe.layer_binding import BIASES, OPERANDS, Widths, bind_layer
from pytile.ops.moe.products import TILING_FIELDS, Product, for_each_row, only_tiling
from pytile.ops.moe.rows import copy_rows, sum_rows

Weight = TypeVar("Weight")
Allocate = Callable[[str, lang.DTypeLike, Sequence[lang.Index]], lang.TensorView]

_TUNED_TILINGS = 8  # of each product
_TAKEN_NAMES = (*OPERANDS, *BIASES, "a", "b", "offsets", "pre_activation")


def swiglu(gate: lang.Tile, up: lang.Tile) -> lang.Tile:
    return lang.silu(gate) * up


def _add_bias_up(c: lang.Tile, bias_up: lang.Tile) -> lang.Tile:
    return c + bias_up


def _add_bias_down(c: lang.Tile, bias_down: lang.Tile) -> lang.Tile:
    return c + bias_down


def _transposed(weight: object) -> object:
    swap_axes = getattr(weight, "swapaxes", None)
    return swap_axes(-1, -2) if swap_axes else getattr(weight, "mT", None)


_is_tiling = fields.rule(
    lambda value: type(value) is GroupedGemm and value == only_tiling(value),
    f"a GroupedGemm that sets only {', '.join(TILING_FIELDS[:-1])}",
)


class _Arrays(NamedTuple):
    """What passes between the launches. A *row* is one choice of one token, and rows are in the experts' order."""

    tokens: lang.TensorView  # of each row
    places: lang.TensorView  # the row of each choice
    ends: lang.TensorView
    inputs: lang.TensorView
    activations: lang.TensorView
    outputs: lang.TensorView


def _widths(symbols: pt.Symbols) -> Widths:
    assert isinstance(symbols.constants, Widths)
    return symbols.constants


def _by_token(symbols: pt.Symbols, name: str) -> lang.TensorView:
    view = symbols.views[name]
    last = len(view.shape) - 1
    return view if last == 1 else view.merge(range(last), [last])


def _kept(symbols: pt.Symbols, name: str, shape: Sequence[lang.Index]) -> lang.TensorView | None:
    """A further result of `RecordingMoe`, which is row-major."""
    view = symbols.views.get(name)
    return view and view.with_descriptor(lang.make_naive_tensor_descriptor_packed(shape))


def _make_arrays(symbols: pt.Symbols, allocate: Allocate, copies: bool) -> _Arrays:
    widths, x = _widths(symbols), _by_token(symbols, "x")
    rows = x.shape[0] * widths.top_k

    def indices(name: str, length: lang.Index) -> lang.TensorView:
        return _kept(symbols, name, [length]) or allocate(name, "int32", [length])

    def matrix(name: str, columns: int) -> lang.TensorView:
        """Each row starts on 16 bytes, whatever its length."""
        vector = 16 // x.dtype.itemsize
        pitch = -(-columns // vector) * vector
        descriptor = lang.make_naive_tensor_descriptor((rows, columns), (pitch, 1))
        return allocate(name, x.dtype, [rows, pitch]).with_descriptor(descriptor)

    tokens, outputs = indices("row_tokens", rows), matrix("rows", widths.hidden)
    # The first product is done with the copy before the second writes, so they share the memory.
    inputs = outputs if copies else lang.make_gathered_view(x, tokens)
    activations = matrix("activations", widths.intermediate)
    return _Arrays(tokens, indices("places", rows), indices("ends", widths.experts), inputs, activations, outputs)


@attrs.frozen(repr=False)
class FusedMoe(pt.Operator):
    """`moe(x, w_up, w_down, ids, weights)` sends each token through its experts, and sums their results by `weights`.

    `x` is `[..., H]`, and `ids` and `weights` are `[..., k]`; an id of -1 adds nothing. `w_up` is `[E, 2I, H]` and
    `w_down` is `[E, H, I]`, and either may be a `pt.Quantized`. `bias_up[E, 2I]` and `bias_down[E, H]` are optional.
    `activation(gate, up)` is SwiGLU by default. Its further parameters are numbers, and become keywords of the call.

    `up` and `down` hold the two products' tilings, as in `GroupedGemm(shape=...)`. With `copy_rows`, the first reads a
    copy of `x` in the experts' order, and without, it gathers. See docs/experts.md.
    """

    activation: Callable[..., object] | None = None
    pairing: str = attrs.field(default="halves", validator=fields.one_of("halves", "interleaved"))
    up: GroupedGemm | None = attrs.field(default=None, kw_only=True, validator=_is_tiling)
    down: GroupedGemm | None = attrs.field(default=None, kw_only=True, validator=_is_tiling)
    copy_rows: bool | None = attrs.field(default=None, kw_only=True, validator=fields.flag)

    operand_names = OPERANDS
    kernel_name = "fused_moe"
    tuned_fields = ("copy_rows", "up", "down")
    exports_other_sizes = True

    def __attrs_post_init__(self) -> None:
        for name, use, *_ in self._keywords():
            if use != "input":
                raise pt.SpecError(f"FusedMoe's activation takes *{name}; give each number a parameter of its own.")
            if name in _TAKEN_NAMES or pt.Arguments.is_reserved(name):
                raise pt.SpecError(
                    f"the activation uses the name {name!r}, which FusedMoe reserves; rename it, say to "
                    f"'my_{name}_value'."
                )

    def _keywords(self) -> list[ep.Keyword]:
        return ep.function_keywords(self.activation or swiglu, "FusedMoe's activation", values=2)

    def prepare(self, weight: Weight) -> Weight:
        """An equal `w_up` or `w_down`, of the same shape, laid out so that the target reads it fastest.

        Do it once, when the weight is loaded. The result lives in memory only, and is no format to store.
        """
        if len(getattr(weight, "shape", ())) != 3 or (turned := _transposed(weight)) is None:
            raise pt.SpecError("prepare takes w_up or w_down: an array or a pt.Quantized, of three axes.")
        prepared = GroupedGemm(target=self.target).prepare(turned)
        return weight if prepared is turned else cast(Weight, _transposed(prepared))

    # ---- Binding arguments ----

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        return bind_layer(given, self._keywords())

    def check_values(self, arrays: Mapping[str, np.ndarray]) -> None:
        ids, experts = arrays["ids"], len(arrays["w_up"])
        outside = np.argwhere((ids < -1) | (ids >= experts))
        if len(outside):
            raise pt.SpecError(
                f"ids{outside[0].tolist()} is {ids[tuple(outside[0])]}, but the experts are 0 to {experts - 1}; pass "
                "one of those, or -1 for none."
            )

    # ---- The two products ----

    def _copies(self, symbols: pt.Symbols, target: pt.Target) -> bool:
        if self.copy_rows is not None:
            return self.copy_rows
        # Gathering is no slower than TMA on a copy, as x stays in L2. But a producer of scales has less time for it.
        return target.has("tma") and lang.is_computed(symbols.views["w_up"])

    def _up_product(self, symbols: pt.Symbols, arrays: _Arrays) -> Product:
        views = {"a": arrays.inputs, "b": symbols.views["w_up"], "offsets": arrays.ends, "out": arrays.activations}
        chain: list[ep.EpilogueOp] = []
        if "bias_up" in symbols.views:
            views["bias_up"] = for_each_row(symbols.views["bias_up"], arrays.tokens.shape[0])
            chain.append(ep.ElementwiseOp(_add_bias_up))
        if kept := _kept(symbols, "pre_activation", [arrays.tokens.shape[0], views["b"].shape[1]]):
            views["pre_activation"] = kept
            chain.append(ep.StoreOp(to="pre_activation"))
        chain.append(ep.GatedOp(self.activation or swiglu, self.pairing))
        return Product("up", self.up, ep.EpilogueChainer(chain), attrs.evolve(symbols, views=views))

    def _down_product(self, symbols: pt.Symbols, arrays: _Arrays) -> Product:
        views = {"a": arrays.activations, "b": symbols.views["w_down"], "offsets": arrays.ends, "out": arrays.outputs}
        epilogue = None
        if "bias_down" in symbols.views:
            views["bias_down"] = for_each_row(symbols.views["bias_down"], arrays.tokens.shape[0])
            epilogue = ep.EpilogueChainer([ep.ElementwiseOp(_add_bias_down)])
        return Product("down", self.down, epilogue, attrs.evolve(symbols, views=views, scalars=()))

    def _products_to_choose_for(self, symbols: pt.Symbols, copies: bool) -> tuple[Product, Product]:
        arrays = _make_arrays(symbols, symbols.workspace_stand_in, copies)
        return self._up_product(symbols, arrays), self._down_product(symbols, arrays)

    # ---- Choosing open fields ----

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        up, down = self._products_to_choose_for(symbols, self._copies(symbols, target))
        return up.size_buckets(target) | down.size_buckets(target)

    def choose_fields(self, context: pt.ChoiceContext) -> Mapping[str, object]:
        copies = self._copies(context.symbols, context.target)
        up, down = self._products_to_choose_for(context.symbols, copies)
        return {"copy_rows": copies, "up": up.choose_tiling(context), "down": down.choose_tiling(context)}

    def list_candidates(self, context: pt.ChoiceContext) -> Iterator[Mapping[str, object]]:
        """One product at a time. The tuner takes the other from the fastest so far."""
        usual = self._copies(context.symbols, context.target)
        ways = [not usual, usual] if self.copy_rows is None else [usual]
        for copies in ways:
            up, _ = self._products_to_choose_for(context.symbols, copies)
            with contextlib.suppress(pt.SpecError):  # a given tiling may serve only one way
                for tiling in itertools.islice(up.list_tilings(context), _TUNED_TILINGS // len(ways)):
                    yield {"copy_rows": copies, "up": tiling}
        _, down = self._products_to_choose_for(context.symbols, usual)
        for tiling in itertools.islice(down.list_tilings(context), _TUNED_TILINGS):
            yield {"down": tiling}

    def list_refinements(self, best: Self) -> Iterator[Mapping[str, object]]:
        for name in ("up", "down"):
            given, fastest = getattr(self, name) or GroupedGemm(), getattr(best, name)
            for changes in given.list_refinements(fastest):
                yield {name: fastest.replace(**changes)}

    def restrict_record(self, recorded: Self) -> Self:
        given = {name: gemm for name in ("up", "down") if (gemm := getattr(self, name)) is not None}
        return recorded.replace(**{name: gemm.restrict_record(getattr(recorded, name)) for name, gemm in given.items()})

    def list_alternatives(self) -> Iterator[Mapping[str, object]]:
        if self.up is not None and not self.copy_rows:
            yield {"copy_rows": True}
        yield from super().list_alternatives()

    # ---- Tracing, and the reference ----

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        widths, arrays = _widths(symbols), _make_arrays(symbols, program.workspace, bool(self.copy_rows))
        sort_by_expert(
            program,
            symbols.views["ids"],
            widths.experts,
            _kept(symbols, "positions", arrays.tokens.shape),
            arrays.ends,
            top_k=widths.top_k,
            tokens=arrays.tokens,
            places=arrays.places,
            auxiliary=True,
        )
        if self.copy_rows:
            copy_rows(program, _by_token(symbols, "x"), arrays.tokens, arrays.inputs, auxiliary=True)
        self._up_product(symbols, arrays).trace_launches(program)
        self._down_product(symbols, arrays).trace_launches(program)
        out, weights = _by_token(symbols, "out"), _by_token(symbols, "weights")
        sum_rows(program, arrays.outputs, arrays.places, widths.top_k, out, weights=weights, auxiliary=True)

    def name_plan(self, symbols: pt.Symbols) -> str:
        tiles = [gemm.shape.block_tile for gemm in (self.up, self.down) if gemm and gemm.shape]
        words = [self.kernel_name, symbols.views["x"].dtype.name, "copied" if self.copy_rows else "gathered"]
        return "_".join([*words, *("x".join(map(str, tile)) for tile in tiles), str(self.target)])

    def compute_reference(self, values: Mapping[str, np.ndarray], given: pt.Arguments) -> np.ndarray:
        x, ids, weights = (values[name].reshape(-1, values[name].shape[-1]) for name in ("x", "ids", "weights"))
        numbers = {keyword.name: values[keyword.name] for keyword in self._keywords() if keyword.name in given}
        activation: Callable[..., object] = self.activation or swiglu
        result = np.zeros(x.shape)
        for expert, (w_up, w_down) in enumerate(zip(values["w_up"], values["w_down"])):
            tokens, slots = np.nonzero(ids == expert)
            bias_up, bias_down = (values[name][expert] if name in given else 0 for name in BIASES)
            z = x[tokens] @ w_up.T + bias_up
            gate, up = np.split(z, 2, axis=1) if self.pairing == "halves" else (z[:, 0::2], z[:, 1::2])
            y = np.broadcast_to(np.asarray(activation(gate, up, **numbers), np.float64), gate.shape)
            np.add.at(result, tokens, weights[tokens, slots, None] * (y @ w_down.T + bias_down))
        return result.reshape(values["x"].shape)


class RecordingMoe(FusedMoe):
    """For x[T, H], it also returns what a backward pass needs.

    That is each row's sums before the gate, token and position among the ids; each position's row; and the ends.
    """

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        binding = super().bind_arguments(given)
        widths, x = binding.constants, given.array("x")
        assert isinstance(widths, Widths)
        rows = x.shape[0] * widths.top_k
        kept = {
            "pre_activation": pt.TensorSpec((rows, 2 * widths.intermediate), x.dtype),
            **dict.fromkeys(["row_tokens", "positions", "places"], pt.TensorSpec((rows,), "int32")),
            "ends": pt.TensorSpec((widths.experts,), "int32"),
        }
        results = {name: pt.ArrayLayout.of(spec) for name, spec in kept.items()}
        # A size of their own would hide from the trace that the rows are `top_k` times the tokens.
        views = {"ends": pt.View(results["ends"], [widths.experts], role="output")}
        for name, layout in list(results.items())[:-1]:
            axes: list[str | int] = ["tokens", widths.top_k, *layout.shape[1:]]
            strides = [widths.top_k * layout.strides[0], *layout.strides]
            views[name] = pt.View(layout, axes, strides, "output", is_static=True)
        return attrs.evolve(binding, views={**binding.views, **views}, results={**binding.results, **results})
