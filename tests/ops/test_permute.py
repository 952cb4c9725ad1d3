import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile import lang
from pytile.ops import Permute
from pytile.targets import TARGETS
from tests.support import BF16, F16, F32, advised, among_sentinels, assert_only_wrote, normal, on, refusal

TYPES = ["float16", "uint8", "float32", "int64", "complex128", "bool", "S3", pt.float8_e4m3fnuz]


def any_bits(shape, dtype):
    """Among them NaNs of every kind, which a conversion would change."""
    dtype = np.dtype(dtype)
    raw = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, (*shape, dtype.itemsize), np.uint8)
    return raw.view(dtype).reshape(shape)


@on("gfx942", "sm_90", "host:gfx942")
def test_any_permutation_moves_every_bit(where):
    @settings(max_examples=8 if where.is_host else 30)
    @given(st.data())
    def check(data):
        shape = data.draw(
            st.lists(st.sampled_from([8, 3, 1, 2, 33, 72, 0]), max_size=6).filter(lambda s: np.prod(s) < 60000)
        )
        x = any_bits(shape, data.draw(st.sampled_from(TYPES)))
        x = x[(*(slice(None, None, data.draw(st.sampled_from([1, 1, 1, -1, 2]))) for _ in shape), ...)]
        axes = data.draw(st.permutations(range(x.ndim)))
        note(f"{x.shape} {x.strides} {x.dtype} {axes}")
        out = where(Permute(axes), x)
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (x.transpose(axes).shape, x.dtype, True)
        assert out.tobytes() == x.transpose(axes).tobytes()

    check()


@on("gfx1100", "host:gfx942")
@pytest.mark.parametrize("axes", [(2, 0, 1), (1, 0, -1)])
def test_a_function_and_a_change_of_dtype_into_a_strided_result(where, axes):
    x = normal(40, 3, 72, dtype=F32)
    spec = Permute(axes, elementwise=lambda x, scale: lang.relu(x) * scale, out_dtype=BF16)
    expected = np.maximum(x, 0).transpose(axes) * 2
    out = among_sentinels(*expected.shape, dtype=BF16, order="F")
    assert np.array_equal(where(spec, x, scale=2, out=out), expected.astype(BF16))
    assert np.array_equal(spec.reference(x, scale=2), expected)
    assert_only_wrote(out)


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100", "sm_90"])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_the_defaults_have_no_bank_conflicts_and_wide_accesses(target, dtype):
    report = Permute((1, 0), target=target).simulate(np.zeros((256, 256), dtype), blocks=[0])
    assert report.lds_bytes and not report.bank_conflicts
    assert {row.vector_bytes for row in report.traffic if row.space == "global"} == {16}


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_odd_rows_are_stored_in_vectors_and_whole_sectors(dtype):
    report = Permute((1, 0), target="sm_90").simulate(np.zeros((1001, 999), dtype), at=(500, 500))
    [stores] = [row for row in report.traffic if row.space == "global" and row.writes and row.nbytes]
    assert (stores.vector_bytes, 32 * stores.cost) == (16, stores.nbytes)


@on("gfx942")
def test_each_field_changes_the_kernel(where):
    x, options = normal(72, 136), [{}, {"block_tile": (24, 40)}, {"lds_pad": 0}, {"lds_pad": 2}, {"vector": 2}]
    specs = [where.spec(Permute((1, 0), **fields)) for fields in options]
    assert all(np.array_equal(where(spec, x), x.T) for spec in specs)
    assert len({spec.plan(x).source for spec in specs}) == len(specs)


def test_axes_are_merged_first():
    assert (
        Permute((0, 3, 4, 1, 2)).plan(normal(2, 8, 8, 4, 16)).source
        == Permute((0, 2, 1)).plan(normal(2, 64, 64)).source
    )


@pytest.mark.parametrize("target", TARGETS)
def test_it_compiles_without_spills(compiles, target):
    compiles(target)
    assert Permute((0, 2, 1), target=target).plan(pt.TensorSpec((50, 2001, 2000), F16)).compile().resources.spills == 0


def test_offsets_past_2_to_the_31():
    x = np.zeros((2**15 + 8, 2**16), F16)[:, :64]
    x[-8:] = normal(8, 64)
    assert np.array_equal(Permute((1, 0)).simulate(x, at=(-1, -1)).output[:, -8:], x[-8:].T)


def test_bad_input():
    x = normal(9, 9)
    with pytest.raises(pt.SpecError, match="each of the axes 0 to 1 once"):
        Permute((0, 0))
    refusal(Permute((2, 1, 0)), "is for 3 axes", x)
    refusal(Permute((1, 0)), "out overlaps x", x, out=x)
    refusal(Permute((1, 0), elementwise=abs), "convert it to float32", x.astype(np.complex64))
    for spec, reason in [
        (Permute((1, 0), vector=16), "allow 8"),
        (Permute((1, 0), block_tile=(256, 256)), "bytes of LDS"),
    ]:
        assert np.array_equal(
            advised(refusal(spec.replace(target="gfx942"), reason, x), r"spec\.replace", spec=spec)(x), x.T
        )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("source", "result"), [("float16", "float32"), ("int8", "float16"), ("int8", "float32")])
@pytest.mark.parametrize(("shape", "axes"), [((2, 64, 7, 7), (0, 2, 3, 1)), ((16, 33), (1, 0))])
def test_odd_rows_are_turned_and_widened(shape, axes, source, result, target):
    x = (20 * normal(*shape)).astype(source)
    assert np.array_equal(Permute(axes, out_dtype=result, target=target)(x), x.transpose(axes).astype(result))
