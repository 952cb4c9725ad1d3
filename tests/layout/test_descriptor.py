import numpy as np
import pytest

from pytile.core.errors import SpecError
from pytile.core.evaluation import evaluate
from pytile.core.index import Var
from pytile.layout import transforms as t
from pytile.layout.descriptor import make_naive_tensor_descriptor as naive
from pytile.layout.descriptor import make_naive_tensor_descriptor_packed as packed
from pytile.layout.descriptor import merge_dimensions, strided_axes
from pytile.layout.descriptor import transform_tensor_descriptor as transform
from pytile.layout.swizzle import make_xor_lds_descriptor

keep = t.make_pass_through_transform
LINE, MATRIX = naive([5], [3]), naive([6, 4], [5, 1])


def on_line(one):
    return transform(LINE, [one], [[0]], [[0]])


def im2col():
    ids = [[0], [1], [2]]
    padded = transform(packed([2, 5, 2]), [keep(2), t.make_pad_transform(5, 2, 1), keep(2)], ids, ids)
    taps = transform(padded, [keep(2), t.make_embed_transform([3, 2], [2, 3]), keep(2)], ids, [[0], [1, 2], [3]])
    pads = [t.make_right_pad_transform(4, 1), t.make_right_pad_transform(6, 2)]
    return transform(merge_dimensions(taps, (0, 2), (1, 3)), pads, ids[:2], ids[:2])


# Each key is a part of one golden case's name.
CHAINS = {
    "then pad(5,2,1)": on_line(t.make_pad_transform(5, 2, 1)),
    "right_pad(5,3)": on_line(t.make_right_pad_transform(5, 3)),
    "slice(5,1,4)": on_line(t.make_slice_transform(5, 1, 4)),
    "modulo(5,12)": on_line(t.make_modulo_transform(5, 12)),
    "offset(5,2)": on_line(t.make_offset_transform(5, 2)),
    "xor([6,4])": transform(MATRIX, [t.make_xor_transform([6, 4])], [[0, 1]], [[0, 1]]),
    "merge([4,6])": transform(MATRIX, [t.make_merge_transform([4, 6])], [[1, 0]], [[0]]),
    "unmerge([2,3])": transform(MATRIX, [t.make_unmerge_transform([2, 3]), keep(4)], [[0], [1]], [[2, 0], [1]]),
    "freeze(4)": transform(MATRIX, [t.make_freeze_transform(4), keep(4)], [[0], [1]], [[], [0]]),
    "im2col": im2col(),
    "rows 32, kK 32, KPack 8, layers 2": make_xor_lds_descriptor(32, 32, 8, 2),
    "rows 16, kK 64, KPack 8, layers 1": make_xor_lds_descriptor(16, 64, 8),
}


def by_ints(descriptor):
    return zip(*(descriptor.locate(at) for at in np.ndindex(*descriptor.lengths)))


def by_arrays(descriptor):
    return descriptor.locate(np.indices(descriptor.lengths).reshape(len(descriptor.lengths), -1))


def by_tracing(descriptor):
    axes = [Var("i", 0, length - 1) for length in descriptor.lengths]
    values = {axis: grid.ravel() for axis, grid in zip(axes, np.indices(descriptor.lengths))}
    return [evaluate(x, values) for x in descriptor.locate(axes)]


def everywhere(descriptor, locate=by_arrays):
    """The offsets and validity of all elements, in row-major order."""
    return [np.broadcast_to(x, np.prod(descriptor.lengths)).astype(int).tolist() for x in locate(descriptor)]


@pytest.mark.parametrize("locate", [by_ints, by_arrays, by_tracing])
@pytest.mark.parametrize("name", CHAINS)
def test_chains_match_ck_tile(golden, name, locate):
    [case] = [case for case in golden("descriptors")["cases"] if name in case["name"]]
    descriptor = CHAINS[name]
    assert (list(descriptor.lengths), descriptor.element_space_size) == (case["lengths"], case["element_space_size"])
    assert everywhere(descriptor, locate) == [case["offset"], case["valid"]]


def test_im2col_gathers_what_numpy_does():
    image = np.arange(1, 21).reshape(2, 5, 2)
    padded = np.pad(image, [(0, 0), (2, 1), (0, 0)])
    patches = np.array([padded[n, 3 * w : 3 * w + 5 : 2].ravel() for n in range(2) for w in range(2)])
    offsets, valid = im2col().locate(np.indices((5, 8)))
    gathered = np.zeros((5, 8), int)
    gathered[valid] = image.ravel()[offsets[valid]]
    np.testing.assert_array_equal(gathered, np.pad(patches, [(0, 1), (0, 2)]))


def test_a_left_pad_tests_only_its_own_end():
    descriptor = on_line(t.make_left_pad_transform(5, 2))
    assert [descriptor.locate([i]) for i in (1, 2, 7)] == [(-3, 0), (0, 1), (15, 1)]


def test_replicated_dimensions_do_not_move():
    repeats = [t.make_replicate_transform([2, 1]), keep(5), t.make_insert_transform(3)]
    descriptor = transform(LINE, repeats, [[], [0], []], [[0, 1], [2], [3]])
    expected = np.broadcast_to(3 * np.arange(5)[:, None], (2, 1, 5, 3))
    assert descriptor.lengths == expected.shape
    assert everywhere(descriptor)[0] == expected.ravel().tolist()


def test_lengths_may_be_known_only_at_run_time():
    sizes, row, column = [Var(name, 1) for name in "abc"], Var("row", 0), Var("column", 0)
    offset = merge_dimensions(packed(sizes), (2, 0), (1,)).offset(row, column)
    values = dict(zip([*sizes, row, column], [2, 3, 5, *np.indices((10, 3))]))
    expected = np.arange(30).reshape(2, 3, 5).transpose(2, 0, 1).reshape(10, 3)
    np.testing.assert_array_equal(evaluate(offset, values), expected)


def test_strided_axes_see_through_merges_only():
    merged = merge_dimensions(naive((2, 3, 4), (100, 10, 1)), (2, 0), (), (1,))
    assert strided_axes(merged) == [[(4, 1), (2, 100)], [(1, 0)], [(3, 10)]]
    assert strided_axes(im2col()) is None


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: naive((2, 3), (1,)), "differ in number"),
        (lambda: MATRIX.offset(1), "1 coordinates index a descriptor of 2 dimensions"),
        (lambda: transform(LINE, [keep(5)], [[0]], []), "1 transforms have 1 lower and 0 upper"),
        (lambda: transform(MATRIX, [keep(6)], [[0]], [[0]]), "each of the 2 old dimensions once"),
        (lambda: transform(LINE, [keep(5)], [[0]], [[1]]), r"upper_ids names \[1\]"),
        (lambda: transform(MATRIX, [keep(24)], [[0, 1]], [[0]]), "takes 1 dimensions and gives 1"),
        (lambda: transform(LINE, [keep(4)], [[0]], [[0]]), "to have length 4, but it has 5"),
        (lambda: t.make_pad_transform(5, -9, 0), "none may be negative"),
        (lambda: t.make_embed_transform((2, 3), (1,)), "2 lengths and 1 coefficients"),
        (lambda: t.make_slice_transform(5, 2, 6), "the slice 2:6 does not lie in a dimension of 5"),
        (lambda: t.make_xor_transform((4, 6)), "the second a power of two"),
    ],
)
def test_mistakes_are_refused_at_the_authors_line(mistake, message):
    with pytest.raises(SpecError, match=f"^test_descriptor.py:{mistake.__code__.co_firstlineno}: .*{message}"):
        mistake()
