"""The backward pass of a layer of experts, after SonicMoE: it needs neither the activations nor the outputs."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from pytile.kernel.wrappers import Wrapper
from pytile.lang import Tile
from pytile.ops import GroupedGemm
from pytile.ops.moe.gate_gradients import GateGradients
from pytile.ops.moe.row_operators import CopyRows, SumByExpert, SumRows

DIFFERENTIABLE = ("x", "w_up", "w_down", "weights", "bias_up", "bias_down")


def _unchanged(b: Tile) -> Tile:
    return b


# Each product has a spec of its own, whose latest entry then serves it.
_through_down, _through_up, _for_w_down, _for_w_up = (GroupedGemm() for _ in range(4))
# Here a weight's blocks lie across K. A function rounds it to the other operand's dtype, where it would go in fp32.
_through_quantized = GroupedGemm(b_elementwise=_unchanged)
_copy_rows, _sum_rows, _sum_by_expert = CopyRows(), SumRows(), SumByExpert()


class Saved(NamedTuple):
    """Of a forward call. From `z` on, these are `RecordingMoe`'s further results."""

    x: Tensor
    w_up: Tensor | Wrapper
    w_down: Tensor | Wrapper
    ids: Tensor
    weights: Tensor
    bias_up: Tensor | None
    bias_down: Tensor | None
    z: Tensor
    tokens: Tensor
    positions: Tensor
    places: Tensor
    ends: Tensor


def _is_transposed(weight: Tensor) -> bool:
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def new_gradient(name: str, grad: Tensor, saved: Saved) -> Tensor:
    """A weight's lies as the weight does, or autograd would copy it."""
    like: Tensor = grad if name == "x" else getattr(saved, name)
    if name in ("w_up", "w_down") and _is_transposed(like):
        return like.new_empty(like.mT.shape).mT
    return like.new_empty(like.shape)


def _through(spec: GroupedGemm, rows: Tensor, weight: Tensor | Wrapper, ends: Tensor) -> Tensor:
    return (_through_quantized if isinstance(weight, Wrapper) else spec)(rows, weight, offsets=ends)


def _write_weight_gradient(spec: GroupedGemm, out: Tensor, outputs: Tensor, inputs: Tensor, ends: Tensor) -> None:
    """A GEMM writes fastest along the columns, which come from its second operand."""
    if _is_transposed(out):
        spec(inputs.T, outputs, offsets=ends, out=out.mT)
    else:
        spec(outputs.T, inputs, offsets=ends, out=out)


def compute_gradients(
    wanted: Collection[str], grad: Tensor, saved: Saved, gate: GateGradients, numbers: Mapping[str, float]
) -> list[Tensor]:
    """In the order of `wanted`. Each array of rows is dropped after its last use, for the next to take its memory."""
    out = {name: new_gradient(name, grad, saved) for name in wanted}
    if not len(grad):
        return [gradient.zero_() for gradient in out.values()]
    z, ends = saved.z, saved.ends

    # 1. The result's gradient in the experts' order.
    grad_rows = _copy_rows(grad, saved.tokens)
    if "bias_down" in out:
        _sum_by_expert(grad_rows, ends, out["bias_down"], weights=saved.weights, positions=saved.positions)

    # 2. Back through the second product and the gate.
    dz = z.new_empty(z.shape) if out.keys() & {"x", "w_up", "bias_up"} else None
    scaled = z.new_empty(len(z), z.shape[1] // 2) if "w_down" in out else None
    arrays = {"pt_dz": dz, "pt_scaled": scaled, "pt_dweights": out.get("weights")}
    if dz is not None or "weights" in out:
        arrays["pt_t"] = _through(_through_down, grad_rows, saved.w_down, ends)
    if "weights" in out and saved.bias_down is not None:
        arrays |= {"pt_bias_down": saved.bias_down, "pt_grad": grad_rows, "pt_ids": saved.ids}
    if out.keys() - {"bias_down"}:
        gate(z, saved.weights, saved.tokens, saved.positions, mode=None, **arrays, **numbers)
    if scaled is not None:
        _write_weight_gradient(_for_w_down, out["w_down"], grad_rows, scaled, ends)
    del arrays, scaled, grad_rows

    # 3. Back through the first product.
    if "bias_up" in out:
        _sum_by_expert(dz, ends, out["bias_up"])
    if "w_up" in out:
        _write_weight_gradient(_for_w_up, out["w_up"], dz, _copy_rows(saved.x, saved.tokens), ends)
    if "x" in out:
        _sum_rows(_through(_through_up, dz, saved.w_up, ends), saved.places.view(saved.ids.shape), out=out["x"])
    return list(out.values())
