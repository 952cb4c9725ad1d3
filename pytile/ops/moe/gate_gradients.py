"""The pass between a backward pass's products: from the gradient of each row's activation to those before the gate."""

from collections.abc import Callable, Mapping
from typing import cast

import attrs

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops.moe.layer_binding import bind_numbers

_THREADS = 128
_LEAST_STEPS = 2  # along a row, for which the whole block shares it. Shorter rows get a warp each, and no barrier


def _distribution(target: pt.Target, columns: int, vector: int, pairs: int = 1) -> lang.TileDistribution:
    """Each thread has `vector` neighbours in one row, or with `pairs` of 2 the gate and the up of each."""
    warps = _THREADS // target.warp_size
    row_warps = warps if columns >= _LEAST_STEPS * _THREADS * vector else 1
    along = [row_warps, target.warp_size, vector * pairs]
    return lang.make_tile_distribution([[warps // row_warps], along], [[(1, 0), (2, 0)], [(2, 1)]], [(2, 2)])


@attrs.frozen
class _Pairs:
    """Loads and stores a tile of gates and one of ups, in a view of [row, 2I]."""

    is_interleaved: bool
    single: lang.TileDistribution
    double: lang.TileDistribution

    def _both(self, view: lang.TensorView, top: lang.Index, left: lang.Index) -> lang.TileWindow:
        return lang.make_tile_window(view, self.double.lengths, (top, 2 * left), self.double)

    def _halves(self, view: lang.TensorView, top: lang.Index, left: lang.Index) -> list[lang.TileWindow]:
        [(rows, row_stride)], [(columns, stride)] = lang.strided_axes(view) or []
        lengths, strides = (2, rows, columns // 2), (columns // 2 * stride, row_stride, stride)
        halves = view.with_descriptor(lang.make_naive_tensor_descriptor(lengths, strides))
        return [lang.make_tile_window(halves, self.single.lengths, (half, top, left), self.single) for half in (0, 1)]

    def load(self, view: lang.TensorView, top: lang.Index, left: lang.Index) -> list[lang.Tile]:
        if not self.is_interleaved:
            return [lang.load_tile(window) for window in self._halves(view, top, left)]
        both = lang.reshape(lang.load_tile(self._both(view, top, left)), (*self.single.lengths, 2))
        return [
            lang.redistribute(lang.reshape(part, self.single.lengths), self.single) for part in lang.split(both, 2, 2)
        ]

    def store(self, view: lang.TensorView, top: lang.Index, left: lang.Index, tiles: tuple[lang.Tile, ...]) -> None:
        if not self.is_interleaved:
            for window, tile in zip(self._halves(view, top, left), tiles):
                lang.store_tile(window, tile)
            return
        both = lang.join([lang.reshape(tile, (*self.single.lengths, 1)) for tile in tiles], 2)
        lang.store_tile(
            self._both(view, top, left), lang.redistribute(lang.reshape(both, self.double.lengths), self.double)
        )


@attrs.frozen(repr=False)
class GateGradients(pt.Operator):
    """With y = activation(z), s a row's weight, and t the gradient of s y, it writes those that it is passed of:

    - `pt_dz`, the gradient of z;
    - `pt_scaled`, which is s y;
    - `pt_dweights`, the sum of t y; and with `pt_bias_down`, of `pt_grad` times that bias, for the expert in `pt_ids`.

    The other arrays are `RecordingMoe`'s. A row of no expert gets zeros. No parameter of an activation may start with
    "pt_", which keeps these names apart from its numbers.
    """

    activation: Callable[..., object]
    pairing: str

    operand_names = ("pt_z", "pt_weights", "pt_tokens", "pt_positions")
    kernel_name = "moe_gate_gradients"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        z, weights = given.array("pt_z"), given.array("pt_weights")
        columns, top_k = given.specialize(z.shape[1]) // 2, given.specialize(weights.shape[1])
        axes: dict[str, tuple[str | int, ...]] = {
            **dict.fromkeys(["pt_z", "pt_dz"], ("rows", 2 * columns)),
            **dict.fromkeys(["pt_t", "pt_scaled"], ("rows", columns)),
            **dict.fromkeys(["pt_weights", "pt_dweights", "pt_ids"], ("tokens", top_k)),
            **dict.fromkeys(["pt_tokens", "pt_positions"], ("rows",)),
        }
        if "pt_bias_down" in given:
            experts, hidden = map(given.specialize, given.array("pt_bias_down").shape)
            axes |= {"pt_bias_down": (experts, hidden), "pt_grad": ("rows", hidden)}
        results = {name: given.array(name) for name in ("pt_dz", "pt_scaled", "pt_dweights") if name in given}
        views = {
            name: pt.View(given.array(name), own, role="output" if name in results else "input")
            for name, own in axes.items()
            if name in given
        }
        numbers = bind_numbers(given, ep.function_keywords(self.activation, "the activation", values=2))
        return pt.Binding({"rows": z.shape[0], "tokens": weights.shape[0]}, views, results, numbers)

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        views = {name.removeprefix("pt_"): view for name, view in symbols.views.items()}
        row_count, columns, top_k = symbols.sizes["rows"], views["z"].shape[1] // 2, views["weights"].shape[1]
        assert isinstance(columns, int)
        vector = 16 // views["z"].dtype.itemsize
        single, double = (_distribution(program.target, columns, vector, pairs) for pairs in (1, 2))
        pairs = _Pairs(self.pairing == "interleaved", single, double)
        height, width = single.lengths

        with program.launch(self.kernel_name, [lang.ceil_div(row_count, height)], _THREADS // program.target.warp_size):
            # 1. Each row's place among the weights.
            top = height * lang.block_id()
            rows = lang.tile_coordinates(lang.make_tile(single.reduced(1), "int32", 0))[0] + top
            has_expert = lang.gather(views["tokens"], rows, fill=-1) >= 0
            positions = lang.gather(views["positions"], rows, fill=-1)
            choice = lang.where(positions >= 0, positions // top_k, -1), positions % top_k
            weight = lang.cast_tile(lang.gather(views["weights"], *choice), "float32")
            numbers = {name: symbols.number(name) for name in symbols.scalars}

            def activation(gate: lang.Tile, up: lang.Tile) -> lang.Tile:
                value = cast(lang.Tile, self.activation(gate, up, **numbers))
                is_whole = isinstance(value, lang.Tile) and value.shape == gate.shape
                return value if is_whole else lang.make_tile(single, "float32", value)

            # 2. One pass along the row. Zeros are chosen, and not multiplied in, as the other value may be NaN.
            total = lang.make_tile(single, "float32", 0)
            for left in lang.range(0, columns, width):
                gate, up = (lang.cast_tile(tile, "float32") for tile in pairs.load(views["z"], top, left))
                if "t" in views:
                    t = lang.cast_tile(lang.load_tile(_window(views["t"], single, top, left)), "float32")
                if "dz" in views:
                    y, pullback = lang.vjp(activation, gate, up)
                    dz = tuple(lang.where(has_expert, part, 0.0) for part in pullback(weight * t))
                    pairs.store(views["dz"], top, left, dz)
                else:  # the activation need have no derivative
                    y = lang.cast_tile(activation(gate, up), "float32")
                if "scaled" in views:
                    lang.store_tile(
                        _window(views["scaled"], single, top, left), lang.where(has_expert, weight * y, 0.0)
                    )
                if "dweights" in views:
                    is_inside = lang.tile_coordinates(total)[1] + left < columns
                    total += lang.where(is_inside, t * y, 0.0) if columns % width else t * y

            # 3. The weight's gradient.
            if "bias_down" in views:
                _add_bias_terms(total, views, top, lang.gather(views["ids"], *choice))
            if "dweights" in views:
                summed = lang.reduce(total, "sum", 1, keepdims=True)
                lang.scatter(views["dweights"], lang.where(has_expert, summed, 0.0), *choice)


def _window(
    view: lang.TensorView, distribution: lang.TileDistribution, top: lang.Index, left: lang.Index
) -> lang.TileWindow:
    return lang.make_tile_window(view, distribution.lengths, (top, left), distribution)


def _add_bias_terms(
    total: lang.Tile, views: Mapping[str, lang.TensorView], top: lang.Index, experts: lang.Tile
) -> None:
    distribution = total.distribution
    assert distribution is not None
    for left in lang.range(0, views["grad"].shape[1], distribution.lengths[1]):
        grad = lang.load_tile(_window(views["grad"], distribution, top, left))
        bias = lang.gather(_window(views["bias_down"], distribution, 0, left), experts, None)
        total += lang.cast_tile(grad, "float32") * lang.cast_tile(bias, "float32")
