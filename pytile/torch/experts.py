"""`moe`, which calls the spec or its custom op. torch.compile traces this function too."""

from numbers import Real

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pytile.core.errors import SpecError
from pytile.ops import GroupedGemm
from pytile.quantization.quantized import Quantized
from pytile.torch.functions import captured_by
from pytile.torch.moe_layers import Activation, find_layer, name_for_a_graph
from pytile.torch.moe_op import moe_op, record
from pytile.torch.moe_weights import taken_apart
from pytile.torch.tensors import autocast, is_autocasting, is_plain


def _require_tensors(**named: object) -> None:
    for name, value in named.items():
        if not isinstance(value, Tensor) and (value is not None or not name.startswith("bias")):
            raise SpecError(
                f"pytile.torch takes tensors, not {type(value).__name__}; convert {name} with torch.as_tensor."
            )


def _by_token(x: Tensor, ids: Tensor, weights: Tensor) -> list[Tensor]:
    if not x.dim() or ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1] or weights.shape != ids.shape:
        raise SpecError(
            f"x has the shape {x.shape}, ids {ids.shape} and weights {weights.shape}; they must be [..., H], [..., k] "
            "and [..., k], with the same leading axes."
        )
    return [each.unsqueeze(0).flatten(0, -2) for each in (x, ids, weights)]


def moe(
    x: Tensor,
    w_up: Tensor | Quantized,
    w_down: Tensor | Quantized,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation = None,
    pairing: str = "halves",
    bias_up: Tensor | None = None,
    bias_down: Tensor | None = None,
    up: GroupedGemm | None = None,
    down: GroupedGemm | None = None,
    copy_rows: bool | None = None,
    **numbers: float,
) -> Tensor:
    """`ops.FusedMoe`, with its fields as keywords, and with gradients for all but `ids` and quantized weights.

    `numbers` are the further parameters of `activation`, whose derivative is found for you. See docs/experts.md.
    """
    # 1. The arguments, as the op takes them.
    (first_up, up_arrays, up_format), (first_down, down_arrays, down_format) = taken_apart(w_up), taken_apart(w_down)
    _require_tensors(
        x=x, w_up=first_up, w_down=first_down, ids=ids, weights=weights, bias_up=bias_up, bias_down=bias_down
    )
    for name, number in numbers.items():
        if not isinstance(number, (int, float, Real, torch.SymFloat, torch.SymInt)):
            raise SpecError(
                f"moe got {name}, which is no number; its further keywords are the activation's numbers, and it takes "
                "no out or target."
            )
    if is_autocasting():
        [x] = autocast(x)
        if not up_format:
            w_up = first_up = autocast(first_up)[0]
        if not down_format:
            w_down = first_down = autocast(first_down)[0]
    optional = [each for each in (bias_up, bias_down) if each is not None]
    tensors = [x, first_up, first_down, ids, weights, *optional, *up_arrays, *down_arrays]
    records = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)

    # 2. A call that PyTorch need not see goes straight to the spec.
    is_direct = not is_compiling() and all(map(is_plain, tensors))
    if is_compiling():
        layer_name = name_for_a_graph(activation, pairing, up, down, copy_rows, *captured_by(activation))
    else:
        layer = find_layer(activation, pairing, up, down, copy_rows)
        if is_direct and not records:
            keywords = {"bias_up": bias_up, "bias_down": bias_down, **numbers}
            return layer.forward(x, w_up, w_down, ids, weights, mode=None, **keywords)
        layer_name = layer.name

    # 3. Any other is recorded, or is the op.
    shape = x.shape
    if not x.dim() == ids.dim() == weights.dim() == 2:
        x, ids, weights = _by_token(x, ids, weights)
    arrays = x, first_up, first_down, ids, weights, bias_up, bias_down, up_arrays, down_arrays
    values = [float(number) for number in numbers.values()]
    arguments = *arrays, up_format, down_format, layer_name, " ".join(numbers), values, records
    result = record(*arguments) if is_direct else moe_op(*arguments)[0]
    return result if len(shape) == 2 else result.view(shape)
