"""Why is this transpose slow? `plan.explain()` names the cause and the line, and needs no GPU."""

import numpy as np

import pytile as pt
from pytile import lang


@pt.kernel(
    grid=lambda x: (lang.ceil_div(x.shape[1], 64), lang.ceil_div(x.shape[0], 64)),
    warps=4,
    makes={"out": lambda x: pt.TensorSpec(x.shape[::-1], x.dtype)},
)
def transpose(x, out: pt.Out, through_lds: pt.Const[bool] = False, pad: pt.Const[int] = 0):
    top, left = 64 * lang.block_id(1), 64 * lang.block_id(0)
    tile = lang.load_tile(lang.make_tile_window(x, (64, 64), (top, left)))
    turned = tile.T
    if through_lds:
        lds = lang.allocate_lds(lang.make_naive_tensor_descriptor((64, 64), (64 + pad, 1)), x.dtype, "square")
        lang.store_tile(lang.make_tile_window(lds, (64, 64)), tile)
        lang.block_sync_lds()
        turned = lang.load_tile(lang.make_tile_window(lds.mT, (64, 64)))
    lang.store_tile(lang.make_tile_window(out, (64, 64), (left, top)), turned)


if __name__ == "__main__":
    large, spec = pt.TensorSpec((8192, 8192), "float16"), transpose.replace(target="sm_90")
    attempts = [{}, {"through_lds": True}, {"through_lds": True, "pad": 2}]
    direct, staged, padded = (spec.plan(large, **options).explain() for options in attempts)

    print(direct)  # its stores are narrow, so turn the tile in LDS
    assert direct.findings[0].cause == "narrow access"
    print(f"\nThrough LDS: {staged.seconds * 1e6:.0f} us, and {staged.findings[0].description}")
    assert staged.findings[0].cause == "bank conflict"
    print(f"With padded rows: {padded.seconds * 1e6:.0f} us, bound by {padded.bound}")
    assert padded.seconds < staged.seconds < direct.seconds and padded.bound == "memory"

    x = np.random.default_rng(0).standard_normal((100, 72)).astype(np.float16)
    assert all(np.array_equal(spec(x, **options), x.T) for options in attempts)
