"""Bulk copies that add, and that read only some rows."""

import types

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ir.values import TensorMap
from pytile.kernel.launcher import launch_script
from pytile.kernel.plan import kernel_of
from pytile.runtime.tensor_maps import map_type
from tests.support import F16, F32, among_nan, among_sentinels, assert_only_wrote, normal, on_hopper

BOX = (16, 64)


def panel(lengths, dtype):
    lds = lang.allocate_lds(lang.make_panel_lds_descriptor(lengths, dtype.itemsize, 1), dtype, "staged")
    return lang.make_tile_window(lds, lengths, (0, 0))


def add_by_tma(window, tile, op="atomic_add"):
    staged = panel(BOX, window.dtype)
    lang.store_tile(staged, tile)
    lang.fence_async_proxy()
    lang.block_sync_lds()
    with lang.when(lang.thread_id() == 0):
        lang.bulk_store(window, staged, op=op)
        lang.commit_group("bulk")
        lang.wait_group("bulk")


@attrs.frozen(kw_only=True, repr=False)
class SumOfMatrices(pt.Operator):
    """Each block adds its matrix to a workspace. `then` is what it does to the workspace next."""

    clears: bool = True
    then: str = ""

    operand_names = ("x",)

    def bind_arguments(self, given):
        x = given.array("x")
        out = given.result("out", pt.TensorSpec(x.shape[1:], F32))
        views = {"x": pt.View(x, ["count", "m", "n"]), "out": pt.View(out, ["m", "n"], role="output")}
        return pt.Binding(sizes=dict(zip(["count", "m", "n"], x.shape)), views=views, results={"out": out})

    def trace_launches(self, program, symbols):
        sums = program.workspace("sums", F32, (symbols.sizes["m"], 64))

        def box_of(view, *first):
            return lang.make_tile_window(view, BOX, (*first, 0, 0))

        if self.clears:
            with program.launch("clear", [1], warps=1):
                lang.store_tile(box_of(sums), 0.0)
        with program.launch("add", [symbols.sizes["count"]], warps=1):
            tile = lang.load_tile(box_of(symbols.views["x"], lang.block_id()))
            add_by_tma(box_of(sums), tile)
            lang.block_sync_lds()
            if self.then == "load":
                lang.load_tile(box_of(sums))
            elif self.then:
                lang.update_tile(box_of(sums), tile, self.then)
        with program.launch("copy", [1], warps=1):
            lang.store_tile(box_of(symbols.views["out"]), lang.load_tile(box_of(sums)))


@pt.kernel(grid=lambda x: x.shape[0], warps=1, target="sm_90")
def add_to(x, total: pt.InOut, op: pt.Const = "atomic_add", clears: pt.Const = False):
    window = lang.make_tile_window(total, BOX, (0, 0))
    if clears:
        lang.store_tile(window, 0.0)
    add_by_tma(window, lang.load_tile(lang.make_tile_window(x, BOX, (lang.block_id(), 0, 0))), op)


@on_hopper
@pytest.mark.parametrize(("then", "times"), [("", 1), ("atomic_add", 2)])
def test_blocks_add_to_one_box_of_a_workspace(where, then, times):
    x = normal(5, 13, 64, dtype=F32)
    np.testing.assert_allclose(where(SumOfMatrices(then=then), x), times * x.sum(0), atol=1e-5)


@on_hopper
def test_a_bulk_add_keeps_the_old_contents_and_drops_what_lies_outside(where):
    x, total = normal(3, 13, 40, dtype=F32), among_sentinels(13, 40, dtype=F32)
    total[...] = 2
    where(add_to, x, total)
    np.testing.assert_allclose(total, 2 + x.sum(0), atol=1e-5)
    assert_only_wrote(total)


def test_a_bulk_add_has_a_map_of_floats():
    plan = add_to.plan(normal(3, 16, 64, dtype=F32), np.zeros(BOX, F32))
    assert "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group" in plan.source
    plan.compile()
    (tensor_map,) = (each for each in kernel_of(plan).program.main.parameters if isinstance(each, TensorMap))
    assert map_type(tensor_map) == 7  # CU_TENSOR_MAP_DATA_TYPE_FLOAT32; the usual map would add the bits as integers


def test_adding_to_what_nothing_wrote_is_reported():
    with pytest.raises(pt.UninitializedError, match=r"updates .*sums\[0\] by a bulk copy's atomic_add"):
        SumOfMatrices(clears=False, target="sm_90")(normal(2, *BOX, dtype=F32))


@pytest.mark.parametrize("then", ["load", "atomic_max"])
def test_no_wait_orders_another_use_after_a_bulk_add(then):
    with pytest.raises(pt.RaceError, match="two kernels"):
        SumOfMatrices(then=then, target="sm_90")(normal(1, *BOX, dtype=F32))


def test_no_fence_orders_a_bulk_add_after_a_store():
    with pytest.raises(pt.RaceError, match="two kernels"):
        add_to(normal(1, *BOX, dtype=F32), np.zeros(BOX, F32), clears=True)


@pytest.mark.parametrize(
    ("dtype", "op", "message"), [(F16, "atomic_add", "adds only float32"), (F32, "atomic_max", "op='atomic_max'")]
)
def test_other_updates_are_refused(dtype, op, message):
    with pytest.raises(pt.SpecError, match=message):
        add_to(normal(1, *BOX, dtype=dtype), np.zeros(BOX, dtype), op)


# ---- Reading some of the rows ----


@pt.kernel(grid=lambda spans: spans.shape[0], warps=4, target="sm_90")
def first_rows(x, spans, out: pt.Out, height: pt.Const, see: pt.Const = None, top: pt.Const = None):
    """Block i copies `spans[i, 1]` rows from row `spans[i, 0]` of x's last matrix."""
    x, block, lengths = see(x) if see else x, lang.block_id(), (height, 128)
    start, count = (lang.to_index(spans[block, column]) for column in (0, 1))
    origin = (*(length - 1 for length in x.shape[:-2]), start if top is None else top, 0)
    lds = lang.allocate_lds(lang.make_panel_lds_descriptor(lengths, 2, lang.contiguous_axis(x)), x.dtype, "staged")
    staged = lang.make_tile_window(lds, lengths, (0, 0))
    full = lang.Mbarriers("full", 1, 1)
    lang.fence_async_proxy()
    lang.block_sync_lds()
    with lang.when(lang.thread_id() == 0):
        full.arrive(0, height * 128 * 2)
        lang.bulk_load(staged, lang.make_tile_window(x, lengths, origin), full[0], rows=count)
    full.wait(0, 0)
    lang.store_tile(lang.make_tile_window(out, lengths, (block, 0, 0)), lang.load_tile(staged))


def copy_first_rows(run, x, spans, height, **constants):
    return run(x, np.array(spans, np.int32), np.empty((len(spans), height, 128), F16), height, **constants)


def expected_rows(matrix, spans, height):
    out = np.zeros((len(spans), height, 128), F16)
    for tile, (start, count) in zip(out, spans):
        rows = matrix[start : start + max(0, min(count, height))] if start >= 0 else matrix[:0]
        tile[: len(rows), : matrix.shape[1]] = rows
    return out


LAYOUTS = {
    "a matrix": lambda: among_nan(normal(50, 104)),
    "heads inside positions": lambda: among_nan(normal(2, 50, 3, 128)).swapaxes(1, 2),
    "broadcast": lambda: np.broadcast_to(among_nan(normal(3, 50, 128)), (2, 2, 3, 50, 128)),
}


@on_hopper
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_past_the_count_or_the_view_arrive_as_zeros(where, layout):
    x = LAYOUTS[layout]()
    spans = [(0, 16), (0, 1), (3, 7), (9, 0), (9, -5), (20, 2**31 - 1), (43, 16), (50, 4), (2**31 - 1, 9), (-2, 9)]
    out = copy_first_rows(lambda *args: where(first_rows, *args), x, spans, 16)
    np.testing.assert_array_equal(out, expected_rows(x[(-1,) * (x.ndim - 2)], spans, 16))


@on_hopper
def test_the_count_runs_on_through_a_window_of_several_boxes(where):
    x, spans = among_nan(normal(400, 128)), [(5, 100), (5, 161), (130, 320), (-1, 320)]
    out = copy_first_rows(lambda *args: where(first_rows, *args), x, spans, 320)
    np.testing.assert_array_equal(out, expected_rows(x, spans, 320))


@on_hopper
def test_one_kernel_counts_rows_of_any_stride(where):
    spec, spans = where.spec(first_rows), [(2, 5)]
    for width in (128, 256, 128):
        x = normal(20, width)[:, :128]
        x[7:] = np.nan
        out = copy_first_rows(lambda *args: where(spec, *args), x, spans, 16)
        np.testing.assert_array_equal(out, expected_rows(x, spans, 16))


def test_the_launchers_start_the_map_before_the_array(tmp_path):
    plan = copy_first_rows(first_rows.plan, normal(20, 128), [(0, 1)], 16)
    plan.compile()
    kernel, filled = kernel_of(plan), []
    loaded = types.SimpleNamespace(steps=(lambda *_: None, lambda *map: filled.append(map), lambda *_: None))
    sizes = [{"x.shape[0]": 20, "x_stride0": 256}.get(size.name, 128) for size in kernel.variables.in_order]
    launch_script(kernel.work, kernel.variables, [loaded]).function()(0, 0, 2**20, 0, 0, *sizes)
    assert filled == [(2**20 - 16 * 512, (128, 16, 36, 512, 512))]
    plan.export(tmp_path, "rows")
    assert "tensor_map((char*)x.x_ptr + (-32 * x.x_stride0_elements)," in (tmp_path / "rows.cpp").read_text()


@pytest.mark.parametrize(
    ("shape", "constants", "message"),
    [
        ((2, 2, 2, 16, 128), {}, "5 axes in memory, and may have 4"),
        ((2, 2, 16, 128), {"see": lambda x: x.merge([0, 1], [2], [3])}, "it merges"),
        ((128, 64), {"see": lambda x: x.mT}, "last axis is not the contiguous one"),
        ((16, 128), {"top": -1}, "starts at row -1"),
    ],
)
def test_views_that_cannot_count_rows_are_refused(shape, constants, message):
    with pytest.raises(pt.SpecError, match=message):
        copy_first_rows(first_rows, normal(*shape), [(0, 1)], 64, **constants)
