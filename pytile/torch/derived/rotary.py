"""The gradients of `ep.RotaryOp`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pytile import epilogue as ep
from pytile.kernel.wrappers import Gathered
from pytile.lang import Tile
from pytile.ops.elementwise.operators import MapAndSum
from pytile.torch.derived.copies import copy_into, new_like
from pytile.torch.derived.elementwise import target_of
from pytile.torch.derived.rule import Run


def _turned_back(dx: Tile, dy: Tile, cos_x: Tile, cos_y: Tile, sin_x: Tile, sin_y: Tile) -> list[Tile]:
    return [dx * cos_x + dy * sin_y, dy * cos_y - dx * sin_x]


# By whether the table has a value for each column, and not for each pair.
_FOR_COS = {
    False: MapAndSum(lambda dx, dy, x, y: [dx * x + dy * y]),
    True: MapAndSum(lambda dx, dy, x, y: [dx * x, dy * y]),
}
_FOR_SIN = {
    False: MapAndSum(lambda dx, dy, x, y: [dy * x - dx * y]),
    True: MapAndSum(lambda dx, dy, x, y: [-dx * y, dy * x]),
}
_turn_back = MapAndSum(_turned_back)


def _pairs(op: ep.RotaryOp, columns: Tensor) -> list[Tensor]:
    """The first and the second of each pair of rotated columns, as [..., heads, head_size / 2]."""
    heads = columns.shape[-1] // op.head_size
    if op.pairing == "halves":
        return list(columns.unflatten(-1, (heads, 2, op.head_size // 2)).unbind(-2))
    return list(columns.unflatten(-1, (heads, op.head_size // 2, 2)).unbind(-1))


def _of_table(op: ep.RotaryOp, table: Tensor) -> list[Tensor]:
    """One view if it has a value for each pair, and else two."""
    return _pairs(op, table) if table.shape[-1] == op.head_size else [table.unsqueeze(-2)]


def _rotated(op: ep.RotaryOp, values: Tensor) -> list[Tensor]:
    return _pairs(op, values if op.columns is None else values[..., : op.columns])


def turn_back(run: Run, op: ep.RotaryOp, grad: Tensor, tables: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
    angles = []
    for name in (op.cos, op.sin):
        table = tables[name]
        if isinstance(table, Gathered):
            table = copy_into(run, table, grad.new_empty(table.shape, dtype=torch.float32))
        views = _of_table(op, table)
        angles += [views[0], views[-1]]
    gradient = new_like(grad, grad.shape, dtype)
    run(_turn_back, [*_rotated(op, grad), *angles], _rotated(op, gradient))
    if op.columns is not None:
        copy_into(run, grad[..., op.columns :], gradient[..., op.columns :])
    return gradient


def table_gradient(run: Run, op: ep.RotaryOp, is_cos: bool, table: Tensor, grad: Tensor, values: Tensor) -> Tensor:
    """`values` are those before the rotation."""
    shape, dtype, _ = target_of(table)
    gradient = grad.new_empty(shape, dtype=dtype)
    views = _of_table(op, gradient)
    run((_FOR_COS if is_cos else _FOR_SIN)[len(views) == 2], [*_rotated(op, grad), *_rotated(op, values)], views)
    return gradient
