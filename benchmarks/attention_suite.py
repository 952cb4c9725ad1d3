"""The attention and the decoding of model-workloads.json. Arrays are seen as [batch, head, position, size]."""

import functools
from collections.abc import Callable, Iterator

import torch
import torch._functorch.config
import torch.nn.functional as F
from attention_reference import Reference
from measure import Case
from model_suites import WORKLOADS
from suites import randn
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pytile as pt
from pytile import lang, ops

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # of q, k and v

WINDOW, CAP, DOCUMENTS = 1024, 50, 8
PAGE_LENGTH = 16
PEER_TOLERANCE = 0.02
HOST_SECONDS = 1e-3  # autograd hands a backward pass to another thread, and torch.compile has guards to run
BACK_ENDS = {
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, torch.backends.cuda.can_use_cudnn_attention),
    "flash": (SDPBackend.FLASH_ATTENTION, torch.backends.cuda.can_use_flash_attention),
}


# ---- Masks and scores. The masks work on pytile's tiles and on PyTorch's tensors alike. ----


def causal(batch, head, query, key):
    return key <= query


def in_window(batch, head, query, key):
    return (key <= query) & (query - key < WINDOW)


def in_document(batch, head, query, key, documents):
    return (key <= query) & (documents[batch, query] == documents[batch, key])


def capped(s, batch, head, query, key):
    return CAP * lang.tanh(s / CAP)


def capped_by_torch(s, batch, head, query, key):
    return CAP * torch.tanh(s / CAP)


MASKS = {"none": None, "causal": causal, "window": in_window, "softcap": causal, "documents": in_document}


def with_arrays(mask: Callable[..., Tensor], arrays: dict[str, Tensor]) -> Callable[..., Tensor]:
    """FlexAttention wants a function of exactly four parameters."""
    return lambda batch, head, query, key: mask(batch, head, query, key, **arrays)


# ---- Peers ----


def _by_back_end(back_end: SDPBackend, is_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(back_end):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _back_ends(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> dict[str, Attention]:
    """Those that take these arrays, with cuDNN first."""
    problem = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, is_causal, True)
    return {
        name: functools.partial(_by_back_end, back_end, is_causal)
        for name, (back_end, can_use) in BACK_ENDS.items()
        if can_use(problem)
    }


def _flex(q: Tensor, mask: Callable[..., Tensor], score: Callable[..., Tensor] | None, by_batch: bool) -> Attention:
    torch._functorch.config.donated_buffer = False  # or a backward pass could not run twice
    batch, _, length, _ = q.shape
    blocks = create_block_mask(mask, batch if by_batch else None, None, length, length, device=q.device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, score_mod=score, block_mask=blocks, enable_gqa=True)


# ---- Cases ----


def attention_cases(batch: int, heads: int, key_heads: int, length: int, size: int, mask: str) -> Iterator[Case]:
    q, k, v, do = (randn(batch, length, count, size).transpose(1, 2) for count in (heads, key_heads, key_heads, heads))
    arrays = {}
    if mask == "documents":
        ids = torch.arange(length, dtype=torch.int32, device=q.device) * DOCUMENTS // length
        arrays["documents"] = ids.repeat(batch, 1)
    torch_mask = None if mask == "none" else with_arrays(MASKS[mask], arrays)
    torch_score = capped_by_torch if mask == "softcap" else None
    expected = Reference(q, k, v, do, torch_mask, torch_score)

    # Since these require gradients, the peer's forward pass also writes what its backward pass needs, as ours does.
    leaves = [array.detach().requires_grad_() for array in (q, k, v)]
    if mask in ("none", "causal"):
        spec, family = ops.FmhaForward(causal=mask == "causal"), "cuDNN"
        peer_name, peer = next(iter(_back_ends(*leaves, is_causal=mask == "causal").items()))
    else:
        spec, family = ops.FmhaForward(mask=MASKS[mask], score=capped if mask == "softcap" else None), "functions"
        peer_name, peer = "FlexAttention", _flex(q, torch_mask, torch_score, by_batch=bool(arrays))

    name = f"b{batch} h{heads}/{key_heads} n{length} d{size} {mask}"
    lse = torch.full((batch, heads, length), torch.nan, dtype=torch.float32, device=q.device)
    forward = functools.partial(spec, q, k, v, lse=lse, **arrays)
    yield Case(
        f"forward {name}",
        forward,
        {peer_name: functools.partial(peer, *leaves)},
        lambda o: expected.has_output(o) and expected.has_lse(lse),
        f"forward, {family}",
        check_peer=functools.partial(expected.has_output, tolerance=PEER_TOLERANCE),
        host_seconds=HOST_SECONDS,
    )

    o, peers_o = forward(), peer(*leaves)
    for way, atomic in (("atomic", True), ("repeatable", False)):
        yield Case(
            f"backward, {way} {name}",
            functools.partial(spec.backward(atomic=atomic), q, k, v, o, lse, do, **arrays),
            {peer_name: functools.partial(torch.autograd.grad, peers_o, leaves, do, retain_graph=True)},
            expected.has_gradients,
            f"backward, {way}, {family}",
            check_peer=functools.partial(expected.has_gradients, tolerance=PEER_TOLERANCE),
            host_seconds=HOST_SECONDS,
        )


def in_pages(array: Tensor, table: Tensor) -> Tensor:
    """The [page, head, position, size] array of which `table` makes `array`."""
    pieces = array.unflatten(2, (-1, PAGE_LENGTH)).transpose(1, 2)
    pages = array.new_empty(table.numel(), *pieces.shape[2:])
    pages[table.long()] = pieces
    return pages


def decode_case(batch: int, heads: int, key_heads: int, length: int, size: int) -> Case:
    q, (k, v) = randn(batch, heads, 1, size), randn(2, batch, key_heads, length, size)
    table = torch.randperm(batch * length // PAGE_LENGTH, dtype=torch.int32, device=q.device).view(batch, -1)
    lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    paged = [pt.Paged(in_pages(array, table), table) for array in (k, v)]
    expected = Reference(q, k, v)
    return Case(
        f"b{batch} h{heads}/{key_heads} n{length} d{size}",
        functools.partial(ops.FmhaForward(), q, *paged, key_lengths=lengths),
        {name: functools.partial(peer, q, k, v) for name, peer in _back_ends(q, k, v, is_causal=False).items()},
        expected.has_output,
        check_peer=functools.partial(expected.has_output, tolerance=PEER_TOLERANCE),
    )


def attention() -> Iterator[Case]:
    for case in WORKLOADS["attention"]["cases"]:
        yield from attention_cases(**case)


def decode() -> Iterator[Case]:
    for case in WORKLOADS["decode"]["cases"]:
        yield decode_case(**case)


SUITES = {"attention": attention, "decode": decode}
