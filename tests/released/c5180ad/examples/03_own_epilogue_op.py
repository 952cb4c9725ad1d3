"""An epilogue op of your own: a causal mask with a position bias, as attention scores need."""

import numpy as np

from pytile import epilogue as ep
from pytile import lang
from pytile.ops import Gemm


class CausalScores(ep.EpilogueOp):
    scalars = ("slope",)  # becomes a keyword of the call

    def __call__(self, ctx):
        row, column = ctx.coordinates
        ctx.tile = lang.where(column <= row, ctx.tile + ctx.read("slope") * (column - row), -np.inf)


row_maximum = ep.ReduceOp("max", to="largest", axis=-1)
scores = Gemm(epilogue=CausalScores() >> row_maximum >> ep.CShuffleEpilogue(), out_dtype="float32")

rng = np.random.default_rng(0)
q, k = (rng.standard_normal((2, 200, 64)).astype(np.float16) for _ in range(2))
row, column = np.indices((200, 200))
expected = np.where(column <= row, q.astype(float) @ k.astype(float).mT + 0.125 * (column - row), -np.inf)

for target in ("gfx942", "sm_90"):
    largest = np.empty((2, 200), np.float32)
    result = scores.replace(target=target)(q, k.mT, slope=0.125, largest=largest)
    np.testing.assert_allclose(result, expected, atol=1e-4)
    np.testing.assert_allclose(largest, expected.max(-1), atol=1e-4)
    print(f"{target}: the scores and their row maxima are right")
