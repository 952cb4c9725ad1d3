"""fp32 is multiplied exactly. `precision="tf32"` gives up 13 bits of each operand for the speed of the matrix units."""

import numpy as np

from pytile.ops import Gemm

rng = np.random.default_rng(0)
a, b = (rng.standard_normal(shape, np.float32) for shape in ((128, 256), (256, 96)))
expected = a.astype(float) @ b.astype(float)
size = abs(a).astype(float) @ abs(b).astype(float)  # which any sum's error is in proportion to

for target in ("gfx942", "gfx1100", "sm_90"):
    for allowed in ("exact", "tf32"):
        plan = Gemm(precision=allowed, target=target).plan(a, b)
        used = plan.spec.precision  # gfx1100 has no tf32, and stays exact
        error = np.max(abs(plan(a, b) - expected) / size)
        assert error < (2**-10 if used == "tf32" else 2**-20)
        print(f"{target:8} allows {allowed:5} uses {used:5} error {error:.0e}  {type(plan.spec.pipeline).__name__}")
