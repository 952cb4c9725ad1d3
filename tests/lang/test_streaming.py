"""A streaming load reads what any other does, with a hint to the caches."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang
from pytile.targets import TARGETS
from tests.support import normal, on, refusal


@pt.kernel(grid=lambda x: lang.ceil_div(x.shape[0], 16), warps=2, makes={"y": "x"})
def copy(x, y: pt.Out, streaming: pt.Const = True):
    source, destination = (lang.make_tile_window(view, (16, 128), (16 * lang.block_id(), 0)) for view in (x, y))
    lang.store_tile(destination, lang.load_tile(source, streaming=streaming))


@on("host:gfx942", "host:gfx1201", "sm_90")
@pytest.mark.parametrize("columns", [120, 116, 118, 119])
def test_it_reads_the_array_at_every_width(where, columns):
    x = normal(21, columns)
    assert np.array_equal(where(copy, x), x)


@pytest.mark.parametrize("target", TARGETS)
def test_it_changes_the_binary(target, compiles):
    compiles(target)
    x, spec = np.zeros((21, 119), np.int8), copy.replace(target=target)
    plain, streamed = (spec.plan(x, streaming=streaming).compile().binary for streaming in (False, True))
    assert plain != streamed


def test_it_is_refused_for_memory_that_is_written():
    @pt.kernel(grid=1, warps=1)
    def double(x: pt.InOut):
        window = lang.make_tile_window(x, (8, 8))
        lang.store_tile(window, 2 * lang.load_tile(window, streaming=True))

    refusal(double, "streaming=True is for an array that is only read, and x is not one", normal(8, 8))
