"""`reshape`, and slices along an axis that lies within threads."""

import numpy as np
import pytest

import pytile as pt
from pytile import lang

X = np.arange(64 * 12, dtype=np.float32).reshape(64, 12)


def run(change, shape):
    """Each thread holds one row."""

    @pt.kernel(grid=1, warps=1, target="gfx942")
    def kernel(x, out: pt.Out):
        rows = lang.make_tile_distribution([[64], [12]], [[(1, 0)]], [(2, 0)])
        tile = change(lang.load_tile(lang.make_tile_window(x, (64, 12)), distribution=rows))
        lang.store_tile(lang.make_tile_window(out, shape), tile)

    return kernel(X, np.empty(shape, np.float32))


@pytest.mark.parametrize("shape", [(768,), (64, 3, 4), (8, 96), (4, 1, 32, 6), (96, 8), (3, 16, 16), (6, 2, 64)])
def test_reshape_is_numpys(shape):
    np.testing.assert_array_equal(run(lambda tile: lang.reshape(tile, shape), shape), X.reshape(shape))


@pytest.mark.parametrize(("start", "length", "step"), [(1, 5, 1), (2, 4, 3), (11, 1, 2), (0, 6, 2)])
def test_a_slice_within_threads_lies_anywhere(start, length, step):
    result = run(lambda tile: lang.slice_tile(tile, (0, start), (64, length), (1, step)), (64, length))
    np.testing.assert_array_equal(result, X[:, start::step][:, :length])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda tile: lang.reshape(tile, (64, 11)), "as many elements"),
        (lambda tile: lang.slice_tile(tile, (0, 8), (64, 5)), "not spread evenly"),
        (lambda tile: lang.slice_tile(tile, (0, 0), (64, 5), (1, 3)), "not spread evenly"),
        (lambda tile: lang.slice_tile(tile, (0, 0), (64, 5), (1, 0)), "positive constant"),
    ],
)
def test_what_does_not_fit_is_refused(change, reason):
    with pytest.raises(pt.SpecError, match=reason):
        run(change, (64, 12))
