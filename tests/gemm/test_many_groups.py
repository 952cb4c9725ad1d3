"""Groups by offsets: the search for a tile's group, and stores by TMA that must stop at a group's end."""

import numpy as np
import pytest

import pytile as pt
from pytile.ops import GroupedGemm
from tests.gemm.test_grouped import by_rows
from tests.support import BF16, among_sentinels, assert_close, assert_only_wrote, normal, on, on_hopper


@on("sm_90", "host:gfx942", "gfx1201")
@pytest.mark.parametrize("split_k", [1, 2])
def test_a_block_finds_its_tiles_among_many_groups_and_long_runs_of_empty_ones(where, split_k):
    counts = [0] * 17 + [1, 16, 70, 0, 15, 17, 3, 32, 2] + [0] * 20 + [5]
    ends = np.cumsum(counts, dtype=np.int32)
    a, b, out = normal(170, 72), normal(len(counts), 72, 24), among_sentinels(170, 24)
    spec = GroupedGemm(shape=pt.TileGemmShape((64, 32, 32)), split_k=split_k, traits=pt.TileGemmTraits(persistent=True))
    where.crowded(spec, a, b, offsets=ends, out=out)
    assert_close(out, *by_rows(a, b, ends))
    assert_only_wrote(out)


@on_hopper
@pytest.mark.parametrize("order", "CF")
def test_a_groups_nan_stays_in_its_rows(where, order):
    a, b, ends = normal(200, 64), normal(3, 64, 72), np.array([21, 133, 200], np.int32)
    b[1] = a[21] = np.nan
    out = where(GroupedGemm(), a, b, offsets=ends, out=np.zeros((200, 72), a.dtype, order))
    assert np.array_equal(np.isnan(out), np.broadcast_to(np.isin(np.arange(200), range(21, 133))[:, None], out.shape))


def test_groups_are_stored_by_tma_beside_as_many_stages_as_ever_fitted():
    a, b, ends = pt.TensorSpec((999, 64), BF16), pt.TensorSpec((4, 64, 192), BF16), pt.TensorSpec((4,), "int32")
    shape, pipeline = pt.TileGemmShape((128, 192, 64), (8, 1, 1)), pt.GemmPipelineWarpSpecialized(stages=5)
    assert (
        "pt_bulk_store" in GroupedGemm(shape=shape, pipeline=pipeline, target="sm_90").plan(a, b, offsets=ends).source
    )
