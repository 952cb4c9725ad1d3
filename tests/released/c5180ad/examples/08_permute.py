"""NCHW to NHWC with a scale and a change of dtype, and what LDS's layout does to its bank conflicts."""

import numpy as np

from pytile.ops import Permute

to_nhwc = Permute((0, 2, 3, 1), elementwise=lambda x, scale: x * scale, out_dtype="float16", target="gfx942")
x = np.random.default_rng(0).standard_normal((2, 64, 16, 16), np.float32)

for label, spec in [("swizzled", to_nhwc), ("unpadded", to_nhwc.replace(lds_pad=0))]:
    report = spec.simulate(x, scale=0.5)
    assert np.array_equal(report.output, (x.transpose(0, 2, 3, 1) * 0.5).astype(np.float16))
    print(f"{label}: right, with {sum(report.bank_conflicts.values())} cycles lost to bank conflicts")
