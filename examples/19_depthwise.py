"""ConvNeXt's depthwise 7x7 layer with its bias, by the direct kernel, in all three directions."""

import numpy as np

import pytile as pt
from pytile.ops import ConvBackwardData, ConvBackwardWeight, ConvForward

# At the layer's real size it is the default.
x, w = pt.TensorSpec((128, 56, 56, 96), "float16"), pt.TensorSpec((96, 7, 7, 1), "float16")
plan = ConvForward(padding=3, groups=96, axes="NHWC").plan(x, w)
assert plan.spec.direct
print(f"the default is {plan.name}")

# A small one, which the simulator runs quickly.
fields = {"padding": 3, "groups": 16, "axes": "NHWC", "out_dtype": "float32", "direct": True}
rng = np.random.default_rng(0)
image = (2, 14, 14, 16)
x, dy, w, bias = (rng.standard_normal(shape).astype(np.float16) for shape in [image, image, (16, 7, 7, 1), 16])

forward = ConvForward(epilogue=lambda c, bias: c + bias, **fields)
for spec, operands, keywords in [
    (forward, (x, w), {"bias": bias}),
    (ConvBackwardData(**fields), (dy, w), {"input_shape": x.shape}),
    (ConvBackwardWeight(**fields), (x, dy), {"weight_shape": w.shape}),
]:
    np.testing.assert_allclose(spec(*operands, **keywords), spec.reference(*operands, **keywords), atol=1e-3)
    print(f"{type(spec).__name__} is right")

# The implicit GEMM gives the same, though a group fills only one column of its tile.
np.testing.assert_allclose(forward.replace(direct=False)(x, w, bias=bias), forward(x, w, bias=bias), atol=1e-3)
