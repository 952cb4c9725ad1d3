"""The two arrays of a `pt.Paged` serve wherever an argument does."""

import contextlib
from unittest import mock

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.kernel import entries
from tests.amd_host.device import cpu_tensors_on, host_device
from tests.support import F16, F32, normal, on, refusal


@attrs.frozen(kw_only=True, repr=False)
class AddPaged(pt.Operator):
    """k + v, as a plain array."""

    warps: int | None = None

    operand_names = ("k", "v")
    tuned_fields = ("warps",)

    def bind_arguments(self, given):
        given.check_names(["k", "v"], optional=["out"])
        views = {}
        for name in self.operand_names:
            pages_name, table_name = given.parts_of(name)
            assert given.is_paged(name)
            assert pages_name in given
            pages, table = given.array(pages_name), given.array(table_name)
            count, heads, length, size = pages.shape[0], pages.shape[1], *map(given.specialize, pages.shape[2:])
            page, head, position, element = pages.strides
            views[pages_name] = pt.View(pages, ["heads", "pages", length, size], [head, page, position, element])
            views[table_name] = pt.View(table, ["batch", "slots"])
        batch, slots = table.shape
        out = given.result("out", pt.TensorSpec((batch, heads, slots * length, size), F32))
        views["out"] = pt.View(out, ["batch", "heads", "positions", size], role="output")
        sizes = {"batch": batch, "heads": heads, "pages": count, "slots": slots, "positions": slots * length}
        return pt.Binding(sizes=sizes, views=views, results={"out": out})

    def check_values(self, arrays):
        if (arrays["k.table"] >= len(arrays["k.pages"])).any():
            raise pt.SpecError("k.table names a page that there is not.")

    def list_candidates(self, context):
        return [{"warps": 1}, {"warps": 2}]

    def trace_launches(self, program, symbols):
        views, grid = symbols.views, [symbols.sizes[name] for name in ("batch", "heads", "slots")]
        box = views["k.pages"].shape[2:]
        with program.launch("add_paged", grid, self.warps):
            batch, head, slot = (lang.block_id(axis) for axis in range(3))

            def page_of(name):
                page = lang.to_index(views[f"{name}.table"][batch, slot])
                return lang.load_tile(lang.make_tile_window(views[f"{name}.pages"], box, (head, page, 0, 0)))

            window = lang.make_tile_window(views["out"], box, (batch, head, slot * box[0], 0))
            lang.store_tile(window, page_of("k") + page_of("v"))

    def compute_reference(self, values, given):
        return sum(whole(*(values[part] for part in given.parts_of(name))) for name in self.operand_names)


def whole(pages, table):
    return np.stack([np.concatenate(list(pages[numbers]), axis=1) for numbers in table.astype(int)]).astype(np.float64)


def problem(batch=2, slots=3, length=8, dtype=np.int32):
    """Keys and values that share a table, and their sum."""
    k, v = (normal(7, length, 2, 16, seed=seed).swapaxes(1, 2) for seed in (1, 2))
    table = np.random.default_rng(batch).integers(0, 7, (batch, slots)).astype(dtype)
    return pt.Paged(k, table), pt.Paged(v, table), whole(k, table) + whole(v, table)


def test_it_says_what_it_stands_for():
    k, v, expected = problem()
    assert k.shape == expected.shape == (2, 2, 24, 16)
    assert k.table is v.table
    assert repr(k) == "Paged(shape=(2, 2, 24, 16), page_length=8)"


@on("gfx942")
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_operator_binds_the_parts(where, dtype):
    k, v, expected = problem(dtype=dtype)
    np.testing.assert_allclose(where(AddPaged(), k, v), expected, atol=1e-6)
    np.testing.assert_array_equal(AddPaged().reference(k, v), expected)


def test_the_operator_checks_the_parts_values():
    k, v, _ = problem()
    refusal(AddPaged(), "names a page that there is not", pt.Paged(k.pages, k.table + 7), v)


def test_stand_ins_give_plans_outputs_and_exports(tmp_path):
    k, v, expected = problem()
    stand_in = pt.Paged(pt.TensorSpec((100, 2, 8, 16), F16), pt.TensorSpec((4, 5), "int32"))
    assert AddPaged().outputs(stand_in, stand_in).shape == (4, 2, 40, 16)
    plan = AddPaged(target="gfx942").plan(stand_in, stand_in)
    np.testing.assert_allclose(plan(k, v), expected, atol=1e-6)
    with pytest.raises(pt.SpecError, match=r"k\.pages .* axes"):
        plan(*problem(length=16)[:2])
    plan.export(tmp_path, "paged")
    assert "const void* k_table_ptr;" in (tmp_path / "paged.h").read_text()


@pytest.fixture(params=["cpu as a gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_device(request):
    """A function that moves a `Paged` there."""
    torch, is_real = pytest.importorskip("torch"), request.param == "cuda"

    def move(paged):
        return pt.Paged(
            *(torch.from_numpy(part).to("cuda" if is_real else "cpu") for part in (paged.pages, paged.table))
        )

    with contextlib.nullcontext() if is_real else cpu_tensors_on(host_device("gfx942")):
        yield move


def test_later_calls_skip_the_binding_unless_the_page_length_changes(on_device, monkeypatch):
    spec, written = AddPaged(warps=1), mock.Mock(wraps=entries.entry_script)
    monkeypatch.setattr(entries, "entry_script", written)

    def check(run, **sizes):
        k, v, expected = problem(**sizes)
        np.testing.assert_allclose(run(on_device(k), on_device(v)).cpu(), expected, atol=1e-6)

    plan = spec.plan(*map(on_device, problem(batch=3)[:2]))
    for run in (spec, plan):
        check(run, batch=3)
        check(run, batch=4)
    assert written.call_count == 2
    check(spec, batch=3, length=16)
    assert written.call_count == 3


def test_it_is_tuned_and_recorded(on_device, tmp_path):
    k, v = map(on_device, problem()[:2])
    tuned = pt.tune(AddPaged(), k, v, records=tmp_path / "records.json")
    assert tuned.warps in (1, 2)
    assert "array table" in (tmp_path / "records.json").read_text()


def test_what_takes_arrays_refuses_it():
    @pt.kernel(grid=1, warps=1, makes={"out": "x"})
    def copy(x, out: pt.Out):
        pass

    k, v, _ = problem()
    refusal(copy, "x is a pt.Paged, which copy does not take", k)
    refusal(pt.ops.Gemm(), "a is a pt.Paged, which .* does not take", k, normal(16, 8))
    biased = pt.ops.Gemm(epilogue=lambda c, bias: c + bias)
    refusal(biased, "bias is a pt.Paged", normal(8, 8), normal(8, 8), bias=k)
    refusal(AddPaged(), r"k is an array, but it must be a pt\.Paged", k.pages, v)
    with pytest.raises(pt.SpecError, match=r"Gathered got a pt\.Paged"):
        pt.Gathered(k, k.table[0])


@pytest.mark.parametrize(
    ("pages", "table", "message"),
    [
        (normal(7, 8, 16), np.zeros((2, 3), np.int32), r"pages has the shape \(7, 8, 16\)"),
        (normal(7, 2, 8, 16), np.zeros(3, np.int32), r"table is int32 of the shape \(3,\)"),
        (normal(7, 2, 8, 16), np.zeros((2, 3), F32), "table is float32"),
        (normal(7, 2, 8, 16), [[0]], "table is a list"),
    ],
)
def test_bad_parts_are_refused(pages, table, message):
    with pytest.raises(pt.SpecError, match=message):
        pt.Paged(pages, table)
