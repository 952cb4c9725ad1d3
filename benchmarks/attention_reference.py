"""Attention and its gradients in float64, for a few key heads, each with its whole group of query heads.

Each row of a result is a sum of vectors, whose weights a kernel rounds to bf16. Those errors add as squares, so a row
is held to a part of its *spread*: the root of the sum of its terms' squared lengths. The row's own length would not do,
since terms may cancel: under a causal mask, the first query's gradient is exactly 0. Nor would the plain sum of the
lengths, which in a long row is large enough to hide a wrong key.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 0.01  # a rounding to bf16 moves a term by 0.004 of its length at most, and the sum is rounded too
ROWS = 512  # queries at a time, which keeps the scores small

Function = Callable[..., Tensor]  # a mask or a score, as FlexAttention takes them


class Rows(NamedTuple):
    values: Tensor
    squared_spread: Tensor  # of each row

    @staticmethod
    def zeros_like(array: Tensor) -> "Rows":
        return Rows(torch.zeros_like(array), torch.zeros_like(array[..., 0]))

    def add(self, at: slice | tuple[int, slice], weights: Tensor, vectors: Tensor, sizes: Tensor) -> None:
        """Adds `weights @ vectors` to some rows. A weight's error is in proportion to its entry in `sizes`."""
        self.values[at] += weights @ vectors
        self.squared_spread[at] += sizes.square() @ vectors.square().sum(1)

    def admit(self, result: Tensor, tolerance: float) -> bool:
        """A NaN fails."""
        errors = (result.detach().double() - self.values).norm(dim=-1)
        return bool((errors <= tolerance * self.squared_spread.sqrt()).all())


class Group(NamedTuple):
    """What is expected for one key head of one batch."""

    batch: int
    key_head: int
    heads: slice
    lse: Tensor
    o: Rows
    dq: Rows
    dk: Rows
    dv: Rows


class Reference:
    """Arrays are [batch, head, position, size]. Every query must see a key, and gradients need `do`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        do: Tensor | None = None,
        mask: Function | None = None,
        score: Function | None = None,
    ) -> None:
        self._q, self._k, self._v, self._do, self._mask, self._score = q, k, v, do, mask, score
        batches, key_heads = k.shape[:2]
        pairs = {(0, key_heads - 1), (batches // 2, key_heads // 2), (batches - 1, 0)}
        self._groups = [self._compute(batch, key_head) for batch, key_head in sorted(pairs)]

    def has_output(self, o: Tensor, tolerance: float = TOLERANCE) -> bool:
        if o.shape != self._q.shape or not o.isfinite().all():
            return False
        return all(group.o.admit(o[group.batch, group.heads], tolerance) for group in self._groups)

    def has_lse(self, lse: Tensor) -> bool:
        return all(((lse[group.batch, group.heads] - group.lse).abs() <= TOLERANCE).all() for group in self._groups)

    def has_gradients(self, gradients: Sequence[Tensor], tolerance: float = TOLERANCE) -> bool:
        for gradient, array in zip(gradients, (self._q, self._k, self._v), strict=True):
            if gradient.shape != array.shape or not gradient.isfinite().all():
                return False
        dq, dk, dv = gradients
        return all(
            group.dq.admit(dq[group.batch, group.heads], tolerance)
            and group.dk.admit(dk[group.batch, group.key_head], tolerance)
            and group.dv.admit(dv[group.batch, group.key_head], tolerance)
            for group in self._groups
        )

    def _compute(self, batch: int, key_head: int) -> Group:
        count = self._q.shape[1] // self._k.shape[1]
        heads = slice(key_head * count, (key_head + 1) * count)
        q, k, v = self._q[batch, heads].double(), self._k[batch, key_head].double(), self._v[batch, key_head].double()
        group = Group(batch, key_head, heads, torch.zeros_like(q[..., 0]), *map(Rows.zeros_like, (q, q, k, v)))
        for member in range(count):
            for top in range(0, q.shape[1], ROWS):
                rows = member, slice(top, top + ROWS)
                self._add_queries(group, rows, q[rows], k, v)
        return group

    def _add_queries(self, group: Group, rows: tuple[int, slice], q: Tensor, k: Tensor, v: Tensor) -> None:
        member, positions = rows
        head, scale = group.heads.start + member, 1 / math.sqrt(q.shape[1])
        queries = positions.start + torch.arange(len(q), device=q.device)[:, None]
        place = group.batch, head, queries, torch.arange(len(k), device=q.device)

        # 1. The scores, and their slopes with respect to q @ k.T.
        scores, slopes = scale * q @ k.T, scale
        if self._score:
            scores, pullback = torch.func.vjp(lambda s: self._score(s, *place), scores)
            slopes = scale * pullback(torch.ones_like(scores))[0]
        if self._mask:
            scores = scores.where(self._mask(*place), -math.inf)

        # 2. The output.
        p = scores.softmax(1)
        group.lse[rows] = scores.logsumexp(1)
        group.o.add(rows, p, v, sizes=p)
        if self._do is None:
            return

        # 3. The gradients. dp - delta may cancel, and kernels take delta from a rounded o, so their errors remain.
        do = self._do[group.batch, head, positions].double()
        dp, delta_terms = do @ v.T, do * group.o.values[rows]
        delta = delta_terms.sum(1, keepdim=True)
        ds = slopes * p * (dp - delta)
        sizes = slopes * p * (dp.abs() + delta.abs() + delta_terms.norm(dim=1, keepdim=True))
        group.dq.add(rows, ds, k, sizes)
        group.dk.add(slice(None), ds.T, q, sizes.T)
        group.dv.add(slice(None), p.T, do, sizes=p.T)
