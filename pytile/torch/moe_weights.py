"""An expert weight as a custom op takes it: a tensor, any further tensors, and the name of its format."""

from collections.abc import Sequence

from torch import Tensor

from pytile.kernel.wrappers import Wrapper
from pytile.quantization.form import form_spelt
from pytile.quantization.preshuffled import Preshuffled
from pytile.quantization.quantized import Quantized


def taken_apart(weight: Tensor | Quantized | Preshuffled) -> tuple[Tensor, list[Tensor], str]:
    """torch.compile traces this. A plain weight's format is ""."""
    if not isinstance(weight, (Quantized, Preshuffled)):
        return weight, [], ""
    codes, *others = weight.arrays.values()
    return codes, others, " ".join(weight.arrays) + ":" + weight.form.spelling


def put_together(first: Tensor, others: Sequence[Tensor], format: str) -> Tensor | Wrapper:
    if not format:
        return first
    parts, _, spelling = format.partition(":")
    weight = Wrapper()
    weight.form, weight.arrays = form_spelt(spelling), dict(zip(parts.split(), [first, *others]))
    return weight
