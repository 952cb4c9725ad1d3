import numpy as np
import pytest

from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate
from pytile.core.index import Var, multiple_of
from pytile.layout.swizzle import make_panel_lds_descriptor, make_xor_lds_descriptor, panel_swizzle, swizzle_bytes


def offsets(descriptor):
    return descriptor.offset(*np.indices(descriptor.lengths))


@pytest.mark.parametrize(("rows", "columns", "pack", "layers"), [(192, 32, 8, 2), (24, 16, 4, 4), (5, 64, 8, 1)])
def test_the_xor_layout_follows_ck_tiles_formula(rows, columns, pack, layers):
    m, k = np.indices((rows, columns))
    pieces = columns // pack
    piece = (m % layers * pieces + k // pack) ^ (m // layers % (layers * pieces))
    expected = m // layers * columns * layers + piece * pack + k % pack
    np.testing.assert_array_equal(offsets(make_xor_lds_descriptor(rows, columns, pack, layers)), expected)


def test_rows_of_128_bytes_lie_as_hopper_reads_them():
    row, piece = np.indices((64, 8))
    found = 2 * offsets(make_panel_lds_descriptor((64, 64), 2))[:, ::8]
    np.testing.assert_array_equal(found, 128 * row + 16 * (piece ^ row % 8))


def test_the_next_64_columns_of_an_mn_major_tile_start_8192_bytes_on():
    descriptor = make_panel_lds_descriptor((128, 64), 2, contiguous=0)
    assert [2 * descriptor.offset(*at) for at in ((64, 0), (0, 8), (0, 16))] == [8192, 1024, 2048]


def test_rows_of_64_bytes_turn_every_second_row():
    pieces = offsets(make_panel_lds_descriptor((8, 32), 2))[:, ::8] % 32 // 8
    assert pieces.tolist() == np.repeat([[0, 1, 2, 3], [1, 0, 3, 2], [2, 3, 0, 1], [3, 2, 1, 0]], 2, 0).tolist()


@pytest.mark.parametrize("contiguous", [0, 1])
@pytest.mark.parametrize("itemsize", [1, 2, 4])
@pytest.mark.parametrize(("row_bytes", "span"), [(48, 16), (96, 32), (64, 64), (192, 64), (128, 128), (384, 128)])
def test_a_panel_is_the_hardware_swizzle_of_its_plain_form(row_bytes, span, itemsize, contiguous):
    lengths = (24, row_bytes // itemsize)[:: 1 if contiguous else -1]
    descriptor = make_panel_lds_descriptor(lengths, itemsize, contiguous)
    swizzle, found = panel_swizzle(descriptor), offsets(descriptor)
    assert swizzle.span == span
    plain = swizzle.unswizzled(np.indices(lengths))
    np.testing.assert_array_equal(found * itemsize, swizzle_bytes(plain * itemsize, span))
    np.testing.assert_array_equal(np.sort(found.ravel()), np.arange(found.size))


@pytest.mark.parametrize(
    "descriptor",
    [
        make_xor_lds_descriptor(64, 32, 8, 2),
        make_panel_lds_descriptor((64, 128), 2),
        make_panel_lds_descriptor((8, 96), 2),
    ],
)
def test_a_traced_piece_is_provably_aligned_and_contiguous(descriptor):
    rows, columns = descriptor.lengths
    row, piece, element = Var("row", 0, rows - 1), Var("piece", 0, columns // 8 - 1), Var("element", 0, 7)
    base = descriptor.offset(row, 8 * piece)
    assert descriptor.offset(row, 8 * piece + element) is base + element
    assert multiple_of(base) % 8 == 0
    values = dict(zip((row, piece), np.indices((rows, columns // 8))))
    np.testing.assert_array_equal(evaluate(base, values), offsets(descriptor)[:, ::8])


def test_a_height_that_is_no_multiple_of_8_is_not_swizzled():
    assert (offsets(make_panel_lds_descriptor((12, 64), 2)).ravel() == range(12 * 64)).all()


def test_other_layouts_are_not_taken_for_panels():
    assert panel_swizzle(make_xor_lds_descriptor(8, 64, 8)) is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: make_xor_lds_descriptor(33, 32, 8, 2), "33 x 32 needs layers=2 to divide its rows"),
        (lambda: make_xor_lds_descriptor(32, 36, 8), "pack=8 its columns"),
        (lambda: make_xor_lds_descriptor(32, 24, 8), "a power of two"),
        (lambda: make_panel_lds_descriptor((8, 12), 2), "8 rows of 24 bytes"),
        (lambda: make_panel_lds_descriptor((2, 8, 64), 2), "needs two lengths"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    with pytest.raises(SpecError, match=message):
        mistake()
