"""The mixtures of experts of model-workloads.json."""

import functools
import os
from collections.abc import Callable, Iterator

import torch
from measure import Case, roughly_equal
from model_suites import WORKLOADS, random_weight, swiglu
from suites import randn
from torch import Tensor

import pytile.torch
from pytile import ops

Moe = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # of x, w_up, w_down, ids and weights

# A bound on each element would have to allow for every rounding between the products going one way, and would pass
# almost anything. So vectors are compared, along axes where their terms do not cancel. A rounding to bf16 moves one
# by about 0.0017 of its length, and the few on the way add as squares.
TOLERANCE = 0.01
AXES = (1, 1, 1, 2, 0)  # for the result, and for the gradients of x, w_up, w_down and weights


class _Permuted(torch.autograd.Function):
    """`rows[order]`, with a gradient that gathers too. Plain indexing would have it scattered by atomics."""

    @staticmethod
    def forward(ctx, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None, None]:
        [inverse] = ctx.saved_tensors
        return gradient[inverse], None, None


def _by_grouped_mm(x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    order = ids.flatten().argsort()
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    ends = (ids.flatten() <= torch.arange(len(w_up), device=x.device)[:, None]).sum(1, dtype=torch.int32)
    rows = _Permuted.apply(x.repeat_interleave(ids.shape[1], 0), order, inverse)
    rows = torch._grouped_mm(swiglu(torch._grouped_mm(rows, w_up.mT, ends)), w_down.mT, ends)
    slots = _Permuted.apply(rows, inverse, order).view(*ids.shape, -1)
    return (slots * weights[..., None]).sum(1).to(x.dtype)


def _peers() -> dict[str, Moe]:
    os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"  # read at the import; tuning takes minutes
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return {
        "torch.compile": torch.compile(_by_grouped_mm, dynamic=False, fullgraph=True),
        "liger, untuned": LigerFusedMoEFunction.apply,
    }


def _with_backward(moe: Moe, leaves: list[Tensor], ids: Tensor, dy: Tensor) -> list[Tensor]:
    x, w_up, w_down, weights = leaves
    y = moe(x, w_up, w_down, ids, weights)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def _expected(x: Tensor, w_up: Tensor, w_down: Tensor, ids: Tensor, weights: Tensor, dy: Tensor) -> list[Tensor]:
    """What `_with_backward` gives, computed expert by expert in float64, and kept in fp32."""
    results = [torch.zeros_like(array, dtype=torch.float32) for array in (x, x, w_up, w_down, weights)]
    y, *gradients = results
    for expert in range(len(w_up)):
        tokens, slots = torch.where(ids == expert)
        places = tokens, expert, expert, (tokens, slots)
        leaves = [array[at].double().requires_grad_() for array, at in zip((x, w_up, w_down, weights), places)]
        rows, up, down, shares = leaves
        part = swiglu(rows @ up.T) @ down.T * shares[:, None]
        y[tokens] += part.detach()
        for total, at, term in zip(gradients, places, torch.autograd.grad(part, leaves, dy[tokens].double())):
            total[at] += term
    return results


def moe_cases(tokens: int, experts: int, top_k: int, hidden: int, intermediate: int) -> Iterator[Case]:
    x, dy = randn(tokens, hidden), randn(tokens, hidden)
    w_up, w_down = random_weight(experts, 2 * intermediate, hidden), random_weight(experts, hidden, intermediate)
    logits, ids = randn(tokens, experts, dtype=torch.float32).topk(top_k)
    weights, ids = logits.softmax(1), ids.int()
    name, arguments = f"t{tokens} e{experts} k{top_k} h{hidden} i{intermediate}", (x, w_up, w_down, ids, weights)
    expected, peers = _expected(*arguments, dy), _peers()
    yield Case(
        f"forward {name}",
        functools.partial(ops.FusedMoe(), *arguments),
        {key: functools.partial(peer, *arguments) for key, peer in peers.items()},
        lambda y: roughly_equal(y, expected[0], tolerance=TOLERANCE),
        "forward",
        check_peer=lambda y: roughly_equal(y, expected[0]),
    )

    def check_peer(results: list[Tensor]) -> bool:
        """What a peer gives for the experts that no token chose is not held against it."""
        chosen = ids.unique().long()
        return all(
            roughly_equal(*(array[chosen] if array.ndim == 3 else array for array in pair), axis)
            for *pair, axis in zip(results, expected, AXES)
        )

    leaves = [array.detach().requires_grad_() for array in (x, w_up, w_down, weights)]
    yield Case(
        f"with backward {name}",
        functools.partial(_with_backward, pytile.torch.moe, leaves, ids, dy),
        {key: functools.partial(_with_backward, peer, leaves, ids, dy) for key, peer in peers.items()},
        lambda results: all(roughly_equal(*each, TOLERANCE) for each in zip(results, expected, AXES)),
        "with backward",
        check_peer=check_peer,
    )


def moe() -> Iterator[Case]:
    for case in WORKLOADS["moe"]["cases"]:
        yield from moe_cases(**case)


SUITES = {"moe": moe}
