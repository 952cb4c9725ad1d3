"""What the row operators have in common: their tuned fields, and the checks of `gradients`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import ClassVar

import attrs

import pytile as pt
from pytile import fields
from pytile.ops.rows import defaults
from pytile.ops.rows.gradient_sums import sums_across_rows
from pytile.ops.rows.holding import copies_straight_to_lds
from pytile.ops.rows.tiling import ANY, CLUSTERS, RowTiling, extent_of, vector_of


def as_float(value: object) -> object:
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else value


def _are_names(value: object) -> bool:
    if not isinstance(value, tuple) or not all(isinstance(name, str) for name in value):
        return False
    return 0 < len(value) == len(set(value))


are_names = fields.rule(_are_names, "a tuple of one or more different names, such as ('x',)")


def check_gradients(who: str, gradients: Sequence[str], known: Sequence[str]) -> None:
    for name in gradients:
        if name not in known:
            raise pt.SpecError(f"{who}: gradients names {name!r}, which has none; choose from {', '.join(known)}.")


def refuse_arrays(arrays: Sequence[object], operands: str) -> None:
    """For a `backward` method."""
    if arrays:
        raise pt.SpecError(
            f"backward() takes only keywords, and makes a spec, which takes the arrays; write backward()({operands})."
        )


@attrs.frozen(kw_only=True, repr=False)
class RowOperator(pt.Operator):
    """A row is cut into `pieces`, each of which `threads` threads of one block hold, with `per_thread` elements each.

    2, 4 or 8 pieces are a cluster. With "any" there are as many as the row needs, and it is read again after each sum.
    A piece lies in registers, or in `stages` stages of LDS. `blocks_per_cu` blocks should fit a compute unit.
    """

    threads: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(1))
    per_thread: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(1))
    pieces: int | str | None = attrs.field(
        default=None, converter=fields.plain, validator=fields.one_of(1, *CLUSTERS, ANY)
    )
    blocks_per_cu: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(1))
    stages: int | None = attrs.field(default=None, converter=fields.plain, validator=fields.at_least(0))

    tuned_fields = ("threads", "per_thread", "pieces", "blocks_per_cu", "stages")
    exports_other_sizes = True
    held_names: ClassVar[tuple[str, ...]]

    def list_held(self, symbols: pt.Symbols) -> list[str]:
        """The arrays of the rows' shape that the kernel reads."""
        return [name for name in self.held_names if name in symbols.views]

    def count_held_bytes(self, symbols: pt.Symbols) -> int:
        return sum(symbols.views[name].dtype.itemsize for name in self.list_held(symbols))

    def describe_needs(self, symbols: pt.Symbols) -> defaults.Needs:
        raise NotImplementedError

    def size_buckets(self, symbols: pt.Symbols, target: pt.Target) -> Mapping[str, pt.Bucket]:
        outer, inner, length = extent_of(symbols)
        return {
            "rows": pt.Bucket(outer * inner, defaults.round_rows),
            "length": pt.Bucket(length, defaults.round_length),
        }

    def list_candidates(self, context: pt.ChoiceContext) -> Iterator[Mapping[str, object]]:
        # The tuner gives exact sizes, and what it records must hold the longest row of the bucket.
        rows, length = context.sizes["rows"], defaults.round_length(context.sizes["length"])
        needs, vector = self.describe_needs(context.symbols), vector_of(context.symbols)
        held = [context.symbols.views[name] for name in self.list_held(context.symbols)]
        can_copy = all(copies_straight_to_lds(context.target, view, vector) for view in held)
        chooser = defaults.Chooser(needs, rows, length, vector, can_copy, context.target)
        given = defaults.Given(self.threads, self.per_thread, self.pieces, self.blocks_per_cu, self.stages)
        return (choice._asdict() for choice in chooser.list_choices(given))

    def settle_tiling(self, program: pt.ProgramTrace, symbols: pt.Symbols) -> RowTiling:
        """Refuses fields that the target or the call cannot meet."""
        assert self.threads and self.per_thread and self.pieces and self.blocks_per_cu and self.stages is not None
        target, lanes = program.target, program.target.warp_size
        name, first = next(iter(symbols.views.items()))
        if first.dtype.itemsize > 4:  # not refused by the binding, so that one reference can take another's result
            raise pt.SpecError(f"{name} is {first.dtype}, but rows are computed in float32; convert it to that.")
        if self.stages > 1 and not sums_across_rows(symbols):
            raise pt.SpecError(
                f"stages={self.stages} would load further rows ahead, but a block takes those only to sum a gradient "
                "over them; give 0 or 1."
            )
        if self.threads % lanes and (lanes % self.threads or self.pieces != 1):
            raise pt.SpecError(
                f"threads={self.threads} with pieces={self.pieces!r}, but a warp of {target} has {lanes} lanes; give a "
                "multiple of that, or with pieces=1 a smaller power of two."
            )
        if self.pieces in CLUSTERS and not target.has("tma"):
            raise pt.SpecError(f"pieces={self.pieces} needs clusters, which {target} lacks; give 1 or {ANY!r}.")
        vector = math.gcd(vector_of(symbols), self.per_thread)
        tiling = RowTiling(self.threads, self.per_thread, self.pieces, self.blocks_per_cu, self.stages, vector, lanes)
        outer, inner, length = extent_of(symbols)
        program.require_at_most(
            outer * inner, pt.MAX_SIZE, f"there are {{}} rows, and {pt.MAX_SIZE} may be; split them."
        )
        if isinstance(self.pieces, int):
            most = self.pieces * tiling.width
            reason = f"a row has {{}} elements, and threads * per_thread * pieces is {most}; give pieces={ANY!r}."
            program.require_at_most(length, most, reason)
        return tiling
