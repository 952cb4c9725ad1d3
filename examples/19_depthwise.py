"""ConvNeXt's depthwise 7x7 layer with its bias. Groups so narrow get the direct kernel, in all three directions."""

import numpy as np

from pytile.ops import ConvBackwardData, ConvBackwardWeight, ConvForward

fields = {"padding": 3, "groups": 16, "axes": "NHWC", "out_dtype": "float32"}
rng = np.random.default_rng(0)
image = (2, 14, 14, 16)
x, dy, w, bias = (rng.standard_normal(shape).astype(np.float16) for shape in [image, image, (16, 7, 7, 1), 16])

forward = ConvForward(epilogue=lambda c, bias: c + bias, **fields)
for spec, operands, keywords in [
    (forward, (x, w), {"bias": bias}),
    (ConvBackwardData(**fields), (dy, w), {"input_shape": x.shape}),
    (ConvBackwardWeight(**fields), (x, dy), {"weight_shape": w.shape}),
]:
    plan = spec.plan(*operands, **keywords)
    assert plan.spec.direct
    np.testing.assert_allclose(plan(*operands, **keywords), spec.reference(*operands, **keywords), atol=1e-3)
    print(f"{plan.name} is right")

# The implicit GEMM gives the same, but each group uses one column of its tile.
by_gemm = forward.replace(direct=False)
np.testing.assert_allclose(by_gemm(x, w, bias=bias), forward(x, w, bias=bias), atol=1e-3)
print(f"{by_gemm.plan(x, w, bias=bias).name} agrees")
