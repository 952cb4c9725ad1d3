"""Bulk copies that add, and what TMA cannot do."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.ir.values import TensorMap
from pytile.kernel.plan import kernel_of
from pytile.runtime.tensor_maps import map_type
from tests.support import F16, F32, among_sentinels, assert_only_wrote, normal, on_hopper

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


@pt.kernel(grid=1, warps=1, target="sm_90")
def first_rows(x, out: pt.Out):
    for _, stage in lang.pipelined(1, lambda step: lang.make_tile_window(x, BOX)):
        lang.store_tile(lang.make_tile_window(out, BOX), lang.load_tile(stage))


def test_a_bulk_copy_on_an_empty_array_is_an_error_as_it_is_on_a_gpu():
    x, out = normal(3, 64), np.empty(BOX, F16)
    assert np.array_equal(first_rows(x, out, mode="sim"), np.pad(x, [(0, 13), (0, 0)]))
    with pytest.raises(pt.OutOfBoundsError, match="bulk copy on x, which is empty"):
        first_rows(x[:0], out, mode="sim")
