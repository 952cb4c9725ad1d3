"""What the shapes and dtypes of a GEMM operator's arguments settle, before any kernel runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import pytile as pt
from pytile import epilogue as ep
from pytile.epilogue.chainer import before_narrowing, narrowing_of
from pytile.gemm.binding import of_one_group, without_first_axis
from pytile.gemm.geometry import as_broadcast, natural_result_type, operand_layouts, operand_type
from pytile.kernel.arguments import per_group_layout
from pytile.kernel.names import argument_of
from pytile.kernel.passed import Outlined
from pytile.torch.derived.forms import by_item
from pytile.torch.derived.rule import Arguments, torch_type


class Outline(NamedTuple):
    sums_shape: tuple[int, ...]
    result_shape: tuple[int, ...]  # narrower, after a gate
    result_strides: tuple[int, ...] | None
    result_dtype: torch.dtype
    operand_dtype: torch.dtype
    has_float_sums: bool
    aligned_shapes: Mapping[str, Sequence[int]]  # for the arrays that do not broadcast against the result as they are

    @property
    def kept_dtype(self) -> torch.dtype:
        """fp16 cannot hold every sum or slope, and bf16 would be too coarse beside it."""
        return torch.bfloat16 if self.operand_dtype == self.result_dtype == torch.bfloat16 else torch.float32

    def new_values(self, like: Tensor, is_wide: bool, dtype: torch.dtype) -> Tensor:
        if self.result_strides is None:
            return like.new_empty(self.sums_shape if is_wide else self.result_shape, dtype=dtype)
        return like.new_empty_strided(self.result_shape, self.result_strides, dtype=dtype)

    def new_output(self, like: Tensor, chain: ep.EpilogueChainer, keyword: ep.Keyword) -> Tensor:
        """A further output that the call asks for by True."""
        shape = list(self.result_shape)
        if keyword.block:
            for axis, size in zip((-1, -2), keyword.block[::-1]):
                if len(shape) >= -axis:
                    shape[axis] = -(-shape[axis] // size)
        elif keyword.reduces:
            axes = reduced_axes(keyword.axis, len(shape))
            shape = [length for axis, length in enumerate(shape) if axis not in axes]
        else:
            return self.new_values(like, keyword.name in before_narrowing(chain).keywords(), self.result_dtype)
        return like.new_empty(shape, dtype=torch.float32)


def reduced_axes(axis: int | tuple[int, ...] | None, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))
    return [each % max(rank, 1) for each in (axis if isinstance(axis, tuple) else [axis])]


def _aligned_shape(geometry: pt.GemmGeometry, keyword: ep.Keyword, name: str, given: pt.Arguments) -> Sequence[int]:
    layout = per_group_layout(given, name)
    if layout is None:
        return as_broadcast(geometry, keyword, given.array(name, wrapped=True)).shape
    shape = as_broadcast(of_one_group(geometry), keyword, without_first_axis(layout)).shape
    return layout.shape[0], *[1] * (2 - len(shape)), *shape


def outline_of(spec: pt.GemmOperator, chain: ep.EpilogueChainer, arguments: Arguments) -> Outline:
    """`arguments` lacks the outputs."""
    given = Outlined(spec, (), arguments).arguments
    geometry = spec.describe_geometry(*operand_layouts(given, spec.operand_names, spec.has_plain_matrices), given)
    shape, parts = tuple(geometry.result_shape), narrowing_of(chain).parts
    keywords, aligned = chain.keywords(), {}
    for name, value in by_item(arguments).items():
        keyword = keywords.get(argument_of(name))
        if keyword and keyword.widths is None and not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
            own = _aligned_shape(geometry, keyword, name, given)
            if isinstance(value, pt.PerGroup) or len(own) != len(given.array(name, wrapped=True).shape):
                aligned[name] = own
    natural = torch_type(natural_result_type(given, spec.operand_names))
    return Outline(
        sums_shape=shape,
        result_shape=shape if parts == 1 or not shape else (*shape[:-1], shape[-1] // parts),
        result_strides=None if geometry.result_strides is None else tuple(geometry.result_strides),
        result_dtype=natural if spec.out_dtype is None else torch_type(spec.out_dtype),
        operand_dtype=torch_type(operand_type(given, spec.operand_names)),
        has_float_sums=natural.is_floating_point,
        aligned_shapes=aligned,
    )
