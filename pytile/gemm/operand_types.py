"""Refuses arrays whose dtypes the target cannot multiply."""

from collections.abc import Mapping, Sequence

from pytile.core.dtypes import E4M3, E5M2, F16, FLOAT8, DType
from pytile.core.errors import SpecError
from pytile.gemm.operands import quantized_source_of
from pytile.kernel.names import argument_of
from pytile.lang import TensorView
from pytile.lang.view import tensor_of
from pytile.targets import Target


def require_dtypes(views: Mapping[str, TensorView], operand_names: Sequence[str], target: Target) -> None:
    own_float8 = " or ".join(str(dtype) for dtype in target.operand_dtypes if dtype in FLOAT8)
    for name, view in views.items():
        if source := quantized_source_of(view):
            codes = source.encoding.code_dtype
            is_convertible = codes in (E4M3, E5M2) and source.encoding.decode is None
            if is_convertible and own_float8 and codes not in target.operand_dtypes:
                given = tensor_of(view).name  # in a layer of experts, the weight's own name
                raise SpecError(
                    f"{given} has codes of {codes}, and {target} has {own_float8}; convert them once, by "
                    f"{given} = spec.prepare({given})."
                )
        elif (argument_of(name) in operand_names or view.dtype in FLOAT8) and view.dtype not in target.operand_dtypes:
            raise SpecError(f"{name} is {view.dtype}, which {target} lacks; convert its values to {own_float8 or F16}.")


def require_arithmetic(dtype: DType, target: Target) -> None:
    """For the type in which quantized operands are multiplied."""
    if dtype not in target.operand_dtypes:
        raise SpecError(
            f"both operands have codes of {dtype}, which {target} cannot multiply; pass the activations in 16 bits, "
            "and only the weight as a pt.Quantized."
        )
