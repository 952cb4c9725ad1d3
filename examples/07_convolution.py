"""A grouped, strided convolution with a fused bias and ReLU, and its two gradients."""

import numpy as np

from pytile import lang
from pytile.ops import ConvBackwardData, ConvBackwardWeight, ConvForward

fields = {"stride": 2, "padding": 1, "groups": 2, "axes": "NHWC", "out_dtype": "float32"}
rng = np.random.default_rng(0)
x, w, dy, bias = (rng.standard_normal(s).astype(np.float16) for s in [(2, 9, 9, 16), (32, 3, 3, 8), (2, 5, 5, 32), 32])

forward = ConvForward(epilogue=lambda c, bias: lang.relu(c + bias), **fields)
for spec, operands, keywords in [
    (forward, (x, w), {"bias": bias}),
    (ConvBackwardData(**fields), (dy, w), {"input_shape": x.shape}),
    (ConvBackwardWeight(**fields), (x, dy), {"weight_shape": w.shape}),
]:
    result, expected = spec(*operands, **keywords), spec.reference(*operands, **keywords)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    # The naive kernel sums in double, and can serve as the reference on a GPU, where NumPy would be slow.
    np.testing.assert_allclose(spec.replace(algorithm="naive")(*operands, **keywords), expected, atol=1e-5)
    print(f"{type(spec).__name__}: {result.shape} is right")
