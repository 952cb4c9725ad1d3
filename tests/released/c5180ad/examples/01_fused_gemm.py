"""A fused GEMM, e = gelu(alpha a b + bias) + residual: simulated, checked, compiled, and run if there is a GPU."""

import numpy as np

import pytile as pt
from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm

gemm = Gemm(
    shape=pt.TileGemmShape(block_tile=(128, 128, 32), block_warps=(2, 2, 1), warp_tile=(32, 32, 16)),
    partitioner=pt.GemmSpatiallyLocalTilePartitioner(group_num=8, m01=4),
    pipeline=pt.GemmPipelineCompV3(),
    epilogue=ep.ScaleScalarOp("alpha")
    >> ep.CastAndStoreToLdsOp()
    >> ep.LoadFromLdsOp()
    >> ep.ElementwiseOp(lambda c, bias, residual: lang.gelu(c + bias) + residual)
    >> ep.StoreOp()
    >> ep.MoveWindowsOp(),
)

rng = np.random.default_rng(0)
m, n, k = 500, 392, 264  # no multiples of the tile
a, weight, bias, residual = (rng.standard_normal(shape).astype(np.float16) for shape in [(m, k), (n, k), n, (m, n)])
b, args = weight.T, {"alpha": 0.5, "bias": bias, "residual": residual}


def check(label, e):
    """The product is rounded to fp16 on its way through LDS, GELU's slope is under 1.13, and e is rounded too."""
    expected, a64, b64 = gemm.reference(a, b, **args), a.astype(float), b.astype(float)
    through_lds = args["alpha"] * (2**-11 * abs(a64 @ b64) + 2**-18 * abs(a64) @ abs(b64))
    worst = np.max(abs(e - expected) / (2**-11 * abs(expected) + 1.13 * through_lds))
    print(f"{label}: the worst error against float64 is {worst:.2f} of what rounding allows")
    assert worst <= 1


check("simulated", gemm(a, b, **args))

plan = gemm.replace(target="gfx942").plan(a, b, **args)
print(f"{plan.name}: {len(plan.source.splitlines())} lines of HIP")
try:
    compiled = plan.compile()
    used = compiled.resources
    print(f"{compiled.compiler}: {used.registers} registers, {used.spills} spills, {used.lds_bytes} bytes of LDS")
except pt.CompileError as error:
    print(f"not compiled: {error}")

try:
    check("launched", gemm(a, b, mode="gpu", **args))
    print(pt.benchmark(gemm, a, b, **args))
except pt.DeviceError as error:
    print(f"not launched: {error}")
