import io

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import COMP_V3, operands

plots = pytest.importorskip("pytile.plots", exc_type=ImportError)


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png")
    return figure.axes[0].images[0].get_array().tolist()


def test_a_distribution_is_coloured_by_lane():
    rows = lang.make_tile_distribution([[2, 2], [2, 2]], [[(1, 0)], [(1, 1), (2, 0)]], [(2, 1)])
    assert drawn(plots.distribution(rows)) == [[0, 0, 1, 1], [2, 2, 3, 3]] * 2


def test_a_layout_is_coloured_by_bank():
    padded = lang.make_naive_tensor_descriptor((3, 2), (33, 1))
    assert drawn(plots.lds_banks(padded, np.float32)) == [[0, 1], [1, 2], [2, 3]]


def test_tiles_are_coloured_by_block():
    order = plots.tile_order(pt.GemmSpatiallyLocalTilePartitioner(1, 2), 4, 3)
    assert drawn(order) == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]


def test_a_timeline_shows_the_next_tile_fetched_before_this_one_is_multiplied():
    axes = plots.timeline(COMP_V3.simulate(*operands(64, 64, 96))).axes[0]
    rows = [label.get_text() for label in axes.get_yticklabels()]
    cells = [(rows[int(text.get_position()[1])], text.get_text()) for text in axes.texts]
    assert cells.index(("global read", "a\n2")) < cells.index(("multiply", "0")) < cells.index(("LDS read", "a\n1"))


def test_the_wrong_thing_is_refused():
    with pytest.raises(pt.SpecError, match="pass a Report"):
        plots.timeline(COMP_V3)
