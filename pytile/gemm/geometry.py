"""What a GEMM operator makes of its operands, and how the result and the epilogue's arrays are bound by that."""

import math
from collections.abc import Hashable, Mapping, Sequence

import attrs

from pytile.core import dtypes
from pytile.core.dtypes import BF16, F16, F32, FLOAT8, I8, I32, DType
from pytile.core.errors import SpecError
from pytile.epilogue import Keyword
from pytile.kernel.arguments import Arguments
from pytile.kernel.binding import ArrayLayout, Role, TensorSpec, View, broadcast_strides

OPERAND_TYPES = (F32, F16, BF16, *FLOAT8, I8)
RESULT_TYPES = (*OPERAND_TYPES, I32)


@attrs.frozen(kw_only=True)
class GemmGeometry:
    """What `GemmOperator.describe_geometry` returns.

    `sizes` and `constants` are as in a `Binding`. `operands` has a view of each operand, and of each array among the
    operator's own keywords. `result_shape` is the caller's, and a new result is row-major unless it has
    `result_strides`. `result_axes` are the axes of the kernel's view of it, and of the epilogue's arrays. That view may
    have further axes of length 1, at the positions `hidden_axes`.

    The rest are axes of the caller's result: those along which the epilogue's "row" and "column" arrays run, and the
    one along which any other 1-D array does. `group_ends` names the operand that has the groups' ends, if there is
    one; the epilogue then takes `PerGroup` arrays.
    """

    sizes: Mapping[str, int]
    operands: Mapping[str, View]
    result_shape: tuple[int, ...] = attrs.field(converter=tuple[int, ...])
    result_axes: tuple[str | int, ...] = attrs.field(converter=tuple[str | int, ...])
    result_strides: tuple[int, ...] | None = None
    hidden_axes: Sequence[int] = ()
    row_axes: Sequence[int] = (-2,)
    column_axes: Sequence[int] = (-1,)
    vector_axis: int = -1
    constants: Hashable = ()
    group_ends: str | None = None


def seen_shape(geometry: GemmGeometry) -> tuple[int, ...]:
    """The result's shape with its hidden axes."""
    shape = list(geometry.result_shape)
    for position in geometry.hidden_axes:
        shape.insert(position, 1)
    return tuple(shape)


def checked_geometry(who: str, geometry: object, operand_names: Sequence[str]) -> GemmGeometry:
    """Refuses what the operator's author got wrong."""
    if not isinstance(geometry, GemmGeometry):
        raise SpecError(f"{who}.describe_geometry returned {geometry!r}; return a pytile.GemmGeometry.")
    for name in operand_names:
        if not isinstance(geometry.operands.get(name), View):
            raise SpecError(f"{who}.describe_geometry has no view of {name}; add a pytile.View to its operands.")
    axes = geometry.result_axes
    lengths = tuple(geometry.sizes.get(axis, axis) if isinstance(axis, str) else axis for axis in axes)
    if lengths != seen_shape(geometry):
        raise SpecError(
            f"{who}.describe_geometry gives the result the axes {axes}, which are {lengths}, and the shape "
            f"{seen_shape(geometry)}; make them agree."
        )
    return geometry


def operand_type(given: Arguments, names: Sequence[str]) -> DType:
    """That of the operands which are not quantized, or else bfloat16."""
    plain = [given.array(name, any_dtype=True, wrapped=True).dtype for name in names if not given.is_quantized(name)]
    return plain[0] if plain else BF16


def operand_layouts(given: Arguments, names: Sequence[str], takes_wrappers: bool) -> tuple[ArrayLayout, ArrayLayout]:
    first, second = (given.array(name, any_dtype=True, wrapped=takes_wrappers) for name in names)
    for name, layout in zip(names, (first, second)):
        if layout.dtype not in OPERAND_TYPES:
            raise SpecError(
                f"{name} has the dtype {layout.dtype}, and operands are {dtypes.names(OPERAND_TYPES)}. Nothing is "
                f"cast for you; convert it, as in {name}.astype('float32')."
            )
    if first.dtype != second.dtype and not any(map(given.is_quantized, names)):
        one, other = names
        raise SpecError(
            f"{one} is {first.dtype} and {other} is {second.dtype}; convert one, as in {other}.astype({one}.dtype)."
        )
    return first, second


# ---- The result ----


def as_result_type(value: object) -> DType | None:
    dtype = None if value is None else dtypes.as_dtype(value, "out_dtype")
    if dtype is not None and dtype not in RESULT_TYPES:
        raise SpecError(f"the result would be {dtype}, but it must be one of {dtypes.names(RESULT_TYPES)}.")
    return dtype


def natural_result_type(given: Arguments, names: Sequence[str]) -> DType:
    operands = operand_type(given, names)
    if operands in FLOAT8 or (operands == I8 and any(map(given.is_quantized, names))):
        return BF16
    return I32 if operands == I8 else operands


def _like_result(geometry: GemmGeometry, layout: ArrayLayout, strides: Sequence[int | None], role: Role) -> View:
    with_hidden = list(strides)
    for position in geometry.hidden_axes:
        with_hidden.insert(position, 0 if role == "input" else None)
    return View(layout, geometry.result_axes, with_hidden, role)


def bind_result(
    geometry: GemmGeometry, given: Arguments, natural: DType, out_dtype: DType | None, is_updated: bool, wrapped: bool
) -> View:
    if "out" in given:
        out = given.output("out", geometry.result_shape, wrapped=wrapped)
        if out.dtype != (out_dtype or as_result_type(out.dtype)):
            raise SpecError(
                f"out is {out.dtype}, but out_dtype is {out_dtype}; make them agree, or leave out_dtype out."
            )
    elif is_updated:
        raise SpecError("the epilogue adds to the result's old contents, so there must be some; pass out=.")
    else:
        dtype = out_dtype or natural
        out = ArrayLayout.of(TensorSpec(geometry.result_shape, dtype, geometry.result_strides))
    return _like_result(geometry, out, out.used_strides, "update" if is_updated else "output")


# ---- The epilogue's arrays ----


def own_geometry(geometry: GemmGeometry, keyword: Keyword, name: str, layout: ArrayLayout) -> GemmGeometry:
    """With the shape that a keyword's `block` or `widths` give its array, in place of the result's."""
    if not geometry.column_axes:
        raise SpecError(f"the epilogue looks along the result's columns for {name}, and it has none; pass a matrix.")
    sizes, shape, axes = dict(geometry.sizes), list(geometry.result_shape), list(geometry.result_axes)
    if keyword.widths:
        width = next((width for width in keyword.widths if layout.shape[-1:] == (width,)), None)
        if width is None:
            listed = " or ".join(map(str, keyword.widths))
            raise SpecError(f"{name} has the shape {layout.shape}, but its last axis must be {listed}.")
        shape[-1] = axes[-1] = width
    for at, word, size in zip((-2, -1), ("row", "column"), keyword.block or ()):
        if size > 1 and (at == -1 or geometry.row_axes):
            axes[at] = own = f"{word}_blocks_of_{size}"
            shape[at] = sizes[own] = -(-shape[at] // size)
    return attrs.evolve(geometry, sizes=sizes, result_shape=shape, result_axes=axes, result_strides=None)


def bind_shaped_array(own: GemmGeometry, keyword: Keyword, name: str, layout: ArrayLayout) -> View:
    """`own` is from `own_geometry`."""
    if keyword.use == "input":
        return _like_result(own, layout, broadcast_strides(name, layout, own.result_shape), "input")
    if layout.shape != own.result_shape:
        raise SpecError(
            f"{name} has the shape {layout.shape}, but the result has {own.result_shape} blocks of {keyword.block}; "
            "pass one of that shape."
        )
    return _like_result(own, layout, layout.used_strides, "update" if keyword.use == "update" else "output")


def bind_array(geometry: GemmGeometry, keyword: Keyword, name: str, layout: ArrayLayout) -> View:
    shape = geometry.result_shape
    if keyword.use in ("output", "update"):
        role: Role = "update" if keyword.use == "update" else "output"
        if keyword.reduces:
            return _like_result(geometry, layout, _reduction_strides(name, layout, shape, keyword.axis), role)
        if layout.shape != shape:
            raise SpecError(f"{name} has the shape {layout.shape}, but the result has {shape}; pass one of that shape.")
        return _like_result(geometry, layout, layout.used_strides, role)
    if keyword.use == "scalar" and math.prod(layout.shape) != 1:
        raise SpecError(
            f"{name} has the shape {layout.shape}, but it is used as a scalar; pass a number or a 0-d array."
        )
    try:
        strides = broadcast_strides(name, as_broadcast(geometry, keyword, layout), shape)
    except SpecError as error:
        # Asked only now, since each question about sizes is asked again at every call.
        axis = geometry.vector_axis % max(1, len(shape))
        if keyword.use == "input" and len(layout.shape) == 1 and axis < len(shape) - 1:
            raise SpecError(
                f"{name} has {layout.shape[0]} values, but a vector runs along axis {axis} of the result {shape}; pass "
                f"{shape[axis]}."
            ) from None
        if layout.shape == shape[-2:-1] and axis == len(shape) - 1:
            raise SpecError(f"{error} For one value in each row, pass {name}[:, None].") from None
        raise
    return _like_result(geometry, layout, strides, "input")


def as_broadcast(geometry: GemmGeometry, keyword: Keyword, layout: ArrayLayout) -> ArrayLayout:
    """Adds the axes of length 1 that turn a vector along the result's axis that it is meant for."""
    if keyword.use == "scalar":
        return layout._replace(shape=(), strides=())
    rank = len(geometry.result_shape)
    axes = {"row": geometry.row_axes, "column": geometry.column_axes}.get(keyword.use, [geometry.vector_axis])
    if len(layout.shape) != len(axes) or rank == 0:
        return layout
    positions = [axis % rank for axis in axes]
    lengths = dict(zip(positions, layout.shape))
    strides = dict(zip(positions, layout.strides))
    spanned = range(min(positions, default=0), rank)
    return layout._replace(
        shape=tuple(lengths.get(axis, 1) for axis in spanned), strides=tuple(strides.get(axis, 0) for axis in spanned)
    )


def _reduction_strides(
    name: str, layout: ArrayLayout, shape: Sequence[int], axis: int | tuple[int, ...] | None
) -> list[int | None]:
    """The output may keep the reduced axes, with length 1, or leave them out."""
    rank = len(shape)
    if axis is None:
        listed = tuple(range(rank))
    elif isinstance(axis, tuple):
        listed = axis
    else:
        listed = (axis,)
    if not all(-rank <= at < rank for at in listed):
        raise SpecError(f"ReduceOp(to={name!r}) has axis={axis}, but the result has the shape {tuple(shape)}.")
    reduced = {at % rank for at in listed}
    kept = [at for at in range(rank) if at not in reduced]
    if len(layout.shape) == rank:
        kept = list(range(rank))
    elif not kept and layout.shape == (1,):
        layout = layout._replace(shape=(), strides=())
    wanted = tuple(1 if at in reduced else shape[at] for at in kept)
    if layout.shape != wanted:
        raise SpecError(f"{name} has the shape {layout.shape}, but the reduction has {wanted}; pass one of that shape.")
    strides = dict(zip(kept, layout.used_strides))
    return [0 if at in reduced else strides[at] for at in range(rank)]
