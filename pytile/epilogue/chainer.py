"""Epilogue ops, and the chains that `>>` makes of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from pytile import lang
from pytile.core.checks import is_int
from pytile.core.dtypes import ELEMENT_TYPES
from pytile.core.errors import SpecError
from pytile.epilogue.columns import Narrowing
from pytile.epilogue.context import EpilogueContext
from pytile.epilogue.keywords import Keyword, check_keyword, joined
from pytile.epilogue.slices import SliceShape, is_slice_lengths


class EpilogueOp:
    """One step of an epilogue. Subclass it, and write `__call__` in `pytile.lang`; it sets `ctx.tile`.

    The names in `inputs` (arrays that broadcast against the result, or numbers), `scalars` (numbers, or arrays of one
    element) and `outputs` (arrays of the result's shape) become keywords of the call. `updates` are outputs whose old
    contents count, and may include "out".

    Set `is_value_op = True` if the op works on `ctx.tile` however threads hold it, and leaves the result's window and
    the two LDS windows alone. A chain may then end with it, and the target picks the way to memory.
    """

    inputs: Sequence[str] = ()
    scalars: Sequence[str] = ()
    outputs: Sequence[str] = ()
    updates: Sequence[str] = ()
    is_value_op: ClassVar[bool] = False

    @property
    def chain_label(self) -> str:
        """Its name in errors, in the source and among the simulator's snapshots."""
        return type(self).__name__

    def declare_keywords(self) -> Sequence[Keyword]:
        """The arguments that the op asks the call for. Override it for those that the four lists cannot describe."""
        declared = {"input": self.inputs, "scalar": self.scalars, "output": self.outputs, "update": self.updates}
        if any(isinstance(names, str) for names in declared.values()):
            raise SpecError(f"{type(self).__name__} declares its names as one string; write a tuple, as in ('bias',).")
        return [Keyword(name, use) for use, names in declared.items() for name in names]

    def declare_slice_multiple(self) -> tuple[int, int]:
        """Rows and columns. Each slice then has multiples of them, and starts at such multiples in the result.

        Under groups of rows, the rows must be 1. Override it in an op that looks across neighbouring elements.
        """
        return 1, 1

    def declare_result_dtype(self) -> lang.DType | None:
        """The dtype that the result must have, and gets if the call leaves it open; None if any will do."""
        return None

    def declare_lds(self, shape: SliceShape) -> Mapping[str, int]:
        """The bytes of each LDS buffer that the op uses, by name. Ops that give one name share that buffer.

        A pipeline that keeps its own LDS during the epilogue leaves this much room. The default is that of the
        context's two LDS windows, in the op's `dtype` if it has one. Return {} if the op needs none.
        """
        dtype = getattr(self, "dtype", None)
        return shape.lds_of_windows(dtype if isinstance(dtype, np.dtype) and dtype in ELEMENT_TYPES else None)

    def __call__(self, ctx: EpilogueContext) -> None:
        raise SpecError(f"{type(self).__name__} has no __call__(self, ctx); write one, to say what it does to a slice.")

    def __rshift__(self, other: "EpilogueOp | EpilogueChainer") -> "EpilogueChainer":
        return EpilogueChainer([self]) >> other


class NarrowingOp(EpilogueOp):
    """Makes each column of the result from `parts` columns of sums. Subclass it, and write `combine`.

    With the `pairing` "halves", column j of a result of N comes from the columns j, N + j and so on; with "interleaved"
    it comes from `parts * j` and its neighbours. The ops before it, and their arrays, have the width of the sums.
    """

    parts: int = 2
    pairing: str = "halves"
    is_value_op = True

    def combine(self, ctx: EpilogueContext, parts: Sequence[lang.Tile]) -> lang.Tile:
        """The new value, from tiles that are laid out as `ctx.tile`, and have the result's coordinates."""
        raise SpecError(f"{type(self).__name__} has no combine(self, ctx, parts); write one, which returns the value.")

    def declare_lds(self, shape: SliceShape) -> Mapping[str, int]:
        if self.pairing == "halves" or self.parts == 2:  # which Hopper's threads hold together
            return {}
        rows, columns = shape.lengths
        return {"interleaved parts": rows * columns * self.parts * 4}

    def __call__(self, ctx: EpilogueContext) -> None:
        value = self.combine(ctx, ctx.parts)
        if value is None:
            raise SpecError(f"{type(self).__name__}.combine returned None; it must return the new value.")
        ctx.tile = value


def keywords_of(op: EpilogueOp, label: str) -> Sequence[Keyword]:
    """What the op declares, checked."""
    declared = op.declare_keywords()
    if not isinstance(declared, Sequence):
        raise SpecError(f"{label} declares {declared!r}; return a list such as [ep.Keyword('bias', 'input')].")
    for keyword in declared:
        check_keyword(keyword, label)
    return declared


def _is_inherited(op: EpilogueOp, declaration: str) -> bool:
    """Whether the op's `__call__` is newer than a declaration, which then speaks only for the base's."""
    for kind in type(op).__mro__:
        if declaration in vars(kind):
            return False
        if "__call__" in vars(kind):
            return True
    return False


def lds_of(op: EpilogueOp, label: str, shape: SliceShape) -> Mapping[str, int]:
    """What the op declares, checked."""
    declared = op.declare_lds(shape)
    if not isinstance(declared, Mapping) or not all(is_int(size) and size >= 0 for size in declared.values()):
        raise SpecError(f"{label} declares the LDS {declared!r}; return the bytes by name, as in {{'table': 4096}}.")
    if _is_inherited(op, "declare_lds"):
        return {**EpilogueOp.declare_lds(op, shape), **declared}
    return declared


def _flattened(parts: Iterable[object]) -> tuple[EpilogueOp, ...]:
    ops: list[EpilogueOp] = []
    for part in parts:
        if isinstance(part, type) and issubclass(part, EpilogueOp):
            raise SpecError(f"the chain has the class {part.__name__}; make an instance, as in {part.__name__}().")
        if not isinstance(part, EpilogueOp | EpilogueChainer):
            raise SpecError(
                f"the chain has {part!r}, which is no epilogue op; wrap a function in ep.ElementwiseOp(...)."
            )
        ops += part.ops if isinstance(part, EpilogueChainer) else [part]
    return tuple(ops)


@attrs.frozen(repr=False)
class EpilogueChainer:
    """Slices the accumulator along a space-filling curve, and runs its ops on each slice, in order."""

    ops: tuple[EpilogueOp, ...] = attrs.field(converter=_flattened)

    def keywords(self) -> dict[str, Keyword]:
        """The arguments that its ops ask the call for, by name."""
        found: dict[str, Keyword] = {}
        for label, op in zip(labels(self), self.ops):
            for keyword in keywords_of(op, label):
                found[keyword.name] = joined(found[keyword.name], keyword) if keyword.name in found else keyword
        return found

    @property
    def value_ops(self) -> tuple[EpilogueOp, ...]:
        """Those that set `is_value_op`, other than by inheriting it from a base whose `__call__` they replace."""
        return tuple(op for op in self.ops if op.is_value_op is True and not _is_inherited(op, "is_value_op"))

    def with_sink(self, sink: "EpilogueChainer") -> "EpilogueChainer":
        """Followed by `sink` if it leaves that open: it ends with a value op, and no op asks for the result."""
        is_open = self.value_ops and self.value_ops[-1] is self.ops[-1] and "out" not in self.keywords()
        return self >> sink if is_open else self

    def lds_bytes(self, shape: SliceShape) -> int:
        """The LDS that its ops declare, for one team of warps that runs it on slices of this shape."""
        buffers: dict[str, int] = {}
        wide_count, narrowing = len(before_narrowing(self).ops), narrowing_of(self)
        rows, columns = shape.lengths
        wide = shape if narrowing.is_in_halves else attrs.evolve(shape, lengths=(rows, columns * narrowing.parts))
        for at, (label, op) in enumerate(zip(labels(self), self.ops)):
            for name, size in lds_of(op, label, wide if at < wide_count else shape).items():
                buffers[name] = max(size, buffers.get(name, 0))
        return sum(buffers.values())

    def __rshift__(self, other: "EpilogueOp | EpilogueChainer") -> "EpilogueChainer":
        return EpilogueChainer([self, other])

    def __repr__(self) -> str:
        return " >> ".join(map(repr, self.ops))


def labels(chain: EpilogueChainer) -> list[str]:
    """A name for each op: its class, numbered from the second of a class on."""
    kinds = [op.chain_label for op in chain.ops]
    return [f"{kind} {kinds[:at].count(kind) + 1}" if kind in kinds[:at] else kind for at, kind in enumerate(kinds)]


def slice_multiple_of(chain: EpilogueChainer) -> tuple[int, int]:
    """What its ops declare, checked, and what their outputs by blocks imply."""
    multiples = [keyword.block for keyword in chain.keywords().values() if keyword.block and keyword.use == "output"]
    for label, op in zip(labels(chain), chain.ops):
        declared = op.declare_slice_multiple()
        if not is_slice_lengths(declared):
            raise SpecError(f"{label} declares the slice multiple {declared!r}; return rows and columns, as (1, 64).")
        multiples.append(declared)
    return math.lcm(*(rows for rows, _ in multiples)), math.lcm(*(columns for _, columns in multiples))


def result_dtype_of(chain: EpilogueChainer) -> lang.DType | None:
    """What its ops declare, checked."""
    declared = [op.declare_result_dtype() for op in chain.ops]
    dtypes = [*dict.fromkeys(lang.element_type(dtype) for dtype in declared if dtype is not None)]
    if len(dtypes) > 1:
        raise SpecError(
            f"the epilogue {' >> '.join(labels(chain))} makes the result both {dtypes[0]} and {dtypes[1]}; keep one."
        )
    return dtypes[0] if dtypes else None


def narrowing_of(chain: EpilogueChainer) -> Narrowing:
    """That of its one `NarrowingOp`, checked."""
    found = [op for op in chain.ops if isinstance(op, NarrowingOp)]
    if not found:
        return Narrowing()
    op, *others = found
    if others:
        raise SpecError(f"the epilogue {' >> '.join(labels(chain))} narrows twice; write one op with more `parts`.")
    if not is_int(op.parts) or op.parts < 2 or op.pairing not in ("halves", "interleaved"):
        raise SpecError(
            f"{op.chain_label} has parts={op.parts!r} and pairing={op.pairing!r}; give an int of 2 or more, and "
            "'halves' or 'interleaved'."
        )
    return Narrowing(int(op.parts), op.pairing)


def before_narrowing(chain: EpilogueChainer) -> EpilogueChainer:
    """The ops that work on the width of the sums; none unless the chain narrows."""
    count = next((at for at, op in enumerate(chain.ops) if isinstance(op, NarrowingOp)), 0)
    return EpilogueChainer(chain.ops[:count])
