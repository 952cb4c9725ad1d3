"""The passes over rows that a backward pass calls one by one. Their caller vouches for the arguments."""

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.moe.rows import copy_rows, sum_rows

_THREADS = 256
_SUMMED_TILE = (128, 64)  # narrow, since only the strips of columns share a busy expert's rows among blocks


@attrs.frozen(repr=False)
class CopyRows(pt.Operator):
    """`copy(x, tokens)` is `x[tokens]`, with zeros where the token is -1."""

    operand_names = ("x", "tokens")
    kernel_name = "moe_copy_rows"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        x, tokens = given.array("x"), given.array("tokens")
        out = given.result("out", pt.TensorSpec((tokens.shape[0], x.shape[1]), x.dtype))
        views = {
            "x": pt.View(x, ["count", "columns"]),
            "tokens": pt.View(tokens, ["rows"]),
            "out": pt.View(out, ["rows", "columns"], role="output"),
        }
        return pt.Binding({"count": x.shape[0], "rows": out.shape[0], "columns": x.shape[1]}, views, {"out": out})

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        views = symbols.views
        copy_rows(program, views["x"], views["tokens"], views["out"], name=self.kernel_name)


@attrs.frozen(repr=False)
class SumRows(pt.Operator):
    """`add(rows, places[T, k])` is `rows[places].sum(1)`, to which a place of -1 adds nothing."""

    operand_names = ("rows", "places")
    kernel_name = "moe_sum_rows"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        rows, places = given.array("rows"), given.array("places")
        top_k = given.specialize(places.shape[1])
        out = given.result("out", pt.TensorSpec((places.shape[0], rows.shape[1]), rows.dtype))
        views = {
            "rows": pt.View(rows, ["count", "columns"]),
            "places": pt.View(places, ["tokens", top_k]),
            "out": pt.View(out, ["tokens", "columns"], role="output"),
        }
        return pt.Binding(
            {"count": rows.shape[0], "tokens": out.shape[0], "columns": out.shape[1]}, views, {"out": out}
        )

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        views = symbols.views
        top_k = views["places"].shape[1]
        assert isinstance(top_k, int)
        sum_rows(program, views["rows"], views["places"], top_k, views["out"], name=self.kernel_name)


@attrs.frozen(repr=False)
class SumByExpert(pt.Operator):
    """`add(rows, ends, out)` sums each expert's rows, as a bias's gradient does.

    With `weights[T, k]` and `positions`, each row is first multiplied by its weight.
    """

    operand_names = ("rows", "ends", "out")
    kernel_name = "moe_sum_by_expert"

    def bind_arguments(self, given: pt.Arguments) -> pt.Binding:
        rows, ends, out = map(given.array, self.operand_names)
        sizes = {"count": rows.shape[0], "experts": ends.shape[0], "columns": rows.shape[1]}
        views = {
            "rows": pt.View(rows, ["count", "columns"]),
            "ends": pt.View(ends, ["experts"]),
            "out": pt.View(out, ["experts", "columns"], role="output"),
        }
        if "weights" in given:
            weights = given.array("weights")
            sizes["tokens"] = weights.shape[0]
            views["weights"] = pt.View(weights, ["tokens", given.specialize(weights.shape[1])])
            views["positions"] = pt.View(given.array("positions"), ["count"])
        return pt.Binding(sizes, views, {"out": out})

    def trace_launches(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> None:
        views, (height, width), lanes = symbols.views, _SUMMED_TILE, program.target.warp_size
        grid = [lang.ceil_div(symbols.sizes["columns"], width), symbols.sizes["experts"]]
        distribution = lang.make_raked_distribution(_SUMMED_TILE, _THREADS // lanes, lanes, 8)
        with program.launch(self.kernel_name, grid, _THREADS // lanes):
            left, expert = width * lang.block_id(0), lang.block_id(1)
            windows = [lang.make_tile_window(views["ends"], (1,), (expert + at,)) for at in (-1, 0)]
            start, end = (lang.clip(lang.to_index(lang.load_tile(each)), 0, symbols.sizes["count"]) for each in windows)
            total = lang.make_tile(distribution, "float32", 0)
            for top in lang.range(start, end, height):
                rows = lang.tile_coordinates(lang.make_tile(distribution.reduced(1), "int32", 0))[0] + top
                window = lang.make_tile_window(views["rows"], _SUMMED_TILE, (top, left), distribution)
                terms = lang.cast_tile(lang.load_tile(window), "float32")
                if "weights" in views:
                    positions, top_k = lang.gather(views["positions"], rows), views["weights"].shape[1]
                    weights = lang.gather(views["weights"], positions // top_k, positions % top_k)
                    terms = terms * lang.cast_tile(weights, "float32")
                total += lang.where(rows < end, terms, 0.0)
            lang.store_tile(lang.make_tile_window(views["out"], (width,), (expert, left)), lang.reduce(total, "sum", 0))
