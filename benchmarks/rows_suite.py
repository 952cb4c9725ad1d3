"""The row operators of model-workloads.json beside their peers, and at other sizes beside a copy."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch._functorch.config
import torch.nn.functional as F
from measure import Case, roughly_equal
from model_suites import WORKLOADS
from suites import randn
from torch import Tensor

from pytile import ops

EPSILON = 1e-5
VOCABULARY = 30000  # rows longer than this are logits: they get a cross-entropy, and no norm
TOLERANCE = 2.0**-7  # of a row's length. A rounding to bf16 moves it by about 0.0017
HOST_SECONDS = 4e-4  # of a call through autograd
OTHER_SIZES = [
    (8192, 2048, torch.bfloat16),
    (16384, 4095, torch.bfloat16),
    (8192, 8192, torch.bfloat16),
    (4096, 16384, torch.bfloat16),
    (8192, 4096, torch.float32),
    (1, 2048, torch.bfloat16),
    (4096, 32768, torch.bfloat16),
    (4096, 50257, torch.bfloat16),
    (2048, 128256, torch.float32),
    (1, 128256, torch.bfloat16),
]


class Layer(NamedTuple):
    name: str
    inputs: Sequence[Tensor]  # those that have gradients
    d_out: Tensor
    in_torch: Callable[..., Tensor]
    in_liger: Callable[..., Tensor]
    forward: functools.partial[Tensor]
    backward: functools.partial[Tensor]
    passes: tuple[int, int] = (2, 3)  # over an array of the rows' size, that each direction must make


def _liger(name: str) -> Callable[..., Tensor]:
    import liger_kernel.ops  # only the suite rows needs it

    return getattr(liger_kernel.ops, f"Liger{name}Function").apply


def rms_norm(x: Tensor) -> Layer:
    weight, d_out, norm = randn(x.shape[1], dtype=x.dtype), torch.randn_like(x), ops.RmsNorm(epsilon=EPSILON)
    return Layer(
        "RMSNorm",
        (x, weight),
        d_out,
        lambda x, weight: F.rms_norm(x, weight.shape, weight, EPSILON),
        lambda x, weight: _liger("RMSNorm")(x, weight, EPSILON, 0.0, "llama", False),  # which leaves d_out as it is
        functools.partial(norm, x, weight),
        functools.partial(norm.backward(), x, weight, d_out),
    )


def layer_norm(x: Tensor) -> Layer:
    (weight, bias), d_out = randn(2, x.shape[1], dtype=x.dtype), torch.randn_like(x)
    weight, bias, norm = weight.clone(), bias.clone(), ops.LayerNorm(epsilon=EPSILON)
    return Layer(
        "LayerNorm",
        (x, weight, bias),
        d_out,
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPSILON),
        lambda x, weight, bias: _liger("LayerNorm")(x, weight, bias, EPSILON),
        functools.partial(norm, x, weight, bias=bias),
        functools.partial(norm.backward(gradients=("x", "weight", "bias")), x, weight, d_out, bias=bias),
    )


def softmax(x: Tensor) -> Layer:
    d_out, spec = torch.randn_like(x), ops.Softmax()
    return Layer(
        "softmax",
        (x,),
        d_out,
        lambda x: torch.softmax(x, -1),
        lambda x: _liger("Softmax")(x),
        functools.partial(spec, x),
        functools.partial(spec.backward(), spec(x), d_out),
    )


def cross_entropy(x: Tensor) -> Layer:
    targets, d_loss = torch.randint(x.shape[1], (len(x),), device=x.device), randn(len(x), dtype=torch.float32)
    statistics, loss = x.new_empty((len(x), 2), dtype=torch.float32), ops.CrossEntropy()
    loss(x, targets, statistics=statistics)

    def in_liger(x: Tensor) -> Tensor:
        """If a gradient is required, it overwrites the logits."""
        own = x.clone() if x.requires_grad else x
        return _liger("CrossEntropy")(own, targets, None, -100, 0.0, 0.0, "none")[0]

    return Layer(
        "cross-entropy",
        (x,),
        d_loss,
        lambda x: F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), targets, reduction="none"),
        in_liger,
        functools.partial(loss, x, targets, statistics=statistics),
        functools.partial(loss.backward(), x, targets, d_loss, statistics=statistics),
        passes=(1, 2),
    )


def layers_for(length: int) -> list[Callable[[Tensor], Layer]]:
    return [softmax, cross_entropy] if length > VOCABULARY else [rms_norm, layer_norm, softmax]


def _backward_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], d_out: Tensor) -> Callable[[], object]:
    leaves = [array.detach().requires_grad_() for array in inputs]
    out = function(*leaves)
    return functools.partial(torch.autograd.grad, out, leaves, d_out.to(out.dtype), retain_graph=True)


def _checks(layer: Layer) -> list[Callable[[object], bool]]:
    """Of each direction, against PyTorch in float64."""
    exact = [array.double() for array in layer.inputs]
    wanted = (
        [layer.in_torch(*exact).float()],
        [each.float() for each in _backward_of(layer.in_torch, exact, layer.d_out)()],
    )

    def check(expected: list[Tensor], results: object, tolerance: float = TOLERANCE) -> bool:
        listed = results if isinstance(results, tuple) else [results]
        return all(roughly_equal(*pair, tolerance=tolerance) for pair in zip(listed, expected, strict=True))

    return [functools.partial(check, expected) for expected in wanted]


def peer_calls(layer: Layer) -> tuple[dict[str, Callable[[], object]], ...]:
    """Forward and backward."""
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # so that one graph may run backward many times
    compiled = torch.compile(layer.in_torch, dynamic=False, fullgraph=True)
    peers = {"eager": layer.in_torch, "torch.compile": compiled, "liger": layer.in_liger}
    return (
        {key: functools.partial(peer, *layer.inputs) for key, peer in peers.items()},
        {key: _backward_of(peer, layer.inputs, layer.d_out) for key, peer in peers.items()},
    )


def rows() -> Iterator[Case]:
    for case in WORKLOADS["rows"]["cases"]:
        for make in layers_for(case["length"]):
            layer = make(randn(case["rows"], case["length"]))
            directions = ("forward", "backward"), (layer.forward, layer.backward)
            for direction, ours, peers, check in zip(*directions, peer_calls(layer), _checks(layer)):
                name = f"{layer.name} {direction} {case['rows']}x{case['length']}"
                check_peer = functools.partial(check, tolerance=2.0**-4)
                yield Case(name, ours, peers, check, direction, check_peer=check_peer, host_seconds=HOST_SECONDS)


def rows_beside_copies() -> Iterator[Case]:
    for count, length, dtype in OTHER_SIZES:
        for make in layers_for(length):
            layer = make(randn(count, length, dtype=dtype))
            directions = ("forward", "backward"), (layer.forward, layer.backward)
            for direction, ours, passes, check in zip(*directions, layer.passes, _checks(layer)):
                source = randn(count * length * passes // 2, dtype=dtype)
                name = f"{layer.name} {direction} {count}x{length} {str(dtype).removeprefix('torch.')}"
                yield Case(name, ours, {"copy": source.clone}, check, direction)


SUITES = {"rows": rows, "rows_beside_copies": rows_beside_copies}
