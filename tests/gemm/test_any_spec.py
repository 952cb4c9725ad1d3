"""Whatever is combined, the answer is right or the refusal is clear."""

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

import pytile as pt
from pytile.ops import Gemm
from pytile.targets import TARGETS
from tests.support import advised, assert_close, operands_of, pipelines, places, product

PARTITIONERS = [None, pt.GemmTile1DPartitioner(), pt.GemmTile2DPartitioner(), pt.StreamKTilePartitioner()]
SIZES = st.one_of(st.integers(1, 18).map(lambda n: 16 * n), st.integers(0, 290))


@st.composite
def shapes(draw, specialized, itemsize):
    """Mostly ones that some target can run."""
    depth = draw(st.sampled_from([64, 128, 32, 96])) // itemsize
    if specialized:
        warps, n = draw(st.sampled_from([4, 8])), draw(st.sampled_from([64, 128, 32, 48, 80, 24]))
        return pt.TileGemmShape((16 * warps * draw(st.integers(1, 2)), n, depth), (warps, 1, 1))
    side, warps = draw(st.sampled_from([32, 16])), [draw(st.sampled_from([2, 1, 3])) for _ in range(2)]
    tile = (*(side * count * draw(st.sampled_from([1, 2, 3])) for count in warps), depth)
    return pt.TileGemmShape(tile, (*warps, 1), draw(st.sampled_from([None, (side, side, 32 // itemsize)])))


def within(size, limit):
    """The size, less whole multiples of the limit, so that what is left over a tile stays the same."""
    return size and (size - 1) % limit + 1


@pytest.mark.parametrize("where", places("sm_90"), indirect=True)
@pytest.mark.parametrize("pipeline", [None, *pipelines()], ids=str)
def test_right_or_refused(where, pipeline):
    specialized, outcomes = isinstance(pipeline, pt.GemmPipelineWarpSpecialized), []

    @settings(max_examples=11)
    @given(st.data())
    def check(data):
        target = where.target if where.is_gpu or specialized else data.draw(st.sampled_from(list(TARGETS)))
        dtype = data.draw(st.sampled_from(TARGETS[target].operand_dtypes))
        flags = {name: data.draw(st.sampled_from([None, True])) for name in ("persistent", "pad_m", "pad_k")}
        spec = Gemm(
            target=target,
            pipeline=pipeline,
            shape=data.draw(st.one_of(shapes(specialized, dtype.itemsize), st.none())),
            partitioner=(partitioner := data.draw(st.sampled_from(PARTITIONERS))),
            split_k=None if partitioner is PARTITIONERS[-1] else data.draw(st.sampled_from([None, 3])),
            traits=pt.TileGemmTraits(transpose_c=not specialized and data.draw(st.booleans()), **flags),
        )
        m, n, k, orders = *(data.draw(SIZES) for _ in range(3)), data.draw(st.text("CF", min_size=3, max_size=3))
        if spec.shape and not where.is_gpu:  # hundreds of small tiles take long to simulate, and show nothing new
            m, n, k = (
                within(size, count * tile) for size, count, tile in zip((m, n, k), (4, 4, 8), spec.shape.block_tile)
            )
        a, b = operands_of(dtype, m, n, k, orders)
        out = np.full((m, n), 77, np.int32 if dtype == np.int8 else np.float32, order=orders[2])
        note(f"{spec} on {dtype} {m}x{n}x{k} {orders}")
        reasons = spec.why_unsupported(a, b, out=out)
        outcomes.append(not reasons)
        if reasons:
            spec = advised(reasons[-1], r"spec\.replace", spec=spec)
        if where.is_gpu:
            spec(a, b, out=out, mode="gpu")
        else:
            spec.simulate(a, b, out=out, options=pt.SimulationOptions(compute_units=data.draw(st.integers(2, 7))))
        c, slack = product(a, b)
        if dtype == np.int8:
            assert np.array_equal(out, c)
        else:
            assert_close(out, c, slack * where.coarseness(dtype))

    check()
    assert any(outcomes) or (where.is_gpu and where.target != "sm_90")
