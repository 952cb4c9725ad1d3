"""How attention is cut into tiles."""

import attrs

from pytile import fields

LEAST_TILE = 16  # the smallest matrix instruction's rows


def _is_tile(value: object) -> bool:
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    return all(fields.is_int(length) and 0 < length <= 256 and length % LEAST_TILE == 0 for length in value)


@attrs.frozen(repr=False)
class TileFmhaShape:
    """A block computes the scores of `block_tile=(queries, keys)` in each step. Head sizes come from the arrays.

    In the forward pass a block owns the queries and steps through the keys. In the backward pass it owns the keys, and
    the kernel for dq, if there is one, exchanges the two lengths. The `warps` share what is owned, and LDS holds
    `stages` steps. Those two are chosen if left out.
    """

    block_tile: tuple[int, int] = attrs.field(
        converter=fields.plain, validator=fields.rule(_is_tile, "(queries, keys), each a multiple of 16 up to 256")
    )
    warps: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(1))
    stages: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(1))

    __repr__ = fields.spec_repr
