"""`lang.StridedCopy`, as a user's operator would launch it."""

import attrs
import numpy as np
import pytest

import pytile as pt
from pytile import lang
from tests.support import F32, among_nan, among_sentinels, assert_only_wrote, normal, on, refusal


@attrs.frozen(kw_only=True, repr=False)
class CopyEach(pt.Operator):
    """Copies each of the arrays `x` to its `out`, in one launch. `options` are for every copy."""

    options: tuple = ()

    operand_names = ("x",)

    def bind_arguments(self, given):
        sizes, views, results = {}, {}, {}
        for name, role in (("x", "input"), ("out", "output")):
            for item in given.items_of(name):
                array = given.array(item)
                own = {f"{name}{item.position}_{axis}": length for axis, length in enumerate(array.shape)}
                sizes |= own
                views[item] = pt.View(array, own, role=role)
                if role == "output":
                    results[item] = array
        return pt.Binding(sizes, views, results, returns_list=True)

    def trace_launches(self, program, symbols):
        views = list(symbols.views.values())
        pairs = zip(views[: len(views) // 2], views[len(views) // 2 :])
        first, *others = (lang.StridedCopy(x, out, **dict(self.options)) for x, out in pairs)
        first.launch(program, "copy_each", *others)


def fitted(x, shape):
    """Cut, and filled up with zeros."""
    expected = np.zeros(shape, x.dtype)
    common = tuple(slice(min(lengths)) for lengths in zip(x.shape, shape))
    expected[common] = x[common]
    return expected


@on("sm_90", "gfx942", "host:gfx942", "host:gfx1100")
def test_several_copies_turn_pad_cut_and_convert_in_one_launch(where):
    sources = [
        among_nan(normal(2, 3, 7, 7)).transpose(0, 2, 3, 1),
        among_nan(normal(70, 261))[1:, 1:],
        normal(131, 40, dtype=F32).T,
        normal(5, 0),
    ]
    results = [among_sentinels(*shape) for shape in [(2, 7, 7, 8), (69, 264), (33, 136), (5, 3)]]
    assert where.spec(CopyEach()).plan(sources, out=results).source.count("void pytile_") == 1
    for x, out in zip(sources, where(CopyEach(), sources, out=results)):
        assert np.array_equal(out, fitted(x, out.shape).astype(out.dtype))
        assert_only_wrote(out)


@on("sm_90")
def test_the_function_leaves_the_zeros_alone(where):
    x, out = normal(3, 50).T, among_sentinels(50, 8)
    where(CopyEach(options=(("elementwise", lambda tile: tile + 1),)), [x], out=[out])
    assert np.array_equal(out, fitted(x + 1, out.shape))


@on("sm_90", "gfx90a")
@pytest.mark.parametrize("hints", [{"typical_shape": (2, 3, None)}, {"source_order": (2, 0, 1)}, {"tile": (3, 5, 7)}])
def test_a_wrong_hint_costs_only_time(where, hints):
    x, out = normal(11, 9, 40).transpose(2, 1, 0), among_sentinels(40, 9, 11)
    where(CopyEach(options=tuple(hints.items())), [x], out=[out])
    assert np.array_equal(out, x)


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("typical_shape", (3,), "an int or None for each"),
        ("source_order", (0, 0), "each axis once"),
        ("destination_order", 1, "each axis once"),
        ("tile", (0, 4), "a positive constant for each"),
        ("tile", (512, 512), "over 256"),
        ("vector", 3, "give 1, 2, 4, 8 or 16"),
        ("elementwise", lambda tile, scale: tile, "a function of one tile alone"),
        ("lds_pad", -1, "a number of elements"),
    ],
)
def test_bad_fields(name, value, reason):
    refusal(CopyEach(options=((name, value),)), reason, [normal(4, 4)], out=[normal(4, 4)])


def test_the_views_need_as_many_axes():
    refusal(CopyEach(), "give both as many axes", [normal(16)], out=[normal(4, 4)])
