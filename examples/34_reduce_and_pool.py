"""The head of a classifier: pool the features, normalise them by their statistics, and pick the likeliest classes."""

import numpy as np

from pytile import ops

features = np.random.default_rng(0).standard_normal((4, 24, 8, 8)).astype("float16")

# Halve each image, as a ResNet's stem does.
shrink = ops.Pool("max", 3, stride=2, padding=1)
pooled = shrink(features)
assert pooled.shape == (4, 24, 4, 4)

# Each channel's mean and variance. The function's `mean` becomes a keyword, and no squared array is ever stored.
mean = ops.Reduce("mean", (0, 2, 3), keepdims=True, out_dtype="float32")(pooled)
spread = ops.Reduce("mean", (0, 2, 3), keepdims=True, out_dtype="float32", elementwise=lambda x, mean: (x - mean) ** 2)
variance = spread(pooled, mean=mean)
np.testing.assert_allclose(variance, pooled.astype(float).var((0, 2, 3), keepdims=True), rtol=1e-5)

# Normalise and average each image in one pass, and take its three strongest channels.
score = ops.Reduce("mean", (2, 3), out_dtype="float32", elementwise=lambda x, mean, var: (x - mean) / var**0.5)
scores = score(pooled, mean=mean, var=variance)
values, classes = ops.TopK(3)(scores)
assert np.array_equal(classes, np.argsort(-scores, kind="stable")[:, :3])
print("the likeliest classes:", classes.tolist())

# Back again: which features made the best scores? Each operator's `backward()` is an operator too.
d_scores = ops.TopK(3).backward()(classes, np.ones_like(values), length=24)
d_pooled = score.backward()(pooled, d_scores, mean=mean, var=variance)
d_features = shrink.backward()(d_pooled, features, pooled)
assert np.array_equal(d_features.any((2, 3)), d_scores != 0)
print(f"{np.count_nonzero(d_features)} of {features.size} features have a gradient")
