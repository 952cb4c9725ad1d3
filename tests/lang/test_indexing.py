"""`view[i, j]`, and gathers of rows."""

import re

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.lang import load_tile as load
from pytile.lang import make_tile_window as window
from pytile.lang import store_tile as store
from pytile.lang import tile_coordinates
from pytile.ops import Gemm
from tests.support import normal, on, operands, refusal

TABLE = normal(20, 200)
IDS = np.array([3, 19, 3, -1, 20, 0, 2**32 + 1, -(2**32), *range(30)])


def padded(array, *indices):
    """NumPy's indexing, with 0 outside."""
    inside = np.all(np.broadcast_arrays(*((at >= 0) & (at < n) for at, n in zip(indices, array.shape))), 0)
    return np.where(inside, array[tuple(at % n for at, n in zip(indices, array.shape))], 0)


def by_window(table, rows, left):
    return lang.gather(window(table, (32, 128), (0, left)), rows[:, None], None)


def by_columns_of_a_window(table, rows, left):
    return table[rows[:, None], tile_coordinates(window(table, (32, 128), (0, left)))[1]]


def by_a_row_of_columns(table, rows, left):
    (columns,) = tile_coordinates(lang.make_tile((128,)))
    return table[rows[:, None], columns[None, :] + left]


@pt.kernel(grid=1, warps=4)
def paged(pages, table, out: pt.Out):
    place = window(out, (32, 128))
    positions, columns = tile_coordinates(place)
    store(place, pages[table[positions // 4], positions % 4, columns])


@on("gfx942", "host:gfx1100")
def test_rows_that_are_looked_up_by_coordinates_load_whole_vectors_too(where):
    pages, out = TABLE.reshape(5, 4, 200), np.empty((32, 128), "float16")
    positions, columns = np.indices(out.shape)
    assert np.array_equal(where(paged, pages, IDS, out), padded(pages, IDS[positions // 4], positions % 4, columns))
    report = where.spec(paged).simulate(pages, IDS, out)
    assert [row.vector_bytes for row in report.traffic if row.memory == "pages"] == [16]


@pt.kernel(grid=2, warps=4)
def embed(table, ids, out: pt.Out, way: pt.Const):
    left = 128 * lang.block_id()
    for top in lang.range(0, ids.shape[0], 32):
        store(window(out, (32, 128), (top, left)), way(table, load(window(ids, (32,), (top,))), left))


@on("sm_90", "host:gfx942")
@pytest.mark.parametrize("way", [by_window, by_columns_of_a_window, by_a_row_of_columns])
def test_a_gather_of_rows_loads_whole_vectors(where, way):
    out = np.empty((len(IDS), 200), "float16")
    assert np.array_equal(where(embed, TABLE, IDS, out, way), padded(TABLE, IDS[:, None], np.arange(200)))
    report = where.spec(embed).simulate(TABLE, IDS, out, way)
    assert [row.vector_bytes for row in report.traffic if row.memory == "table"] == [16]
    assert sum(row.space == "LDS" for row in report.traffic) == 2  # only the rows pass through it


@pt.kernel(grid=1, warps=2)
def apply(x, ids, out: pt.InOut, function: pt.Const):
    store(window(out, (8,)), function(x, ids))


def moved_in_a_loop(x, ids):
    (at,), total = tile_coordinates(lang.make_tile((8,))), lang.make_tile((8,), fill=0)
    for _ in lang.range(3):
        total += x[1, at]
        at += 8
    return total


def through_lds(x, ids):
    lds = lang.allocate_lds((4,), x.dtype)
    store(window(lds, (4,)), load(window(x, (4,))))
    lang.block_sync_lds()
    return lds[load(window(ids, (8,)))]


WIDE = TABLE.astype("float32")


@on("sm_80", "host:gfx942")
def test_elements_and_what_lies_outside(where):
    cases = {
        lambda x, ids: x[2, 3] + x[-1, 0] + x[0, 200] + x[ids[1], ids[0]] + x[ids[6], 0]: WIDE[2, 3] + WIDE[19, 3],
        lambda x, ids: x[lang.to_index(ids[6]) - 2**32, 5]: WIDE[1, 5],
        lambda x, ids: x.merge([0, 1])[load(window(ids, (8,)))]: padded(WIDE.ravel(), IDS[:8]),
        moved_in_a_loop: WIDE[1, :24].reshape(3, 8).sum(0),
        through_lds: padded(WIDE[0, :4], IDS[:8]),
    }
    for function, expected in cases.items():
        assert np.array_equal(where(apply, WIDE, IDS, np.zeros(8, "float32"), function), np.broadcast_to(expected, 8))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, ids: x[0], "for each of its axes"),
        (lambda x, ids: x[0, :], "read a box of it"),
        (lambda x, ids: x[0, x[0, 0]], "not float32"),
        (lambda x, ids: x[load(window(ids, (8,))), load(window(ids, (4,)))], "do not broadcast"),
        (lambda x, ids: sum(ids), "cannot iterate"),
    ],
)
def test_a_mistake_is_refused(function, reason):
    refusal(apply, reason, WIDE, IDS, np.zeros(8, "float32"), function)


@attrs.frozen
class AddNeighbour(ep.EpilogueOp):
    def declare_keywords(self):
        return [ep.Keyword("other", "input")]

    def __call__(self, ctx):
        view, (rows, columns) = ctx.aux_windows["other"].view, ctx.coordinates
        ctx.tile = ctx.tile * 0 + view[(*[0] * (len(view.shape) - 2), rows + 1, columns - 1)]


def test_the_reference_reads_zero_outside_too():
    gemm = Gemm(epilogue=AddNeighbour() >> ep.Default2DEpilogue(), target="gfx942")
    (a, b), other = operands(9, 12, 8), normal(9, 12)
    expected = np.pad(other, [(0, 1), (1, 0)])[1:, :-1]
    assert np.array_equal(gemm(a, b, other=other), expected)
    assert np.array_equal(gemm.reference(a, b, other=other), expected)


@pt.kernel(grid=1, warps=4)
def _same_document(ids, out: pt.Out):
    window = lang.make_tile_window(out, (64, 48))
    rows, columns = lang.tile_coordinates(lang.make_gemm((64, 48, 16), "float16", block_warps=(4, 1)).zeros())
    lang.store_tile(window, ids[rows] * 100 + ids[columns - 3])


@on("gfx942", "sm_80")
def test_an_element_that_several_slots_gather_is_loaded_once(where):
    ids = np.random.default_rng(0).integers(1, 100, 60).astype("int32")
    out = where(_same_document, ids, np.empty((64, 48), "int32"))
    assert np.array_equal(out, np.pad(ids, (0, 4))[:, None] * 100 + np.pad(ids, (3, 0))[:48])
    source = _same_document.replace(target="sm_80").plan(ids, out).source
    assert re.findall(r"pt_each\(i, (\d+)\) pt_put\(ids", source) == ["2", "12"]
