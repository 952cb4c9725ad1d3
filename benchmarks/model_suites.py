"""The GEMMs of model-workloads.json, and a fused GEMM written as a chain of epilogue ops."""

import functools
import json
import math
import pathlib
from collections.abc import Callable, Iterator

import problems
import suites
import torch
import torch.nn.functional as F
from measure import Case, roughly_equal, within_tolerance
from suites import randn
from torch import Tensor

import pytile as pt
from pytile import epilogue as ep
from pytile import lang, ops

WORKLOADS = json.loads(pathlib.Path(__file__).with_name("model-workloads.json").read_text())
BLOCK = 128  # so many values of k share a scale


def random_weight(*shape: int) -> Tensor:
    return randn(*shape).div_(math.sqrt(shape[-1]))


def _exact_linear(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """In float64: the product, and the sum of its terms' sizes."""
    x, weight = x.double(), weight.double()
    return x @ weight.T, x.abs() @ weight.abs().T


def _scaled(codes: Tensor, scales: Tensor) -> Tensor:
    """In float64. The blocks must divide the matrix."""
    blocks = codes.double().view(len(scales), -1, scales.shape[1], BLOCK)
    return (blocks * scales[:, None, :, None]).view(codes.shape)


def swiglu(sums: Tensor) -> Tensor:
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


def _gated_formula(x: Tensor, weight: Tensor) -> Tensor:
    return swiglu(F.linear(x, weight))


def gated_case(m: int, n: int, k: int) -> Case:
    x, weight = randn(m, k), random_weight(2 * n, k)
    spec = ops.Gemm(epilogue=ep.GatedEpilogue(lambda gate, up: lang.silu(gate) * up))
    compiled = torch.compile(_gated_formula, dynamic=False, fullgraph=True)

    def check(e: Tensor) -> bool:
        sums, sizes = _exact_linear(x, weight)
        (gate, up), (gate_size, up_size) = sums.chunk(2, 1), sizes.chunk(2, 1)
        # SiLU's slope is at most 1.1.
        return within_tolerance(e, swiglu(sums), 1.1 * gate_size * up.abs() + F.silu(gate).abs() * up_size)

    return Case(
        f"{m}x{n}x{k}",
        functools.partial(spec, x, weight.T),
        {"torch.compile": lambda: compiled(x, weight)},
        check,
        beside={"our bare GEMM": functools.partial(ops.Gemm(), x, weight.T)},
        check_peer=lambda e: roughly_equal(e, _gated_formula(x.double(), weight.double())),
    )


def gated() -> Iterator[Case]:
    for case in WORKLOADS["gated"]["cases"]:
        yield gated_case(**case)


def _nibbles(low: Tensor, high: Tensor) -> Tensor:
    return (low & 15).to(torch.uint8) | (high & 15).to(torch.uint8) << 4


def _humming(x: Tensor, values: Tensor, scales: Tensor) -> Callable[[], Tensor]:
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    codes = _nibbles(values[:, ::2] + 8, values[:, 1::2] + 8)
    layer = HummingLayer(*values.shape, {"dtype": "int4", "group_size": BLOCK}, torch_dtype=x.dtype).cuda()
    layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
    layer.transform()
    # The kernel that it would choose itself. If none is named, it first compiles those of every M.
    choice = json.dumps(get_heuristics_config(layer.humming_config, shape_m=len(x)))
    return functools.partial(layer, x, tuning_config=choice)


def _int4pack(x: Tensor, values: Tensor, scales: Tensor) -> Callable[[], Tensor]:
    packed = torch._convert_weight_to_int4pack(_nibbles(values[:, 1::2] + 8, values[:, ::2] + 8), 8)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    return lambda: torch._weight_int4pack_mm(x, packed, BLOCK, scales_and_zeros)


def int4_case(m: int, n: int, k: int) -> Case:
    x, values = randn(m, k), torch.randint(-8, 8, (n, k), dtype=torch.int8, device=problems.DEVICE)
    # Scales of five bits make every weight exact in bf16, so the check need not allow for its rounding.
    unit = 2.0 ** -round(math.log2(110 * math.sqrt(k)))  # a value times 16 to 31 is about 110
    scales = torch.randint(16, 32, (n, k // BLOCK), dtype=x.dtype, device=problems.DEVICE) * unit
    weight, codes, spec = _scaled(values, scales).to(x.dtype), _nibbles(values[:, ::2], values[:, 1::2]), ops.Gemm()
    prepared = spec.prepare(pt.Quantized(codes, scales, block=(1, BLOCK), code_dtype=pt.int4).mT)
    expected, magnitude = _exact_linear(x, weight)
    return Case(
        f"{m}x{n}x{k}",
        functools.partial(spec, x, prepared),
        {"humming": _humming(x, values, scales), "torch._weight_int4pack_mm": _int4pack(x, values, scales)},
        lambda e: within_tolerance(e, expected, magnitude),
        "M up to 16" * (m <= 16),
        beside={"cuBLAS in bf16": lambda: F.linear(x, weight)},
        check_peer=lambda e: roughly_equal(e, expected),
    )


def int4() -> Iterator[Case]:
    for case in WORKLOADS["int4"]["cases"]:
        yield int4_case(**case)


def block_fp8_case(m: int, n: int, k: int) -> Case:
    a, weight = (randn(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
    # PyTorch demands that A's scales be contiguous along M, and the weight's along K.
    a_scales = (torch.rand(k // BLOCK, m, device=problems.DEVICE) + 0.5).T
    weight_scales = (torch.rand(n // BLOCK, k // BLOCK, device=problems.DEVICE) + 0.5) / math.sqrt(k)
    operands = pt.Quantized(a, a_scales, block=(1, BLOCK)), pt.Quantized(weight, weight_scales, block=(BLOCK, BLOCK)).mT
    expected, magnitude = _exact_linear(_scaled(a, a_scales), _scaled(weight, weight_scales))
    theirs = a, weight.T, a_scales, weight_scales.T
    return Case(
        f"{m}x{n}x{k}",
        functools.partial(ops.Gemm(), *operands),
        {"torch._scaled_mm": lambda: torch._scaled_mm(*theirs, out_dtype=torch.bfloat16)},
        lambda e: within_tolerance(e, expected, magnitude, slack=2.0**-14),  # wgmma keeps fewer bits of fp8 products
        check_peer=lambda e: roughly_equal(e, expected),
    )


def block_fp8() -> Iterator[Case]:
    for case in WORKLOADS["block_fp8"]["cases"]:
        yield block_fp8_case(**case)


def chain_case(m: int, n: int, k: int) -> Case:
    bare = suites.fused_case(m, n, k)
    (a, b), arrays = bare.ours.args, bare.ours.keywords
    spec = ops.Gemm(
        epilogue=ep.ScaleScalarOp("alpha")
        >> ep.CastAndStoreToLdsOp()
        >> ep.LoadFromLdsOp()
        >> ep.ElementwiseOp(suites.fused_function)
        >> ep.StoreOp()
        >> ep.MoveWindowsOp()
    )

    def check(e: Tensor) -> bool:
        bias, gate, residual = (arrays[name].double() for name in ("bias", "gate", "residual"))
        c, sizes = _exact_linear(a, b.T)
        through_lds = 2.0**-8 * c.abs() + 2.0**-18 * sizes  # where it is rounded to bf16
        error = through_lds * 1.13 * gate.abs() + 2.0**-18 * residual.abs()  # GELU's slope is at most 1.13
        return within_tolerance(e, F.gelu(c + bias, approximate="tanh") * gate + residual, error, slack=1)

    return Case(
        bare.name,
        functools.partial(spec, a, b, alpha=1.0, **arrays),
        {"our bare function": bare.ours},
        check,
        check_peer=bare.check,
    )


def chain() -> Iterator[Case]:
    for case in suites.WORKLOADS["fused"]["cases"]:
        yield chain_case(**case)


SUITES = {suite.__name__: suite for suite in (gated, int4, block_fp8, chain)}
