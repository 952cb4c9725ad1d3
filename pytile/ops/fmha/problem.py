"""An attention problem as its kernels see it."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

import pytile as pt
from pytile import lang
from pytile.ops.fmha.functions import UserFunction
from pytile.ops.fmha.sequences import MOST_POSITIONS, PagedView, Sequence, Side

LOG2_E = math.log2(math.e)
SEED_PARTS = ("seed_low", "seed_middle", "seed_high")  # a size has too few bits for a whole seed
SEED_PART_BITS = 22


class Constants(NamedTuple):
    """What a kernel is specialised on, beside its views."""

    size: int  # of a head of the queries and keys
    value_size: int
    group: int  # the query heads of each key head
    ranks: tuple[tuple[str, int], ...]  # of the functions' arrays


class Band(NamedTuple):
    """`causal` and `window` together: a query sees from `left` keys before its diagonal to `right` after it."""

    left: int | None
    right: int | None
    corner: str | None  # None where the lengths have to be equal

    @property
    def hides_keys(self) -> bool:
        return self.left is not None or self.right is not None


class Meaning(NamedTuple):
    """The fields that decide the result."""

    band: Band
    scale: float | None
    score: Callable[..., object] | None
    mask: Callable[..., object] | None
    dropout: float


@attrs.frozen(eq=False)
class Problem:
    symbols: pt.Symbols
    meaning: Meaning

    @property
    def constants(self) -> Constants:
        assert isinstance(self.symbols.constants, Constants)
        return self.symbols.constants

    @property
    def views(self) -> Mapping[str, lang.TensorView]:
        return self.symbols.views

    @property
    def dtype(self) -> lang.DType:
        return self.views["q"].dtype

    @property
    def heads(self) -> lang.Index:
        return self.symbols.sizes["heads"]

    @property
    def key_heads(self) -> lang.Index:
        return self.symbols.sizes["key_heads"]

    def operand(self, name: str) -> lang.TensorView | PagedView:
        if name in self.views:
            return self.views[name]
        return PagedView(self.views[f"{name}.pages"], self.views[f"{name}.table"])

    def padded_sizes(self, multiple: int = 32) -> tuple[int, int]:
        """Of the keys' and the values' heads, in tiles. Loads bring zeros beyond the true ones."""
        size, value_size, *_ = self.constants
        return lang.ceil_div(size, multiple) * multiple, lang.ceil_div(value_size, multiple) * multiple

    # ---- Sequences ----

    @property
    def queries(self) -> Side:
        sizes = self.symbols.sizes
        return Side(sizes["sequences"], sizes["queries"], self.views.get("q_offsets"))

    @property
    def keys(self) -> Side:
        sizes = self.symbols.sizes
        return Side(sizes["sequences"], sizes["keys"], self.views.get("kv_offsets"), self.views.get("key_lengths"))

    @property
    def is_ragged(self) -> bool:
        return self.queries.is_ragged or self.keys.is_ragged

    def sequence(self, number: lang.Index) -> Sequence:
        queries, keys = self.queries.span(number), self.keys.span(number)
        if self.queries.ends is None and self.keys.ends is None:
            return Sequence(number, queries, keys)
        is_real = number < self.queries.sequences
        queries, keys = (span._replace(length=lang.where(is_real, span.length, 0)) for span in (queries, keys))
        return Sequence(number, queries, keys)

    def require_limits(self, program: pt.ProgramTrace) -> None:
        counts = {
            "queries of a key head": self.queries.positions * self.constants.group,
            "keys": self.keys.positions,
            "sequences": self.queries.sequences,
        }
        for what, count in counts.items():
            reason = f"there are {{}} {what}, and {MOST_POSITIONS} may be; split the problem."
            program.require_at_most(count, MOST_POSITIONS, reason)
        self._require_agreement(program)

    def _require_agreement(self, program: pt.ProgramTrace) -> None:
        """Binding has seen to this, but an exported launcher is given each size apart."""
        equal = [
            (f"heads must be {self.constants.group} times key_heads", self.heads, self.key_heads * self.constants.group)
        ]
        if self.meaning.band.hides_keys and not self.meaning.band.corner:
            equal.append(("queries must equal keys", self.queries.positions, self.keys.positions))
        for name in ("k", "v"):
            if isinstance(paged := self.operand(name), PagedView):
                capacity = paged.table.shape[1] * paged.pages.shape[2]
                equal.append((f"keys must be what the table of {name} has room for", self.keys.positions, capacity))
        for rule, one, other in equal:
            program.require_at_most(lang.maximum(one - other, other - one), 0, f"{rule}, and is {{}} off.")

    # ---- Scores ----

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.constants.size) if self.meaning.scale is None else self.meaning.scale

    @property
    def is_plain(self) -> bool:
        """Whether the largest product has the largest score, so that one multiply-add can scale and shift it."""
        return self.meaning.score is None and self.scale > 0

    @property
    def functions_read_arrays(self) -> bool:
        return any(rank for _, rank in self.constants.ranks)

    @property
    def has_array_gradients(self) -> bool:
        return any(f"d_{name}" in self.views for name, _ in self.constants.ranks)

    def _function(self, field: str, function: Callable[..., object] | None) -> UserFunction | None:
        return UserFunction(field, function, self.symbols, dict(self.constants.ranks)) if function else None

    @property
    def score(self) -> UserFunction | None:
        return self._function("score", self.meaning.score)

    @property
    def mask(self) -> UserFunction | None:
        return self._function("mask", self.meaning.mask)
