"""Questions about views, layouts for LDS, and the stores that go with them."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F16, F32, normal, on, places

X = normal(64, 64)


@pt.kernel(grid=1, warps=4)
def run(x, out: pt.Out, body: pt.Const):
    body(x, out)


def window(view):
    return lang.make_tile_window(view, (64, 64))


def raked(vector, pattern="block_raked"):
    return lang.make_raked_distribution((64, 64), 4, lang.target().warp_size, vector, pattern)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float16", F32), (pt.float8_e5m2, F32), (np.int8, np.int32), (float, np.float64)]
)
def test_the_arithmetic_type_of_any_spelling(dtype, expected):
    assert lang.arithmetic_type(dtype) == expected


def test_what_is_known_of_a_view():
    def body(x, out):
        rows = x.with_descriptor(lang.make_naive_tensor_descriptor((4, 16, 64), (1024, 64, 1))).merge([0, 1], [2])
        assert lang.strided_axes(rows) == [[(4, 1024), (16, 64)], [(64, 1)]]
        assert lang.strided_axes(lang.coalesce_view(rows)) == [[(64, 64)], [(64, 1)]]
        assert (lang.vector_bytes(rows, 0), lang.vector_bytes(rows, -1)) == (2, 16)
        pads = [lang.make_pad_transform(64, 1, 1), lang.make_pass_through_transform(64)]
        assert lang.strided_axes(rows.transform(pads, [[0], [1]], [[0], [1]])) is None
        lang.store_tile(window(out), lang.load_tile(window(lang.coalesce_view(rows))))

    assert np.array_equal(run(X, np.empty_like(X), body), X)


@pytest.mark.parametrize("target", ["gfx942", "sm_80"])
def test_a_chosen_layout_transposes_with_fewer_conflicts_than_a_packed_one(target):
    def transpose(is_chosen):
        def body(x, out):
            writer, reader, layout = raked(8, "thread_raked").transposed(), raked(8), (64, 64)
            if is_chosen:
                writer, layout = lang.choose_lds_layout(writer, reader, F16, column_vectors=(8, 4))
            staged = window(lang.allocate_lds(layout, F16))
            lang.store_tile_along(staged, lang.load_tile(window(x.mT), distribution=writer), 1)
            lang.block_sync_lds()
            lang.store_tile(window(out), lang.load_tile(staged, distribution=reader))

        report = run.replace(target=target).simulate(X, np.empty_like(X), body)
        assert np.array_equal(report.output, X.T)
        return sum(report.bank_conflicts.values())

    assert transpose(is_chosen=True) < transpose(is_chosen=False) / 2


def _copy_straight_to_lds(x, out):
    staged = window(lang.allocate_lds(lang.make_async_lds_descriptor((64, 64), 2, contiguous=0), F16))
    lang.async_load_tile(staged, window(x.mT), raked(8).transposed() if lang.target().vendor == "nvidia" else None)
    lang.commit_group("copy")
    lang.wait_group("copy")
    lang.block_sync_lds()
    lang.store_tile(window(out), lang.load_tile(staged))


@pytest.mark.parametrize("where", places("gfx942", "sm_80", needs="async_copy"), indirect=True)
def test_an_asynchronous_copy_fills_its_layout(where):
    assert np.array_equal(where(run, X, np.empty_like(X), _copy_straight_to_lds), X.T)


def _store_boxes(pattern, box):
    def body(x, out):
        boxes = lang.allocate_lds(box, F16, stages=4)
        tile = lang.load_tile(window(x), distribution=raked(8, pattern))
        lang.store_warp_boxes(lang.make_tile_window(boxes.stage(lang.warp_id()), box), tile)
        lang.block_sync_lds()
        for warp in range(4):  # the boxes, from the last to the first
            kept = lang.load_tile(lang.make_tile_window(boxes.stage(3 - warp), box))
            lang.store_tile(lang.make_tile_window(out, box, (16 * warp, 0)), kept)

    return body


@on("gfx942", "sm_80")
def test_each_warp_stores_its_own_box(where):
    out = where(run, X, np.empty_like(X), _store_boxes("warp_raked", (16, 64)))
    assert np.array_equal(out, X.reshape(4, 16, 64)[::-1].reshape(64, 64))


@pytest.mark.parametrize(
    ("body", "match"),
    [
        (_store_boxes("block_raked", (16, 64)), "gaps along axis 0"),
        (_store_boxes("warp_raked", (32, 64)), r"a box of \(16, 64\)"),
        (lambda x, out: lang.store_warp_boxes(window(out), lang.load_tile(window(x))), "a window on LDS"),
        (lambda x, out: lang.store_tile_along(window(out), 0, 1), "a tile with axes"),
        (lambda x, out: lang.store_tile_along(window(out), lang.load_tile(window(x)), 2), "axis=2"),
        (lambda x, out: lang.choose_lds_layout((64, 64), raked(8), F16), "pass the distributions"),
        (lambda x, out: lang.choose_lds_layout(raked(8), raked(8), F16, 8), "column_vectors=8"),
        (lambda x, out: lang.choose_lds_layout(raked(8), raked(8), F16, pad=-1), "pad=-1"),
        (lambda x, out: lang.make_async_lds_descriptor((64,), 2), "two positive constants"),
        (lambda x, out: lang.make_async_lds_descriptor((64, 64), 3), "itemsize=3"),
        (lambda x, out: lang.vector_bytes(window(x), 0), "window.view"),
        (lambda x, out: lang.vector_bytes(x, 2), "axis=2"),
        (lambda x, out: lang.arithmetic_type("complex64"), "cannot hold"),
    ],
)
def test_bad_arguments_are_refused(body, match):
    with pytest.raises(pt.SpecError, match=match):
        run.replace(target="gfx942")(X, np.empty_like(X), body)
